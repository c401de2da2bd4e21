"""What each torch-level call takes to run again, learnt from the ops that a recorded step saw it run.

Times are modelled from shapes and the device's rates. Measured times would give another plan on every run.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import torch

from ...cost.devices import Device
from ...ir.graph import Graph, Op, Value
from ...ir.optypes import Kind, kind_of
from ...memory.problem import prepare
from ...passes.settings import Settings
from ..rates import CPU, CPU_US_PER_RANDOM_BYTE
from .host_time import HOST_US
from .op_calls import OpCall
from .structure import Flow, Program, Segment
from .traits import name_of

# Beyond their memory traffic, as measured with PyTorch 2.13 on one thread.
_CPU_US_PER_INPUT_BYTE = {"aten.max_pool2d_with_indices": 3e-3, "aten.avg_pool2d": 5e-4, "aten.native_batch_norm": 5e-4}


@dataclass(frozen=True)
class _Sample:
    ops: Sequence[OpCall]
    need_bytes: int  # the most that the call held at once, its results included


@dataclass(frozen=True)
class CallCost:
    type: str  # of its dearest op
    types: frozenset[str]
    time_us: float
    need_bytes: int


class Costs:
    def __init__(self, rates: Device) -> None:
        self.rates, self.is_card = rates, rates.name != CPU
        # By function, and then by the bytes of its inputs and of its outputs.
        self._samples: dict[Any, dict[tuple[int, int], _Sample]] = {}
        self._unpriced: list[OpCall] = []
        self._by_segment: dict[Any, list[CallCost]] = {}
        self._peaks: dict[Any, int] = {}

    def learn(self, flow: Flow, sizes: Sequence[int], ops: Sequence[OpCall], need_bytes: int) -> None:
        samples, key = self._samples.setdefault(flow.function, {}), _bytes_of(flow, sizes)
        if key not in samples or need_bytes > samples[key].need_bytes:
            samples[key] = _Sample(ops, need_bytes)
            self._unpriced += ops
            self._by_segment.clear()
            self._peaks.clear()

    def types(self) -> set[str]:
        """Of the functions and the ops that have been seen on a tape."""
        ops = (op for samples in self._samples.values() for sample in samples.values() for op in sample.ops)
        return {*map(name_of, self._samples), *(op.type for op in ops)}

    def of_calls(self, segment: Segment) -> list[CallCost]:
        if (key := (segment.structure, segment.made_bytes, segment.largest_bytes)) not in self._by_segment:
            if self._unpriced:
                self.time_us(self._unpriced)
                self._unpriced = []
            _trim(self._by_segment)
            self._by_segment[key] = [self._of_call(flow, segment.sizes) for flow in segment.structure.flows]
        return self._by_segment[key]

    def _of_call(self, flow: Flow, sizes: Sequence[int]) -> CallCost:
        """From the sample that is nearest in size, if this size has none."""
        read, made = key = _bytes_of(flow, sizes)
        if not (samples := self._samples.get(flow.function)):
            name = name_of(flow.function)
            return CallCost(name, frozenset([name]), HOST_US + 1e6 * (read + made) / self.rates.bytes_per_s, 2 * made)
        if key not in samples:
            key = min(samples, key=lambda other: _apart(other[0], read) + _apart(other[1], made))
        sample, scale = samples[key], (made + 1) / (key[1] + 1)
        times = [op.time_us or 0.0 for op in sample.ops]
        types = [op.type for op in sample.ops] or [name_of(flow.function)]
        time_us = max(HOST_US * max(1, len(times)), scale * sum(times))
        dearest = types[times.index(max(times))] if times else types[0]
        return CallCost(dearest, frozenset(types), time_us, max(made, int(scale * sample.need_bytes)))

    def peak_bytes(self, segment: Segment, program: Program) -> int:
        """The most that the program holds at once, beyond its sources."""
        if (key := (program, segment.made_bytes, segment.largest_bytes)) not in self._peaks:
            costs, sizes, sources = self.of_calls(segment), segment.sizes, set(program.sources)
            live_bytes = peak_bytes = 0
            for call, _, copied, made, written, freed in program.reruns:
                copy_bytes = sum([sizes[value] for value in copied])
                peak_bytes = max(peak_bytes, live_bytes + copy_bytes + costs[call].need_bytes)
                live_bytes += sum([sizes[value] for value, _ in made]) + sum([sizes[value] for _, value in written])
                live_bytes -= sum([sizes[value] for value in freed if value not in sources])
            _trim(self._peaks)
            self._peaks[key] = peak_bytes
        return self._peaks[key]

    def kernel_us(self, ops: Sequence[OpCall]) -> float:
        """Without the host's time."""
        self.time_us(ops)
        return sum(op.kernel_us for op in ops)

    def time_us(self, ops: Sequence[OpCall]) -> float:
        _price([op for op in dict.fromkeys(ops) if op.time_us is None], self.rates)
        return sum(op.time_us or 0.0 for op in ops)


def _trim(cache: dict[Any, Any]) -> None:
    if len(cache) > 4096:
        cache.clear()


def _bytes_of(flow: Flow, sizes: Sequence[int]) -> tuple[int, int]:
    return sum([sizes[value] for value in flow.inputs]), sum([sizes[value] for value, _ in flow.made])


def _apart(one: int, other: int) -> float:
    return (max(one, other) + 1) / (min(one, other) + 1)


def _price(calls: Iterable[OpCall], device: Device) -> None:
    if not (calls := list(calls)):
        return
    values: dict[str, Value] = {}
    ops = []
    for number, call in enumerate(calls):
        inputs, outputs = (
            [f"{number}{side}{at}" for at in range(len(part))]
            for side, part in (("<", call.operands), (">", call.results))
        )
        for name, operand in zip(inputs + outputs, call.operands + call.results, strict=True):
            values[name] = Value(tuple(operand.shape), _dtype_name(operand.dtype))
        ops.append(Op(str(number), call.type, tuple(inputs), tuple(outputs), flops=_recurrent_flops(call), effect=True))
    given = tuple(name for op in ops for name in op.inputs)
    priced = prepare(Graph("calls", values, given, forward=tuple(ops), backward=()), Settings(device=device)).times_us
    for number, call in enumerate(calls):
        work_us = call.kernel_us = priced[str(number)]
        if device.name != CPU:
            call.time_us = max(work_us, HOST_US)
            continue
        if kind_of(call.type) is Kind.RANDOM:
            work_us += CPU_US_PER_RANDOM_BYTE * sum(result.nbytes for result in call.results)
        if call.operands:
            work_us += _CPU_US_PER_INPUT_BYTE.get(call.type, 0.0) * call.operands[0].nbytes
        call.time_us = work_us + HOST_US


def _dtype_name(dtype: torch.dtype) -> str:
    if dtype is torch.bfloat16:
        return "bfloat16"
    kind = "float" if dtype.is_floating_point else "int"
    return {1: "int8", 16: "complex128"}.get(dtype.itemsize, f"{kind}{8 * dtype.itemsize}")


def _recurrent_flops(call: OpCall) -> float | None:
    if "rnn" not in call.type or len(call.operands) < 3:
        return None
    steps, first, second = (operand.shape for operand in call.operands[:3])
    return float((4 if "backward" in call.type else 2) * prod(steps[:-1]) * (prod(first) + prod(second)))
