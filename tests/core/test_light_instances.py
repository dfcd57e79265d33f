"""A dead `Buffer` object is reused, with its fields. A program must not be able to tell."""

import gc
import sys
import weakref

import numpy as np
import pytest

import devmem

pytestmark = pytest.mark.usefixtures("backend")


def test_a_dead_buffer_does_not_come_back_as_the_next_one():
    deaths = []
    with devmem.alloc((4, 4), "f4", label="first") as base:
        view = base[1]
    references = [weakref.ref(each, deaths.append) for each in (view, base)]
    del view, base
    assert deaths == references
    with devmem.alloc(3) as first, devmem.alloc(5) as second:
        assert [each() for each in references] == [None, None]
        assert (first.shape, first.label, first.closed) == ((3,), None, False)
        assert (second.shape, weakref.getweakrefs(second)) == ((5,), [])


def test_a_request_inherits_nothing_from_the_buffer_before_it():
    with devmem.Pool() as first, devmem.Pool() as second:
        requests = [
            (first, (6,), "f4", "a"),
            (first, (6,), "f4", "b"),
            (first, (6,), "i2", "b"),
            (first, (2, 3), "i2", None),
            (second, (2, 3), "i2", None),
        ]
        for pool, shape, dtype, label in requests * 2:
            values = np.arange(6, dtype=dtype).reshape(shape)
            with pool.alloc(shape, dtype, label=label) as buffer:
                buffer.set(values)
                assert buffer.get().tobytes() == values.tobytes()
                assert (buffer.shape, buffer.dtype, buffer._pool) == (shape, dtype, pool._inner)
                sites = devmem.snapshot().sites
                assert [(each.label, each.live_bytes) for each in sites] == [(label, values.nbytes)]
            del buffer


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


@pytest.mark.parametrize("call", [("__enter__",), ("__exit__", None, None, None)])
def test_with_refuses_an_object_that_is_no_buffer(call):
    with pytest.raises(TypeError, match="called on a str"):
        getattr(devmem.Buffer, call[0])("text", *call[1:])


def test_the_collector_sees_live_buffers_and_no_dead_ones():
    def seen():
        return sum(type(each) is devmem.Buffer for each in gc.get_objects())

    gc.collect()
    before, references = seen(), sys.getrefcount(devmem.Buffer)
    for _ in range(2):
        buffers = [devmem.alloc(1) for _ in range(40)]
        assert seen() == before + 40
        devmem.close(buffers)
        del buffers
        assert (seen(), sys.getrefcount(devmem.Buffer)) == (before, references)


def test_an_instance_of_a_subclass_dies_in_the_usual_way():
    class Tagged(devmem.Buffer):
        pass

    references = sys.getrefcount(Tagged)
    tagged = Tagged.__new__(Tagged)
    tagged.itself, reference = tagged, weakref.ref(tagged)
    del tagged
    gc.collect()
    assert reference() is None and sys.getrefcount(Tagged) == references
