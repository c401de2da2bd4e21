"""Measures each distinct op once, to learn its workspace, its results' layout and, on request, its time.

Most ops are tried out before the step, on made-up numbers. An index or a seed cannot be made up: on a GPU, a wrong one
ends the process. Ops that read one, and ops that we do not know, are measured when the real step runs them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx

from .. import generators, measure
from ..compat import storage_key, tree_leaves
from ..joint import ops
from .sizes import Sizes, UnknownSize, concrete

TIMED_RUNS = 3


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: torch.Tensor, sizes: Sizes = (), device: torch.device | None = None) -> Layout:
        shape, strides = (tuple(concrete(size, sizes) for size in part) for part in (tensor.shape, tensor.stride()))
        return cls(shape, strides, tensor.dtype, device or tensor.device)

    def filled(self) -> torch.Tensor:
        """A half is a valid probability, variance and divisor."""
        span = 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        fill = 0.5 if self.dtype.is_floating_point else 1
        flat = torch.full((span if all(self.shape) else 0,), fill, dtype=self.dtype, device=self.device)
        return flat.as_strided(self.shape, self.strides)

    def zeros(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device).zero_()


class Cost(NamedTuple):
    workspace_bytes: int
    output_bytes: list[int]  # a kernel may return more storage than the shape needs
    layouts: dict[int, Layout]  # by the result's position; a kernel may not keep to what tracing said
    time_us: float | None = None


@dataclass(frozen=True)
class _MadeBy:
    """An operand that backward gets from its own forward op, such as attention's seed or a pooling's indices."""

    op: Any
    call: Any
    position: int


class Probe:
    """Repeated layers are measured once."""

    def __init__(self, timed: bool) -> None:
        self.timed = timed
        self.costs: dict[str, Cost] = {}
        self._attempted: set[str] = set()
        self._warm: set[str] = set()

    def key(
        self, node: fx.Node, sizes: Sizes, layouts: Mapping[fx.Node, Layout], device: torch.device, may_try: bool
    ) -> str | None:
        """Where the op's cost is or will be in `costs`. None for an op that is not measured."""
        if ops.aliased(node) is not None or ops.is_collective(node):
            return None
        try:
            call = _described(node, sizes, layouts)
        except UnknownSize:
            return None
        bodies = [[str(inner.target) for inner in body.nodes] for body in ops.bodies(node)]
        key = repr((node.target, call, bodies, torch.get_num_threads(), torch.get_default_dtype()))
        if key not in self._attempted and may_try and is_safe_to_try(node) and measure.can_measure(device):
            self._attempted.add(key)
            try:
                with generators.rewound({each: generators.get_state(each) for each in {device, torch.device("cpu")}}):
                    self.costs[key] = self._tried(node.target, call, device)
            except (RuntimeError, IndexError, ValueError) as error:  # it refuses the numbers, or they do not fit
                if isinstance(error, torch.AcceleratorError):
                    raise
        return key

    def observe(self, key: str, device: torch.device, op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run an op of the real step, and measure it unless that is done."""
        is_cold = device.type != "cpu" and key not in self._warm
        self._warm.add(key)
        if key in self.costs or is_cold or not measure.can_measure(device):
            return op(*args, **kwargs)
        result, self.costs[key] = _measured(op, args, kwargs, device)
        return result

    def _tried(self, op: Any, call: Any, device: torch.device) -> Cost:
        args, kwargs = _made_up(call)

        def run() -> None:
            op(*args, **kwargs)

        if device.type != "cpu":  # a first call may try out every algorithm, and allocates the libraries' own memory
            run()
        cost = _measured(op, args, kwargs, device)[1]
        time_us = min(measure.elapsed_us(run, device) for _ in range(TIMED_RUNS)) if self.timed else None
        return cost._replace(time_us=time_us)


def is_safe_to_try(node: fx.Node) -> bool:
    if ops.runs_once(node) or ops.is_effect(node) or (ops.is_random(node) and not ops.is_replayable(node)):
        return False
    is_arithmetic = torch.Tag.pointwise in node.target.tags or ops.short_name(node) == "_to_copy"
    return is_arithmetic or all(_comes_from_own_forward(source, node) for source in _whole_numbers(node))


def _whole_numbers(node: fx.Node) -> list[fx.Node]:
    tensors = {source: made for source in node.all_input_nodes if isinstance(made := ops.result(source), torch.Tensor)}
    return [
        source
        for source, made in tensors.items()
        if not (made.is_floating_point() or made.is_complex() or made.dtype == torch.bool or ops.is_metadata(source))
    ]


def _comes_from_own_forward(source: fx.Node, reader: fx.Node) -> bool:
    while ops.short_name(source) in ("detach", "alias"):
        source = source.args[0]
    if not ops.is_item(source) or ops.short_name(reader) != f"{ops.short_name(source.args[0])}_backward":
        return False
    return not _whole_numbers(source.args[0]) and is_safe_to_try(source.args[0])


def _described(node: fx.Node, sizes: Sizes, layouts: Mapping[fx.Node, Layout]) -> Any:
    from_forward = [source for source in _whole_numbers(node) if _comes_from_own_forward(source, node)]

    def describe(source: fx.Node) -> Any:
        fake = ops.result(source)
        if source in from_forward:
            while not ops.is_item(source):
                source = source.args[0]
            return _MadeBy(source.args[0].target, _described(source.args[0], sizes, layouts), source.args[1])
        if source.meta.get(ops.STAND_IN):
            return Layout.of(fake, sizes, torch.device("meta"))
        if isinstance(fake, torch.Tensor):
            return layouts.get(source) or Layout.of(fake, sizes)
        return concrete(fake, sizes) if isinstance(fake, (*ops.SYMBOLIC, int, float)) else None

    return fx.map_arg((node.args, node.kwargs), describe)


def _made_up(call: Any) -> Any:
    def make(item: Any) -> Any:
        if isinstance(item, _MadeBy):
            args, kwargs = _made_up(item.call)
            return item.op(*args, **kwargs)[item.position]
        return item.filled() if isinstance(item, Layout) else item

    return fx.node.map_aggregate(call, make)


def _measured(op: Callable[..., Any], args: Any, kwargs: Any, device: torch.device) -> tuple[Any, Cost]:
    results: list[Any] = []
    peak = measure.added_peak_bytes(lambda: results.append(op(*args, **kwargs)), device)
    given = {storage_key(tensor.untyped_storage()) for tensor in _tensors((args, kwargs)).values()}
    made = _tensors(results)
    storages = [tensor.untyped_storage() for tensor in made.values()]
    sizes = [each.nbytes() * (each.device == device and storage_key(each) not in given) for each in storages]
    layouts = {position: Layout.of(tensor) for position, tensor in made.items()}
    return results.pop(), Cost(max(0, peak - sum(sizes)), sizes, layouts)


def _tensors(nested: Any) -> dict[int, torch.Tensor]:
    leaves = enumerate(tree_leaves(nested))
    return {at: leaf for at, leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided}
