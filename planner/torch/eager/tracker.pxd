# The C types of tracker.py.
cimport cython


@cython.final
cdef class Ledger:
    cdef public long long scaled_bytes, fixed_bytes
    cpdef void add(self, long long size, int group) noexcept


@cython.final
@cython.no_gc
cdef class Cell:
    cdef public Ledger ledger
    cdef public long long nbytes, value, version
    cdef public int group
    cdef public bint is_weight, is_saved, is_blank, is_exposed, has_stale_cast
    cdef public object storage, tape, earlier, origin, dtype


@cython.final
cdef class Tracker:
    cdef public Ledger seen, unseen
    cdef public long long hidden_bytes, most_bytes
    cdef public object device, name
    cdef object __weakref__
    cpdef Cell add(self, storage, int group)
    @cython.locals(cell=Cell)
    cpdef Cell get(self, storage)
    cpdef Cell find(self, storage)
    cpdef regroup(self, Cell cell, int group)
