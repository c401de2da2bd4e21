"""Which PyTorch functions treat rows independently, and what each does to a pending call.

A rule is given a `Use`, in whose arguments each deferred tensor is its `Pending`. It evaluates nothing. It returns
another Pending if the result is still wide, or a `Narrow` that says how to evaluate it.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from math import prod
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from ... import compat
from ..op_info import is_plain, mapped
from ..traits import PRODUCTS, words
from .expression import Expression, Leaf, Modes, RowOp, Rows, select
from .pending import Pending
from .products import product, product_operands

NARROW = 2  # a result this many times narrower than the wide product is held whole


class Unsplittable(Exception):
    pass


@dataclass(frozen=True)
class Narrow:
    source: Pending  # stands for the call, and is never made
    rows: Expression
    row_count: int
    finish: Callable[[Any], Any]
    scale: torch.Tensor | float | None = None  # of the sum of all its elements, if only that is wanted


@dataclass(frozen=True)
class Use:
    """One call of a PyTorch function on a deferred tensor."""

    function: Any
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    @property
    def subject(self) -> Pending:
        _require(isinstance(first := self.args[0], Pending) and first.is_by_rows)
        return first  # type: ignore[no-any-return]

    @property
    def tensors(self) -> dict[Any, Any]:
        """By position or keyword."""
        arguments = (*enumerate(self.args), *self.kwargs.items())
        return {key: item for key, item in arguments if isinstance(item, torch.Tensor | Pending)}

    @property
    def operands(self) -> list[Pending]:
        return [item for item in self.tensors.values() if isinstance(item, Pending)]

    @property
    def modes(self) -> Modes:
        return Modes.present(self.operands[0].sites[0].device.type)

    def wide(self, rows: Expression, shape: Sequence[int], dtype: torch.dtype, **traits: Any) -> Pending:
        pending = Pending((self.function, self.args, self.kwargs), rows, shape, dtype, self.modes)
        vars(pending).update(traits)
        return pending

    def narrow(self, rows: Expression, lead: Sequence[int]) -> Narrow:
        """Its result has these axes in place of the rows."""

        def finish(made: Any) -> Any:
            if isinstance(made, torch.Tensor):
                return made.view((*lead, *made.shape[1:]))
            return type(made)([finish(part) for part in made])

        return Narrow(self.wide(rows, (*lead, 1), torch.float32), rows, prod(lead), finish)

    def total(self, rows: Expression, row_count: int, scale: Any, dtype: torch.dtype, plus: Any = None) -> Narrow:
        _require(dtype.is_floating_point)

        def finish(total: torch.Tensor) -> torch.Tensor:
            return total.to(dtype) if plus is None else total.to(dtype) + plus

        return Narrow(self.wide(rows, (row_count, 1), dtype), rows, row_count, finish, scale)


def rule_for(name: str) -> Callable[[Use], Any] | None:
    return _RULES.get(name)


def _require(condition: object) -> None:
    if not condition:
        raise Unsplittable


def _no_rows(pending: Pending) -> torch.Tensor:
    with compat.modes_off():
        return torch.empty((0, pending.shape[-1]), dtype=pending.dtype, device=pending.sites[0].device)


def _tried(run: Callable[..., Any], samples: Sequence[Any]) -> Any:
    """On no rows at all, which gives the result's type and width."""
    with torch.no_grad(), compat.modes_off():
        return run(*samples)


def _with_operands(use: Use, places: list[Any]) -> Callable[..., Any]:
    """The call, with other tensors at these positions or keywords."""
    args = [None if at in places else item for at, item in enumerate(use.args)]
    kwargs, function = {key: item for key, item in use.kwargs.items() if key not in places}, use.function
    _require(not any(isinstance(item, Pending) for item in (*args, *kwargs.values())))

    def run(*tensors: torch.Tensor) -> Any:
        given = dict(zip(places, tensors, strict=True))
        named = {key: tensor for key, tensor in given.items() if isinstance(key, str)}
        return function(*(given.get(at, item) for at, item in enumerate(args)), **kwargs, **named)

    return run


