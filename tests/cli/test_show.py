import json
import os
import subprocess
import sys

import pytest

from tests.support import ROOT, WINDOWS, python

LEAK = "import devmem\nkept = [devmem.alloc(1024, label='\\x1b[2J<b>') for _ in range(50)]"


def show(*arguments, cwd):
    return python("-m", "devmem", "show", *arguments, cwd=cwd)


@pytest.mark.only("opencl")
def test_saved_reports_show_as_they_did_and_ranks_as_one(backend, launch, tmp_path):
    first = launch(LEAK, "--json", "rank-{rank}-{pid}.json", env={"RANK": "3"})
    launch("import devmem; devmem.alloc(1).close()", "--json", "rank-{rank}.json")
    (saved,) = tmp_path.glob("rank-3-*.json")
    assert saved.name == f"rank-3-{json.loads(saved.read_text())['run']['findings'][0]['pid']}.json"
    assert show(saved, cwd=tmp_path).stdout == first.stderr[1:]
    saved.write_bytes(saved.read_text().replace("kept growing", "<i>grew\\u001b</i>").encode("utf-16"))
    both = show("rank-0.json", saved.name, "--html", "page.html", cwd=tmp_path)
    assert both.stdout.startswith(f"devmem: in {saved.name}, job.py:2") and "51 allocations" in both.stdout
    assert "\x1b" not in both.stdout and "<i>" not in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "No such file"),
        (b"", "not whole JSON"),
        (b'{"format": 1, "live', "not whole JSON"),
        (b"\x89PNG\xff\xfe", "not whole JSON"),
        (b"[1]", "not a report"),
        (b'{"format": 2, "live_bytes": 0, "sites": []}', "format 2"),
        (b'{"format": 1, "live_bytes": 0, "sites": 3}', "damaged"),
        (b'{"format": 1, "live_bytes": 0, "sites": [], "run": {"findings": [7]}}', "damaged"),
    ],
)
def test_a_bad_file_gets_one_line(tmp_path, content, words):
    if content is not None:
        (tmp_path / "bad.json").write_bytes(content)
    result = show("bad.json", "--html", "page.html", cwd=tmp_path)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert "bad.json" in result.stderr and words in result.stderr and not (tmp_path / "page.html").exists()


def test_a_huge_file_or_an_endless_one_is_refused(tmp_path):
    with (tmp_path / "huge.json").open("wb") as file:
        file.seek(1 << 30)
        file.write(b"}")
    for name in ["huge.json"] if WINDOWS else ["huge.json", "/dev/zero"]:
        result = show(name, cwd=tmp_path)
        assert result.returncode == 2 and "larger than 256.0 MiB" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "name the files"),
        (["--pid", "1", "a.json"], "or else"),
        (["--pid", "-5"], "no process -5"),
        (["--pid", 2**40], "no process"),
    ],
)
def test_a_bad_pid_gets_one_line(tmp_path, arguments, words):
    result = show(*arguments, cwd=tmp_path)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1) and words in result.stderr


def test_a_process_outside_any_run_has_no_report(tmp_path):
    assert "not running under devmem run" in show("--pid", os.getpid(), cwd=tmp_path).stderr


def test_a_closed_pipe_gives_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "devmem", "show", ROOT / "tests/released/report-format-1.json"]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert (result.returncode, result.stderr) == (0, b"")


def test_many_ranks_sum_their_timelines_and_share_one_finding(tmp_path):
    saved = json.loads((ROOT / "tests/released/report-format-1-with-run.json").read_text())
    for rank in range(300):
        (tmp_path / f"{rank}.json").write_text(json.dumps(saved))
    lines = show(
        *[f"{rank}.json" for rank in range(300)], "--html", "page.html", cwd=tmp_path
    ).stdout.splitlines()
    assert (
        "kept growing" in lines[0]
        and "and in 291 others" in lines[3]
        and "18,000 allocations" in "".join(lines)
    )
    assert sum("kept growing" in line for line in lines) == 1
