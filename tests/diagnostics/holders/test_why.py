"""`why()` names each way of holding memory by accident. Each runs as a user's own `__main__`."""

import re
import textwrap

import pytest

import devmem
from tests.support import held, here, python, run

pytestmark = pytest.mark.usefixtures("backend")

PRELUDE = """
import functools, gc, sys, types
from dataclasses import dataclass
import devmem
def new(n=1024): return devmem.alloc(n)
"""
CASES = {
    "list of records": (
        """
        @dataclass
        class Shot(devmem.Record):
            field: object
        history = [None] * 3 + [Shot(new()) for _ in range(50)]
        """,
        ["50.0 KiB in 50 buffers", "__main__.history[3].field and 49 more like it"],
    ),
    "dict in an instance": (
        """
        class Solver:
            def __init__(self): self.cache = {("fft", 64): new().array}
        solver = Solver()
        """,
        ["held by __main__.solver.cache[('fft', 64)]\n"],
    ),
    "slots and class attributes": (
        """
        class Holder:
            __slots__ = ("kept",)
        class Registry:
            entry = Holder()
        Registry.entry.kept = new().data
        """,
        ["held by __main__.Registry.entry.kept\n"],
    ),
    "closure": (
        """
        def make():
            weights = new()
            def predict(): return weights
            return predict
        callback = make()
        """,
        ["__main__.callback.__closure__[0].cell_contents", "closure predict() captured it as 'weights'"],
    ),
    "lru_cache": (
        """
        @functools.lru_cache(maxsize=64)
        def table(n): return new()
        table(1), table(2)
        """,
        ["__main__.table.<lru_cache>", "table.cache_clear()"],
    ),
    "unbounded cache": (
        """
        @functools.cache
        def table(n): return new().array
        table(1)
        """,
        ["__main__.table.<lru_cache>[1]", "An lru_cache keeps it"],
    ),
    "reference cycle": (
        """
        gc.disable()
        class Node: pass
        def tangle():
            node = Node()
            node.children, node.buffer, node.array = [node], new(), new().array
        tangle()
        """,
        ["2 held only by a reference cycle: <a Node>.children[0]", "gc.collect()"],
    ),
    "small slices": (
        "peaks = [new(2**20).array[:4] for _ in range(3)]",
        ["3.0 MiB in 3 buffers", "__main__.peaks[0] and 2 more", "4 B slice, and a view keeps all 1.0 MiB"],
    ),
    "saved error": (
        """
        def step():
            big = new()
            raise ValueError
        try: step()
        except ValueError as error: errors = [error]
        """,
        ["__main__.errors[0].__traceback__.tb_next.tb_frame.f_locals['big']", "locals of step()"],
    ),
    "suspended generator": (
        """
        def produce():
            scratch = new()
            yield
        stream = produce(); next(stream)
        """,
        ["__main__.stream", "f_locals['scratch']"],
    ),
    "a closed buffer's handle": (
        """
        with new() as closed: handles = {"left": closed.data}
        """,
        ["held by __main__.handles['left']\n"],
    ),
    "context variable": (
        "import contextvars; contextvars.ContextVar('request').set([new()])",
        ["held by request.get()[0]"],
    ),
    "opaque holder": (
        "import numpy; boxed = numpy.empty(1, object); boxed.fill([new()])",
        ["held by no Python variable"],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_holder_is_named(name):
    code, expected = CASES[name]
    answer = run(f"{PRELUDE}{textwrap.dedent(code)}\nprint(devmem.why())").stdout
    for words in expected:
        assert words in answer, answer


def test_every_holder_of_one_buffer_is_listed_and_none_is_kept():
    buf = devmem.alloc(10)
    box = {"spare": buf}
    answer, line = devmem.why(buf), here()
    assert re.search(rf"held by buf  \(a local at .*{line}", answer) and "held by box['spare']" in answer
    assert "held by buf " in devmem.why(devmem.snapshot().sites[0])
    with pytest.warns(ResourceWarning):
        del buf, box
    assert held() == (0, 0) and "No device memory" in devmem.why()


def test_a_closed_buffer_holds_nothing_and_other_targets_are_refused():
    with devmem.alloc(1) as buf:
        pass
    assert "holds no memory" in devmem.why(buf)
    with pytest.raises(TypeError, match="Buffer"):
        devmem.why("buf")


def test_a_million_objects_are_searched_or_the_answer_says_it_stopped():
    answer = run(f"""{PRELUDE}
heap = [[n] for n in range(10**6)]
heap[-1].append(new())
chain = [devmem.alloc(64)]
for _ in range(5 * 10**6): chain = [chain]
print(devmem.why(devmem.snapshot().sites[0]))
print(devmem.why(devmem.snapshot().sites[1]), flush=True)
import os; os._exit(0)
""").stdout
    wide, deep = answer.split("64 B in 1 buffer")
    assert "__main__.heap[999999][1]" in wide or "stopped early" in wide
    assert "stopped early" in deep


def test_ipythons_history_and_a_failed_cell_are_named_and_the_advice_works(tmp_path):
    script = tmp_path / "notebook.py"
    script.write_text(
        textwrap.dedent("""
        from IPython.core.interactiveshell import InteractiveShell
        shell = InteractiveShell.instance()
        def cell(code): shell.run_cell(code, store_history=True)
        cell("import devmem, gc")
        cell("devmem.alloc(2048)")
        cell("def train():\\n    big = devmem.alloc(1024)\\n    1 / 0")
        cell("train()")
        cell("print(devmem.why())")
        cell("%xdel _")
        cell("import sys; sys.last_traceback.tb_next = None; gc.collect();")
        cell("print('left:', devmem.snapshot().live_bytes)")
        """)
    )
    output = python(script, env={"IPYTHONDIR": str(tmp_path)}).stdout
    assert "IPython's output history" in output and "%xdel _" in output
    assert (
        "sys.last_traceback.tb_next = None" in output
        and "['big']" in output
        and "locals of train()" in output
    )
    assert "left: 0" in output, output
