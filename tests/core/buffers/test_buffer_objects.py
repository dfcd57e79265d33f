"""A `Buffer` as a Python object: its lines, its death and what it keeps alive."""

import gc
import weakref

import pytest

import devmem

pytestmark = pytest.mark.usefixtures("backend")


def test_each_buffer_names_its_own_lines():
    # Files that differ only in name and spacing have the same bytecode, and may come to share an address.
    for number in list(range(4)) * 3:
        source = "\n" * number + "buffer = devmem.alloc(8)\nbuffer.close()\nbuffer.get()"
        expected = f"f{number}.py:{number + 1} .*f{number}.py:{number + 2} "
        names = {"devmem": devmem}
        with pytest.raises(devmem.ReleasedError, match=expected):
            exec(compile(source, f"f{number}.py", "exec"), names)
        names.clear()


def test_an_open_buffer_that_dies_during_an_exception_leaves_it_alone():
    with pytest.warns(ResourceWarning), pytest.raises(ZeroDivisionError):
        print(devmem.alloc(8), 1 / 0)
    assert devmem.snapshot().live_bytes == 0


def test_dead_buffers_keep_no_closed_context_alive():
    context = weakref.ref(devmem.context())
    early, late = [devmem.alloc(8) for _ in range(4)], devmem.alloc(8)
    devmem.close(early)
    del early
    devmem.release_all()
    del late
    gc.collect()
    assert context() is None
