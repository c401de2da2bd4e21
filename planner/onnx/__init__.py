"""Reads an ONNX file as a forward-only graph, without its weights."""

from __future__ import annotations

import os
from pathlib import Path

from ..formats.text import StrPath
from ..support.documents import Document
from ..support.errors import at, no_such_file, require
from .convert import convert
from .dims import infer_tensors
from .file import load_without_weights
from .folded import restore_batch_norms
from .fusions import fuse
from .model import parse_model


def read_model(path: StrPath) -> Document:
    require("onnx", "onnx")
    if not os.path.exists(path):
        raise no_such_file(os.fspath(path))
    with at(os.fspath(path)):
        model = parse_model(load_without_weights(Path(path)))
        tensors = infer_tensors(model)
        fuse(model.graph, tensors)
        restore_batch_norms(model.graph, tensors)
        return convert(model, tensors, Path(path).name.partition(".")[0])
