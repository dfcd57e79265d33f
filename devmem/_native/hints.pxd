cdef extern from *:
    # Tells the compiler that a branch is rare, so that it lays the usual path out in a straight line.
    bint unlikely(bint condition)
