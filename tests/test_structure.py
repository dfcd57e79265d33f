"""The shape of the package: which module may import which, and what `import devmem` loads."""

import ast
import graphlib
import importlib.util
import re
import shutil
from collections import Counter
from pathlib import Path

import lazy_loader
import pytest

from tests.marks import needs
from tests.support import ROOT, python, run

SOURCES = [
    path for path in (ROOT / "devmem").rglob("*") if path.suffix in (".py", ".pyi", ".pyx", ".pxd", ".pxi")
]
COMPILED = sorted(path for path in SOURCES if path.suffix == ".pyx")
# Each may import those before it.
LAYERS = [
    "_system", "_native", "_core", "_core.ordering", "_core.pools", "_core.buffers", "_core.sanitizer",
    "_core.contexts", "_ownership", "_backends", "_tracking", "_diagnostics", "_run",
]  # fmt: skip
# These hand themselves to what they are made of, so type hints may point back at them.
OWNERS = {"devmem._core.pools.policy", "devmem._core.contexts.context", "devmem._core.contexts.pool"}


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_name(path) for path in SOURCES}


def imports(path):
    """Each module that a file imports, in functions too, and whether that is only for type hints."""
    text = path.read_text()
    if path.suffix not in (".py", ".pyi"):
        lines = re.findall(r"^\s*((?:from \S+ )?c?import [\w, .]+)$", text, re.M)
        text = "\n".join(lines).replace("cimport", "import")
    tree = ast.parse(text)
    blocks = [n for n in ast.walk(tree) if isinstance(n, ast.If) and "TYPE_CHECKING" in ast.unparse(n.test)]
    hints = {node for block in blocks for statement in block.body for node in ast.walk(statement)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from [(alias.name, node in hints) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name(
                "." * node.level + (node.module or ""), module_name(path.parent)
            )
            for alias in node.names:
                yield f"{base}.{alias.name}" if f"{base}.{alias.name}" in MODULES else base, node in hints


def test_imports_form_no_cycle():
    graph = {name: set() for name in MODULES}
    for path in SOURCES:
        for target, is_hint in imports(path):
            if not (is_hint and target in OWNERS):
                graph[module_name(path)].add(target)
    assert "devmem._native.block_pool" in graph["devmem._native.allocation"]
    graphlib.TopologicalSorter(graph).prepare()  # It raises for a cycle, and names it.


def rank_of(module):
    """Its place in LAYERS. None for another package, and for the parts that may import any layer."""
    ranks = [rank for rank, layer in enumerate(LAYERS) if f"{module}.".startswith(f"devmem.{layer}.")]
    return max(ranks, default=None)


def test_imports_point_inward():
    for path in SOURCES:
        name, rank = module_name(path), rank_of(module_name(path))
        for target, is_hint in imports(path):
            if target.partition(".")[0] in ("cupy", "pyopencl"):
                assert re.match(r"devmem\.(_backends|_tracking)\.(cuda|opencl)\.", name), path
            is_exempt = target == "devmem._core.errors" or (is_hint and target in OWNERS)
            is_protocol = is_hint and name == "devmem._core.backend" and "ordering" in target
            if rank is not None and target.startswith("devmem") and not (is_exempt or is_protocol):
                assert rank_of(target) is not None and rank_of(target) <= rank, (path, target)


def test_no_folder_has_more_than_fifteen_modules():
    files = [*SOURCES, *(ROOT / "devmem").rglob("*.h")]
    modules = {path.with_suffix("") for path in files if path.stem != "__init__" and path.suffix != ".pxi"}
    assert max(Counter(path.parent for path in modules).values()) <= 15


def test_each_private_part_of_another_package_is_listed_with_a_test_that_exists():
    page = (ROOT / "docs/architecture.md").read_text()
    table = page[page.index("## Private parts of others") :].split("\n## ")[0]
    tests = re.findall(r"\[`(test_\w+)`\]\(\.\./(.*?)\)", table)
    assert tests and all(f"def {name}(" in (ROOT / file).read_text() for name, file in tests)
    owners = "asyncio|cl|cupy|gc|memory|multiprocessing|np|pyopencl|sys|threading|torch"
    for path in SOURCES:
        for name in re.findall(rf"(?<![\w.])(?:{owners})(?:\.\w+)*?\.(_[a-z]\w+)", path.read_text()):
            assert name in table, (path, name)


def test_no_module_patches_a_class_or_another_module_as_it_loads():
    for path in [path for path in SOURCES if path.suffix == ".py"]:
        for statement in ast.parse(path.read_text()).body:
            if not isinstance(statement, (ast.FunctionDef, ast.ClassDef)):
                for node in ast.walk(statement):
                    assert not (isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)), path
                    assert not (isinstance(node, ast.Name) and node.id == "setattr"), path


def test_any_stands_for_none_of_devmems_own_objects():
    # `device` and `context` are left out, as they also name what users pass and the libraries' own objects.
    ours = r"\b_?(allocation|pool|account|ledger|segment|free_list|buffer|site)s?: (list\[)?Any\b"
    assert [path.name for path in SOURCES if re.search(ours, path.read_text())] == []


@pytest.mark.both_backends
def test_the_stubs_match_the_compiled_modules(tmp_path):
    assert all(path.with_suffix(".pyi").exists() for path in COMPILED)
    # Cython adds the first two to every module, and gives no constructor a signature.
    (tmp_path / "allowed").write_text(r".*\.(__test__|__pyx_capi__|ScopeEntry\.__init__)")
    options = ["--mypy-config-file", "pyproject.toml", "--allowlist", tmp_path / "allowed"]
    result = python("-m", "mypy.stubtest", *options, *map(module_name, COMPILED), cwd=ROOT)
    assert result.returncode == 0, result.stdout


def test_allocating_loads_no_diagnostics_workloads_or_asyncio(backend):
    run("""
        import sys, devmem
        loaded = set(sys.modules)
        with devmem.scope():
            devmem.zeros(8, "f4").get()
        assert not {"asyncio", "multiprocessing", "psutil", "cupy", "pyopencl"} & loaded
        lazy = ("devmem._diagnostics", "devmem._workloads")
        assert not [name for name in sys.modules if name.startswith(lazy)]
    """)


def test_the_command_line_starts_without_the_slow_imports():
    run("""
        import sys, devmem._cli
        assert "devmem._run.judge.combining" in sys.modules
        assert not {"numpy", "dataclasses", "jinja2"} & set(sys.modules)
    """)


@needs("fork")
def test_each_public_name_loads_as_a_programs_first():
    # An order of imports that works from one name can meet a half-loaded module from another.
    run("""
        import os, devmem
        for name in devmem.__all__:
            if not os.fork():
                getattr(devmem, name)
                os._exit(0)
            assert os.wait()[1] == 0, name
    """)


def test_a_clone_that_was_never_built_says_so(tmp_path):
    shutil.copytree(ROOT / "devmem", tmp_path / "devmem", ignore=shutil.ignore_patterns("*.so", "*.pyd"))
    # -S keeps an editable install from supplying the missing modules.
    shutil.copytree(Path(lazy_loader.__file__).parent, tmp_path / "lazy_loader")
    result = python("-S", "-c", "import devmem._native", cwd=tmp_path)
    assert "ImportError: devmem's core is not compiled in" in result.stderr
