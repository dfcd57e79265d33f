import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import devmem
from devmem._core.sizes import layout, parse_size
from devmem._core.units import format_bytes
from tests.support import GiB, MiB, run

UNITS = {
    "": 1,
    "B": 1,
    "K": 1 << 10,
    "KiB": 1 << 10,
    "kB": 1000,
    "Mi": MiB,
    "MB": 10**6,
    "GiB": GiB,
    "GB": 10**9,
}


@pytest.mark.parametrize(
    ("size", "words"),
    [
        (2335523720558635124, 'the text "the sri "'),
        (18446744066066682432, "32-bit overflow"),
        (-7642869184, "32-bit overflow"),
        (int(np.array(330000 * 7225).astype(np.int32)), "32-bit overflow"),
        (-1, "negative. Check"),
        ((-2, -3), "negative"),
        ((1 << 30, 1 << 30), r"more than 2\*\*48"),
        (10**5000, r"more than 2\*\*48"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.only("opencl")
def test_an_impossible_size_names_its_likely_cause(backend, size, words):
    with pytest.raises(devmem.InvalidSizeError, match=words):
        devmem.alloc(size)


@pytest.mark.parametrize("size", [1e6, (2, 3.0), "12", None, True, np.float32(2), np.array(2.0)])
def test_a_size_that_is_no_integer_is_a_type_error(size):
    with pytest.raises(TypeError, match="must be an integer"):
        layout(size, np.uint8)


@pytest.mark.parametrize("shape", [(np.int32(330000), np.int32(7225)), np.array([330000, 7225], np.int32)])
def test_int32_shapes_do_not_wrap(shape):
    assert layout(shape, np.float32)[2] == 9_537_000_000


@given(st.lists(st.integers(0, 9), max_size=5), st.sampled_from(["u1", ">f4", "c16", "3f4", "u1,f8"]))
def test_layouts_match_numpy(shape, dtype):
    array = np.empty(shape, dtype)
    assert layout(shape, dtype) == (array.shape, array.dtype.newbyteorder("="), array.nbytes)


@given(st.lists(st.integers(), max_size=4))
def test_any_integer_shape_is_exact_or_refused(shape):
    product = int(np.prod(np.array([4, *shape], object)))
    if all(0 <= n <= 2**48 for n in [*shape, product]):
        assert layout(shape, "f4")[2] == product
    else:
        with pytest.raises(devmem.InvalidSizeError):
            layout(shape, "f4")


@given(
    st.integers(0, 9999),
    st.sampled_from(list(UNITS)),
    st.sampled_from([str, str.upper, str.lower]),
    st.sampled_from(["{}{}", "{} {}", " {}\u00a0{}\r\n", '"{}{}"']),
)
def test_size_strings_read_in_any_case_and_spacing(number, unit, case, form):
    assert parse_size(case(form.format(number, unit)), "limit") == number * UNITS[unit]


@given(st.text() | st.text("0123456789.,e%kmgib -_"))
def test_any_text_is_a_size_or_a_clear_error(text):
    try:
        assert 0 <= parse_size(text, "limit", total=GiB) <= 2**48
    except devmem.InvalidSizeError as error:
        assert "limit" in str(error)


@pytest.mark.parametrize(("text", "nbytes"), [("1.5GiB", 3 * GiB // 2), ("12.5 %", GiB // 8), ("1e9", 10**9)])
def test_fractions_are_exact(text, nbytes):
    assert parse_size(text, "limit", total=GiB) == nbytes


@pytest.mark.parametrize("text", ["", "0.5", "150%", "-1M", "1,5G", "GiB", "nan", "1e99G"])
def test_ambiguous_sizes_are_refused(text):
    with pytest.raises(devmem.InvalidSizeError):
        parse_size(text, "limit", total=GiB)


@pytest.mark.parametrize(("nbytes", "text"), [(1023, "1023 B"), (MiB - 1, "1.0 MiB"), (24 * GiB, "24.0 GiB")])
def test_sizes_print_in_binary_units(nbytes, text):
    assert format_bytes(nbytes) == text


@pytest.mark.parametrize(
    ("name", "base"),
    [
        ("InvalidSizeError", ValueError),
        ("OutOfMemoryError", MemoryError),
        ("ReleasedError", ValueError),
        ("NoDeviceError", RuntimeError),
        ("ForkError", RuntimeError),
        ("WorkerError", RuntimeError),
        ("LeakError", AssertionError),
    ],
)
def test_errors_survive_pickling(name, base):
    error = pickle.loads(pickle.dumps(getattr(devmem, name)("why")))
    assert isinstance(error, base) and isinstance(error, devmem.DevmemError) and str(error) == "why"


def test_importing_and_looking_loads_no_back_end():
    run("""
        import sys, devmem
        devmem.report(), devmem.trim(), devmem.release_all()
        assert not {"cupy", "pyopencl", "jinja2", "dask"} & set(sys.modules)
    """)
