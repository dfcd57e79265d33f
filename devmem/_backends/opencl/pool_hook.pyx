"""The common case of the hook on PyOpenCL's `MemoryPool`. Every temporary passes it, so it is compiled."""

from ..._native.allocation cimport track_external
from ..._native.counters cimport ProcessTotals

from ..._core import ledger as _books


cdef ProcessTotals process = _books.ledger


def pool_hook(original, general_hook, tracker, dict known_pools not None, str tag not None):
    """Stands for `original`, a method that gives out memory.

    It counts a plain request to one of `known_pools` by itself, and leaves all others to `general_hook`.
    The buffer's keepalive goes in its attribute `tag`.
    """

    def allocate(pool, *args, **kwargs):
        known = known_pools.get(id(pool))
        is_plain = len(args) == 1 and not kwargs and process.sanitizer is None and process.cap_for is None
        if known is None or not is_plain:
            return general_hook(pool, *args, **kwargs)
        size = args[0]
        try:
            made = original(pool, size)
        except Exception as error:
            tracker.failed(error, args, kwargs)
            raise
        if size and made is not None:
            tracker.latest = account = known[1]
            setattr(made, tag, track_external(account, size))
        return made

    return allocate
