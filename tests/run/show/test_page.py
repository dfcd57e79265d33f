"""The HTML report, in a real browser."""

import os
import re
import shutil
import subprocess

import pytest

from devmem._run.timeline import Point, Timeline
from tests.support import python

SCRIPT = """
import devmem
small = devmem.alloc(900, label="</b><script>document.title = 'hacked'</script>")
def make(): return devmem.alloc(2**20)  # <img src=x onerror="document.title = 'hacked'">
large = make()
middle = devmem.alloc(5000)
"""
CLICK_TWICE = """<script>
const second = document.querySelectorAll("th")[1];
const keys = () => [...body.rows].map(r => r.cells[1].dataset.key);
document.body.dataset.orders = [0, 1].map(() => (second.click(), keys().join(" "))).join("/");
const percent = box => Math.round(parseFloat(box.style.width));
const widths = () => boxes.filter(box => !box.hidden).map(percent).join(" ");
document.body.dataset.zooms = [boxes.at(-1), boxes[0]].map(box => (box.click(), widths())).join("/");
</script>"""


@pytest.mark.only("opencl")
def test_the_page_is_self_contained_escaped_sortable_and_zoomable(backend, tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    assert python("-m", "devmem", "run", "--html", "page.html", "job.py", cwd=tmp_path).returncode == 0
    page = tmp_path / "page.html"
    text = page.read_text("utf-8")
    assert not re.search(r"https?:|<link|<img|<script [^>]*src", text) and "__main__.large" in text
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if browser is None and not os.environ.get("CI"):
        pytest.skip("the rest needs Chromium")
    page.write_text(text + CLICK_TWICE)
    flags = [
        "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
        "--disable-component-update", "--disable-sync", f"--user-data-dir={tmp_path / 'profile'}",
        *["--no-sandbox"] * (os.geteuid() == 0),
    ]  # fmt: skip
    dom = subprocess.run(
        [browser, *flags, "--dump-dom", page.as_uri()],
        capture_output=True,
        text=True,
        timeout=120,
        check=True,
    ).stdout
    assert "<title>devmem: job.py</title>" in dom
    assert 'data-orders="1048576 5000 900/900 5000 1048576"' in dom
    assert 'data-zooms="100 100/100 99 99 0 0"' in dom
    assert "GiB</text>" not in text  # The axes suit the data, and not the device.


def test_the_timeline_is_bounded_covers_the_run_and_keeps_the_peak():
    timeline = Timeline()
    for n in range(100_000):
        live = 10**9 if n == 31_337 else n % 1000
        timeline.add(Point(seconds=n / 10, live=live, cached=0, untracked=0, pinned=0, peak=live, lines={}))
    seconds = [point["seconds"] for point in timeline.points]
    assert (
        100 < len(seconds) <= 512 and seconds == sorted(seconds) and (seconds[0], seconds[-1]) == (0, 9999.9)
    )
    assert max(b - a for a, b in zip(seconds, seconds[1:], strict=False)) < 500  # noqa: RUF007
    assert max(point["live"] for point in timeline.points) == 10**9
