"""What an FX node of a joint graph does: alias, write, draw random numbers, count flops."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch.utils import flop_counter

from .. import compat

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
STAND_IN = "recompute_stand_in"  # node.meta key: a tensor without storage that only carries a shape
OF_FORWARD = "recompute_of_forward"  # node.meta key: eager runs the op in forward, wherever a plan puts it

# Views whose schema does not say so.
UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk"}
SHAPE_QUERIES = {"sym_size", "sym_stride", "sym_numel", "sym_storage_offset", "sym_is_contiguous"}
COLLECTIVE_NAMESPACES = {"_c10d_functional", "_c10d_functional_autograd", "c10d_functional", "c10d", "_dtensor"}
# Ops from any other namespace may hide state, so they run once.
TRUSTED_NAMESPACES = {"aten", "prims", "mkldnn", "inductor"}
# An op that may draw random numbers draws none when one of these arguments is zero or false.
RANDOMNESS_SWITCHES = ("dropout_p", "train", "training")
# Fused attention that PyTorch's flop counter lacks: products of (queries x keys x width) in one run.
ATTENTION_PRODUCTS = {
    "_scaled_dot_product_flash_attention_for_cpu": 2,
    "_scaled_dot_product_flash_attention_for_cpu_backward": 5,
}


# Unfused, flex attention holds at least this many float32 matrices of (queries x keys).
SCORE_MATRICES = {"flex_attention": 2, "flex_attention_backward": 3}
# Ops along one axis, and the position of that argument. A graph names the axis only if it is not the last.
AXIS_ARGUMENTS = {
    **dict.fromkeys(("_softmax", "_safe_softmax", "_log_softmax", "gather", "scatter", "scatter_add"), 1),
    **dict.fromkeys(("_softmax_backward_data", "_log_softmax_backward_data"), 2),
}


def result(node: fx.Node) -> Any:
    """The fake value that the node makes."""
    return node.meta.get("val")


def is_operator(node: fx.Node) -> bool:
    return isinstance(node.target, compat.OpOverload)


def short_name(node: fx.Node) -> str:
    """`mm` for aten.mm.default."""
    if is_operator(node):
        return str(node.target.overloadpacket.__name__)
    return str(getattr(node.target, "__name__", node.target))


def op_type(node: fx.Node) -> str:
    namespace = getattr(node.target, "namespace", None)
    return f"{namespace}.{short_name(node)}" if namespace else short_name(node)


def is_item(node: fx.Node) -> bool:
    """Whether the node picks one result of an op that has several. A Triton kernel's come as a dict."""
    return node.target is operator.getitem and isinstance(result(node.args[0]), list | tuple | dict)


def is_metadata(node: fx.Node) -> bool:
    """Whether the node only works out a size. Such nodes hold no memory and are not ops of the graph."""
    if node.op == "get_attr":
        return not isinstance(result(node), torch.Tensor)
    if node.op == "placeholder":
        return not isinstance(result(node), torch.Tensor)
    if node.op != "call_function" or is_item(node):
        return False
    if node.meta.get(STAND_IN) or short_name(node) in SHAPE_QUERIES:
        return True
    is_number = isinstance(result(node), (*SYMBOLIC, int, float))
    return is_number and not any(isinstance(result(source), torch.Tensor) for source in node.all_input_nodes)


def is_op(node: fx.Node) -> bool:
    return node.op == "call_function" and not is_item(node) and not is_metadata(node)


def arguments(node: fx.Node) -> Iterator[tuple[Any, Any]]:
    """Each argument of the node's schema with what was passed for it."""
    for position, argument in enumerate(compat.schema_of(node.target).arguments if is_operator(node) else ()):
        if position < len(node.args):
            yield argument, node.args[position]
        else:
            yield argument, node.kwargs.get(argument.name, argument.default_value)


def written(node: fx.Node) -> list[fx.Node]:
    """The inputs that the node changes in place."""
    found: list[fx.Node] = []
    for argument, passed in arguments(node):
        if argument.alias_info is not None and argument.alias_info.is_write:
            fx.map_arg(passed, found.append)
    return found


