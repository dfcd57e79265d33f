cimport cython
from libc.stdint cimport int64_t

from . cimport capi
from .gate cimport Gate
from .places cimport Place, Places

cdef bint COMPILED
cdef Gate gate
cdef Places places
cdef Ledger _ledger


@cython.final
cdef class Tally:
    cdef readonly Account account
    cdef readonly object file, line, function, label
    cdef public bint listed
    cdef readonly int64_t users, live_count, external_count, live_bytes, retained_bytes, external_bytes

    @cython.locals(account=Account, total=int64_t)
    cdef void add(self, int64_t nbytes) noexcept
    cdef void retain(self, int64_t nbytes) noexcept
    cdef void remove(self, int64_t nbytes, bint retained) noexcept
    cpdef void add_external(self, int64_t nbytes, int64_t count) noexcept


@cython.final
cdef class Account:
    cdef readonly object id, capacity, meter, heaps, contexts, seen_contexts, contexts_made, departures
    cdef public int64_t in_use, peak, reserved, leaked_count, driver_allocs
    cdef object _lines, _prune_at

    @cython.locals(tally=Tally)
    cdef Tally cached_tally(self, Place place, label)
    cpdef Tally tally(self, Place place, label)


@cython.final
cdef class Sighting:
    cdef readonly Account account
    cdef readonly int64_t nbytes, serial
    cdef readonly Place place
    cdef readonly Tally tally
    cdef readonly object hold

    cpdef end(self)
    cpdef settle(self)
    cdef _enter(self, Tally tally)


@cython.final
cdef class Ledger:
    cdef readonly dict accounts, sightings, gauges
    cdef public int64_t in_use, peak, external, high, serial
    cdef public object observer

    cdef observe(self, Place place)
