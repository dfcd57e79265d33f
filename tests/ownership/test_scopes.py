"""Scopes and records close what they own, and nothing else."""

import asyncio
import threading
from collections import OrderedDict, UserDict
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import NamedTuple, Optional

import attrs
import numpy as np
import pytest

import devmem
from devmem import Borrowed
from devmem import Borrowed as Lent
from tests.support import held, here

pytestmark = pytest.mark.usefixtures("backend")

Shared = Borrowed[devmem.Buffer[np.uint8]]


def new():
    return devmem.alloc(8)


def test_a_scope_closes_its_buffers_when_an_error_passes():
    with pytest.raises(KeyError), devmem.scope():
        line, buffers = here(-1), [new(), new()]
        raise KeyError
    assert held() == (0, 0)
    with pytest.raises(devmem.ReleasedError, match=f"closed at .*{line}"):
        buffers[0].get()


@pytest.mark.exact_figures
def test_a_scope_closes_newest_first(rig):
    for _ in range(2):  # The block closed last is the next one out.
        with devmem.scope():
            buffers = [new() for _ in range(3)]
            oldest = rig.place(buffers[0].data)
        with new() as reused:
            assert rig.place(reused.data) == oldest


def test_a_temporary_is_returned_at_once_and_is_no_leak():
    before = devmem.snapshot()
    with devmem.scope():
        for _ in range(3):
            new()
            assert held() == (0, 0)
    assert (devmem.snapshot() - before).leaked_count == 0


def test_keep_hands_over_one_level_and_detach_all():
    with devmem.scope():
        outer = new()
        with devmem.scope() as middle:
            with devmem.scope() as inner:
                nested, cached, lost, by_array = {"a": [new()]}, new().detach(), new(), new()
                assert inner.keep(nested) is nested
                inner.keep((by_array.array[1:], outer))
            assert lost.closed and not nested["a"][0].closed and not by_array.closed
            middle.keep(outer)
        assert nested["a"][0].closed and by_array.closed and not outer.closed
    assert outer.closed and not cached.closed
    cached.close()


def test_scoped_keeps_what_a_function_or_coroutine_returns():
    scratch = []

    def work():
        scratch.append(new())
        return {"result": new()}

    async def work_async():
        await asyncio.sleep(0)
        return work()

    results = [devmem.scoped(work)(), asyncio.run(devmem.scoped(work_async)())]
    assert all(buf.closed for buf in scratch) and held() == (16, 0)
    devmem.close(results)


def test_scoped_rejects_generators():
    def generator():
        yield

    async def async_generator():
        yield

    for function in (generator, async_generator):
        with pytest.raises(TypeError, match="yield"):
            devmem.scoped(function)


def test_a_scope_captures_no_other_thread_or_task():
    made = []

    async def child():
        made.append(new())

    async def main():
        with devmem.scope():
            await asyncio.create_task(child())
            await asyncio.to_thread(lambda: made.append(new()))
            thread = threading.Thread(target=lambda: made.append(new()))
            thread.start()
            thread.join()
            made.append(new())

    asyncio.run(main())
    assert [buf.closed for buf in made] == [False, False, False, True]
    devmem.close(made)


def test_scopes_may_exit_in_any_order():
    first, second = devmem.scope().__enter__(), None
    a = new()
    second = devmem.scope().__enter__()
    b = new()
    first.__exit__(None, None, None)
    c, kept = new(), second.keep(new())
    assert (a.closed, b.closed) == (True, False)
    second.__exit__(None, None, None)
    with new() as free:
        assert (b.closed, c.closed, kept.closed, free.closed) == (True, True, False, False)
    kept.close()


@dataclass(frozen=True, slots=True)
class Frozen(devmem.Record):
    own: object
    lent: Borrowed[object]


@dataclass
class Quoted:
    own: "devmem.Buffer[Missing]"  # noqa: F821
    lent: "devmem.Borrowed[Missing] | None"  # noqa: F821


@dataclass
class Renamed:
    own: object
    lent: "Lent[object]"


@dataclass
class Aliased:
    own: object
    lent: "list[Shared]"


@dataclass
class Nested:
    own: object
    lent: Optional[Shared]  # noqa: UP045


@dataclass
class Child(Renamed):
    unset: int = field(init=False)


@attrs.define
class WithAttrs:
    own: object
    lent: Borrowed[object]


class Named(NamedTuple):
    own: object
    lent: "Borrowed[object]"


class Plain(devmem.Record):
    lent: Borrowed[object]

    def __init__(self, own, lent):
        self.hidden, self.lent = own, lent


@pytest.mark.parametrize("kind", [Frozen, Quoted, Renamed, Aliased, Nested, Child, WithAttrs, Named, Plain])
def test_close_skips_borrowed_fields_and_keep_does_not(kind):
    with devmem.scope() as scope:
        own, lent = new(), new()
        record = scope.keep(kind([own], lent))
    assert not own.closed and not lent.closed
    devmem.close(record)
    assert own.closed and not lent.closed
    lent.close()


def test_close_reaches_any_depth_through_cycles():
    cycle = [new()]
    cycle.append({"again": cycle, new(): OrderedDict(x={new(), frozenset([new()])})})
    with Plain(Frozen((cycle,), None), None):
        assert held() == (32, 0)
    assert held() == (0, 0)


def test_close_takes_dict_views_and_namespaces_and_refuses_iterators():
    named = {"a": new()}
    with pytest.raises(TypeError, match="Unpack"):
        devmem.close(named.values(), SimpleNamespace(b=UserDict(c=new())), (each for each in ()))
    assert held() == (0, 0)


def test_scoped_wraps_class_methods_and_callables_that_return_coroutines():
    scratch = []

    class Solver:
        @devmem.scoped
        @classmethod
        def make(cls):
            scratch.append(new())
            return cls()

        async def __call__(self):
            scratch.append(new())

    asyncio.run(devmem.scoped(Solver.make())())
    assert [buf.closed for buf in scratch] == [True, True]


def test_a_record_nested_100000_deep_closes():
    record = buf = new()
    for _ in range(100_000):
        record = Plain(record, None)
    record.close()
    assert buf.closed


def test_one_failure_does_not_stop_the_rest():
    class Broken(list):
        def __iter__(self):
            raise OSError("unreadable")

    first, last = new(), new()
    with pytest.raises(OSError, match="unreadable"):
        devmem.close(first, Broken(), last)
    assert first.closed and last.closed