def _by_rows(tensor: Any, shape: Sequence[int], has_columns: bool = True) -> tuple[Expression, torch.Tensor]:
    """An operand of a result of this shape, and a sample of it."""
    lead = tuple(shape[:-1] if has_columns else shape)
    if isinstance(tensor, Pending):
        _require(has_columns and tensor.is_by_rows and tuple(tensor.shape[:-1]) == lead)
        return tensor.rows, _no_rows(tensor)
    _require(is_plain(tensor))
    own_lead, tail = (tensor.shape[:-1], tuple(tensor.shape[-1:])) if has_columns else (tensor.shape, ())
    if all(size == 1 for size in own_lead):
        constant = tensor if tensor.dim() <= has_columns else tensor.reshape(1, *tail)
        return Leaf(constant), constant
    _require(prod(own_lead) == prod(lead) or prod(tail) == 1)  # or spreading it over the rows would be a wide copy
    rows = tensor.expand(*lead, *tail).reshape(-1, *tail)
    return Rows(rows), rows[:0]


def _pointwise(use: Use) -> Any:
    if use.kwargs.get("inplace"):
        return _in_place(replace(use, kwargs={**use.kwargs, "inplace": False}))
    tensors = use.tensors
    shape = np.broadcast_shapes(*(tensor.shape for tensor in tensors.values()))
    inputs, samples = zip(*(_by_rows(tensor, shape) for tensor in tensors.values()), strict=True)
    run = _with_operands(use, list(tensors))
    return use.wide(RowOp(run, inputs, use.modes), shape, _tried(run, samples).dtype)


def _in_place(use: Use, function: Any = None) -> Any:
    """The tensor takes on a new expression, if nothing else in use shares its storage or may have saved it."""
    subject = use.subject
    _require(not (subject.base or subject).is_given)
    family = (subject.base or subject).later()
    _require(not any(each.was_chunked or each.tensor() is not None for each in family if each is not subject))
    _require(not subject.was_chunked and not (subject.needs_gradient and subject.saves_its_result))
    _require(not any(each.requires_grad for each in use.tensors.values() if isinstance(each, torch.Tensor)))
    _require(len(use.operands) == 1 and torch.is_grad_enabled() == subject.modes.with_grad)
    name = use.name.replace("__i", "__") if use.name.startswith("__i") else use.name.removesuffix("_")
    function = function or (use.function if name == use.name else getattr(torch.Tensor, name))
    made = _pointwise(replace(use, function=function))
    _require((made.shape, made.dtype) == (subject.shape, subject.dtype))
    made.tensor = subject.tensor
    return made


def _assign(use: Use) -> Any:
    """A number to some columns of every row, as in `scores[..., banned] = -inf`."""
    _, index, number = use.args
    *rows, columns = index
    _require(isinstance(index, tuple) and type(number) in (int, float))
    _require(all(entry is ... or (isinstance(entry, slice) and entry == slice(None)) for entry in rows))
    _require(... in rows or len(index) == len(use.subject.shape))
    _require(isinstance(columns, list | slice | torch.Tensor) or type(columns) is int)
    is_assigned = torch.zeros(use.subject.shape[-1], dtype=torch.bool, device=use.subject.sites[0].device)
    _require(not isinstance(columns, torch.Tensor) or columns.dim() < 2)
    is_assigned[columns] = True
    return _in_place(replace(use, args=(use.subject, is_assigned, number)), torch.Tensor.masked_fill)


def _stack(use: Use) -> Any:
    """Only a reduction over the new axis can follow in chunks, as for a mixture of two distributions."""
    parts, axis = use.args[0], use.argument(1, "dim", 0)
    _require(all(isinstance(part, Pending) and part.is_by_rows for part in parts) and use.kwargs.keys() <= {"dim"})
    _require(len({(part.shape, part.dtype) for part in parts}) == 1)
    shape, modes = list(parts[0].shape), replace(use, args=tuple(parts)).modes
    _require(-len(shape) - 1 <= axis <= len(shape))
    shape.insert(axis := axis % (len(shape) + 1), len(parts))
    rows = RowOp(lambda *chunks: torch.stack(chunks, -1), tuple(part.rows for part in parts), modes)
    pending = Pending((use.function, use.args, use.kwargs), rows, shape, parts[0].dtype, modes)
    pending.stack_axis = axis
    return pending


