"""Every public PyOpenCL call that takes a queue and an array is ordered, whichever queue it is given."""

import functools
import importlib
import inspect
import pkgutil
import threading

import numpy as np
import pyopencl as cl
import pytest
from pyopencl import algorithm, bitonic_sort, clmath, clrandom, elementwise, reduction, scan
from pyopencl import array as cla

import devmem

VALUES = np.random.default_rng(0).permutation(256)
COUNT = "void generate(LIST_ARG_DECL USER_ARG_DECL index_type i) { if (x[i] > 99) APPEND_found(i); }"
PREFIX_SUM = {
    "arguments": "int *x",
    "input_expr": "x[i]",
    "scan_expr": "a + b",
    "neutral": "0",
    "output_statement": "x[i] = item;",
}


def indices(queue):
    return cla.to_device(queue, np.arange(8, dtype=np.int32))


@functools.cache
def built(kind, context, *args, **kwargs):
    """Each test makes its call twice, and building is the slow part."""
    return kind(context, *args, **kwargs)


def list_of_lists(x, q):
    builder = built(algorithm.ListOfListsBuilder, q.context, (("found", np.int32),), COUNT, "__global int *x")
    return builder(q, len(x), x)[0]["found"].lists


# By the name of what it calls. Each takes an array of integers and the queue.
ON_INTEGERS = {
    "Array.all": lambda x, q: x.all(queue=q),
    "Array.any": lambda x, q: x.any(queue=q),
    "Array.astype": lambda x, q: x.astype(np.float32, queue=q),
    "Array.copy": lambda x, q: x.copy(queue=q),
    "Array.fill": lambda x, q: x.fill(7, queue=q),
    "Array.get": lambda x, q: x.get(queue=q),
    "Array.get_async": lambda x, q: x.get_async(queue=q),
    "Array.map_to_host": lambda x, q: x.map_to_host(queue=q).copy(),
    "Array.mul_add": lambda x, q: x.mul_add(2, x, 3, queue=q),
    "Array.reverse": lambda x, q: x.reverse(queue=q),
    "Array.set": lambda x, q: x.set(np.ones(x.shape, x.dtype), queue=q),
    "Array.setitem": lambda x, q: x.setitem(slice(4, 9), 7, queue=q),
    "Array.with_queue": lambda x, q: x.with_queue(q).copy(),
    "empty_like": lambda x, q: cla.empty_like(x, queue=q).fill(0) + x.with_queue(None),
    "take": lambda x, q: cla.take(x.with_queue(None), indices(q), queue=q),
    "multi_take_put": lambda x, q: cla.multi_take_put(
        [x.with_queue(None)], indices(q), indices(q), (8,), queue=q
    ),
    "multi_put": lambda x, q: cla.multi_put([indices(q)], indices(q), out=[x.with_queue(None)], queue=q),
    "concatenate": lambda x, q: cla.concatenate([x, x], queue=q),
    "diff": lambda x, q: cla.diff(x, queue=q),
    "hstack": lambda x, q: cla.hstack([x, x], queue=q),
    "stack": lambda x, q: cla.stack([x, x], queue=q),
    "if_positive": lambda x, q: cla.if_positive(x, x, x, queue=q),
    "logical_not": lambda x, q: cla.logical_not(x, queue=q),
    "subset_dot": lambda x, q: cla.subset_dot(indices(q), x, x, queue=q),
    "subset_min": lambda x, q: cla.subset_min(indices(q), x, queue=q),
    "subset_max": lambda x, q: cla.subset_max(indices(q), x, queue=q),
    **{
        name: lambda x, q, name=name: getattr(cla, name)(x, x, queue=q)
        for name in ("maximum", "minimum", "logical_and", "logical_or", "dot", "vdot")
    },
    **{
        name: lambda x, q, name=name: getattr(cla, name)(x, queue=q)
        for name in ("sum", "any", "all", "min", "max", "cumsum")
    },
    "copy_if": lambda x, q: algorithm.copy_if(x, "ary[i] >= 0", queue=q),
    "remove_if": lambda x, q: algorithm.remove_if(x, "ary[i] < 0", queue=q),
    "partition": lambda x, q: algorithm.partition(x, "ary[i] >= 0", queue=q)[0],
    "unique": lambda x, q: algorithm.unique(x, queue=q)[1],
    "RadixSort.__call__": lambda x, q: built(algorithm.RadixSort, q.context, "int *x", "x[i]", ("x",))(
        x, queue=q
    ),
    "ListOfListsBuilder.__call__": list_of_lists,
    "KeyValueSorter.__call__": lambda x, q: built(algorithm.KeyValueSorter, q.context)(
        q, x, x, 256, np.int32
    ),
    "BitonicSort.__call__": lambda x, q: built(bitonic_sort.BitonicSort, q.context)(x, queue=q),
    "ElementwiseKernel.__call__": lambda x, q: built(
        elementwise.ElementwiseKernel, q.context, "int *x", "x[i] += 1"
    )(x, queue=q),
    "ReductionKernel.__call__": lambda x, q: built(
        reduction.ReductionKernel, q.context, np.int32, "0", "a + b", "x[i]", "int *x"
    )(x, queue=q),
    **{
        f"{name}.__call__": lambda x, q, name=name: built(
            getattr(scan, name), q.context, np.int32, **PREFIX_SUM
        )(x, queue=q)
        for name in ("GenericScanKernel", "GenericDebugScanKernel")
    },
    **{
        f"{name}.__call__": lambda x, q, name=name: built(
            getattr(scan, name), q.context, np.int32, "a + b", "0"
        )(x, queue=q)
        for name in ("InclusiveScanKernel", "ExclusiveScanKernel")
    },
    "fill_rand": lambda x, q: clrandom.fill_rand(x, queue=q, a=1000, b=1001),
    "nan": lambda x, q: clmath.nan(x, queue=q),
    "ldexp": lambda x, q: clmath.ldexp(cla.to_device(q, np.ones(256, np.float32)), x, queue=q),
}
ON_FLOATS = {
    **{
        name: lambda x, q, call=call: call(x, queue=q)
        for name, call in vars(clmath).items()
        if inspect.isfunction(call) and name[0] != "_" and name not in ON_INTEGERS
        if list(inspect.signature(call).parameters)[1:] == ["queue"]
    },
    **{
        name: lambda x, q, name=name: getattr(clmath, name)(x, x, queue=q)
        for name in ("atan2", "atan2pi", "fmod")
    },
    **{
        name: lambda x, q, name=name: getattr(clmath, name)(2, x, queue=q)
        for name in ("bessel_jn", "bessel_yn")
    },
    **{
        f"{kind}.{name}": lambda x, q, kind=kind, name=name: getattr(
            getattr(clrandom, kind)(q.context, seed=1), name
        )(x, queue=q)
        for kind in ("PhiloxGenerator", "ThreefryGenerator")
        for name in ("fill_uniform", "fill_normal")
    },
}
CALLS = ON_INTEGERS | ON_FLOATS
TAKE_NO_DEVICE_ARRAY = {"to_device", "zeros", "arange", "rand", "capture_kernel_call"}
BROKEN_IN_PYOPENCL = {"multi_take"}  # It raises on PyOpenCL's own arrays too.
OTHER_DTYPES = {"nan": np.uint32, "hankel_01": np.complex128}


