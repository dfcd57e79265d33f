"""The Python in the README and the docs runs as it stands: a page's blocks in order, as one script."""

import re

import pytest

import devmem
from tests.support import ROOT, python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE = {page.name: re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M) for page in PAGES}


@pytest.mark.parametrize("name", [name for name, blocks in CODE.items() if blocks])
def test_the_code_runs(backend, name, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(CODE[name]))
    result = python("-W", "error::ResourceWarning", "page.py", cwd=tmp_path)
    assert result.returncode == 0 and "ResourceWarning" not in result.stderr, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    links = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_reference_names_everything_public():
    reference = (ROOT / "docs/api.md").read_text()
    assert [name for name in devmem.__all__ if f"`{name}" not in reference] == []
