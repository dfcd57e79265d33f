import json
import textwrap

import pytest

from tests.support import python


@pytest.fixture
def launch(tmp_path):
    def launch(code, *flags, arguments=(), **options):
        (tmp_path / "job.py").write_text(textwrap.dedent(code))
        return python("-m", "devmem", "run", *flags, "job.py", *arguments, cwd=tmp_path, **options)

    return launch


@pytest.fixture
def examine(launch, tmp_path):
    """Runs a program, and gives its exit code, the lines of its report, and the "run" of its JSON."""

    def examine(code, flags=(), **options):
        result = launch(code, "--fail-on-leak", "--json", "out.json", *flags, **options)
        text = result.stderr[result.stderr.rindex("\ndevmem: ") + 1 :]
        assert "of its samples" not in text and "Exception ignored" not in result.stderr, result.stderr
        return result.returncode, text.splitlines(), json.loads((tmp_path / "out.json").read_text())["run"]

    return examine
