"""Marks that several test modules share. Import it from those only, once `conftest.py` has chosen CUDA."""

import pytest

from tests import standin
from tests.support import WINDOWS

on_standin = pytest.mark.skipif(not standin.loaded(), reason="needs the stand-in's controls")


def needs(feature):
    """For a test of something that Windows lacks."""
    return pytest.mark.skipif(WINDOWS, reason=f"Windows has no {feature}")
