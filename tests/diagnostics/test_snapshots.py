"""Snapshots and reports say which line holds what."""

import dataclasses
import gc
import io
import json
import pickle
import re
import weakref

import pytest

import devmem
from tests.support import KiB, MiB, here, python, run

pytestmark = pytest.mark.usefixtures("backend")


def test_sites_name_the_calling_line_largest_first():
    with devmem.scope():
        small = [devmem.alloc(100, label="small") for _ in range(3)]
        large, line = devmem.context().pool.zeros(1000, "u1"), here()
        first, second = devmem.snapshot().sites
        assert f"{first.file}:{first.line}".endswith(line) and first.function.startswith("test_sites")
        assert (first.label, first.live_bytes, first.live_count) == (None, large.nbytes, 1)
        assert (second.label, second.live_bytes, second.live_count) == ("small", 300, len(small))


def test_a_snapshot_is_immutable_picklable_and_subtractable():
    with devmem.alloc(10):
        before = devmem.snapshot()
        with devmem.alloc(MiB, label="new"):
            after = devmem.snapshot()
    assert pickle.loads(pickle.dumps(after)) == after
    with pytest.raises(dataclasses.FrozenInstanceError):
        after.live_bytes = 0
    with pytest.raises(TypeError):
        after.devices["x"] = after
    change = after - before
    assert [(site.label, site.live_bytes) for site in change.sites] == [("new", MiB)]
    assert change.live_bytes == change.devices[devmem.context().device.id].live_bytes == MiB
    assert (before - after).live_count == -1 and after.peak_bytes >= MiB + 10
    stored = json.loads(json.dumps(after.to_dict()))
    assert (stored["format"], stored["live_bytes"], stored["sites"][0]["label"]) == (1, MiB + 10, "new")


def test_labels_stay_text_in_html_and_on_one_line_in_reports():
    label, out = "<script>alert(1)</script>\n\x1b[2J", io.StringIO()
    with devmem.alloc(1, label=label):
        now = devmem.report(label, file=out)
    assert "<script>" not in now._repr_html_() and "&lt;script&gt;" in now._repr_html_()
    assert out.getvalue().count("\n") == 1 and "\x1b" not in out.getvalue() + str(now)


def test_distinct_labels_are_bounded_and_lose_no_bytes():
    with devmem.scope():
        buffers = [devmem.alloc(8, label=f"step {n}") for n in range(1000)]
        sites = devmem.snapshot().sites
        assert len(sites) <= 33 and sum(site.live_bytes for site in sites) == 8 * len(buffers)


def test_the_ledger_keeps_no_frame_alive():
    class Local:
        pass

    def allocate():
        local = Local()
        return devmem.alloc(1), weakref.ref(local)

    with devmem.debug():
        buf, local = allocate()
    gc.collect()
    assert local() is None
    buf.close()


def test_report_names_a_steady_leak_by_the_40th_call():
    out, kept = io.StringIO(), []
    with devmem.Pool(limit="100MiB"):
        for step in range(40):
            with devmem.alloc((step * 7919 % 13 + 1) * KiB):
                kept.append(devmem.alloc(MiB))
                line = here(-1)
                devmem.report(file=out)
    *quiet, last = out.getvalue().splitlines()
    assert "growing" not in "".join(quiet[:31]) and re.search(rf"from \S*{line}\)", last)
    assert line in last and "+1.0 MiB per call" in last and "about 59 calls left" in last
    assert last.count("growing") == 1


@pytest.mark.only("opencl")
def test_the_calls_left_obey_the_limit_of_devmem_run(tmp_path):
    (tmp_path / "job.py").write_text(
        "import devmem\nkept = []\nfor _ in range(50):\n"
        "    kept.append(devmem.alloc(1 << 20)); devmem.report()"
    )
    result = python("-m", "devmem", "run", "--limit", "80MiB", "job.py", cwd=tmp_path)
    assert "50.0 MiB held, about 30 calls left" in result.stderr


def test_an_interval_thins_the_lines(capsys):
    devmem.report()
    for _ in range(5):
        assert isinstance(devmem.report(interval=60), devmem.Snapshot)
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_a_snapshot_does_not_wait_for_a_library_that_is_half_imported(backend):
    library = "cupy" if backend == "cuda" else "pyopencl"
    run(
        f"""
        import sys, threading, devmem
        library = {library!r}
        is_half_way, may_go_on = threading.Event(), threading.Event()

        def pause(event, arguments):
            if event == "import" and arguments[0].startswith(library + ".") and not is_half_way.is_set():
                is_half_way.set()
                may_go_on.wait()

        devmem.snapshot()
        sys.addaudithook(pause)
        importer = threading.Thread(target=__import__, args=[library])
        importer.start()
        assert is_half_way.wait(20) and devmem.snapshot().library_bytes == 0
        may_go_on.set()
        importer.join()
    """,
        timeout=60,
    )
