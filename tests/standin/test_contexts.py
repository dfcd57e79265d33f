"""Which calls make a context, and the driver calls that look at and switch contexts."""

import ctypes
import textwrap

import pytest
from cupy.cuda import Device, driver, runtime

from tests.standin.probes import in_a_new_thread, run_python

NOT_INITIALIZED, INVALID_CONTEXT = 3, 201

START = """
import ctypes
from cupy.cuda import runtime
from tests import standin
from tests.standin.probes import in_a_new_thread
cuda, number, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_void_p()
"""


def printed(code):
    result = run_python(START + textwrap.dedent(code))
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def test_describing_devices_makes_no_context_and_choosing_one_does():
    assert printed("""
        runtime.getDeviceCount(), runtime.getDevice(), runtime.getDeviceProperties(0)
        print(standin.contexts())
        runtime.setDevice(1)
        print(standin.contexts())
        print(in_a_new_thread(runtime.getDevice), standin.contexts())
        in_a_new_thread(runtime.memGetInfo)
        print(standin.contexts())
    """) == ["[]", "[1]", "0 [1]", "[0, 1]"]


def test_the_driver_answers_only_once_it_is_started():
    assert printed("""
        print(cuda.cuDeviceGetCount(ctypes.byref(number)))
        runtime.getDeviceCount()
        print(cuda.cuDeviceGetCount(ctypes.byref(number)), number.value)
        print(cuda.cuDeviceGet(ctypes.byref(number), 1), number.value)
    """) == [str(NOT_INITIALIZED), "0 2", "0 1"]


def test_a_context_lasts_while_it_is_retained_or_the_runtime_has_used_it():
    assert printed("""
        runtime.setDevice(1)
        for device in (0, 1):
            for change in (lambda: cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device),
                           lambda: cuda.cuDevicePrimaryCtxRelease_v2(device),
                           lambda: cuda.cuDevicePrimaryCtxRelease(device)):
                status = change()
                cuda.cuDevicePrimaryCtxGetState(device, ctypes.byref(ctypes.c_uint()), ctypes.byref(number))
                print(status, number.value)
    """) == ["0 1", "0 0", f"{INVALID_CONTEXT} 0", "0 1", "0 1", f"{INVALID_CONTEXT} 1"]


@pytest.mark.parametrize("suffix", ["", "_v2"])
def test_the_runtimes_device_follows_the_context_that_the_thread_has_bound(suffix):
    cuda = ctypes.CDLL("libcuda.so.1")
    push, pop = getattr(cuda, f"cuCtxPushCurrent{suffix}"), getattr(cuda, f"cuCtxPopCurrent{suffix}")
    first = ctypes.c_void_p(driver.ctxGetCurrent())
    with Device(1):
        second = ctypes.c_void_p(driver.ctxGetCurrent())

    def switch():
        assert (driver.ctxGetCurrent(), pop(None)) == (0, INVALID_CONTEXT)
        assert cuda.cuCtxGetDevice(ctypes.byref(ctypes.c_int())) == INVALID_CONTEXT
        assert (cuda.cuCtxSetCurrent(second), runtime.getDevice(), driver.ctxGetDevice()) == (0, 1, 1)
        assert (push(first), runtime.getDevice()) == (0, 0)
        popped = ctypes.c_void_p()
        assert (pop(ctypes.byref(popped)), popped.value, runtime.getDevice()) == (0, first.value, 1)
        assert (cuda.cuCtxSetCurrent(None), driver.ctxGetCurrent(), runtime.getDevice()) == (0, 0, 0)

    in_a_new_thread(switch)
