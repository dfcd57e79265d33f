"""The native layer needs the GIL. A free-threaded Python turns it on, or else gets an error."""

import pytest

from tests.support import FREE_THREADED, python, run

pytestmark = pytest.mark.skipif(not FREE_THREADED, reason="needs a free-threaded Python")


def test_the_gil_is_turned_on(backend):
    run("import sys, devmem; devmem.alloc(8).close(); assert sys._is_gil_enabled()")


@pytest.mark.parametrize(("options", "env"), [(["-X", "gil=0"], {}), ([], {"PYTHON_GIL": "0"})])
@pytest.mark.parametrize(
    "command", [["-c", "import devmem"], ["-m", "devmem", "info"], ["-m", "devmem", "run", "-m", "this"]]
)
def test_with_the_gil_forced_off_the_import_fails_and_says_why(options, env, command):
    result = python(*options, *command, env=env)
    assert result.returncode == 1 and "ImportError: devmem needs the GIL" in result.stderr, result.stderr
