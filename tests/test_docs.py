"""The Python in the README and the docs runs as it stands: a page's blocks in order, as one script."""

import itertools
import re

import pytest

import devmem
from tests.support import ROOT, python

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE = {
    page.name: re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.S | re.M) for page in PAGES
}


@pytest.mark.xdist_group("shm")
@pytest.mark.parametrize("name", [name for name, blocks in CODE.items() if blocks and name != "tutorial.md"])
def test_the_code_runs(backend, name, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(CODE[name]))
    # A page that makes its own OpenCL context must get that with no device named.
    env = {"DEVMEM_DEVICE": ""} if "create_some_context" in CODE[name][0] else {}
    result = python("-W", "error::ResourceWarning", "page.py", cwd=tmp_path, env=env)
    leaks = "".join(CODE[name]).count("was never closed")  # A page may show one on purpose.
    assert result.returncode == 0 and result.stderr.count("ResourceWarning") == leaks, result.stderr


@pytest.mark.only("opencl")
def test_the_tutorial_goes_as_written(backend, tmp_path):
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / "docs/tutorial.md").read_text("utf-8"), re.S | re.M)
    checked = 0
    for (kind, text), (_, following) in itertools.pairwise(blocks):
        if kind == "python":
            (tmp_path / text.split()[1]).write_text(text)  # Its first line is a comment with the file's name.
        elif kind == "sh":
            result = python("-B", "-m", *text.split(), cwd=tmp_path)
            assert following.strip() in result.stdout + result.stderr
            checked += 1
    assert checked == 4


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (file, anchor)


def test_the_reference_names_everything_public():
    reference = (ROOT / "docs/api.md").read_text("utf-8")
    assert [name for name in devmem.__all__ if f"`{name}" not in reference] == []