def _across_stack(use: Use) -> Any:
    stack, axis = use.args[0], use.argument(1, "dim")
    _require(use.name in ("amax", "amin", "logsumexp", "mean", "sum") and len(use.args) + len(use.kwargs) == 2)
    _require(type(axis) is int and axis in (stack.stack_axis, stack.stack_axis - len(stack.shape)))
    function, shape = use.function, [size for at, size in enumerate(stack.shape) if at != stack.stack_axis]
    dtype = _tried(function, [_no_rows(stack), -1]).dtype
    return use.wide(RowOp(lambda chunk: function(chunk, -1), (stack.rows,), use.modes), shape, dtype)


def _cast(use: Use) -> Any:
    subject = use.subject
    _require(use.name != "type" or len(use.args) > 1)
    like = [_no_rows(item) if isinstance(item, Pending) else item for item in use.args[1:]]
    run, sample = _with_operands(replace(use, args=(subject, *like)), [0]), _no_rows(subject)
    made = _tried(run, [sample])
    _require(made.device == sample.device)
    return subject if made is sample else use.wide(RowOp(run, (subject.rows,), use.modes), subject.shape, made.dtype)


def _view_of(use: Use, rows: Expression, shape: Sequence[int], **traits: Any) -> Pending:
    subject = use.subject
    if subject.modes.with_grad and not torch.is_grad_enabled():
        rows = RowOp(torch.Tensor.detach, (rows,), use.modes)
    return use.wide(rows, shape, subject.dtype, **{"base": subject.base or subject, **traits})


def _detach(use: Use) -> Any:
    rows = RowOp(torch.Tensor.detach, (use.subject.rows,), use.modes._replace(with_grad=False))
    return _view_of(use, rows, use.subject.shape)


def _on_shapes(use: Use) -> Any:
    """The call on a tensor that has the subject's shape and nothing else."""
    with compat.modes_off():
        like = torch.empty(use.subject.shape, dtype=use.subject.dtype, device="meta")
    return _tried(_with_operands(use, [0]), [like])


def _reshape(use: Use) -> Any:
    subject, made = use.subject, _on_shapes(use)
    _require(made.dtype == subject.dtype and made.shape[-1:] == subject.shape[-1:])
    return _view_of(use, subject.rows, made.shape)


def _transpose(use: Use) -> Any:
    subject = use.subject
    made, (_, rows, columns) = _on_shapes(use), subject.shape
    _require(made.stride() == (rows * columns, 1, columns) and rows > 1)
    return _view_of(use, subject.rows, made.shape, is_transposed=True)


def _row_numbers(subject: Pending) -> torch.Tensor:
    return torch.arange(subject.row_count, device=subject.sites[0].device).view(subject.shape[:-1])


def _index(use: Use) -> Any:
    subject, index = use.subject, use.args[1]
    index = index if isinstance(index, tuple) else (index,)
    _require(not any(isinstance(entry, Pending | np.ndarray | bool) for entry in index))
    if len(index) == len(subject.shape) and isinstance(index[-1], torch.Tensor):
        return _picked(use, index)
    columns: Any = slice(None)
    axes = sum(
        e.dim() if isinstance(e, torch.Tensor) and e.dtype is torch.bool else e is not None and e is not ...
        for e in index
    )
    is_view = not any(isinstance(entry, torch.Tensor | list | range | tuple) for entry in index)
    if index[-1] is not ... and (axes == len(subject.shape) or any(entry is ... for entry in index)):
        *index, columns = index
    _require(isinstance(columns, slice) and (not index or index[-1] is not None) and (columns.step or 1) > 0)
    lead, rows = subject.shape[:-1], subject.rows
    if not all(entry is ... or (isinstance(entry, slice) and entry == slice(None)) for entry in index):
        numbers = _row_numbers(subject)[tuple(index)]
        _require(numbers.numel())
        lead, rows = numbers.shape, select(rows, numbers.flatten())
    width = len(range(subject.shape[-1])[columns])
    _require(width > 1)
    if width != subject.shape[-1]:
        rows = RowOp(lambda chunk: chunk[:, columns], (rows,), use.modes)
    return _view_of(use, rows, (*lead, width), **({} if is_view else {"base": None}))


