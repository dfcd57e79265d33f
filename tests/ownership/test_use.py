"""A scope or a record owns any resource, and what is returned arrives open."""

import asyncio
import functools
import gc
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import numpy as np
import pytest

import devmem
from tests.support import MiB, held

pytestmark = pytest.mark.usefixtures("backend")


class Plan:
    def __init__(self, log, name="plan", error=None):
        self.log, self.name, self.error = log, name, error

    def close(self):
        self.log.append(self.name)
        if self.error:
            raise self.error
        return True  # Which must not swallow an error.


@contextmanager
def managed(log, value):
    try:
        yield value
    finally:
        log.append("exit")


@pytest.mark.parametrize("methods", [("close", "release", "free"), ("release", "free"), ("free",)])
def test_the_first_of_close_release_and_free_is_called_once(methods):
    log = []
    thing = type("Thing", (), {name: lambda self, name=name: log.append(name) for name in methods})()
    with devmem.scope() as scope:
        assert devmem.use(thing) is thing and scope.use(thing) is thing and not log
    assert log == [methods[0]]


def test_objects_and_buffers_go_together_newest_first():
    seen = []

    class Watcher:
        def close(self):
            seen.append((first.closed, second.closed))

    with devmem.scope():
        devmem.use(Watcher())
        first = devmem.alloc(1)
        assert devmem.use(managed(seen, "value")) == "value"
        devmem.use(Watcher())
        second = devmem.pinned(1)
        devmem.use(Watcher())
    assert seen == [(False, False), (False, True), "exit", (True, True)]


def test_errors_behave_as_in_an_exit_stack():
    log = []
    with pytest.raises(OSError, match="older") as caught, devmem.scope():
        buf = devmem.alloc(1)
        devmem.use(Plan(log, "older", OSError("older")))
        devmem.use(Plan(log, "fine"))
        devmem.use(Plan(log, "newer", ValueError("newer")))
        raise KeyError("body")
    assert log == ["newer", "fine", "older"] and buf.closed
    assert [type(caught.value.__context__), type(caught.value.__context__.__context__)] == [
        ValueError,
        KeyError,
    ]

    @devmem.scoped
    def swallowing():
        devmem.use(suppress(KeyError))
        raise KeyError

    assert swallowing() is None


def test_what_cannot_be_used_is_refused_and_nothing_is_lost(rig):
    class Awaited:
        async def close(self): ...

    log = []
    with pytest.raises(RuntimeError, match="needs a scope"):
        devmem.use(managed(log, 1))
    with pytest.raises(RuntimeError, match="inside the scope"):
        devmem.scope().use(Plan(log))
    with devmem.scope():
        devmem.use(Plan(log))
        for thing in (3, None, np.ones(1), Plan, Awaited()):
            with pytest.raises(TypeError, match="cannot dispose of"):
                devmem.use(thing)
        for array in (devmem.alloc(4).array, rig.upload(np.ones(2))):
            with pytest.raises(TypeError, match="goes with its last reference"):
                devmem.use(array)
    assert log == ["plan"]


def test_keep_hands_used_objects_outward_and_release_all_leaves_them():
    log = []
    with devmem.scope():
        with devmem.scope() as inner:
            inner.keep({"a": [devmem.use(Plan(log, "kept"))], "b": devmem.use(managed(log, [1]))})
            devmem.use(Plan(log, "inner"))
        devmem.release_all()
        assert log == ["inner"]
    assert log == ["inner", "exit", "kept"]


def test_a_value_kept_with_no_outer_scope_stays_entered_until_it_is_used_again():
    log = []

    @contextmanager
    def workspace():
        with devmem.zeros(4, np.int32), managed(log, None):
            yield Plan(log, "value")

    value = devmem.scoped(lambda: devmem.use(workspace()))()
    gc.collect()
    assert not log and held() == (16, 0)
    with devmem.scope():
        assert devmem.use(value) is value
    assert log == ["exit"] and held() == (0, 0)


def test_a_used_buffer_can_still_be_kept_or_detached():
    buffers = [devmem.alloc(1) for _ in range(3)]
    with devmem.scope() as scope:
        _, kept, detached = map(devmem.use, buffers)
        scope.keep(kept), detached.detach()
    assert [each.closed for each in buffers] == [True, False, False]
    devmem.close(buffers)


@pytest.mark.parametrize("nested", [False, True])
def test_a_used_pool_is_current_in_its_scope_and_not_in_the_caller_that_keeps_it(nested):
    @devmem.scoped
    def make():
        pool = devmem.use(devmem.Pool(limit="1MiB"))
        with pytest.raises(devmem.OutOfMemoryError):
            devmem.alloc(2 * MiB)
        return pool, devmem.alloc(8)

    with devmem.scope():
        pool, buf = devmem.scoped(make)() if nested else make()
        devmem.alloc(2 * MiB).close()
        assert not pool.closed and not buf.closed
    assert pool.closed and buf.closed
    pool, buf = make()
    devmem.close(pool)
    devmem.alloc(2 * MiB).close()
    assert buf.closed


