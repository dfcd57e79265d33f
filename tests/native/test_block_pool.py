"""The native block pool alone, with no device and no policy, against a model that tracks each 64 bytes."""

import itertools
from types import SimpleNamespace

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from devmem._native.allocation import Allocator, NativePool
from devmem._native.block_pool import FreeList, Segment
from devmem._native.counters import DeviceTotals, ProcessTotals
from devmem._native.sites import Origin, SiteFinder

CELL, SMALL, LIMIT = 64, 8 * 64, 400 * 64
PICK = st.integers(0, 1000)
NBYTES = st.integers(1, 24 * CELL) | st.sampled_from([CELL, 2 * CELL, SMALL])
LIVE = "live"
# Books are never freed. Thousands of finders, each with its large cache, would slow every later collection.
SITES = SiteFinder(lambda file: Origin.USER)


class NoFitError(MemoryError):
    pass


class BarePolicy:
    """Each free list stands for itself as a queue, and each request says what to do on a miss."""

    def find_free_list(self, pool, queue):
        return queue

    def refill(self, pool, allocation, error):
        if not self.on_miss(allocation):
            raise error

    def after_free(self, pool, free_list):
        pass


def bare_pool():
    source = SimpleNamespace(
        alignment=CELL, index=0, current_index=None, current_queue=None, capture_probe=None,
        is_observed=False, wrap=lambda allocation, keepalive: keepalive,
    )  # fmt: skip
    pool = NativePool(DeviceTotals(ProcessTotals(SITES)), source, BarePolicy())
    pool.small_size, pool.idle_ratio, pool.busy_ratio, pool.limit = SMALL, 2, 4, LIMIT
    return pool


