import threading
import warnings

import pytest

import devmem
from tests.support import KiB, MiB, here

pytestmark = pytest.mark.usefixtures("backend")


def test_watch_yields_the_items_and_is_quiet_on_a_healthy_loop():
    cache, seen = {}, []
    with devmem.scope(), warnings.catch_warnings(action="error"):
        for step in devmem.watch(range(300), max_growth="1MiB"):
            cache[step % 20] = devmem.alloc(KiB)
            seen.append(step)
    assert seen == list(range(300))


def test_watch_warns_once_of_a_small_leak_beside_a_noisy_line():
    kept = []
    with devmem.scope(), pytest.warns(devmem.LeakWarning) as caught:
        for step in devmem.watch(range(200)):
            noisy = devmem.alloc((step * 7919 % 31 + 1) * 100 * KiB)
            kept.append(devmem.alloc(8, label=f"step {step}"))
            line = here(-1)
    assert noisy.closed and len(caught) == 1 and caught[0].filename == __file__
    assert line in str(caught[0].message) and "+8 B per iteration" in str(caught[0].message)


def test_watch_raises_once_growth_after_the_first_iteration_passes_the_bound():
    kept = []
    with devmem.scope(), pytest.raises(devmem.LeakError, match=rf"(?s)grew by 3.0 MiB.*{here(2)}"):
        for step in devmem.watch(range(99), max_growth=2 * MiB):
            kept.append(devmem.alloc(MiB if step else 50 * MiB))
    assert len(kept) == 4


def test_watch_checks_its_arguments_at_once():
    with pytest.raises(devmem.InvalidSizeError, match="max_growth"):
        devmem.watch([], max_growth="a lot")
    with pytest.raises(TypeError):
        devmem.watch(100)


def test_no_leaks_ignores_older_memory_and_arrays_in_cycles():
    older, dropped = devmem.alloc(1), [devmem.alloc(1)]
    with devmem.no_leaks(), devmem.scope(), pytest.warns(ResourceWarning):
        dropped.clear()
        cycle = [devmem.alloc(5).array]
        cycle.append(cycle)
        del cycle
    assert not older.closed
    older.close()


def test_no_leaks_is_not_fooled_by_an_equal_free_or_another_thread():
    older, kept = devmem.alloc(KiB), []
    with pytest.raises(devmem.LeakError, match=rf"(?s){here(2)}.*held by kept\[0\]"), devmem.no_leaks():
        older.close()
        thread = threading.Thread(target=lambda: kept.append(devmem.alloc(KiB)))
        thread.start()
        thread.join()
    devmem.close(kept)


def test_no_leaks_counts_retained_and_finalized_memory():
    with pytest.raises(devmem.LeakError, match="held by handle"), devmem.no_leaks(), devmem.alloc(1) as buf:
        handle = buf.data
    del handle
    with pytest.raises(devmem.LeakError, match="finalizer"), devmem.no_leaks(), pytest.warns(ResourceWarning):
        devmem.alloc(1)


def test_no_leaks_lets_the_blocks_own_error_through():
    with devmem.scope(), pytest.raises(KeyError), devmem.no_leaks():
        raise KeyError(devmem.alloc(1))
