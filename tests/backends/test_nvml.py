"""The real pynvml over the stand-in's NVML: on a shared card, in a container, on Windows, with MIG, slow."""

import json
import os
import textwrap
from collections import Counter

import pytest

import devmem
from tests import standin
from tests.support import python, run

pytestmark = [
    pytest.mark.only("cuda"),
    pytest.mark.usefixtures("backend"),
    pytest.mark.skipif(not standin.loaded(), reason="needs the stand-in's NVML"),
]

START = """
import io, time
from tests import standin
standin.show_to_nvml({})
import cupy, devmem
"""
# The first samples are taken before the process has a context.
LEAK = """
devmem.context()
time.sleep(0.3)
assert not standin.contexts()
for step in range(20):
    cupy.cuda.runtime.malloc(32 << 20)
    time.sleep(0.04)
"""


def report_of(tmp_path, setting, program):
    (tmp_path / "job.py").write_text(START.format(setting) + program)
    result = python("-m", "devmem", "run", "--json", "run.json", "job.py", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    findings = json.loads((tmp_path / "run.json").read_text())["run"]["findings"]
    return result.stdout + result.stderr, {each["kind"]: each["bytes"] for each in findings}


@pytest.mark.parametrize("setting", ["", "mig_instances=1", "mig_instances=3"])
def test_a_leak_is_found_on_a_shared_card(tmp_path, setting):
    text, findings = report_of(tmp_path, f"others_bytes=2 << 30, {setting}", LEAK)
    assert findings["untracked_growth"] >= 320 << 20 and "whole card" not in text
    timeline = json.loads((tmp_path / "run.json").read_text())["run"]["timeline"]
    assert max(point["untracked"] for point in timeline) < 1 << 30


unseen = pytest.mark.parametrize("setting", ["in_container=True", "wddm=True"])


@unseen
def test_where_nvml_cannot_see_the_process_the_report_says_whose_figure_it_is(tmp_path, setting):
    text, findings = report_of(tmp_path, f"others_bytes=2 << 30, {setting}", LEAK)
    assert "untracked_growth" in findings and "NVML cannot see this process" in text


@unseen
def test_where_nvml_cannot_see_the_process_the_checks_say_whose_figure_it_is(setting):
    result = run(
        START.format(setting)
        + textwrap.dedent("""
            with devmem.alloc(8):
                for step in devmem.watch(range(50)):
                    cupy.cuda.runtime.malloc(32 << 20)
                    time.sleep(0.03)
                    devmem.report()
                print(devmem.why())
        """)
    )
    assert "more is untracked on the whole card" in result.stdout
    assert "| untracked memory on the whole card keeps growing" in result.stderr


@pytest.mark.parametrize("setting", ["", "in_container=True", "wddm=True"])
def test_a_worker_is_replaced_when_its_driver_leaks(setting):
    def leak(_):
        exec(START.format(setting) + "cupy.cuda.runtime.malloc(32 << 20)")
        return os.getpid()

    with devmem.Workers(max_growth="90MiB") as workers:
        assert list(Counter(workers.map(leak, range(8))).values()) == [4, 4]


def test_with_no_figure_at_all_a_worker_says_what_max_growth_cannot_see(capfd):
    with devmem.Workers(max_growth="1GiB") as workers:
        workers.submit(exec, START.format("in_container=True, mig_instances=2") + "devmem.alloc(8).close()")
    assert "max_growth cannot see a leak in the driver of cuda:0" in capfd.readouterr().err


def test_with_no_figure_at_all_the_report_says_what_it_did_not_check(tmp_path):
    text, _ = report_of(tmp_path, "in_container=True, mig_instances=2", "devmem.alloc(8).close()")
    assert "Untracked memory on cuda:0 was not checked" in text and "MIG" in text


def test_report_finds_the_leak_though_its_first_lines_had_the_whole_card():
    run(
        START.format("others_bytes=4 << 30")
        + textwrap.dedent("""
            devmem.context()
            for step in range(50):
                if step > 3:
                    cupy.cuda.runtime.malloc(32 << 20)
                devmem.report(file=(output := io.StringIO()))
                assert ("whole card" in output.getvalue()) == (step <= 3)
            assert "untracked memory keeps growing" in output.getvalue(), output.getvalue()
        """)
    )


def test_snapshots_seldom_ask_a_slow_nvml_and_stay_right_as_buffers_come_and_go():
    run(
        START.format("seconds=0.005")
        + textwrap.dedent("""
            figures, began = set(), time.monotonic()
            for step in range(200):
                with devmem.alloc((1 + step % 7) << 20):
                    figures.add(devmem.snapshot().untracked_bytes)
            assert figures == {300 << 20} and standin.nvml_listings() <= 3 + 2 * (time.monotonic() - began)
            cupy.cuda.runtime.malloc(32 << 20)
            time.sleep(1)
            assert devmem.snapshot().untracked_bytes == 332 << 20
        """)
    )


def test_the_sampler_counts_the_time_that_it_waits_for_nvml(tmp_path):
    program = """
began = time.monotonic()
devmem.alloc(8).close()
time.sleep(1.5)
assert 1 <= standin.nvml_listings() <= 3 + (time.monotonic() - began) / 0.4, standin.nvml_listings()
"""
    report_of(tmp_path, "seconds=0.02", program)
