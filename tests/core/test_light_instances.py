"""The memory of a dead `Buffer` object is reused. A program must not be able to tell."""

import gc
import sys
import weakref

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
