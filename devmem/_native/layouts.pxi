# Shapes and dtypes. The usual spellings are read here, and the policy's `layout` reads and checks the rest.
# buffer.pyx includes this file, so that these steps are inlined.


cdef extern from "Python.h":
    bint PyLong_CheckExact(PyObject *value)
    long long PyLong_AsLongLongAndOverflow(PyObject *number, int *overflow)  # -1 if it is too large.


cdef enum:
    PLAIN_COUNT = 1 << 30  # So many elements of any number type are too few to need a check.


@cython.final
@cython.no_gc
cdef class _NumberType:
    cdef object dtype
    cdef size_t itemsize

    def __init__(self, dtype):
        self.dtype, self.itemsize = dtype, dtype.itemsize


# Each number type, by its class, its names and the class of its dtype.
cdef dict _number_types = {
    key: _NumberType(np.dtype(key if type(key) is str else kind))
    for kind in map(np.dtype, "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"])
    for key in (kind.type, kind.name, kind.str[1:], type(kind))
}
cdef object _last_spelling = np.uint8
cdef _NumberType _last_number_type = _number_types[np.uint8]


cdef inline _NumberType _number_type(dtype):
    """None unless `dtype` is a usual spelling of a native number type."""
    global _last_spelling, _last_number_type
    if dtype is _last_spelling:
        return _last_number_type
    cdef bint is_name = type(dtype) is type or type(dtype) is str
    cdef PyObject *found = PyDict_GetItemWithError(_number_types, dtype if is_name else type(dtype))
    if found == NULL or not (is_name or (<_NumberType>found).dtype is dtype):
        return None
    _last_spelling, _last_number_type = dtype, <_NumberType>found
    return <_NumberType>found


cdef inline long long _length(PyObject *dimension) noexcept:
    cdef int overflow
    if not PyLong_CheckExact(dimension):
        return -1
    cdef long long length = PyLong_AsLongLongAndOverflow(dimension, &overflow)
    return length if 0 <= length <= PLAIN_COUNT else -1


cdef inline long long _element_count(shape) noexcept:
    """-1 unless `shape` is a modest one of Python integers."""
    cdef long long count = 1, length
    if type(shape) is not tuple:
        return _length(<PyObject *>shape)
    cdef Py_ssize_t axis
    for axis in range(PyTuple_GET_SIZE(shape)):
        length = _length(PyTuple_GET_ITEM(shape, axis))
        count *= length
        if length < 0 or count > PLAIN_COUNT:
            return -1
    return count


cdef tuple _reshape(tuple shape, wanted):
    """`wanted` as a tuple of as many elements as `shape` has. One of its lengths may be -1."""
    cdef long long count = _element_count(wanted)
    if count >= 0 and count == _element_count(shape):
        return wanted if type(wanted) is tuple else (wanted,)
    many = isinstance(wanted, (tuple, list, range)) or getattr(wanted, "ndim", 0) > 0
    try:
        given = tuple([operator.index(length) for length in (wanted if many else (wanted,))])
    except TypeError:
        raise TypeError(f"a shape is an integer or a tuple of integers, not {wanted!r}.") from None
    size, known = math.prod(shape), math.prod([length for length in given if length != -1])
    lengths = given
    if given.count(-1) == 1 and known > 0:
        lengths = tuple([size // known if length == -1 else length for length in given])
    if min(lengths, default=0) < 0 or math.prod(lengths) != size:
        raise ValueError(f"cannot reshape a buffer of shape {shape}, which has {size} elements, to {given}.")
    return lengths


cdef tuple _retype(tuple shape, old, new, size_t old_size, size_t new_size):
    """The shape of the same bytes as another dtype. As in NumPy, the last length changes."""
    if old_size == new_size:
        return shape
    cdef Py_ssize_t last = len(shape) - 1
    cdef size_t row_bytes = shape[last] * old_size if shape else old_size
    if not shape or new_size == 0 or row_bytes % new_size:
        raise ValueError(
            f"cannot view {old} {shape} as {new}: its last axis, of {row_bytes} bytes, does not divide into "
            f"items of {new_size} bytes." + ("" if shape else " Reshape it to (1,) first.")
        )
    return shape[:last] + (row_bytes // new_size,)
