"""What the tape must know of each PyTorch function: what it writes, whether it draws, and whether it can run again.

ATen's schemas give most of it. The tables below hold what they leave out, and what PyTorch writes in Python.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...ir.optypes import Kind, kind_of
from .. import compat
from .known_code import may_rerun_custom_op
from .op_info import OP_INFO, tensors_in

Written = Callable[[Any, Any], list[torch.Tensor]]


@dataclass(frozen=True, slots=True)
class Traits:
    name: str
    may_rerun: bool = True
    is_view: bool = False
    may_alias: bool = False  # it often returns its argument, or a view of it
    written: Written | None = None
    may_draw: bool = False
    exposes: bool = False  # it hands out the address of its argument
    is_product: bool = False
    is_fill: bool = False
    is_factory: bool = False  # without a tensor among its arguments, it takes a device
    is_collective: bool = False
    saves_nothing: bool = False
    ignores_grad_mode: bool = False  # its result has the same bits whether or not a graph is built
    probes: tuple[Callable[[], Any], ...] = ()  # each reads switches that choose its kernel
    needs_care: bool = False  # something has to happen before it runs

    def with_care(self) -> Traits:
        needs_care = self.written is not None or self.exposes or not self.may_rerun or self.name in _RECURRENT
        return replace(self, needs_care=needs_care)


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# They allocate nothing on the device, and change no contents.
_METADATA = words("""
    __bool__ __complex__ __dir__ __float__ __hash__ __index__ __int__ __len__ _is_view _use_count
    detach_ dim dim_order element_size get_device has_names is_complex is_conj is_contiguous is_floating_point
    is_inference is_neg is_pinned is_shared is_signed item ndimension nelement numel register_hook
    register_post_accumulate_grad_hook requires_grad_ result_type retain_grad size storage_offset stride
    _set_grad_enabled const_data_ptr storage untyped_storage
""")
_VIEWS = words("""
    as_strided broadcast_to chunk detach diagonal expand expand_as moveaxis movedim narrow permute select split squeeze
    swapaxes t transpose unbind unflatten unsqueeze view view_as
""")
_MAY_ALIAS = words("__getitem__ bfloat16 contiguous double flatten float half reshape reshape_as to type type_as")
_EXPOSING = words("__array__ __cuda_array_interface__ __dlpack__ data_ptr numpy share_memory_")
PRODUCTS = words("__matmul__ addmm einsum linear matmul mm")
_FILLS = words("""
    empty empty_like empty_permuted empty_strided full full_like new_empty new_empty_strided new_full new_ones new_zeros
    ones ones_like zeros zeros_like
""")
_SAVE_NOTHING = _MAY_ALIAS - {"__getitem__"} | words("__add__ __iadd__ __radd__ add add_ cat clone neg stack sub")
_SAME_WITHOUT_GRAPH = _SAVE_NOTHING | words("__getitem__ __rsub__ mean sum")
_IN_PLACE = words("""
    __iadd__ __iand__ __idiv__ __ifloordiv__ __ilshift__ __imod__ __imul__ __ior__ __ipow__ __irshift__ __isub__
    __itruediv__ __ixor__ __setitem__
""")
_DRAWING = words("""
    dropout1d dropout2d dropout3d fractional_max_pool2d fractional_max_pool2d_with_indices fractional_max_pool3d
    fractional_max_pool3d_with_indices gumbel_softmax lobpcg multi_head_attention_forward pca_lowrank svd_lowrank
""")
_RUN_ONCE = words("""
    __deepcopy__ __format__ __reduce_ex__ __repr__ __setstate__ apply_ backward map2_ map_ module_load pin_memory
    record_stream resize_ resize_as_ set_ tolist
""")
_RECURRENT = words("gru lstm rnn_relu rnn_tanh")
_RUNNING_STATISTICS = words("batch_norm instance_norm")
# PyTorch's own functions that are written in Python. Anything else with a module of its own is unknown code.
_OWN_MODULES = words("torch torch._tensor torch.functional torch.nn.functional torch.nn.init")


def first_argument(args: Any, kwargs: Any) -> list[torch.Tensor]:
    return tensors_in(args[:1] or list(kwargs.values())[:1])


def _every_tensor(args: Any, kwargs: Any) -> list[torch.Tensor]:
    return tensors_in((*args, *kwargs.values()))


def _running_statistics(args: Any, kwargs: Any) -> list[torch.Tensor]:
    """As `torch.nn.functional` passes them on: every option by keyword."""
    if not kwargs.get("training", kwargs.get("use_input_stats")):
        return []
    return tensors_in((*args[1:3], kwargs.get("running_mean"), kwargs.get("running_var")))


def _renormed_weight(args: Any, kwargs: Any) -> list[torch.Tensor]:
    return [] if kwargs.get("max_norm") is None else tensors_in(args[1:2])


def draws_in_cudnn(name: str, args: Any) -> bool:
    """cuDNN's recurrent kernels take their dropout from a generator of their own, which nothing can rewind."""
    return name in _RECURRENT and not args[0].is_cpu and any(type(item) is float and item > 0 for item in args)


