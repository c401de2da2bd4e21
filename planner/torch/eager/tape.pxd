# The C types of tape.py.
cimport cython

from .tracker cimport Cell, Tracker


@cython.final
@cython.no_gc
cdef class Handle:
    cdef public object tensor, layout, rewrap
    cdef public Tape tape
    cdef public long long value, version, given_id
    cdef public bint is_lent, is_result, is_view_of_weight, is_frozen
    cdef object __weakref__


cpdef tuple layout_of(view)


@cython.final
cdef class Tape:
    cdef public Tracker tracker
    cdef public object segment, template, key, path, stream, reference, measures, rungs, share_bytes, backup
    cdef public long long rank, unit, run, made_bytes, largest_bytes, root_bytes, weight_bytes, untaped_bytes, dropped_bytes
    cdef public bint has_users_function
    cdef public list calls, flows, packs, every, sizes, free, trained, outsiders, dropped
    cdef public dict draws, held, versions, saved, origins, suspects, tokens, away, dropped_roots, takers
    cdef object __weakref__
    cpdef hold(self, value, tensor)
    @cython.locals(handles=list)
    cpdef list handles(self, value)
    @cython.locals(handle=Handle, first=Handle, handles=list)
    cpdef bint drop(self, value, bint is_shared) except -1
    cpdef bint is_stale(self, value) except -1
    @cython.locals(handle=Handle)
    cpdef fill(self, value, tensor, bint is_lent)
    @cython.locals(handle=Handle, missing=list)
    cpdef list missing(self)
