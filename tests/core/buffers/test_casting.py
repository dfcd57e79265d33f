"""`set` and `fill` store the values that they are given, or raise and store nothing."""

import numpy as np
import pytest

import devmem

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (np.int64(2**32 + 5), np.int32),
        (np.int16(-129), np.int8),
        (np.uint16(256), np.uint8),
        (np.uint64(2**63), np.int64),
        (np.uint8(200), np.int8),
        (np.int32(70_000), np.float16),
        (np.array((1.5, 2**40), "f8,i8"), "f4,i4"),
    ],
    ids=str,
)
def test_an_integer_that_does_not_fit_is_refused(value, dtype):
    with devmem.zeros(2, dtype) as buf:
        for write in (
            lambda: buf.set(np.stack([value, value])),
            lambda: buf.set(np.stack([value]), start=1),
            lambda: buf.fill(value),
        ):
            with pytest.raises(OverflowError):
                write()
        assert not any(buf.get().tobytes())


def test_wide_integers_that_fit_are_stored():
    with devmem.alloc(2, np.int8) as buf:
        buf.set(np.array([-128, 127]))
        buf.set(np.empty(0, np.int64), start=0)
        assert buf.get().tolist() == [-128, 127]


@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.uint16])
def test_a_buffer_of_as_many_bytes_gets_the_advice_to_pass_shape_and_dtype(dtype):
    host = np.full((2, 3), 1000, dtype)
    with devmem.alloc(host.nbytes) as buf, pytest.raises((TypeError, ValueError)) as caught:
        buf.set(host)
    assert "alloc(host.shape, host.dtype)" in str(caught.value) and "astype" not in str(caught.value)