def aliased(node: fx.Node) -> fx.Node | None:
    """The input whose storage the node's results share."""
    if not is_operator(node):
        return None
    if short_name(node) in UNDECLARED_VIEWS or short_name(node) == "wait_tensor":
        return node.args[0]
    if all(returned.alias_info is None for returned in compat.schema_of(node.target).returns):
        return None
    shared = (passed for argument, passed in arguments(node) if argument.alias_info is not None)
    return next((passed for passed in shared if isinstance(passed, fx.Node)), None)


def storage_owner(node: fx.Node) -> fx.Node:
    while (base := aliased(node.args[0] if is_item(node) else node)) is not None:
        node = base
    return node


def bodies(node: fx.Node) -> Iterator[fx.Graph]:
    """The graphs inside a higher-order op such as `cond`."""
    for source in node.all_input_nodes:
        if source.op == "get_attr":
            body = operator.attrgetter(source.target)(node.graph.owning_module)
            if isinstance(body, fx.GraphModule):
                yield body.graph


def nested_nodes(node: fx.Node) -> Iterator[fx.Node]:
    return (inner for body in bodies(node) for inner in body.nodes)


def is_random(node: fx.Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return any(map(is_random, nested_nodes(node)))
    if "backward" in short_name(node):  # fused attention rebuilds its mask from a saved seed
        return False
    passed = {argument.name: value for argument, value in arguments(node)}
    return not any(passed.get(switch) in (0, False) for switch in RANDOMNESS_SWITCHES)


def is_replayable(node: fx.Node) -> bool:
    """Whether restoring the device's default generator makes the node draw the same numbers."""
    own_generator = any(argument.name == "generator" and passed is not None for argument, passed in arguments(node))
    return getattr(node.target, "namespace", None) == "aten" and not own_generator


def is_collective(node: fx.Node) -> bool:
    return getattr(node.target, "namespace", None) in COLLECTIVE_NAMESPACES


def is_effect(node: fx.Node) -> bool:
    if node.op != "call_function":
        return False
    if is_collective(node) or short_name(node) == "with_effects":
        return True
    if short_name(node) == "_assert_tensor_metadata":  # tracing has already checked it
        return False
    return bool(node.is_impure(impure_random=False)) or any(map(is_effect, nested_nodes(node)))


def runs_once(node: fx.Node) -> bool:
    """Whether a second run could differ from the first for a reason that the graph does not show."""
    return not is_operator(node) or node.target.namespace not in TRUSTED_NAMESPACES


def flops(node: fx.Node) -> Any:
    """An int, a SymInt, or None for an op whose time follows from the bytes it moves."""
    if not is_operator(node):
        return None
    args, kwargs = fx.map_arg((node.args, node.kwargs), result)
    if products := ATTENTION_PRODUCTS.get(short_name(node)):
        query, key = args[1:3] if "backward" in short_name(node) else args[:2]
        return 2 * products * math.prod(query.shape) * key.shape[-2]
    if short_name(node) == "_grouped_mm":  # with a 2-D operand, each row or column belongs to one group
        left, right = args[:2]
        return 2 * math.prod(left.shape if right.dim() == 3 else left.shape[-2:]) * right.shape[-1]
    formula = flop_counter.flop_registry.get(node.target.overloadpacket)
    try:
        return formula(*args, **kwargs, out_val=result(node)) if formula else None
    except (AssertionError, RuntimeError):  # a layout that the formula does not know, or a data-dependent size
        return None


def score_bytes(node: fx.Node) -> Any:
    """What flex attention holds of its scores when it is not fused; 0 for any other op."""
    if short_name(node) not in SCORE_MATRICES:
        return 0
    query, key = map(result, node.args[:2])
    return 4 * SCORE_MATRICES[short_name(node)] * math.prod(query.shape[:-1]) * key.shape[-2]


def inner_axis(node: fx.Node) -> int | None:
    """The axis that the op works along, unless it is the last."""
    if not is_operator(node) or node.target.namespace != "aten" or short_name(node) not in AXIS_ARGUMENTS:
        return None
    rank = max(1, result(node.args[0]).dim())
    axis = list(arguments(node))[AXIS_ARGUMENTS[short_name(node)]][1] % rank
    return None if axis == rank - 1 else int(axis)
