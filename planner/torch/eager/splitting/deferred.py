"""A tensor that has not been made yet. To Python and to autograd it is the tensor itself."""

from __future__ import annotations

import sys
import weakref
from functools import partial
from typing import Any

import torch

from ....support.errors import PlannerError
from ... import compat
from ..known_code import is_known_library
from ..op_info import mapped, tensors_in
from ..taping_mode import TapingMode
from ..traits import name_of, words
from . import chunks
from .expression import version_of
from .late_writes import Witness
from .pending import Pending, fixed, shared_with_numpy
from .row_ops import Narrow, Unsplittable, Use, rule_for

# What a tensor can say of itself without its contents.
_METADATA = words("""
    __hash__ __len__ _base _is_view _version device dim dtype element_size get_device grad_fn has_names is_complex
    is_conj is_cpu is_cuda is_floating_point is_inference is_leaf is_meta is_mps is_neg is_nested is_quantized
    is_sparse is_sparse_csr is_xpu itemsize layout names nbytes ndim ndimension nelement numel output_nr
    requires_grad retains_grad shape size
""")
_SAVE_NO_OPERAND = words("__add__ __iadd__ __isub__ __radd__ __rsub__ __sub__ add add_ sub sub_ to type_as")
_WANTS_ITS_GRADIENT = ("register_hook", "retain_grad")
# Their hooks only want to know that backward has begun.
_ENGINES = ("torch.distributed", "deepspeed")
_SMALL_BYTES = 2**12
_NOT_ROW_WISE: Any = object()


class Deferred(torch.Tensor):  # type: ignore[misc]
    pending: Pending
    own_node: Any

    @staticmethod
    def of(pending: Pending) -> Deferred:
        is_differentiable = pending.dtype.is_floating_point and pending.needs_gradient
        with compat.overrides_off(), torch.set_grad_enabled(is_differentiable):
            leaves = [leaf.tensor for leaf in pending.leaves() if leaf.tensor.requires_grad]
            tensor: Deferred = _Attach.apply(pending, *leaves)
            tensor.pending, tensor.own_node = pending, tensor.grad_fn
        pending.tensor = weakref.ref(tensor)
        pending.suspect_shared_operands()
        pending.sites[0].evaluator.note(pending)
        return tensor

    @classmethod
    @compat.untraced
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(function)
        deferred = [tensor for tensor in tensors_in((*args, *kwargs.values())) if isinstance(tensor, Deferred)]
        with compat.subclass_overrides_off():
            if name == "grad_fn" and _is_users_own(sys._getframe(1), deferred[0]):
                return _FutureNode(deferred[0])
            is_made = all(tensor.pending.is_made for tensor in deferred)
            if not deferred or not all(map(_is_as_made, deferred)) or (name in _METADATA and not is_made):
                return function(*args, **kwargs)
        if name in _WANTS_ITS_GRADIENT and (handle := _hook_for_engine(deferred[0].pending, args)):
            return handle
        _refuse_a_lost_gradient(name, args, kwargs)
        if not is_made and (result := _row_wise(function, name, args, kwargs)) is not _NOT_ROW_WISE:
            return result
        pendings = [tensor.pending for tensor in deferred]
        for pending in sorted(pendings, key=lambda each: each.serial):
            pending.make()
        args, kwargs = whole((args, kwargs))
        result = function(*args, **kwargs)
        for pending in dict.fromkeys(later for each in pendings for later in (each.base or each).later()):
            _follow_value(pending)
        # An op in place returns the very tensor that it was given.
        return next((tensor for tensor in deferred if tensor.pending.value is result), result)

    @classmethod
    @compat.untraced
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """For C++ code that was handed one. Its gradient comes back through `_Attach` or `_Follow`."""

        def contents(tensor: Deferred) -> torch.Tensor:
            with compat.autograd_on():
                made = tensor.pending.make().detach()
            if (node := tensor.own_node) is not None and node.followed is not None:
                node.is_outdated |= version_of(made) != node.followed
            elif node is not None:
                node.is_outdated |= tensor.pending.has_been_written
                tensor.pending.sites[0].is_bypassed = True
                node.witness = node.witness or tensor.pending.fix_for_backward()
            return made

        args, kwargs = mapped((args, kwargs or {}), Deferred, contents)
        return op(*args, **kwargs)


