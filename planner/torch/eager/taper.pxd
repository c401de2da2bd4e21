# The C types of taper.py.
cimport cython

from .replay cimport Operand
from .tape cimport Handle, Tape
from .tracker cimport Cell, Tracker


cdef _simple(dtype)
cdef bint _is_view(result, source) except -1


@cython.final
cdef class Taper:
    cdef public Tracker tracker
    cdef public Tape tape
    cdef public object device, listener, observer, mark, spares, inside, function, applying, deferred_widths
    cdef public object refills, shards, other_hooks
    cdef public bint has_hooks, is_taping, tapes_without_grad, is_in_block, is_self_contained, may_draw, may_defer, is_cut_due
    cdef public bint has_partitioned_weights
    cdef public long long alarm_bytes, alarm_size, alarm_calls, small_bytes, packed_bytes, packed_weight_bytes
    cdef public list packs
    cdef dict _refilled, _draws, _switches, _ambients
    cdef object _ambient, _general, __weakref__

    @cython.locals(inputs=list)
    cpdef handle(self, function, types, tuple args, kwargs)
    cdef bint _is_taping_now(self) except -1
    cdef bint _may_be_wide(self, traits, tuple args) except -1
    cpdef before_call(self, traits, args)
    @cython.locals(tape=Tape, cell=Cell, operand=Operand, found=list, version=cython.longlong)
    cdef list _operands(self, items, list inputs)
    @cython.locals(cell=Cell)
    cdef _read(self, Tape tape, tensor, storage)
    @cython.locals(before=Tape, version=cython.longlong, is_shared=cython.bint)
    cdef _hold_root(self, Tape tape, Cell cell, tensor, value)
    @cython.locals(tape=Tape, made=tuple, place=cython.Py_ssize_t, handle=Handle)
    cdef _note(self, function, traits, args, kwargs, list inputs, result, draws, tuple written, saved)
    @cython.locals(cell=Cell)
    cdef _read_refilled(self, Tape tape, Cell cell, refill)
    cdef _present_ambient(self, traits)
    @cython.locals(cell=Cell)
    cdef _made(self, Tape tape, tensor, bint is_blank)
    cdef _new_value(self, Tape tape, Cell cell, tensor)
    cpdef count(self, result)
    @cython.locals(handle=Handle)
    cpdef pack(self, tensor)
    @cython.locals(tape=Tape, cell=Cell, handle=Handle, packs=list, size=cython.longlong)
    cpdef bind_packs(self)
    @cython.locals(tape=Tape, cell=Cell, cells=list, number=cython.Py_ssize_t)
    cpdef bint borrow(self, template, tensors) except -1
    @cython.locals(tape=Tape, cell=Cell, handle=Handle, packs=list, expected=list, number=cython.Py_ssize_t)
    cpdef bind_borrowed(self, template, results)