def _picked(use: Use, index: tuple[Any, ...]) -> Any:
    """`scores[arange(n), labels]` is a gather."""
    subject = use.subject
    *places, columns = index
    _require(columns.dtype is torch.long and all(isinstance(each, torch.Tensor | range | list) for each in places))
    numbers = _row_numbers(subject)[tuple(places)]
    numbers, columns = torch.broadcast_tensors(numbers, columns.to(numbers.device))
    _require(0 < numbers.numel() <= subject.row_count)  # or rows would be made many times over

    def pick(chunk: torch.Tensor, at: torch.Tensor) -> torch.Tensor:
        return chunk[torch.arange(len(at), device=chunk.device), at]  # this saves the labels themselves, as eager does

    inputs = select(subject.rows, numbers.flatten()), Rows(columns.reshape(-1))
    return use.narrow(RowOp(pick, inputs, use.modes), numbers.shape)


def _broadcast(use: Use) -> Any:
    """As `Categorical.log_prob` does, which leaves the wide tensor as it is."""
    shape = np.broadcast_shapes(*(item.shape for item in use.args))
    _require(all(operand.shape == shape for operand in use.operands))
    return tuple(item if isinstance(item, Pending) else item.expand(shape) for item in use.args)


def _pieces(use: Use) -> Any:
    """`chunk`, `split` and `unbind` are slices."""
    subject = use.subject
    axis = use.argument(1 if use.name == "unbind" else 2, "dim", 0) % len(subject.shape)
    before, start, pieces = (slice(None),) * axis, 0, []
    for piece in _on_shapes(use):
        stop = start + (1 if use.name == "unbind" else piece.shape[axis])
        index = (*before, start if use.name == "unbind" else slice(start, stop))
        pieces.append(_index(Use(torch.Tensor.__getitem__, "__getitem__", (subject, index), {})))
        start = stop
    return tuple(pieces)


def _along_columns(use: Use) -> Any:
    """An op along the last axis: it may keep the width, narrow it, or drop the axis."""
    if getattr(use.args[0], "stack_axis", None) is not None:
        return _across_stack(use)
    subject, position = use.subject, _AXIS_POSITIONS.get(use.name, 1)
    keyword = "axis" if "axis" in use.kwargs else "dim"
    axis = use.argument(position, keyword, -1 if use.name in ("glu", "topk") else None)
    if axis is None and use.name in ("sum", "mean") and len(use.args) == 1 and not any(use.kwargs.values()):
        scale = 1.0 if use.name == "sum" else 1 / prod(subject.shape)
        return use.total(subject.rows, subject.row_count, scale, subject.dtype)
    axis = axis[0] if isinstance(axis, list | tuple) and len(axis) == 1 else axis
    _require(type(axis) is int and axis in (-1, len(subject.shape) - 1))
    if position < len(use.args):
        on_rows = replace(use, args=(*use.args[:position], -1, *use.args[position + 1 :]))
    else:
        on_rows = replace(use, kwargs={**use.kwargs, keyword: -1})
    tensors, lead = use.tensors, subject.shape[:-1]
    _require(all(tensor.shape[:-1] == lead for tensor in tensors.values()))
    inputs, samples = zip(*(_by_rows(tensor, subject.shape) for tensor in tensors.values()), strict=True)
    rows = RowOp(run := _with_operands(on_rows, list(tensors)), inputs, use.modes)
    made = _tried(run, samples)
    stays_wide = use.name == "glu" or subject.is_open
    if isinstance(made, tuple) or made.dim() < 2 or not (stays_wide or NARROW * made.shape[1] > subject.shape[-1]):
        return use.narrow(rows, lead)
    return use.wide(rows, (*lead, made.shape[1]), made.dtype)


