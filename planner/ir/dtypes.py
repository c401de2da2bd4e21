"""Element widths, under the names that NumPy, PyTorch, Paddle, JAX and ONNX use."""

from __future__ import annotations

import re
from functools import lru_cache

from ..support.errors import InputError, quote, suggest

_NAMES_BY_BITS = {
    0: "float0",
    2: "quint2x4",  # the shape of a quantized tensor counts numbers, not the bytes that they are packed in
    4: "nf4 quint4x2",
    8: "bool qint8 quint8 bits8 bits1x8 bits2x4 bits4x2 float8 float8_e4m3b11fnuz float4_e2m1fn_x2",
    16: "float16 bfloat16 bits16",
    32: "qint32 float32 tfloat32 complex32 bcomplex32",
    64: "float64 complex64",
    128: "complex128 float128",
    256: "complex256",
}
_INTEGERS = {f"{sign}int{bits}": bits for sign in ("", "u") for bits in (*range(1, 9), 16, 32, 64, 128)}
# A narrow float is named for its exponent and mantissa, which leave one bit for the sign unless it is unsigned.
_SIGN_BITS = {"": 1, "fn": 1, "fnuz": 1, "fnu": 0}
_NARROW_FLOATS = {
    f"float{bits}_e{exponent}m{bits - sign - exponent}{suffix}": bits
    for bits in range(2, 9)
    for suffix, sign in _SIGN_BITS.items()
    for exponent in range(1, bits - sign + 1)
}
BITS = {name: bits for bits, names in _NAMES_BY_BITS.items() for name in names.split()} | _INTEGERS | _NARROW_FLOATS

# XLA and MLIR shorten the kind: "s4", "ui8", "f8E4M3FN".
_SHORT_KINDS = {"int": ("s", "i", "si"), "uint": ("u", "ui"), "float": ("f", "fp")}

# Where the frameworks disagree, the machine-learning meaning wins: "float" and "int" are 32 bits wide.
_OTHER_SPELLINGS = {
    "bool": "boolean pred i1 b1",
    "uint1": "bit",
    "int8": "char byte",
    "uint8": "ubyte string",  # a string has no fixed width, and counts as the least
    "int16": "short",
    "uint16": "ushort",
    "int32": "int intc",
    "uint32": "uint uintc",
    "int64": "long longlong intp",
    "uint64": "ulong ulonglong uintp",
    "float4_e2m1fn": "fp4 float4 float4e2m1",
    "float6_e2m3fn": "float6e2m3",
    "float6_e3m2fn": "float6e3m2",
    "float8_e4m3fn": "fp8e4m3",
    "float8_e8m0fnu": "float8e8m0",
    "float16": "half",
    "bfloat16": "bf16",
    "float32": "float single",
    "tfloat32": "tf32",
    "float64": "double",
    "float128": "longdouble",
    "complex32": "chalf",
    "complex64": "c64 complex cfloat csingle",
    "complex128": "c128 cdouble",
    "complex256": "clongdouble",
}
_CANONICAL = {name.replace("_", ""): name for name in BITS}
_CANONICAL |= {
    short + spelling.removeprefix(kind): name
    for spelling, name in _CANONICAL.items()
    for kind, shorts in _SHORT_KINDS.items()
    if spelling.startswith(kind)
    for short in shorts
}
_CANONICAL |= {spelling: name for name, spellings in _OTHER_SPELLINGS.items() for spelling in spellings.split()}
_NAMESPACE = re.compile(
    r"((torch|np|numpy|jnp|jax|paddle|onnx|ml_dtypes|core|tensorproto|vardesc|vartype|datatype)\.)+"
)
_ONNX_TENSOR = re.compile(r"tensor\((.*)\)")


@lru_cache(maxsize=256)
def canonical_dtype(name: str) -> str:
    """The key of `BITS` that a framework's spelling stands for."""
    bare = name.strip().lower()
    if prefix := _NAMESPACE.match(bare):
        bare = bare[prefix.end() :]
    if wrapped := _ONNX_TENSOR.fullmatch(bare):
        bare = wrapped[1]
    if found := _CANONICAL.get(bare.replace("_", "")):
        return found
    hint = suggest(bare, BITS) or ' Use a name such as "float32", or state the size with "bytes".'
    raise InputError(f"unknown dtype {quote(name)}.{hint}")
