"""A file's path cannot send commands to the terminal."""

import warnings

import numpy as np
import pytest

import devmem
from tests.marks import needs

PATH = "/data/\x1b]0;title\x07\x1b[2J\nrun.py"
SOURCE = """
def texts(devmem, pytest):
    with devmem.debug(), devmem.pinned(8) as host, devmem.alloc(8) as buf:
        found = [repr(buf), repr(host), devmem.why(), devmem.why(buf), str(devmem.snapshot())]
        found.append(devmem.snapshot()._repr_html_())
        devmem.alloc(16)
        with pytest.raises(devmem.OutOfMemoryError) as full:
            devmem.alloc(2**45)
    with pytest.raises(devmem.ReleasedError) as closed:
        buf.get()
    return [*found, str(full.value), str(closed.value)]
"""


def test_every_text_shows_the_escapes(backend, caplog):
    names = {}
    exec(compile(SOURCE, PATH, "exec"), names)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        texts = names["texts"](devmem, pytest)
    texts += [*caplog.messages]
    texts += [f"{each.filename} {each.message}" for each in warned]
    assert len(texts) == 10
    for text in texts:
        assert r"\x1b[2J\nrun.py" in text and not {"\x1b", "\x07"} & set(text), text


@needs("control characters in file names")
def test_so_does_a_data_files_path(tmp_path):
    path = tmp_path / "\x1b[2J.npy"
    np.save(path, np.zeros(4))
    shown = repr(devmem.batches(path, 2))
    path.write_text("text")
    with pytest.raises(ValueError, match=r"\\x1b\[2J"):
        devmem.batches(path, 2)
    assert r"\x1b[2J" in shown
