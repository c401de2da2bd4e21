"""Reads the small constants that a model keeps in external data files, since shapes may depend on them."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from math import prod
from pathlib import Path
from typing import Any

from ..ir.dtypes import BITS, canonical_dtype
from ..support.errors import InputError, quote

MOST_ELEMENTS = 512  # of a tensor that a shape may be computed from


def read_constants(tensors: Iterable[Any], model_path: Path) -> None:
    """The files need not exist. A constant that cannot be read is left without contents."""
    unread = []
    for tensor in tensors:
        if tensor.data_location != tensor.EXTERNAL:
            continue
        entries = {entry.key: entry.value for entry in tensor.external_data}
        # onnx would follow these itself, and from the working folder.
        for field in ("data_location", "external_data", "raw_data"):
            tensor.ClearField(field)
        if not 0 < prod(tensor.dims) <= MOST_ELEMENTS:
            continue
        try:
            tensor.raw_data = _read(tensor, entries, model_path.parent.resolve())
        except (InputError, OSError, RuntimeError, TypeError, ValueError) as error:
            if tensor.data_type == tensor.INT64:  # the type of shapes; a missing weight is no news
                cause = getattr(error, "strerror", None) or error
                unread.append(f"{quote(tensor.name)} cannot be read from {quote(entries.get('location'))} ({cause})")
    if unread:
        message = "recompute: %s: the constant %s. Shapes that depend on it stay unknown."
        logging.getLogger("recompute").warning(message, model_path, unread[0])


def _read(tensor: Any, entries: dict[str, str], folder: Path) -> bytes:
    """onnx's own reader takes any length that the file states, and its older releases follow links."""
    path = (folder / entries.get("location", "")).resolve()
    if not path.is_relative_to(folder):
        raise InputError("it is outside the model's folder")
    if not path.is_file():
        raise InputError("it is missing")
    size = -(-prod(tensor.dims) * BITS[canonical_dtype(tensor.DataType.Name(tensor.data_type))] // 8)
    offset = int(entries.get("offset", 0))
    if not 0 <= offset <= path.stat().st_size - size or int(entries.get("length", size)) < size:
        raise InputError("it is cut short")
    with path.open("rb") as stream:
        stream.seek(offset)
        return stream.read(size)
