"""What earlier versions stored still opens."""

import json
import pickle

import devmem
from tests.support import ROOT, python

SAMPLES = ROOT / "tests/released"


def as_released(report):
    """The two samples are from two runs of one program, which differ only in what was untracked."""
    newer = ("untracked_bytes", "pinned_bytes", "library_bytes", "library_cached_bytes", "spilled_bytes")
    devices = {name: as_released(device) for name, device in report["devices"].items()}
    return {key: value for key, value in report.items() if key not in newer} | {"devices": devices}


def test_a_pickled_snapshot_loads_whole_and_gives_the_same_json():
    snapshot = pickle.loads((SAMPLES / "snapshot.pickle").read_bytes())
    assert type(snapshot) is devmem.Snapshot and snapshot.untracked_bytes == 73785344
    assert snapshot.spilled_bytes == (snapshot - snapshot).spilled_bytes == 0
    assert snapshot.sites == (devmem.Site("train.py", 2, "<listcomp>", "frame", 3 << 20, 3, 0),)
    report = json.loads((SAMPLES / "report-format-1.json").read_text())
    assert as_released(snapshot.to_dict()) == as_released(report)


def test_a_saved_report_is_shown_with_no_verdict_made_up(tmp_path):
    result = python(
        "-m", "devmem", "show", SAMPLES / "report-format-1.json", "--html", tmp_path / "page.html"
    )
    assert result.returncode == 0 and "no verdict" in result.stdout and "no leak" not in result.stdout
    assert "train.py:2 in <listcomp>: 3.0 MiB in 3 buffers  'frame'" in result.stdout
    assert "train.py:2" in (tmp_path / "page.html").read_text()


def test_a_report_from_before_the_peak_keeps_its_findings_and_lines(tmp_path):
    result = python(
        "-m", "devmem", "show", SAMPLES / "report-format-1-with-run.json", "--html", tmp_path / "page.html"
    )
    assert (
        result.stdout.startswith("devmem: train.py:4 in <module> kept growing")
        and "60 buffers left open" in result.stdout
    )
    assert (
        "Peak: 60.0 MiB." in result.stdout and "__main__.history[0]" in (tmp_path / "page.html").read_text()
    )


def test_a_snapshot_of_version_0_2_loads_whole():
    snapshot = pickle.loads((SAMPLES / "snapshot-0.2.pickle").read_bytes())
    assert type(snapshot) is devmem.Snapshot and (
        snapshot.live_bytes,
        snapshot.pinned_bytes,
        len(snapshot.sites),
    ) == (3 << 20, 256 << 10, 2)
