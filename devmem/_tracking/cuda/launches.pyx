"""Counts CuPy's launches. They show that a program has gone on, after it has stopped allocating.

CuPy tells nobody of a launch, and its kernels are compiled classes whose `__call__` Python cannot replace. So
this swaps the C function behind that method for one that counts and passes the call on.
"""

import cupy

from ..._native.stacks cimport Clock, SharedCount


cdef extern from *:
    """
    static std::atomic<int64_t> *launch_count;
    static ternaryfunc real_calls[3];

    template <int index>
    static PyObject *counted_call(PyObject *kernel, PyObject *arguments, PyObject *options) {
        // Cheaper than an atomic addition. It could only miss a launch of OpenCL's at the same moment.
        launch_count->store(launch_count->load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
        return real_calls[index](kernel, arguments, options);
    }

    static void count_calls(PyObject *kind, int index, bool on) {
        const ternaryfunc counted[] = {counted_call<0>, counted_call<1>, counted_call<2>};
        ternaryfunc &call = ((PyTypeObject *)kind)->tp_call;
        if (!real_calls[index]) real_calls[index] = call;
        call = on ? counted[index] : real_calls[index];
    }
    """
    SharedCount *launch_count
    void count_calls(kind, int index, bint on)


cdef Clock _clock = None


def count_launches(Clock clock):
    """Count them on `clock`, or with None no longer. A `RawKernel` launches through a `Function`."""
    global _clock, launch_count
    if clock is not None:
        _clock, launch_count = clock, &clock.launch_count
    for index, kind in enumerate([cupy.cuda.Function, cupy.ufunc, cupy.ElementwiseKernel]):
        count_calls(kind, index, clock is not None)
