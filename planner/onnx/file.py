"""Loads a model's structure. `onnx.load` would read every weight in the file, so large tensors are skipped here."""

from __future__ import annotations

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from ..support import limits
from ..support.errors import InputError, require
from .external import read_constants

_SMALL_BYTES = 16 * 2**10  # a message up to this size is kept whole: it may be a constant that shapes depend on
# For each message of onnx.proto, the numbers of the fields that can lead to a tensor.
_FIELDS = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "tensor": {},
}
_TENSOR_DATA = frozenset({4, 5, 6, 7, 9, 10, 11})
_VARINT, _SIZED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}
_LFS_POINTER = b"version https://git-lfs"


class _Damaged(Exception):
    pass


def load_without_weights(path: Path) -> Any:
    onnx, message = require("onnx", "onnx"), require("google.protobuf.message", "onnx")
    try:
        with path.open("rb") as stream:
            if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise InputError("this is a Git LFS pointer, not the model. Fetch it with: git lfs pull")
            end = stream.seek(0, io.SEEK_END)
            stream.seek(0)
            model = onnx.ModelProto.FromString(_without_data(stream, end, "model", 0))
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror or error}") from None
    except (_Damaged, message.DecodeError):
        raise InputError("not an ONNX model, or one that is damaged or cut short") from None
    if not model.graph.node:
        raise InputError("the file is empty" if end == 0 else "not an ONNX model, or one with no nodes")
    read_constants(_tensors(model, "model"), path)
    return model


def _tensors(message: Any, kind: str) -> Iterator[Any]:
    if kind == "tensor":
        yield message
    for field, content in message.ListFields():
        if inner_kind := _FIELDS[kind].get(field.number):
            for inner in [content] if hasattr(content, "ListFields") else content:
                yield from _tensors(inner, inner_kind)


def _without_data(stream: BinaryIO, end: int, kind: str, depth: int) -> bytes:
    if depth > limits.NESTING:
        raise InputError("its subgraphs are nested too deeply")
    kept = bytearray()
    for tag, start, stop in _fields(stream, end):
        number, is_sized = tag >> 3, tag & 7 == _SIZED
        if kind == "tensor" and number in _TENSOR_DATA:
            continue
        stream.seek(start)
        if is_sized and stop - start > _SMALL_BYTES and number in _FIELDS[kind]:
            content = _without_data(stream, stop, _FIELDS[kind][number], depth + 1)
        elif len(kept) + stop - start > limits.FILE_BYTES:
            raise InputError(f"larger than the limit of {limits.FILE_BYTES >> 20} MiB, even without its weights")
        else:
            content = stream.read(stop - start)
        kept += _encoded(tag) + (_encoded(len(content)) if is_sized else b"") + content
    return bytes(kept)


def _fields(stream: BinaryIO, end: int) -> Iterator[tuple[int, int, int]]:
    """The tag of each field of a protobuf message, and where its content starts and stops."""
    while stream.tell() < end:
        tag = _varint(stream)
        start, wire_type = stream.tell(), tag & 7
        if wire_type == _VARINT:
            _varint(stream)
            stop = stream.tell()
        elif wire_type == _SIZED:
            size = _varint(stream)
            start, stop = stream.tell(), stream.tell() + size
        else:
            stop = start + _FIXED_WIDTHS.get(wire_type, end + 1)
        if stop > end or tag >> 3 == 0:
            raise _Damaged
        yield tag, start, stop
        stream.seek(stop)


def _varint(stream: BinaryIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        if not (byte := stream.read(1)):
            break
        number |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return number
    raise _Damaged


def _encoded(number: int) -> bytes:
    groups = [(number >> shift) & 0x7F for shift in range(0, max(number.bit_length(), 1), 7)]
    return bytes([group | 0x80 for group in groups[:-1]] + groups[-1:])