def _norm(use: Use) -> Any:
    subject, tensors = use.subject, use.tensors
    _require(len(use.operands) == 1 and tuple(use.argument(1, "normalized_shape")) == tuple(subject.shape[-1:]))
    constants, run = list(tensors.values())[1:], _with_operands(use, list(tensors))
    rows = RowOp(run, (subject.rows, *map(Leaf, constants)), use.modes)
    return use.wide(rows, subject.shape, _tried(run, [_no_rows(subject), *constants]).dtype)


def _dropout(use: Use) -> Any:
    """Chunks would draw other masks, so only a dropout that does nothing is passed over."""
    _require(use.argument(1, "p", 0.5) == 0 or not use.argument(2, "training", use.kwargs.get("train", True)))
    return use.args[0]


def _product(use: Use) -> Any:
    source = use.operands[0]
    _require(len(use.operands) == 1 and source.is_by_rows)
    with compat.modes_off():
        like = torch.empty((), dtype=source.dtype, device=source.sites[0].device).expand(source.shape)
    operands = product_operands(use.name, *mapped((use.args, use.kwargs), Pending, lambda _: like))
    _require(operands and operands[0] is like)
    assert operands is not None
    weight = operands[1] if use.name == "linear" else operands[1].T
    # The next layer's stretch is one of its own.
    _require(source.is_open or NARROW * len(weight) <= source.sites[0].width)
    made = product(source.rows, source.dtype, weight, operands[2], use.modes, source.sites[0].evaluator.device)
    _require(made)
    assert made is not None
    lead = source.shape[:-1]
    return use.wide(made[0], (*lead, len(weight)), made[1]) if source.is_open else use.narrow(made[0], lead)


def _known_kernel(use: Use) -> Any:
    """A library's own, which is known to treat rows independently. Its other tensors are weights."""
    source, tensors = use.operands[0], use.tensors
    _require(source.is_open and all(each.is_by_rows and each.shape == source.shape for each in use.operands))
    run = _with_operands(use, list(tensors))
    with compat.modes_off():  # a kernel may not take an empty tensor
        samples = [
            _no_rows(each).new_zeros(1, each.shape[-1]) if isinstance(each, Pending) else each
            for each in tensors.values()
        ]
    made = _tried(run, samples)
    inputs = tuple(each.rows if isinstance(each, Pending) else Leaf(each) for each in tensors.values())
    return use.wide(RowOp(run, inputs, use.modes), (*source.shape[:-1], made.shape[1]), made.dtype)


_signature = cache(inspect.signature)


def _loss_arguments(use: Use) -> dict[str, Any]:
    bound = _signature(getattr(functional, use.name)).bind(*use.args, **use.kwargs)
    bound.apply_defaults()
    given = dict(bound.arguments)
    _require(use.function is getattr(functional, use.name) and given.pop("size_average") is given.pop("reduce") is None)
    return given


def _class_loss(use: Use) -> Any:
    given = _loss_arguments(use)
    scores, target, reduction, weight = given.pop("input"), given.pop("target"), given.pop("reduction"), given["weight"]
    _require(isinstance(scores, Pending) and reduction in ("none", "sum", "mean"))
    _require((scores.is_transposed or len(scores.shape) == 2) and (weight is None or not weight.requires_grad))
    lead, has_shares = (scores.shape[0], *scores.shape[2:]), target.dtype.is_floating_point
    _require(target.shape == (scores.shape if has_shares else lead) and not (has_shares and scores.is_transposed))
    wanted, sample = _by_rows(target, target.shape, has_shares)
    _require((has_shares or target.dtype is torch.long) and (not isinstance(wanted, Leaf) or isinstance(wanted, Rows)))

    function = use.function  # `use` would keep the scores alive

    def run(chunk: torch.Tensor, labels: torch.Tensor) -> Any:
        return function(chunk, labels, reduction="none", **given)

    with compat.modes_off():
        no_scores = torch.empty((0, scores.shape[1]), dtype=scores.dtype, device=scores.sites[0].device)
    dtype, each = _tried(run, [no_scores, sample]).dtype, RowOp(run, (scores.rows, wanted), use.modes)
    if reduction == "none":
        return use.narrow(each, lead)
    if reduction == "sum" or has_shares:
        return use.total(each, prod(lead), 1.0 if reduction == "sum" else 1 / prod(lead), dtype)
    counted = target != given["ignore_index"]
    shares = counted if weight is None else weight[target * counted] * counted
    whole = shares.sum(dtype=torch.promote_types(dtype, torch.float32))
    # With every label ignored, eager's loss is NaN and its gradients are zeros.
    scale, plus = torch.where(whole == 0, 0, 1 / whole), torch.where(whole == 0, torch.nan, 0).to(dtype)
    return use.total(each, prod(lead), scale, dtype, plus)


