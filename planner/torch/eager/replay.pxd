# The C types of replay.py.
cimport cython


@cython.final
@cython.no_gc
cdef class Operand:
    cdef public object value, shape, strides, offset, dtype, requires_grad
    cdef public bint is_repeated


@cython.locals(operand=Operand, arguments=list)
cdef list _arguments(items, dict values, bint is_exact, tuple writable)