def _of_overloads(name: str, overloads: list[Any]) -> Traits:
    infos = [OP_INFO[op] for op in overloads]
    writers = [info for info in infos if info.written and not info.has_out]

    def written(args: Any, kwargs: Any) -> list[torch.Tensor]:
        return [tensor for info in writers for tensor in info.written_tensors(args, kwargs)]

    return Traits(
        name,
        may_rerun=all(info.may_rerun for info in infos) and not name.startswith("_foreach"),
        written=written if writers else None,
        may_draw=any(info.may_draw for info in infos),
    )


def _of_operator(function: Any) -> Traits | None:
    """`torch.ops.NAMESPACE.NAME`, with or without an overload."""
    overloads = compat.overloads_of(function)
    info = OP_INFO[overloads[0]]
    if info.is_view:
        return Traits(info.type, is_view=True)
    traits = _of_overloads(info.type, overloads)
    if info.has_out:
        return replace(traits, may_rerun=False, written=info.written_tensors)
    if info.is_custom:
        traits = replace(traits, may_rerun=traits.may_rerun and may_rerun_custom_op(overloads[0]))
    return replace(
        traits, is_fill=info.name in _FILLS, is_collective=info.is_collective, probes=compat.ALL_KERNEL_PROBES
    )


def _of_function(function: Any, name: str) -> Traits:
    is_python = hasattr(function, "__code__")
    packet = getattr(torch.ops.aten, name, None) if not name.startswith("__") else None
    # TorchScript's operators on lists and strings share names with tensors' own.
    overloads = [op for op in compat.overloads_of(packet) if compat.is_dispatched(op)] if packet else []
    traits, kind = _of_overloads(name, overloads), kind_of(name)
    written = traits.written
    if name in _RUNNING_STATISTICS:
        written = _running_statistics if is_python else lambda args, _: tensors_in(args[3:5])
    elif name in ("embedding", "embedding_bag") and is_python:
        written = _renormed_weight
    elif name in _IN_PLACE or (name.endswith("_") and not name.endswith("__") and written is None):
        written = first_argument
    elif name in ("fused_moving_avg_obs_fake_quant", "_fused_moving_avg_obs_fq_helper"):
        written = lambda args, _: tensors_in(args[3:7])  # noqa: E731
    is_pointwise = kind is Kind.POINTWISE or name in _SAME_WITHOUT_GRAPH
    probes: tuple[Callable[[], Any], ...] = compat.ALL_KERNEL_PROBES
    if is_pointwise or kind in (Kind.COPY, Kind.FILL, Kind.REDUCTION):
        probes = ()
    elif kind is Kind.MATMUL:
        probes = (compat.product_switches,)
    return replace(
        traits,
        may_rerun=traits.may_rerun and name not in _RUN_ONCE,
        is_view=name in _VIEWS,
        may_alias=name in _MAY_ALIAS,
        written=written,
        may_draw=traits.may_draw or (is_python and (name in _DRAWING or function.__module__ == "torch.nn.init")),
        is_product=name in PRODUCTS,
        is_fill=name in _FILLS,
        is_factory=not is_python,
        saves_nothing=name in _SAVE_NOTHING,
        ignores_grad_mode=is_pointwise,
        probes=probes,
    )


def _describe(function: Any) -> Traits | None:
    """None for a function that the tape need not look at."""
    if compat.is_operator(function):
        return _of_operator(function)
    name, module = name_of(function), getattr(function, "__module__", None) or "torch"
    if name in _EXPOSING:
        return Traits(name, may_rerun=False, exposes=True)
    if name in _METADATA or getattr(function, "__name__", "") in ("__get__", "__set__", "__delete__"):
        return None
    if module in _OWN_MODULES or module.startswith("torch._C"):
        return _of_function(function, name)
    # A collective, a higher-order op, or the user's own overridable function. The first and the last may write.
    written = None if module.startswith(("torch.autograd", "torch._higher_order", "torch.ops")) else _every_tensor
    return Traits(name, may_rerun=False, written=written, is_collective=module.startswith("torch.distributed"))


def name_of(function: Any) -> str:
    """Of the attribute, for a getter."""
    name = getattr(function, "__name__", "")
    if name != "__get__":
        return str(name)
    return str(getattr(getattr(function.__self__, "fget", function.__self__), "__name__", name))


class _Table(dict[Any, Traits | None]):
    def __missing__(self, function: Any) -> Traits | None:
        traits = _describe(function)
        if len(self) > _MOST_FUNCTIONS:  # someone makes a new one for every call
            self.clear()
        self[function] = traits and traits.with_care()
        return self[function]


_MOST_FUNCTIONS = 20_000
TRAITS = _Table()
