"""Random programs, checked after every step against NumPy and the driver."""

import gc
import itertools
import warnings

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import devmem
from tests import standin
from tests.support import KiB, MiB

SIZES = st.sampled_from([0, 1, 100, 512, 4 * KiB, 100 * KiB, 256 * KiB, 300 * KiB, MiB]) | st.integers(0, MiB)
PICK = st.integers(0, 1000)
has_buffers = precondition(lambda self: self.open)


class Entry:
    """What the model knows of one allocation."""

    def __init__(self, buffer, values, scope, pool):
        self.buffer, self.values, self.scope, self.pool = buffer, values, scope, pool
        self.queue = buffer.queue
        self.handle = None
        self.retained = False
        self.views = []  # Each with the index of its first byte.

    @property
    def is_spilled(self):
        return self.buffer is not None and self.buffer._allocation.host_copy is not None


class Pinned:
    def __init__(self, host, byte, scope):
        self.host, self.array, self.byte, self.scope = host, host.array, byte, scope
        self.array[:] = byte


class Resource:
    def __init__(self, scope):
        self.scope, self.closes = scope, 0

    def close(self):
        self.closes += 1


class Box(devmem.Record):
    def __init__(self, content):
        self.content = content


class Machine(RuleBasedStateMachine):
    def __init__(self, rig):
        super().__init__()
        self.rig, self.entries, self.scopes, self.arrays = rig, [], [], []
        self.pinned, self.resources, self.downloads = [], [], []
        self.bytes = itertools.cycle(range(1, 250))
        self.baseline = rig.driver_bytes()
        self.reopen()

    def reopen(self):
        self.queues = [None, self.rig.queue(), self.rig.queue(), self.rig.queue(unordered=True)]
        self.pools = [devmem.context().pool, devmem.Pool(limit="1.5MiB", spill=True)]

    @property
    def open(self):
        return [entry for entry in self.entries if entry.buffer is not None]

    def pick(self, index):
        return self.open[index % len(self.open)]

    def ended(self, entries, *, closed=True):
        for entry in entries:
            assert not closed or entry.buffer is None or entry.buffer.closed
            assert not closed or all(view.closed for view, _ in entry.views)
            entry.buffer, entry.retained, entry.views = None, closed, []
        self.entries = [
            entry for entry in self.entries if entry.buffer is not None or entry.handle is not None
        ]

    def can_use(self, entry):
        """Only the program's handles may keep a spilled buffer from coming back."""
        if not entry.is_spilled or all(e.handle is None or e.pool is not entry.pool for e in self.entries):
            return True
        try:
            return entry.buffer.data is not None
        except devmem.OutOfMemoryError:
            return False

    @rule(size=SIZES, queue=PICK, pool=PICK)
    def allocate(self, size, queue, pool):
        pool, values = self.pools[pool % len(self.pools)], np.full(size, next(self.bytes), np.uint8)
        try:
            buffer = pool.to_device(values, queue=self.queues[queue % 4])
        except devmem.OutOfMemoryError:
            assert pool.limit <= 4 * MiB
        else:
            self.entries.append(Entry(buffer, values, self.scopes[-1] if self.scopes else None, pool))

    @has_buffers
    @rule(index=PICK, start=st.floats(0, 1), queue=PICK)
    def write(self, index, start, queue):
        entry, byte = self.pick(index), next(self.bytes)
        start, queue = int(start * entry.values.size), self.queues[queue % 3]
        if not self.can_use(entry):
            return
        if queue is None or not start:
            entry.values[start:] = byte
            entry.buffer.set(entry.values[start:], start=start)
        else:
            entry.values[:start] = byte
            entry.buffer.used_on(queue)
            self.rig.write(queue, entry.buffer.data, byte, start)

    @has_buffers
    @rule(index=PICK, queue=PICK)
    def close_with_a_late_write(self, index, queue):
        """Whoever gets this memory next must not see the write, which starts only after they have it."""
        entry, queue = self.pick(index), self.queues[1 + queue % 2]
        if entry.values.size and entry.handle is None and entry.pool is self.pools[0]:
            entry.buffer.used_on(queue)
            release = self.rig.write_late(queue, entry.buffer.data, 255, entry.values.size)
            entry.buffer.close()
            self.ended([entry])
            buffer = self.pools[0].alloc(entry.values.size, queue=entry.queue)
            values = np.full(buffer.size, next(self.bytes), np.uint8)
            buffer.fill(values[0])
            release()
            self.rig.finish(queue)
            self.entries.append(Entry(buffer, values, self.scopes[-1] if self.scopes else None, entry.pool))

    @has_buffers
    @rule(index=PICK, start=st.floats(0, 1), length=st.floats(0, 1), source=st.floats(0, 1))
    def move_bytes_between_views(self, index, start, length, source):
        entry = self.pick(index)
        if not self.can_use(entry):
            return
        count = int(length * entry.values.size)
        start, source = [int(share * (entry.values.size - count)) for share in (start, source)]
        view = entry.buffer[start : start + count]
        view[: count // 2].fill(byte := next(self.bytes))
        entry.values[start : start + count // 2] = byte
        view.copy_from(entry.buffer[source : source + count])
        entry.values[start : start + count] = entry.values[source : source + count].copy()
        entry.views = [*entry.views[-1:], (view, start)]

    @rule(size=SIZES)
    def pin(self, size):
        self.pinned.append(
            Pinned(devmem.pinned(size), next(self.bytes), self.scopes[-1] if self.scopes else None)
        )

    @precondition(lambda self: self.pinned)
    @rule(index=PICK, keep_array=st.booleans())
    def unpin(self, index, keep_array):
        self.pinned[index % len(self.pinned)].host.close()
        if not keep_array:
            del self.pinned[index % len(self.pinned)]

    @has_buffers
    @rule(index=PICK, queue=PICK, upload=st.booleans(), is_pinned=st.booleans())
    def start_a_transfer(self, index, queue, upload, is_pinned):
        """The next step, or the checks after this one, may meet it in flight."""
        entry, queue = self.pick(index), self.queues[queue % 4]
        if not self.can_use(entry):
            return
        with devmem.pinned(entry.values.size) as pinned:
            host = pinned.array if is_pinned else np.empty_like(entry.values)
        if upload:
            host[:] = entry.values[:] = next(self.bytes)
            entry.buffer.set_async(host, queue=queue)
        else:
            self.downloads.append((entry.buffer.get_async(out=host, queue=queue), entry.values.copy()))
            entry.buffer.fill(byte := next(self.bytes))
            entry.values[:] = byte

    @has_buffers
    @rule(index=PICK)
    def close_both_ends_of_a_held_download(self, index):
        entry, copier = self.pick(index), self.rig.queue()
        if entry.values.size and entry.handle is None and entry.pool is self.pools[0]:
            with self.rig.current(copier), devmem.pinned(entry.values.size) as host:
                blocker = self.pools[0].alloc(1, queue=copier)
                release = self.rig.write_late(copier, blocker.data, 0, 1)
                self.downloads.append((entry.buffer.get_async(out=host, queue=copier), entry.values))
                devmem.close(entry.buffer, blocker)
            self.ended([entry])
            self.pin(entry.values.size)
            buffer = self.pools[0].alloc(entry.values.size, queue=entry.queue)
            buffer.fill(byte := next(self.bytes))
            release()
            self.downloads[-1][0].wait()
            scope = self.scopes[-1] if self.scopes else None
            self.entries.append(Entry(buffer, np.full(buffer.size, byte, np.uint8), scope, entry.pool))

    @precondition(lambda self: self.scopes)
    @rule(index=PICK)
    def use(self, index):
        scope = self.scopes[index % len(self.scopes)]
        self.resources.append(scope.use(Resource(scope)))

    @has_buffers
    @rule(index=PICK)
    def take_a_handle(self, index):
        entry = self.pick(index)
        if entry.values.size and self.can_use(entry):
            entry.buffer.get()
            entry.handle = entry.buffer.data
            if not self.rig.arrays_retain:
                self.arrays.append((entry.buffer.array[:1], entry))

    @rule(index=PICK)
    def drop_a_handle(self, index):
        if holding := [entry for entry in self.entries if entry.handle is not None]:
            entry = holding[index % len(holding)]
            entry.handle, self.arrays = None, [pair for pair in self.arrays if pair[1] is not entry]
            self.ended([])

    @has_buffers
    @rule(index=PICK, how=st.sampled_from(["close", "record", "drop", "cycle"]))
    def let_go(self, index, how):
        entry = self.pick(index)
        if how in ("drop", "cycle"):
            entry.views = []
        if how == "close":
            entry.buffer.close()
        elif how == "record":
            Box({"nested": [entry.buffer]}).close()
        elif how == "cycle":
            box = Box([entry.buffer])
            box.content.append(box)
            del box
        self.ended([entry], closed=how in ("close", "record"))
        gc.collect()

    @rule()
    def enter_scope(self):
        self.scopes.append(devmem.scope().__enter__())

    @precondition(lambda self: self.scopes)
    @rule(index=PICK, keep=PICK)
    def exit_scope(self, index, keep):
        index %= len(self.scopes)
        scope = self.scopes.pop(index)
        owned = [entry for entry in self.open if entry.scope is scope]
        for entry in owned[: keep % 2]:
            scope.keep(entry.buffer)
            entry.scope = self.scopes[index - 1] if index else None
        for resource in [each for each in self.resources if each.scope is scope][: keep % 3]:
            scope.keep([resource])
            resource.scope = self.scopes[index - 1] if index else None
        scope.__exit__(None, None, None)
        assert all(each.host.closed for each in self.pinned if each.scope is scope)
        self.ended(owned[keep % 2 :])

    @rule(limit=st.sampled_from([None, MiB, 4 * MiB]), spill=st.booleans())
    def new_pool(self, limit, spill):
        self.pools.append(devmem.Pool(limit=limit, spill=spill))

    @rule()
    def spill_all_that_can_move(self):
        for pool in self.pools[1:]:
            limit, pool.limit = pool.limit, 0
            pool.limit = limit

    @precondition(lambda self: len(self.pools) > 1)
    @rule()
    def close_pool(self):
        pool = self.pools.pop()
        pool.close()
        self.ended([entry for entry in self.entries if entry.pool is pool])

    @rule()
    def trim(self):
        devmem.trim()
        assert self.entries or devmem.snapshot().reserved_bytes == 0

    @rule()
    def release_all(self):
        devmem.release_all()
        self.ended(self.entries)
        self.reopen()

    @invariant()
    def each_reads_back_its_own_bytes_and_none_overlap(self):
        spans = []
        for entry in self.entries:
            if entry.is_spilled:
                assert entry.handle is None and np.array_equal(entry.buffer.get(), entry.values)
            elif size := entry.values.size:
                handle = entry.handle if entry.buffer is None else entry.buffer.data
                if entry.buffer is None:
                    for queue in self.queues[1:3]:
                        self.rig.finish(queue)
                back = (
                    self.rig.read(entry.queue, handle, size) if entry.buffer is None else entry.buffer.get()
                )
                assert np.array_equal(back, entry.values)
                spans.append((*self.rig.place(handle), size))
        for (parent, start, size), (other, following, _) in itertools.pairwise(sorted(spans)):
            assert parent != other or start + size <= following

    @invariant()
    def hosts_and_views_hold_their_own_bytes(self):
        while self.downloads:
            transfer, values = self.downloads.pop()
            assert np.array_equal(transfer.wait(), values)
        assert all((each.array == each.byte).all() for each in self.pinned)
        for entry in self.entries:
            for view, start in entry.views:
                assert np.array_equal(view.get(), entry.values[start : start + view.size])

    @invariant()
    def a_resource_is_disposed_of_once_when_its_scope_ends(self):
        for each in self.resources:
            assert each.closes == (each.scope is not None and each.scope not in self.scopes)

    @invariant()
    def views_follow_their_buffers(self):
        for view, entry in self.arrays:
            try:
                assert view.get() == entry.values[0]
            except devmem.ReleasedError:
                assert entry.retained

    @invariant()
    def the_books_agree_with_the_model_and_the_driver(self):
        now = devmem.snapshot()
        live = sum(entry.values.size for entry in self.entries if not entry.retained)
        assert now.spilled_bytes == sum(entry.values.size for entry in self.entries if entry.is_spilled)
        assert now.live_bytes + now.spilled_bytes == live
        assert all(pool._inner.reserved <= pool.limit + pool._inner.allowance for pool in self.pools)
        assert now.retained_bytes == sum(entry.values.size for entry in self.entries if entry.retained)
        assert now.cached_bytes >= 0 and now.pinned_bytes >= sum(each.array.size for each in self.pinned)
        if self.rig.name == "cuda" and standin.loaded():
            assert now.reserved_bytes == self.rig.driver_bytes() - self.baseline

    def teardown(self):
        for scope in self.scopes:
            scope.__exit__(None, None, None)
        self.rig.close()
        self.entries = self.arrays = self.queues = self.pinned = self.downloads = None
        devmem.release_all()
        assert devmem.snapshot().reserved_bytes == devmem.snapshot().pinned_bytes == 0


@pytest.mark.timeout(3000)
def test_random_programs_keep_the_four_promises(rig, soak):
    options = settings(
        max_examples=100,
        stateful_step_count=60,
        deadline=None,
        derandomize=not soak,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    with warnings.catch_warnings(action="ignore", category=ResourceWarning):
        # In rounds, as each collection walks every example that Hypothesis has kept.
        for _ in range(25 if soak else 1):
            run_state_machine_as_test(lambda: Machine(rig), settings=options)