def _follow_value(pending: Pending) -> None:
    """Once it is made, even a use that bypasses Python sends its gradient through the hooks and writes on that."""
    tensor, value = pending.tensor(), pending.value
    if tensor is None or value is None or tensor.own_node is None or pending.sites[0].is_bypassed:
        return
    with compat.overrides_off(), torch.inference_mode(False), torch.enable_grad():
        if tensor.own_node.followed != version_of(value) and _is_as_made(tensor) and value.requires_grad:
            tensor.own_node = compat.apply_function(_Follow, tensor, value).grad_fn


def _is_users_own(caller: Any, tensor: Deferred) -> bool:
    """Whether it is the user's code that asks for the node of a tensor which has not been made."""
    while caller.f_code.co_name == "__torch_function__":  # a mode's
        caller = caller.f_back
    is_ours = caller.f_globals.get("__name__", "").startswith(("torch.", __package__.rpartition(".eager")[0]))
    return not (is_ours or tensor.pending.is_made or tensor.own_node is None) and _is_as_made(tensor)


class _FutureNode:
    """Asking only whether there is a node makes nothing whole. Any use of it does."""

    def __init__(self, tensor: Deferred) -> None:
        self._tensor = tensor

    def __getattr__(self, name: str) -> Any:
        if name.startswith("register"):
            _refuse_a_lost_gradient("register_hook", (self._tensor,), {})
        return getattr(self._tensor.pending.make().grad_fn, name)

    def __repr__(self) -> str:
        return repr(self._tensor.pending.make().grad_fn)


def whole(arguments: Any) -> Any:
    """For code that we cannot see into."""
    return mapped(arguments, Deferred, lambda tensor: tensor.pending.make() if _is_as_made(tensor) else tensor)


def through_function(kind: Any, args: Any, kwargs: Any) -> Any:
    """A deferred result of an `autograd.Function`, or None if its arguments have to be made whole."""
    name = kind.__name__ if is_known_library(kind.__module__) else getattr(kind, "stands_for", "")
    deferred = [item for item in args if isinstance(item, Deferred)]
    if not all(_is_as_made(each) and not each.pending.is_made for each in deferred):
        return None
    result = _row_wise(kind.apply, name, args, kwargs)
    return None if result is _NOT_ROW_WISE else result