class Machine(RuleBasedStateMachine):
    """A cell of the model is LIVE, or None if ready, or the list and the time of work that may be queued."""

    def __init__(self):
        super().__init__()
        self.pool, self.cells, self.live, self.marks = bare_pool(), {}, [], []
        self.lists = [FreeList(True), FreeList(True), FreeList(False), FreeList(False)]
        self.has_mixed_sizes = False  # Once it has, a bin may give such a block out again.
        self.clock = itertools.count()

    def span(self, allocation):
        return slice(allocation.offset // CELL, (allocation.offset + allocation.block_size) // CELL)

    def allocate(self, nbytes, own, on_miss, waited_for=(None, 0)):
        self.pool.policy.on_miss = on_miss
        try:
            keepalive = Allocator(self.pool, own, None, NoFitError)(nbytes)
        except NoFitError:
            return None
        allocation = keepalive.allocation
        assert allocation.offset % CELL == 0 and allocation.block_size == -(-nbytes // CELL) * CELL
        cells = self.cells.setdefault(allocation.segment, [None] * (allocation.segment.size // CELL))
        taken = cells[self.span(allocation)]
        assert len(taken) * CELL == allocation.block_size and LIVE not in taken
        for source, time in filter(None, taken):
            assert (source is own and own.reusable) or (source is waited_for[0] and time < waited_for[1])
        cells[self.span(allocation)] = [LIVE] * len(taken)
        self.live.append(keepalive)
        return allocation

    @rule(nbytes=NBYTES, queue=PICK, extra=st.integers(0, 60))
    def take_or_grow(self, nbytes, queue, extra):
        unit, before = -(-nbytes // CELL) * CELL, self.pool.reserved
        segment = Segment(None, unit + extra * CELL, unit)
        allocation = self.allocate(nbytes, self.lists[queue % 4], lambda a: self.pool.take_new(a, segment))
        if allocation is None:
            assert before + segment.size > LIMIT
        elif not self.has_mixed_sizes:
            assert (allocation.segment.unit < SMALL) == (unit < SMALL)
            assert unit < SMALL or allocation.segment.unit <= 4 * unit

    @rule(nbytes=NBYTES, queue=PICK)
    def take_anywhere(self, nbytes, queue):
        self.has_mixed_sizes = True
        self.allocate(nbytes, self.lists[queue % 4], self.pool.take_anywhere)

    @precondition(lambda self: self.marks)
    @rule(nbytes=NBYTES, queue=PICK, index=PICK)
    def take_behind_a_mark(self, nbytes, queue, index):
        source, stamp, time = self.marks[index % len(self.marks)]
        own = self.lists[queue % 4]
        self.allocate(nbytes, own, lambda a: self.pool.take_behind(a, source, stamp), (source, time))

    @precondition(lambda self: self.live)
    @rule(index=PICK)
    def free(self, index):
        allocation = self.live[index % len(self.live)].allocation
        cells, span = self.cells[allocation.segment], self.span(allocation)
        cells[span] = [(allocation.free_list, next(self.clock))] * (span.stop - span.start)
        del self.live[index % len(self.live)]

    @rule(queue=PICK, flush=st.booleans())
    def mark(self, queue, flush):
        source = self.lists[queue % 4]
        if flush:
            self.pool.flush(source)
        self.marks.append((source, source.stamp, next(self.clock)))

    @precondition(lambda self: self.marks)
    @rule(index=PICK)
    def pass_a_mark(self, index):
        source, stamp, time = self.marks.pop(index % len(self.marks))
        self.pool.advance(source, stamp)
        for cells in self.cells.values():
            for position, cell in enumerate(cells):
                if cell not in (None, LIVE) and cell[0] is source and cell[1] < time:
                    cells[position] = None

    def finish_all_work(self):
        # A ready block may merge into another queue's list, so each list can need a second turn.
        for queue in [*range(4)] * 2:
            self.mark(queue, True)
            self.pass_a_mark(-1)
        assert not self.pool.reusable_free_lists() and not self.pool.pending_free_lists()

    @rule(nbytes=st.integers(1, SMALL - CELL))
    def with_no_work_left_the_best_fit_is_the_smallest_gap(self, nbytes):
        self.finish_all_work()
        gaps = {}
        for segment, cells in self.cells.items():
            for is_live, run in itertools.groupby(enumerate(cells), lambda pair: pair[1] == LIVE):
                positions = [position for position, _ in run]
                if not is_live and segment.unit < SMALL and len(positions) * CELL >= nbytes:
                    gaps[segment, positions[0] * CELL] = len(positions)
        allocation = self.allocate(nbytes, self.lists[0], lambda a: False)
        if allocation is None:
            assert not gaps
        else:
            assert gaps[allocation.segment, allocation.offset] == min(gaps.values())

    @precondition(lambda self: self.cells)
    @rule(index=PICK)
    def remove_a_segment(self, index):
        segment, waits_for = list(self.cells)[index % len(self.cells)], []
        assert self.pool.remove_segment(segment, waits_for) == (LIVE not in self.cells[segment])
        if LIVE not in self.cells[segment]:
            assert {cell[0] for cell in self.cells.pop(segment) if cell} <= set(waits_for)
            assert not self.pool.remove_segment(segment, [])

    @invariant()
    def the_figures_agree_with_the_model(self):
        pool = self.pool
        assert pool.reserved == pool.totals.reserved == sum(each.size for each in self.cells) <= LIMIT
        assert pool.in_use == CELL * sum(cells.count(LIVE) for cells in self.cells.values())
        assert pool.totals.in_use == sum(each.allocation.nbytes for each in self.live)
        assert pool.allocations() == [each.allocation for each in self.live]
        idle = [segment for segment, cells in self.cells.items() if LIVE not in cells]
        assert pool.idle_segments() == sorted(idle, key=lambda segment: segment.size)
        for segment in pool.idle_segments(quiet_for=self.lists[0]):
            assert {cell[0] for cell in self.cells[segment] if cell} <= {self.lists[0]}

    def teardown(self):
        """Everything merges again: the largest segment can be taken whole."""
        while self.live:
            self.free(0)
        self.finish_all_work()
        if self.cells:
            assert self.allocate(
                max(each.size for each in self.cells), self.lists[0], self.pool.take_anywhere
            )
            self.free(0)
        while self.cells:
            self.remove_a_segment(0)
        assert self.pool.reserved == 0


def test_random_use_of_the_block_pool_matches_the_model(soak):
    options = settings(
        max_examples=3000 if soak else 150,
        stateful_step_count=100,
        deadline=None,
        derandomize=not soak,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(Machine, settings=options)
