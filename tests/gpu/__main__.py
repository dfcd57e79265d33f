"""Builds the core in place, runs the CUDA tests and prints the benchmarks, all within eight minutes.

A smoke step of under a minute comes first, so that even a run that is cut short tells something.
It installs nothing. Tests that need a package which is missing are left out, and named at the end.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from tests.suites import CONTRACT

ROOT = Path(__file__).resolve().parents[2]
TIME_LIMIT = 460  # Seconds. The rest of the eight minutes is for stopping a step that overruns.
KEPT_FOR_EACH_LATER_STEP = 60  # So that a test that hangs does not cost the results of the other steps.

SMOKE_LIMIT = 45
SMOKE_TESTS = [
    *("tests/gpu/test_kernels.py", "tests/gpu/test_graphs.py"),
    *("tests/backends/cuda/test_random_programs.py", "tests/core/buffers/test_buffers.py"),
]
TESTS = [
    *("tests/gpu", "tests/backends/cuda", "tests/tracking/cuda", *CONTRACT),
    *("tests/workloads/batches/test_batches.py", "tests/test_examples.py", "tests/stress/test_chaos.py"),
    *("tests/workloads/batches/test_mapping.py", "tests/diagnostics/test_available.py"),
    *("-k", "not dask and not 16_times"),
]
# They get a process of their own, as devmem reports and trims PyTorch's memory once it has started.
PYTORCH_TESTS = ["tests/gpu/test_pytorch.py", "tests/backends/pytorch"]
NEEDS = {
    "tests/ownership/test_scopes.py": "attrs",
    "tests/core/buffers/test_views.py": "hypothesis",
    "tests/workloads/batches/test_mapping.py": "hypothesis",
    "tests/gpu/test_nvml.py": "pynvml",
    **dict.fromkeys(PYTORCH_TESTS, "torch"),
}


def steps(on_standin, left_out):
    """The arguments of each Python process, by title."""
    pytest = ["-m", "pytest", "-q", "-rfEs", "--tb=short", "--show-capture=no", "--backend=cuda"]
    pytest += [] if on_standin else ["--require-gpu"]
    ignored = [f"--ignore={path}" for path in {*left_out, *SMOKE_TESTS, *PYTORCH_TESTS}]
    named = [each for each in TESTS if each not in left_out]  # pytest ignores no file that is named.
    return {
        "build": ["setup.py", "-q", "build_ext", "--inplace"],
        "smoke": [*pytest, *SMOKE_TESTS],
        "tests": [*pytest, *named, *ignored],
        **({"PyTorch tests": [*pytest, *PYTORCH_TESTS]} if find_spec("torch") else {}),
        "benchmarks": ["-m", "benchmarks", "cuda"],
    }


def run(arguments, seconds):
    """Run Python for at most this long, and say how it ended."""
    process = subprocess.Popen([sys.executable, *arguments], cwd=ROOT, process_group=0)
    try:
        return "passed" if process.wait(seconds) == 0 else f"failed with code {process.returncode}"
    except subprocess.TimeoutExpired:
        return "ran out of time"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGINT)  # pytest then prints what it has found so far.
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.gpu", description=__doc__)
    parser.add_argument("--standin", action="store_true", help="rehearse on a machine without a GPU")
    left_out = {path: module for path, module in NEEDS.items() if not find_spec(module)}
    todo = steps(parser.parse_args().standin, left_out)

    deadline, outcomes, summary = time.monotonic() + TIME_LIMIT, [], []
    for number, (title, arguments) in enumerate(todo.items(), 1):
        print(f"\n== {title}", flush=True)
        start = time.monotonic()
        seconds = deadline - start - KEPT_FOR_EACH_LATER_STEP * (len(todo) - number)
        outcomes.append(run(arguments, SMOKE_LIMIT if title == "smoke" else seconds))
        summary.append(f"{title}: {outcomes[-1]} after {time.monotonic() - start:.0f} s")
        print(summary[-1], flush=True)
        if outcomes[0] != "passed":  # Nothing runs without the core.
            break
    summary += [f"left out, as {module} is not installed: {path}" for path, module in left_out.items()]
    print("", *summary, sep="\n")
    return 0 if set(outcomes) == {"passed"} else 1


if __name__ == "__main__":
    sys.exit(main())
