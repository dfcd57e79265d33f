cimport cython

from ._core cimport capi
from ._core.arena cimport Arena, Shortcut
from ._core.gate cimport Gate
from ._core.owner cimport Owner

cdef Gate gate
cdef Shortcut shortcut
cdef object Buffer, entered


cdef Owner _blank()


@cython.locals(stack=tuple, arena=Arena)
cdef Arena _arena(queue)
