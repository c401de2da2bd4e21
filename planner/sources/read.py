"""Decides which reader a source needs. Importers load only when used, so that a graph file is read at once."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from ..cost.sizing import dimension_names
from ..formats.graph_file import parse_graph
from ..formats.text import source_name
from ..importing.locating import is_configuration, is_script, locate, read_source_json
from ..importing.options import ImportOptions
from ..ir.graph import Graph
from ..support.documents import Document
from ..support.errors import InputError, require, require_installed

WEIGHT_FILES = (".pt", ".pth", ".pt2", ".ckpt", ".bin", ".safetensors", ".pdparams", ".pdiparams")


def read_source(source: Any, inputs: Any = None, **import_options: Any) -> Graph:
    """Read a path, a model's name, a document, or a live model with its example `inputs`. See docs/importing.md."""
    options = ImportOptions.of(import_options)
    if callable(source):
        return _read_live(source, inputs, options)
    if inputs is not None:
        raise InputError("example inputs go with a PyTorch model or a JAX function, not with a file")
    if isinstance(source, Mapping):
        return _read_document(dict(source), "graph", options)
    if isinstance(source, str | os.PathLike):
        return _read_named(os.fspath(source), options)
    raise InputError(f"cannot load a {type(source).__name__}: give a path, a graph document, or a model")


def _read_named(source: str, options: ImportOptions) -> Graph:
    source = locate(source, options)
    if is_script(source):
        return _read_in_child("sources.script:import_script", source, options)
    if source != "-" and not os.path.exists(source):
        return _read_hugging_face(source, None, options)
    if source.lower().endswith(".onnx"):
        require("onnx", "onnx")
        from ..onnx import read_model

        return _with_sizes(_imported(read_model(source), source), options)
    if source.lower().endswith(WEIGHT_FILES):
        raise InputError(f"{source}: a checkpoint holds weights, not a graph. Give its config.json, or train.py:build.")
    return _read_document(read_source_json(source), source_name(source), options)


def _read_document(document: Any, source: str, options: ImportOptions) -> Graph:
    if is_configuration(document):
        return _read_hugging_face(source, document, options)
    if isinstance(document, dict) and "values" not in document:
        from ..paddle import reading as paddle

        if paddle.is_program(document):
            return _with_sizes(_imported(paddle.read_program(document, source), source), options)
    return _with_sizes(parse_graph(document, source), options)


def _read_hugging_face(source: str, config: Document | None, options: ImportOptions) -> Graph:
    require_installed("torch", "huggingface")
    return _read_in_child("torch.capture.pretrained:import_pretrained", source, options, config=config)


def _read_in_child(entry: str, source: str, options: ImportOptions, **more: Any) -> Graph:
    from ..importing.child import run_in_child

    return _sharded(_imported(run_in_child(entry, source=source, options=asdict(options), **more), source), options)


def _read_live(model: Any, inputs: Any, options: ImportOptions) -> Graph:
    from .live import import_live

    name = getattr(model, "__name__", type(model).__name__)
    if inputs is None:
        raise InputError(f"{name}: give example inputs too, as in planner.load(model, inputs=(x, y))")
    return _sharded(_imported(import_live((model, inputs), name, name, options, options.sizes), name), options)


def _sharded(graph: Graph, options: ImportOptions) -> Graph:
    from ..importing.sharding import sharded

    return sharded(graph, options.shard or 1, options.master_weights)


def _imported(document: Document, source: str) -> Graph:
    """Only imported graphs get defaults: a graph file means exactly what it says."""
    from ..importing.workspace import add_default_workspace

    return parse_graph(add_default_workspace(document), source)


def _with_sizes(graph: Graph, options: ImportOptions) -> Graph:
    """--batch and --seq set the defaults of a finished graph's dimensions of those names."""
    if options == ImportOptions():
        return graph
    options.refuse_all_but(("batch", "seq"), graph.source, "a finished graph")
    names = dimension_names(graph)
    if missing := [name for name in options.sizes if name not in names]:
        hint = f"Bind its own with --dim: {', '.join(names)}." if names else "Its sizes are fixed."
        raise InputError(f'{graph.source}: --{missing[0]} does not apply: no dimension is named "{missing[0]}". {hint}')
    return replace(graph, dims={**graph.dims, **options.sizes})