class Plain:
    def __init__(self, buf):
        self.buf = buf

    def read(self):
        return self.buf


class Slotted:
    __slots__ = ("buf",)

    def __init__(self, buf):
        self.buf = buf

    def __getattr__(self, name):
        raise AssertionError("keep() must run no code of the value's")


@pytest.mark.parametrize(
    "wrap",
    [
        Plain,
        Slotted,
        lambda buf: Plain({"deep": [Slotted(buf)]}),
        lambda buf: Plain(buf).read,
        lambda buf: lambda: buf,
        lambda buf: functools.partial(print, buf),
        lambda buf: Plain(buf.array),
        lambda buf: Plain(buf[1:]),
        lambda buf: Plain(buf.data),
    ],
    ids=["object", "slots", "nested", "method", "closure", "partial", "array", "view", "handle"],
)
def test_a_returned_object_arrives_with_its_buffers_open(wrap):
    made = []

    @devmem.scoped
    def make():
        made.extend([devmem.zeros(4, np.int32), devmem.alloc(1)])
        return wrap(made[0])

    with devmem.scope():
        make()
        assert [each.closed for each in made] == [False, True]
    assert made[0].closed


def test_a_scoped_constructor_keeps_what_self_holds():
    log, scratch = [], []

    class Solver:
        @devmem.scoped
        def __init__(self):
            scratch.append(devmem.alloc(1))
            self.state, self.plan = devmem.alloc(2), devmem.use(Plan(log))

    @dataclass
    class Field:
        state: object = None

        @devmem.scoped
        def __post_init__(self):
            self.state = devmem.alloc(4)

    with devmem.scope():
        made = Solver(), Field()
        assert scratch[0].closed and held() == (6, 0) and not log
    assert log == ["plan"] and made[0].state.closed and made[1].state.closed


def test_each_task_uses_its_own_scope():
    log = []

    @devmem.scoped
    async def task(name, turns):
        devmem.use(Plan(log, name))
        for _ in range(turns):
            await asyncio.sleep(0)

    async def main():
        await asyncio.gather(task("slow", 3), task("quick", 1))

    asyncio.run(main())
    assert log == ["quick", "slow"]


class OnlyExits:
    def __init__(self, log):
        self.log = log

    def __exit__(self, *exception):
        self.log.append("exited")


@dataclass
class Stage(devmem.Record):
    pool: devmem.Owned[devmem.Pool | None] = None
    plans: "devmem.Owned[dict[str, list[Plan]]]" = field(default_factory=dict)
    other: devmem.Owned[object] = None
    unmarked: object = None
    buf: object = None


def test_a_record_disposes_of_its_owned_fields_once_and_of_no_others():
    log = []
    stage = Stage(
        devmem.Pool(), {"x": [Plan(log, "a"), Plan(log, "b")]}, OnlyExits(log), Plan(log, "unmarked")
    )
    inside = stage.pool.alloc(MiB)
    with Stage(unmarked=[stage, spared := devmem.Pool()]):
        pass
    stage.close()
    assert log == ["exited", "b", "a"] and stage.pool.closed and inside.closed and not spared.closed


def test_a_users_own_class_called_owned_is_no_mark():
    log = []

    class Owned(Plan): ...

    @dataclass
    class Old(devmem.Record):
        direct: Owned
        quoted: "Owned"

    Old(Owned(log), Owned(log)).close()
    assert not log


def test_a_failing_or_impossible_disposal_does_not_stop_the_rest():
    log = []
    for bad, error in [(Plan([], error=OSError("stuck")), OSError), (object(), TypeError)]:
        stage = Stage(devmem.Pool(), {"x": [Plan(log)]}, bad, buf=devmem.alloc(1))
        with pytest.raises(error):
            stage.close()
        assert stage.pool.closed and stage.buf.closed
    assert log == ["plan", "plan"]


@pytest.mark.parametrize("record_first", [False, True])
def test_an_object_that_a_scope_and_a_record_both_own_is_disposed_of_once(record_first):
    log = []
    make = devmem.scoped(
        lambda: Stage(plans={"x": devmem.use(Plan(log))}, other=devmem.use(managed(log, Plan(log))))
    )
    with devmem.scope():
        stage = make()
        if record_first:
            stage.close()
    stage.close()
    assert sorted(log) == ["exit", "plan"]


@pytest.mark.only("opencl")
def test_an_opencl_image_is_released_once(rig):
    cl = rig.cl
    with devmem.scope():
        image = devmem.use(cl.image_from_array(devmem.context().handle, np.zeros((4, 4), np.float32)))
        probe = cl.Image.from_int_ptr(image.int_ptr)
        stage = Stage(other=image)
        assert probe.reference_count == 2
    stage.close()
    assert probe.reference_count == 1
