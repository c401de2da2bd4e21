"""Keeps an output from replacing anything that its source is made of."""

from __future__ import annotations

import mmap
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress

from ..formats.text import StrPath
from ..importing.locating import file_of
from ..support.errors import InputError, PlannerError
from .read import WEIGHT_FILES

# A script may import or load any of these, which is not known before it has run. We write none of them.
_MODEL_FILES = (".py", ".onnx", *WEIGHT_FILES)
# An entry of a tensor's `external_data` as protobuf writes it, up to the length of the file's name.
_ONNX_LOCATION = re.compile(rb"\n\x08location\x12([\x01-\xff])\x01?")


def check_not_input(output: StrPath, source: StrPath) -> None:
    """Raise InputError if writing `output` would lose the source, under any spelling of either."""
    target = os.path.realpath(output)  # as the writer resolves it, also through a folder that does not exist
    if not os.path.isfile(target):
        return
    if any(os.path.samestat(given, os.stat(target)) for given in _inputs(os.fspath(source))):
        raise InputError(f"{os.fspath(output)!r} is the input too, and writing to it would lose that.")
    if target.lower().endswith(_MODEL_FILES):
        raise InputError(f"{os.fspath(output)!r} holds code or weights, and writing to it would lose them.")


def _inputs(source: str) -> Iterator[os.stat_result]:
    # A source that cannot be read is reported by its reader.
    with suppress(OSError, ValueError, PlannerError):
        if source == "-":
            yield os.fstat(sys.stdin.fileno())
        path = file_of(source)
        yield os.stat(path)
        if path.lower().endswith(".onnx"):
            yield from map(os.stat, filter(os.path.exists, _external_data(path)))


def _external_data(path: str) -> set[str]:
    """The files that an ONNX model keeps its tensors in. Loading the model to ask would need all its weights."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as model:
        names = {model[found.end() : found.end() + found[1][0]] for found in _ONNX_LOCATION.finditer(model)}
    return {os.path.join(os.path.dirname(path), os.fsdecode(name)) for name in names}
