"""Write the default dtype into a graph, where Inductor would otherwise take another."""

from __future__ import annotations

import torch
from torch import fx

from ..joint import ops


def state_dtype_of_draws(captured: fx.GraphModule) -> None:
    """Inductor draws in float32 unless told, although the rest of the graph was traced for the default dtype."""
    for node in captured.graph.nodes:
        if node.target in (torch.rand, torch.randn) and node.kwargs.get("dtype") is None:
            node.update_kwarg("dtype", node.meta["example_value"].dtype)
    captured.recompile()


def state_default_dtype(module: fx.GraphModule) -> None:
    """Inductor compiles backward when it first runs, by which time the default may have changed."""
    for node in list(filter(ops.is_operator, module.graph.nodes)):
        made = ops.result(node)
        operands = [source for source in node.all_input_nodes if isinstance(ops.result(source), torch.Tensor)]
        if not isinstance(made, torch.Tensor) or any(_has_fractions(ops.result(source)) for source in operands):
            continue
        passed = {argument.name: value for argument, value in ops.arguments(node) if argument.kwarg_only}
        if "dtype" in passed:  # a factory
            if passed["dtype"] is None and _has_fractions(made):
                node.update_kwarg("dtype", made.dtype)
        elif torch.Tag.pointwise in node.target.tags and (_has_fractions(made) or _compares_with_float(node)):
            for source in operands:
                _convert(source, node, made.dtype if _has_fractions(made) else torch.get_default_dtype())
    module.recompile()


def _has_fractions(tensor: torch.Tensor) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())


def _compares_with_float(node: fx.Node) -> bool:
    is_comparison = ops.short_name(node) in ("eq", "ne", "lt", "le", "gt", "ge")
    return is_comparison and isinstance(fx.map_arg(node.args, ops.result)[1], float | torch.SymFloat)


def _convert(source: fx.Node, reader: fx.Node, dtype: torch.dtype) -> None:
    if ops.short_name(reader) == "where" and source is reader.args[0]:
        return
    with reader.graph.inserting_before(reader):
        converted = reader.graph.call_function(torch.ops.prims.convert_element_type.default, (source, dtype))
    converted.meta["val"] = ops.result(source).to(dtype)
    reader.replace_input_with(source, converted)
