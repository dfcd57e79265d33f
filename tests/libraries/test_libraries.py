"""Other people's libraries give the same bytes under each flag of `devmem run`, and no false alarm."""

import functools
from pathlib import Path

import pytest

from tests.support import python

PROGRAMS = Path(__file__).with_name("programs.py")


@functools.cache
def plain_output(library):
    result = python(PROGRAMS, library)
    assert result.returncode == 0 and result.stdout, result.stderr
    return result.stdout


@pytest.mark.parametrize("flags", ["", "--pool", "--sanitize", "--limit 256MiB", "--pool --sanitize"])
@pytest.mark.parametrize("library", ["reikna", "silx", "pyfai"])
def test_the_results_are_identical(library, flags):
    result = python("-m", "devmem", "run", *flags.split(), PROGRAMS, library)
    assert result.returncode == 0 and "devmem: no leak found" in result.stderr, result.stderr
    assert result.stdout == plain_output(library)


@pytest.mark.parametrize("frames", [10, 100])
@pytest.mark.parametrize("library", ["reikna", "silx", "pyfai"])
def test_a_healthy_loop_has_no_finding(library, frames):
    result = python("-m", "devmem", "run", "--fail-on-leak", PROGRAMS, library, frames)
    assert result.returncode == 0 and "devmem: no leak found\n" in result.stderr, result.stderr
    assert "devmem [" not in result.stderr
