"""Runs the tests of some environments, and prints their counts."""

import argparse
import subprocess
import time
from importlib import metadata
from xml.etree import ElementTree

SHOWN = ("cupy-cuda12x", "cupy-cuda13x", "pyopencl", "intel-opencl-rt", "torch", "numpy")


def versions(environment):
    installed = metadata.distributions(path=[str(environment.site_packages)])
    found = {each.name: each.version for each in installed}
    return ", ".join(f"{name} {found[name]}" for name in SHOWN if name in found)


def counts(report):
    suite = ElementTree.parse(report).find("testsuite")
    failed, skipped = int(suite.get("failures")) + int(suite.get("errors")), int(suite.get("skipped"))
    return f"{int(suite.get('tests')) - failed - skipped} passed, {failed} failed, {skipped} skipped"


def run(environment, arguments):
    """Run pytest. Return whether it passed, and its counts in words."""
    report = environment.prefix / "report.xml"
    report.unlink(missing_ok=True)
    command = [*environment.pytest, "-q", f"--junitxml={report}", *arguments]
    start = time.monotonic()
    code = subprocess.run(command, cwd=environment.folder, env=environment.environ(), check=False).returncode
    # With any other code, pytest crashed or did not get through the tests.
    outcome = counts(report) if code in (0, 1) and report.exists() else f"pytest ended with code {code}"
    return code == 0, f"{outcome} in {time.monotonic() - start:.0f} s"


def main(command, description, environments):
    known = {each.name: each for each in environments}
    parser = argparse.ArgumentParser(prog=command, description=description)
    parser.add_argument("names", nargs="*", help=", ".join(known))
    names = parser.parse_args().names or list(known)
    if unknown := set(names) - set(known):
        parser.error(f"no environment is called {min(unknown)}. Choose from {', '.join(known)}.")

    summary, all_passed = [], True
    for name in names:
        environment = known[name]
        print(f"\n== {name}", flush=True)
        try:
            environment.set_up()
        except (subprocess.CalledProcessError, FileNotFoundError) as error:
            summary.append(f"{name}: could not be set up: {error}")
            all_passed = False
            continue
        summary.append(f"{name}: {versions(environment)}")
        for title, arguments in environment.runs.items():
            passed, outcome = run(environment, arguments)
            summary.append(f"  {title}: {outcome}")
            all_passed &= passed
    print("", *summary, sep="\n")
    return 0 if all_passed else 1