def _row_wise(function: Any, name: str, args: Any, kwargs: Any) -> Any:
    if (rule := rule_for(name)) is None or "out" in kwargs:
        return _NOT_ROW_WISE

    def operand(tensor: torch.Tensor) -> Any:
        if isinstance(tensor, Deferred) and not tensor.pending.is_made:
            return tensor.pending
        return fixed(tensor.pending.make() if isinstance(tensor, Deferred) else tensor, _SMALL_BYTES, saves_operands)

    made_first = mapped((args, kwargs), Deferred, lambda each: each.pending.make() if each.pending.is_made else each)
    try:
        with compat.suspended(compat.top_function_mode(TapingMode)), compat.subclass_overrides_off():
            with_grad = torch.is_grad_enabled() and any(each.requires_grad for each in tensors_in(made_first[0]))
            saves_operands = with_grad and name not in _SAVE_NO_OPERAND
            operands, named = mapped(made_first, torch.Tensor, operand)
            result = rule(Use(function, name, tuple(operands), named))
    except torch.OutOfMemoryError:
        raise
    except (Unsplittable, AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        # A rule knows only the usual forms of its call. Any other runs on the whole tensor, and fails there if it must.
        return _NOT_ROW_WISE
    if isinstance(result, Narrow):
        return _NOT_ROW_WISE if result.source.is_open else _evaluated(result)
    if isinstance(result, Pending) and (tensor := result.tensor()) is not None and tensor.pending is not result:
        return _changed_in_place(tensor, result)
    return mapped(result, Pending, _tensor_for)


def _tensor_for(pending: Pending) -> torch.Tensor:
    return Deferred.of(pending) if (tensor := pending.tensor()) is None else tensor


def _changed_in_place(tensor: Deferred, pending: Pending) -> Deferred:
    tensor.pending.tensor, tensor.pending = lambda: None, pending
    pending.sites[0].evaluator.note(pending)
    pending.sites[0].is_written = True
    if tensor.own_node is not None:
        tensor.own_node.pending = pending
    return tensor


def _evaluated(narrow: Narrow) -> Any:
    source, is_summed = narrow.source, narrow.scale is not None
    source.check()
    evaluator = source.sites[0].evaluator
    if (count := evaluator.count_for(source, narrow.rows, narrow.row_count, is_summed)) < 2:
        return _NOT_ROW_WISE
    if is_summed:
        made = evaluator.summed(source, narrow.rows, narrow.row_count, count, narrow.scale)
    else:
        made = evaluator.joined(source, narrow.rows, narrow.row_count, count)
    if with_gradient := [tensor for tensor in tensors_in([made]) if tensor.requires_grad]:
        witness, earlier = Witness(source.sites[0].path, evaluator.checks_versions), source.earlier()
        for tensor in with_gradient:
            tensor.register_hook(witness)
        if is_summed:
            evaluator.guard(witness, narrow.rows)
            for storage in shared_with_numpy(narrow.rows):
                witness.watch_if_saved(narrow.rows, storage, "through NumPy")
        for pending in earlier:
            kin = [each.rows for each in earlier if pending in (each, each.base)]
            pending.witnesses.append((witness, narrow.rows, kin))
            for tensor in with_gradient:
                for hook in pending.hooks:
                    tensor.register_hook(hook)
    return narrow.finish(made)


def _is_as_made(tensor: Deferred) -> bool:
    """An autograd.Function that is given one, and returns one, puts its own node in place of ours."""
    with compat.subclass_overrides_off():
        return tensor.grad_fn is tensor.own_node


def _hook_for_engine(pending: Pending, args: Any) -> Any:
    hook: Any = args[1] if len(args) > 1 else None
    owner = hook.func if isinstance(hook, partial) else hook
    if pending.is_made or not (getattr(owner, "__module__", None) or "").startswith(_ENGINES):
        return None
    pending.hooks.append(hook)
    return torch.utils.hooks.RemovableHandle(_NO_HOOKS)


def _refuse_a_lost_gradient(name: str, args: Any, kwargs: Any) -> None:
    asked = args[:1] if name in _WANTS_ITS_GRADIENT else ()
    if name in ("grad", "backward"):
        asked = (*args[1:2] * (name == "grad"), kwargs.get("inputs"))
    for tensor in tensors_in(asked):
        if isinstance(tensor, Deferred) and (tensor.pending.was_chunked or tensor.pending.sites[0].is_bypassed):
            how = "computed in chunks" if tensor.pending.was_chunked else "read by code that bypasses Python"
            raise PlannerError(
                f"{name}: this tensor of {tensor.pending.sites[0].path or 'the model'} was {how}, so its "
                "gradient never exists whole. Call retain_grad() on it before the loss is computed, or pass "
                "split=False to planner.torch.apply."
            )


class _Hooks(dict[int, Any]):
    """A handle needs a table that it can refer to weakly."""


_NO_HOOKS = _Hooks()


class _Attach(torch.autograd.Function):  # type: ignore[misc]
    """Gives a deferred tensor its place in the graph. Only a use that bypasses Python sends a gradient here."""

    is_transparent = True

    @staticmethod
    def forward(context: Any, pending: Pending, *leaves: torch.Tensor) -> Any:
        context.set_materialize_grads(False)
        context.pending, context.witness, context.followed, context.is_outdated = pending, None, None, False
        return compat.wrapper_tensor(Deferred, pending.shape, dtype=pending.dtype, device=pending.sites[0].device)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor | None) -> tuple[Any, ...]:
        pending = context.pending
        if gradient is None:
            return (None,) * len(context.needs_input_grad)
        if context.is_outdated:
            raise _outdated(pending.sites[0].path)
        if context.witness is not None:
            context.witness(gradient)
            pending.check()
        gradient = gradient.movedim(1, -1) if pending.is_transposed else gradient
        count, shape = pending.sites[0].count or 1, [pending.row_count, -1]
        if pending.stack_axis is not None:
            gradient = gradient.movedim(pending.stack_axis, -1)
            shape.append(gradient.shape[-1])
        found = chunks.gradients_of(pending.rows, pending.row_count, count, gradient.reshape(shape))
        return None, *(each for leaf, each in found if leaf.tensor.requires_grad)


class _Follow(torch.autograd.Function):  # type: ignore[misc]
    """Puts a deferred tensor that has been made behind its value in the graph."""

    is_transparent = True

    @staticmethod
    def forward(context: Any, tensor: Deferred, value: torch.Tensor) -> Deferred:
        context.set_materialize_grads(False)
        context.mark_dirty(tensor)
        context.path, context.followed, context.is_outdated = tensor.pending.sites[0].path, version_of(value), False
        return tensor

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor | None) -> tuple[Any, ...]:
        if context.is_outdated and gradient is not None:
            raise _outdated(context.path)
        return None, gradient


def _outdated(path: str) -> PlannerError:
    return PlannerError(
        f"the result of {path or 'a linear layer'} was changed in place and then read by code that bypasses Python, "
        "such as vmap or a C++ extension, so its gradient cannot be followed. Pass that code a clone(), or pass "
        "split=False to planner.torch.apply."
    )
