"""Reports name the user's line, wherever a library was installed."""

import shutil
from pathlib import Path

import pyopencl
import pytest

from tests.support import WINDOWS, python, run

LIBRARY = "def make(allocator):\n    return allocator(100)\n"
SCRIPT = """import devmem, solver
kept = solver.make(devmem.context().pool.allocator)
print(*[site.file for site in devmem.snapshot().sites])
"""
RECORD = "solver/__init__.py,sha256=x,1\nsolver-1.dist-info/RECORD,,\n"


@pytest.mark.parametrize(
    ("folder", "metadata", "named"),
    [
        ("deps", {"solver-1.dist-info/RECORD": RECORD}, "job.py"),
        (".", {"solver-1.dist-info/RECORD": RECORD}, "job.py"),
        (
            "deps",
            {"solver.egg-info/top_level.txt": "solver\n", "solver.egg-info/installed-files.txt": ""},
            "job.py",
        ),
        ("solver-1.egg", {}, "job.py"),
        (
            "src",
            {"solver.egg-info/top_level.txt": "solver\n", "solver.egg-info/SOURCES.txt": ""},
            "__init__.py",
        ),
        ("src", {"other-1.dist-info/RECORD": "other.py,,\n"}, "__init__.py"),
    ],
    ids=["--target", "beside the script", "egg-info", "egg", "editable", "the user's own"],
)
def test_an_installed_library_is_passed_over_and_the_users_package_is_not(
    backend, tmp_path, folder, metadata, named
):
    for name, text in {"solver/__init__.py": LIBRARY, **metadata}.items():
        (tmp_path / folder / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / folder / name).write_text(text)
    (tmp_path / "job.py").write_text(f"import sys; sys.path.insert(0, {folder!r})\n{SCRIPT}")
    result = python("job.py", cwd=tmp_path)
    assert Path(result.stdout.strip()).name == named, result.stderr


@pytest.mark.only("opencl")
def test_a_copy_of_pyopencl_in_any_folder_is_passed_over(backend, tmp_path):
    shutil.copytree(Path(pyopencl.__file__).parent, tmp_path / "pyopencl")
    (tmp_path / "job.py").write_text(
        "import devmem, pyopencl.array\n"
        "assert pyopencl.__file__.startswith(__file__.removesuffix('job.py'))\n"
        "context = devmem.context()\n"
        "kept = pyopencl.array.empty(context.queue, 9, 'f4', allocator=context.pool.allocator)\n"
        "print(*[site.file for site in devmem.snapshot().sites])\n"
    )
    for sibling in Path(pyopencl.__file__).parent.parent.glob("pocl_binary_distribution*"):
        (tmp_path / sibling.name).symlink_to(sibling)  # PoCL's wheel finds its libraries beside PyOpenCL.
    if WINDOWS:
        shutil.copytree(Path(pyopencl.__file__).parent.with_name("pyopencl.libs"), tmp_path / "pyopencl.libs")
    result = python(tmp_path / "job.py")
    assert Path(result.stdout.strip()).name == "job.py", result.stderr


@pytest.mark.only("cuda")
def test_judging_a_file_loads_no_lazy_module(backend):
    run("""
        import sys, cupy, devmem
        kind = type(sys.modules.get("cupyx"))
        devmem.alloc(1).close()
        assert type(sys.modules.get("cupyx")) is kind
    """)