def test_the_tables_have_every_public_call_that_takes_a_queue():
    found = set()
    for each in pkgutil.iter_modules(cl.__path__):
        if each.name[0] != "_" and each.name != "ipython_ext":
            module = importlib.import_module(f"pyopencl.{each.name}")
            for name, value in vars(module).items():
                if name[0] != "_" and getattr(value, "__module__", None) == module.__name__:
                    members = {name: value}
                    if inspect.isclass(value) and not name.endswith("Base"):
                        members = {f"{value.__name__}.{n}": m for n, m in inspect.getmembers(value)}
                    found |= {
                        name
                        for name, member in members.items()
                        if inspect.isfunction(member) and "queue" in inspect.signature(member).parameters
                        if "._" not in name or name.endswith("__call__")
                    }
    # In older versions of PyOpenCL, the kernel classes take the queue among their `**kwargs`.
    found |= {name for name in CALLS if name.endswith("__call__")}
    assert found - TAKE_NO_DEVICE_ARRAY - BROKEN_IN_PYOPENCL == set(CALLS)


@pytest.fixture(scope="module")
def queues():
    context = cl.Context([cl.get_platforms()[0].get_devices()[0]])
    yield cl.CommandQueue(context), cl.CommandQueue(context)
    built.cache_clear()
    devmem.release_all()


def on_host(result, queue):
    if isinstance(result, (tuple, list)):
        return [on_host(each, queue) for each in result]
    if isinstance(result, cla.Array):
        result = result.get(queue)
    return None if isinstance(result, cl.Event) else result


@pytest.mark.parametrize("name", CALLS)
def test_the_call_waits_for_the_buffers_own_queue(queues, name):
    own, other = queues
    values = VALUES.astype(np.int32) if name in ON_INTEGERS else (VALUES + 1) / 300
    values = values.astype(OTHER_DTYPES.get(name, values.dtype))
    if name in ON_FLOATS and "cl_khr_fp64" not in own.device.extensions:
        pytest.skip("this driver has no doubles")
    if name == "ListOfListsBuilder.__call__" and own.device.platform.name == "rusticl":
        pytest.skip("rusticl 22.3 gives zeros here for plain arrays")
    if name.startswith("ThreefryGenerator") and own.device.platform.name == "Oclgrind":
        pytest.skip("Oclgrind cannot make these kernels")

    def outcome(array):
        result = CALLS[name](array, other)
        other.finish()
        own.finish()
        return on_host([result, array], own)

    try:
        expected = outcome(cla.to_device(own, values))
    except (AssertionError, ValueError):  # This call wants an array that has no other queue.
        detach = True
        expected = outcome(cla.to_device(own, values).with_queue(None))
    else:
        detach = False
    # The values arrive late. If `other` does not wait for them, it reads zeros, or its writes are lost.
    source, hold = cla.to_device(own, values), cl.UserEvent(own.context)
    with devmem.zeros(values.shape, values.dtype, queue=own) as buf:
        array = buf.array.with_queue(None) if detach else buf.array
        own.finish()
        cl.enqueue_copy(own, buf.data, source.data, wait_for=[hold])
        threading.Timer(0.03, hold.set_status, [cl.command_execution_status.COMPLETE]).start()
        np.testing.assert_equal(outcome(array), expected)
