"""The exceptions and the warning. Each carries one message, so each survives pickling."""


class DevmemError(Exception):
    """Base of every error that devmem defines."""


class InvalidSizeError(DevmemError, ValueError):
    """A size is negative, above 2**48 bytes, or text that does not read as a size."""


class OutOfMemoryError(DevmemError, MemoryError):
    """A request passes the pool's limit, the device's size or its largest allocation.

    The pool stays usable.
    """

    def __reduce__(self) -> tuple[object, ...]:
        # With the inherited one, tblib (and so Dask) rebuilds it by a `__new__` that MemoryError refuses.
        return type(self), self.args, self.__dict__


class ReleasedError(DevmemError, ValueError):
    """A buffer, array, pool or context was used after it closed."""


class NoDeviceError(DevmemError, RuntimeError):
    """No device matches the request. The message says what was tried and what to install."""


class ForkError(DevmemError, RuntimeError):
    """A device was used in a process forked after its parent had loaded a driver."""


class CaptureError(DevmemError, RuntimeError):
    """The call would ruin a CUDA graph that is being captured. The capture can go on."""


class WorkerError(DevmemError, RuntimeError):
    """A worker process died. The message names the signal or the exit code."""


class CorruptionError(DevmemError, RuntimeError):
    """The sanitizer found a write outside a buffer, or to one that was closed."""


class LeakError(DevmemError, AssertionError):
    """`watch` or `no_leaks` found memory that was not given back."""


class LeakWarning(UserWarning):
    """`watch` found a source line whose memory keeps growing."""


def fork_error() -> ForkError:
    return ForkError(
        "this process was forked after its parent had loaded a GPU driver, and drivers do not "
        "survive a fork. Use devmem.Workers, or multiprocessing's 'spawn' start method."
    )
