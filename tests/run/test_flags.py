"""`--sanitize`, `--pool` and `--limit`, on scripts that know nothing of devmem."""

import json
import textwrap

import pytest

from tests.support import python

START = {
    "cuda": """
        import cupy, numpy as np
        from cupy.cuda.memory import OutOfMemoryError as Full
        empty, queue = (lambda n: cupy.empty(n, "u1")), None
    """,
    "opencl": """
        import pyopencl as cl, pyopencl.array, numpy as np
        queue, Full = cl.CommandQueue(context := cl.create_some_context(False)), cl.MemoryError
        empty = lambda n: cl.array.empty(queue, n, "u1")
    """,
}


@pytest.fixture
def script(backend, launch, tmp_path):
    def script(body, *flags):
        result = launch(textwrap.dedent(START[backend]) + textwrap.dedent(body), "--json", "out.json", *flags)
        return result, json.loads((tmp_path / "out.json").read_text())

    return script


OVERRUN = """
    from tests.core.sanitizer.conftest import write_at
    x = empty(1000)
    write_at(x.data, 1000, {count}, queue=queue) if {count} else None
"""


@pytest.mark.parametrize("ending", ["", "del x", "del x; import os; os.abort()"])
def test_a_bad_write_is_a_finding_and_fails_the_run(script, ending):
    result, report = script(OVERRUN.format(count=3) + f"    {ending}", "--sanitize")
    (finding,) = report["run"]["findings"]
    assert result.returncode and (finding["kind"], finding["line"], finding["bytes"]) == ("corruption", 4, 3)
    assert "devmem: a bad write on" in result.stderr and "1000 to 1002" in finding["text"]


def test_a_sound_script_passes_the_sanitizer(script):
    result, _ = script(OVERRUN.format(count=0) + "    assert (x.get() == 255).all()", "--sanitize")
    assert result.returncode == 0 and "devmem: no leak found" in result.stderr, result.stderr


UNGUARDED = {
    "cuda": "with cupy.cuda.using_allocator(cupy.cuda.malloc_managed): empty(8)",
    "opencl": "cl.Buffer(queue.context, cl.mem_flags.USE_HOST_PTR, hostbuf=np.ones(8))",
}


def test_memory_that_the_sanitizer_cannot_guard_gets_no_all_clear(backend, script):
    result, report = script(UNGUARDED[backend], "--sanitize")
    (unchecked,) = report["run"]["unchecked"]
    assert result.returncode == 0 and "no leak found" not in result.stderr and "cannot guard" in unchecked


GROWING = """
    for step in range(1, 60):
        empty(step * 2**20)
"""


def test_the_report_points_to_the_pool_which_cures_it(script):
    assert "with --pool" in script(GROWING)[0].stderr
    result, report = script(GROWING, "--pool")
    assert "--pool" not in result.stderr and not report["run"]["findings"], result.stderr
    assert 0 < report["reserved_bytes"] <= 70 * 2**20 and report["library_cached_bytes"] == 0


@pytest.mark.parametrize("flags", [(), ("--pool",), ("--sanitize",)])
def test_the_limit_covers_the_library_and_devmem_together(script, flags):
    result, report = script(
        """
        import devmem, pytest
        place = devmem.context(queue)
        for size in (40, 50, 60):
            empty(size * 2**20)
            place.alloc(size * 2**20).close()
        kept = empty(40 * 2**20)
        with pytest.raises(Full, match="40.0 MiB of the 64.0 MiB limit"):
            empty(30 * 2**20)
        with pytest.raises(devmem.OutOfMemoryError, match="limit"):
            place.alloc(30 * 2**20)
        del kept
        empty(60 * 2**20)
        """,
        "--limit",
        "64 MiB",
        *flags,
    )
    assert result.returncode == 0, result.stderr
    assert [each["kind"] for each in report["run"]["findings"]] == ["out_of_memory"]
    assert "For the same reason" in result.stderr and len(report["run"]["failures"]) == 2
    assert report["run"]["peak_bytes"] == 60 * 2**20
    assert report["reserved_bytes"] + report["library_cached_bytes"] <= 64 * 2**20


def test_a_bad_limit_is_refused_before_the_script_runs(launch):
    result = launch("print('ran')", "--limit", "lots")
    assert (result.returncode, result.stdout) == (2, "") and "cannot read --limit='lots'" in result.stderr


def test_pytest_fails_only_the_test_that_writes_astray(backend, tmp_path):
    (tmp_path / "test_kernels.py").write_text(
        textwrap.dedent(START[backend])
        + "from tests.core.sanitizer.conftest import write_at\n"
        + "def test_bad(): write_at(empty(10).data, 10, 1, queue=queue)\n"
        + "def test_good(): write_at(empty(10).data, 9, 1, queue=queue)\n"
    )
    result = python("-m", "pytest", "--devmem-sanitize", "-q", cwd=tmp_path)
    assert "1 failed, 1 passed" in result.stdout and "1 byte was written past the end" in result.stdout
    assert "FAILED test_kernels.py::test_bad" in result.stdout