def _elementwise_loss(use: Use) -> Any:
    given = _loss_arguments(use)
    reduction, pair = given.pop("reduction"), (given.pop("input"), given.pop("target"))
    _require(pair[0].shape == pair[1].shape and (use.name != "mse_loss" or given.get("weight") is None))
    each = _pointwise(replace(use, args=pair, kwargs={**given, "reduction": "none"}))
    if reduction == "none":
        return each
    divisors = {"sum": 1, "mean": prod(each.shape)} | ({"batchmean": each.shape[0]} if use.name == "kl_div" else {})
    _require(reduction in divisors)
    return use.total(each.rows, each.row_count, 1 / divisors[reduction], each.dtype)


_ARITHMETIC = ["add", "sub", "mul", "div", "truediv", "pow"]
_AXIS_POSITIONS = {"take_along_dim": 2, "topk": 2, "norm": 2}
_POINTWISE = words("""
    abs celu clamp clamp_max clamp_min clip cos divide elu eq erf exp expm1 ge gelu gt hardsigmoid hardswish
    hardtanh isfinite isinf isnan le leaky_relu lerp log log1p log2 log_sigmoid logaddexp logsigmoid lt masked_fill
    maximum minimum mish multiply nan_to_num ne neg reciprocal relu relu6 rsqrt rsub selu sigmoid silu sin softplus
    sqrt square subtract tanh true_divide where xlogy __abs__ __eq__ __ge__ __gt__ __le__ __lt__ __ne__ __neg__
""") | {form.format(name) for name in _ARITHMETIC for form in ("{}", "__{}__", "__r{}__")}
_IN_PLACE = words("clamp_ exp_ masked_fill_ relu_ sigmoid_ tanh_") | {
    form.format(name) for name in _ARITHMETIC for form in ("{}_", "__i{}__")
}
_ALONG_COLUMNS = words("""
    all amax amin any argmax argmin gather glu log_softmax logsumexp max mean min norm softmax std sum take_along_dim
    topk var
""")
_RULES: dict[str, Callable[[Use], Any]] = {
    name: rule
    for rule, names in {
        _pointwise: _POINTWISE,
        _in_place: _IN_PLACE,
        _assign: words("__setitem__"),
        _stack: words("stack"),
        _cast: words("bfloat16 clone double float half to type type_as"),
        _detach: words("data detach"),
        _reshape: words("contiguous flatten reshape reshape_as squeeze unflatten unsqueeze view view_as"),
        _transpose: words("movedim permute swapaxes transpose"),
        _index: words("__getitem__"),
        _broadcast: words("broadcast_tensors"),
        _pieces: words("chunk split unbind"),
        _along_columns: _ALONG_COLUMNS,
        _norm: words("layer_norm rms_norm"),
        _dropout: words("dropout"),
        _product: PRODUCTS,
        _known_kernel: words("""
            gemm_4bit.default MatMul4Bit LigerGELUMulFunction LigerLayerNormFunction LigerRMSNormFunction
            LigerSiLUMulFunction
        """),
        _class_loss: words("cross_entropy nll_loss"),
        _elementwise_loss: words("binary_cross_entropy_with_logits kl_div mse_loss smooth_l1_loss"),
    }.items()
    for name in names
}
