"""What reports and checks say of spilled buffers."""

import io
import json

import pytest

import devmem
from devmem._core.ledger import ledger
from tests.support import MiB, here, run


@pytest.fixture
def pool(backend):
    for account in ledger.accounts.values():
        account.thrashed.clear()
    with devmem.Pool(limit="4MiB", spill=True) as made:
        yield made


def line_of_report():
    devmem.report(file=(out := io.StringIO()))
    return out.getvalue()


def test_every_report_shows_spilled_bytes(pool):
    before = devmem.snapshot()
    history = [devmem.alloc(MiB) for _ in range(10)]
    now = devmem.snapshot()
    assert (now - before).spilled_bytes == now.to_dict()["spilled_bytes"] == 6 * MiB
    assert now.devices[history[0].context.device.id].spilled_bytes == 6 * MiB
    assert "6.0 MiB spilled" in str(now) and "6.0 MiB spilled" in now._repr_html_()
    assert "4.0 MiB in use" in (line := line_of_report()) and "6.0 MiB spilled" in line
    assert (
        "10.0 MiB in 10 buffers" in (text := devmem.why()) and "6.0 MiB of those buffers is spilled" in text
    )


def test_a_report_blames_no_line_for_what_only_moved(pool):
    buffer = devmem.alloc(MiB)
    line_of_report()
    pool.limit = 0
    assert "0 B in use (-1.0 MiB, to the host)" in line_of_report()
    pool.limit = MiB
    buffer.fill(0)
    assert "1.0 MiB in use (+1.0 MiB, back from the host)" in line_of_report()


def test_the_peak_counts_only_what_was_on_the_device(pool):
    first = [devmem.alloc(MiB) for _ in range(3)]
    devmem.alloc(4 * MiB).close()
    with devmem.peak() as top:
        second, line = devmem.alloc(2 * MiB), here()
        first[0].fill(0)
        second.close()
    assert top.nbytes == 3 * MiB == sum(site.live_bytes for site in top.sites)
    assert line in str(top.sites[0]) and top.sites[1].live_count == 1


def test_a_report_says_when_the_same_buffers_go_back_and_forth_and_not_for_two_passes(pool):
    history, line = [devmem.alloc(MiB) for _ in range(8)], here()
    for is_thrashing in (False, False, True):
        for buffer in history:
            buffer.fill(0)
        assert ("back and forth" in (text := line_of_report())) == is_thrashing
    assert line in text.partition("Buffers from")[2]
    assert "8.0 MiB came back" in text and "back and forth" in devmem.why()
    assert "back and forth" not in line_of_report()


def test_spilling_hides_no_leak(pool):
    kept = []
    with pytest.raises(devmem.LeakError, match=r"10\.0 MiB was not given back"), devmem.no_leaks():
        kept += [devmem.alloc(MiB) for _ in range(10)]
    with pytest.raises(devmem.LeakError, match="grew by 21"):
        for _ in devmem.watch(range(30), max_growth="20MiB"):
            kept.append(devmem.alloc(MiB))
    for _ in range(60):
        kept.append(devmem.alloc(MiB))
        text = line_of_report()
    assert f"{here(-2)} in test_spilling_hides_no_leak keeps growing: +1.0 MiB" in text
    assert "about 0 calls left" not in text and "untracked memory keeps" not in text


@pytest.mark.only("opencl")
def test_on_a_cpu_device_spilled_bytes_are_not_untracked(backend):
    # In a fresh process, as the meter is its resident memory, which earlier tests' free heap would blur.
    run(
        """
        import devmem
        with devmem.Pool(limit="4MiB", spill=True):
            history = [devmem.zeros(1 << 20, "u1") for _ in range(5)]
            before = devmem.snapshot()
            history += [devmem.zeros(1 << 20, "u1") for _ in range(100)]
            change = devmem.snapshot() - before
        assert change.spilled_bytes == 100 << 20 and abs(change.untracked_bytes) < 20 << 20, change
        """
    )


HISTORY = """
    import devmem
    with devmem.Pool(limit="4MiB", spill={spill}):
        history = [devmem.zeros(1 << 20, "u1") for _ in range(12)]
        {then}
"""


def test_devmem_run_tells_of_spilling_and_thrashing(backend, examine, tmp_path):
    code = HISTORY.format(spill=True, then="[each.fill(1) for each in history * 4]")
    status, lines, record = examine(code, ["--html", "page.html"])
    assert (status, record["findings"], record["allocations"], record["peak"]["bytes"]) == (
        0,
        [],
        12,
        4 * MiB,
    )
    assert sum(each["bytes"] for each in record["peak"]["stacks"]) == 4 * MiB
    for text in ("\n".join(lines), (tmp_path / "page.html").read_text()):
        assert "Up to 9.0 MiB was spilled from" in text and "24.0 MiB came back for the third time" in text
    assert json.loads((tmp_path / "out.json").read_text())["spilled_bytes"] == 0


@pytest.mark.parametrize(
    ("spill", "then", "words"),
    [
        (False, "", "use devmem.Pool(spill=True)"),
        (True, "arrays = [each.array for each in history]", "could not be spilled while an array or"),
        (True, "devmem.alloc(5 << 20)", "as devmem.map_batches() does"),
    ],
)
def test_the_out_of_memory_finding_points_to_what_would_help(backend, examine, spill, then, words):
    (finding,) = examine(HISTORY.format(spill=spill, then=then))[2]["findings"]
    assert words in finding["text"] and ("spill=True" in finding["text"]) != spill


def test_it_spills_under_the_limit_of_devmem_run_also_for_the_librarys_arrays(backend, examine):
    code = """
        import numpy as np, devmem
        from tests.rigs import RIGS
        with devmem.Pool(spill=True):
            history = [devmem.to_device(np.full(1 << 20, n, "u1")) for n in range(12)]
            array = RIGS[devmem.context().backend]().upload(np.zeros(3 << 20, "u1"))
            assert [each.array[:1].get()[0] for each in history] == list(range(12))
    """
    status, _, record = examine(code, ["--limit", "4MiB"])
    assert (status, record["findings"], record["peak_bytes"]) == (0, [], 4 * MiB)
