"""What an ATen operator or a custom op writes and draws, read from its schema, and helpers for its arguments."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ...ir.optypes import Kind, kind_of
from .. import compat

_UNDECLARED_VIEWS = frozenset(["_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk"])
_UNINITIALIZED = frozenset(["empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"])
# Norms update these arguments, though most of their schemas do not say so.
_RUNNING_STATISTICS = ("running_mean", "running_var")
# cuDNN's recurrent kernels keep their own generator, and the others change what a tensor is.
_RUN_ONCE = frozenset(
    ["_cudnn_rnn", "miopen_rnn", "lift_fresh", "record_stream", "resize_", "resize_as_", "set_", "_resize_output_"]
)
_COLLECTIVES = ("c10d", "_c10d", "_dtensor", "fsdp", "symm_mem")
_BUILT_IN = ("aten", "prims", "mkldnn")


@dataclass(frozen=True, slots=True)
class OpInfo:
    name: str
    type: str
    kernel: Callable[..., Any]
    is_view: bool = False
    written: tuple[tuple[int, str], ...] = ()  # arguments, by position and name
    writes_first: bool = False  # and returns it
    changes_layout: bool = False  # in place
    may_rerun: bool = False
    may_draw: bool = False  # from the default generator
    is_custom: bool = False
    is_collective: bool = False
    is_uninitialized: bool = False
    has_out: bool = False
    is_elementwise: bool = False  # by PyTorch's own tag, which a loss that is made of several kernels lacks
    reads_contents: bool = False  # on the host, for its result or for that result's size

    def reads_contents_of(self, operands: list[torch.Tensor]) -> bool:
        """Indexing does so only by a mask."""
        if self.type == "aten.index":
            return any(index.dtype in (torch.bool, torch.uint8) for index in operands[1:])
        return self.reads_contents

    def is_pure_on(self, args: Any) -> bool:
        """Whether running it twice is the same as running it once. Attention draws only with a rate of dropout."""
        draws = self.may_draw and (
            kind_of(self.type) is not Kind.ATTENTION or any(type(a) is float and a for a in args)
        )
        return self.may_rerun and not (self.written or self.is_custom or draws)

    def written_tensors(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        return tensors_in(args[at] if at < len(args) else kwargs.get(name) for at, name in self.written)


class _Infos(dict[Any, OpInfo]):
    def __missing__(self, op: Any) -> OpInfo:
        self[op] = _describe(op)
        return self[op]


OP_INFO = _Infos()


def _describe(op: Any) -> OpInfo:
    if not isinstance(op, compat.OpOverload):  # `cond`, `flex_attention` and the like, which hold Python functions
        return OpInfo(op.name(), op.name(), op)
    name, arguments = op.overloadpacket.__name__, compat.schema_of(op).arguments
    written = tuple(
        (at, argument.name)
        for at, argument in enumerate(arguments)
        if (argument.alias_info and argument.alias_info.is_write)
        or (argument.name in _RUNNING_STATISTICS and not name.endswith(("backward", "no_training", "no_update")))
    )
    changes_layout = torch.Tag.inplace_view in op.tags
    is_collective, is_custom = op.namespace.startswith(_COLLECTIVES), op.namespace not in _BUILT_IN
    is_view = ((op.is_view or changes_layout) and name not in _RUN_ONCE) or name in _UNDECLARED_VIEWS
    if is_collective and not written and op.namespace == "c10d" and name.endswith("_"):
        written = ((0, arguments[0].name),)
    kernel = partial(_counting_versions, op) if written and compat.counts_versions_itself(op) else compat.kernel_of(op)
    return OpInfo(
        name,
        f"{op.namespace}.{name}",
        partial(_as_called, kernel, compat.counts_versions_itself(op)) if compat.is_composite(op) else kernel,
        is_elementwise=torch.Tag.pointwise in op.tags,
        is_view=(is_view and not is_custom) or op.namespace in ("prim", "profiler"),
        written=written,
        writes_first=bool(written) and written[0][0] == 0 and len(compat.schema_of(op).returns) == 1,
        changes_layout=changes_layout,
        may_rerun=not is_collective and name not in _RUN_ONCE,
        may_draw=is_custom or torch.Tag.nondeterministic_seeded in op.tags,
        is_custom=is_custom,
        is_collective=is_collective,
        is_uninitialized=name in _UNINITIALIZED,
        has_out=any(argument.is_out for argument in arguments),
        reads_contents=torch.Tag.dynamic_output_shape in op.tags or torch.Tag.data_dependent_output in op.tags,
    )


def _counting_versions(op: Any, *args: Any, **kwargs: Any) -> Any:
    with compat.versions_shared():
        return op(*args, **kwargs)


def _as_called(kernel: Any, parts_make_views: bool, /, *args: Any, **kwargs: Any) -> Any:
    """Under `inference_mode`, a dispatch mode gets a composite op whole, and autocast has yet to see its parts.

    Nor are they views yet. A weight's transpose has to require a gradient, since `matmul` picks its kernel by that.
    """
    if not torch.is_inference_mode_enabled():
        return kernel(*args, **kwargs)
    with compat.callers_autocast(), compat.versions_shared() if parts_make_views else nullcontext():
        return kernel(*args, **kwargs)


def tensors_in(items: Iterable[Any]) -> list[torch.Tensor]:
    found = []
    for item in items:
        if type(item) is torch.Tensor:  # far quicker than asking its metaclass
            found.append(item)
        elif isinstance(item, (list, tuple)):
            found += tensors_in(item)
        elif item is not None and isinstance(item, torch.Tensor):
            found.append(item)
    return found


_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__


def dispatches_itself(kind: Any) -> bool:
    return kind.__torch_dispatch__ is not _PLAIN_DISPATCH


def has_storage(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is _PLAIN_DISPATCH and tensor.layout is torch.strided


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a storage, a dtype, an offset, sizes and strides are all there is to it."""
    if type(tensor).__torch_dispatch__ is not _PLAIN_DISPATCH or tensor.layout is not torch.strided:
        return False
    return not (tensor.is_conj() or tensor.is_neg() or tensor.is_nested or tensor.is_quantized)


def is_partitioned(tensor: torch.Tensor) -> bool:
    """Whether it is a weight of DeepSpeed's ZeRO-3 or a view of one. That is whole only during its module's passes."""
    return hasattr(tensor if tensor._base is None else tensor._base, "ds_id")


def mapped(item: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    """As a pytree map, which leaves a reference cycle that keeps tensors alive until the next collection."""
    if isinstance(item, kind):
        return change(item)
    if type(item) is dict:
        return {key: mapped(each, kind, change) for key, each in item.items()}
    return type(item)([mapped(each, kind, change) for each in item]) if type(item) in (list, tuple) else item
