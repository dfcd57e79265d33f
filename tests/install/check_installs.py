"""Installs the committed tree as users would, away from the checkout. `make test-install` runs it."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.timeout(900)

NO_COMPILER = {"CC": "/no/compiler", "CXX": "/no/compiler"}


def call(*command, cwd, **env):
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(
        list(map(str, command)), cwd=cwd, env=clean | env, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    call("git", "clone", "-q", ROOT, "clone", cwd=folder)
    call("make", "wheel", f"VENV={sys.prefix}", "-o", f"{sys.prefix}/.made", cwd=folder / "clone")
    return {
        "wheel": next(folder.glob("clone/dist/*manylinux*.whl")),
        "sdist": next(folder.glob("clone/build/wheel/*.tar.gz")),
        "git": f"devmem-gpu @ git+{(folder / 'clone').as_uri()}",
    }


def install(folder, source, *flags, **env):
    venv.create(folder / "venv")
    python = folder / "venv/bin/python"
    call(
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--no-cache-dir",
        *flags,
        source,
        cwd=folder,
        **env,
    )
    return python


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_an_install_runs_the_quickstart_and_the_command(sources, tmp_path, kind):
    python = install(tmp_path, sources[kind], "--no-deps", **(NO_COMPILER if kind == "wheel" else {}))
    # The requirements come from this environment, which has a working OpenCL driver.
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "requirements.pth").write_text(sysconfig.get_path("purelib"))
    shutil.copy(ROOT / "examples/quickstart.py", tmp_path)
    command, env = python.with_name("devmem"), {"DEVMEM_DEVICE": "opencl"}
    assert "was never closed" in call(python, "quickstart.py", cwd=tmp_path, **env)
    call(command, "run", "--html", "page.html", "quickstart.py", cwd=tmp_path, **env)
    assert "quickstart.py:39" in (tmp_path / "page.html").read_text()
    info, _ = json.JSONDecoder().raw_decode(call(command, "info", "--json", cwd=tmp_path))
    assert info["devices"]
    location = call(python, "-c", "import devmem; print(devmem.__file__)", cwd=tmp_path)
    assert Path(location.strip()).parent == packages / "devmem" and (packages / "devmem/py.typed").exists()


def test_with_no_back_end_the_first_alloc_says_what_to_install(sources, tmp_path):
    python = install(tmp_path, sources["wheel"], **NO_COMPILER)
    with pytest.raises(AssertionError, match=r"(?s)NoDeviceError.*cupy-cuda12x.*pyopencl\[pocl\]"):
        call(python, "-c", "import devmem; devmem.alloc(1)", cwd=tmp_path)


def test_building_with_no_compiler_says_what_to_install(sources, tmp_path):
    with pytest.raises(AssertionError, match=r"(?s)no working C\+\+17 compiler.*apt install g\+\+"):
        install(tmp_path, sources["sdist"], "--no-deps", **NO_COMPILER)
