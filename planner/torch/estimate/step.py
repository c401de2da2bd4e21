"""One training step of a weightless model: forward, backward, the optimizer's update and `zero_grad`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch
from torch.utils.checkpoint import checkpoint

from ...analysis.estimate import Question
from ...cost.kernels import STREAMING_SHARE
from ...cost.optimizers import optimizer_named
from ...cost.trace import ACTIVATIONS, GRADIENTS, OPTIMIZER, WEIGHTS, Trace
from ...importing.user_code import failures_explained
from ...support.attributes import attribute_replaced
from .. import compat
from ..capture.dynamo import nothing_to_train
from ..capture.setups import Setup
from ..capture.unallocated import CudaMeans
from ..eager.blocks import repeated_layers
from ..eager.host_time import CHECKPOINTED, EAGER, HOST_US, HostCost
from .recorder import Recorder
from .sharding import Sharding, shard_shape
from .values import literals_remembered

_LAUNCHES_PER_WEIGHT = {"fused": 1, "foreach": 3, "single": 10}  # as the host's time counts them
_GATE_NOTE = "What the model selects by its weights or by chance, as in x[gate > 0], counts at its most."


class TracedStep(NamedTuple):
    trace: Trace
    time_us: float


class WeightlessStep:
    def __init__(self, setup: Setup, question: Question, cards: int, recorder: Recorder) -> None:
        self.setup, self.question, self.cards, self.recorder = setup, question, cards, recorder
        self.example, self.model = setup.example, setup.example.model
        self.layers = repeated_layers(self.model)
        self.weights, self.buffers = list(self.model.parameters()), list(self.model.buffers())
        self.trained = [weight for weight in self.weights if weight.requires_grad]
        self.optimizer = optimizer_named(question.optimizer) if question.optimizer else None
        self.sharding: Sharding | None = None
        self.has_loss = True
        self.backward_at = 0  # in the trace
        self.coming_state_bytes = 0  # that the first update will allocate

    def stored_bytes(self, weight: Any) -> int:
        """On one card, between steps."""
        if packed_bytes := self.setup.stored_bytes.get(id(weight)):
            return packed_bytes // self.cards
        return prod(shard_shape(weight, self.cards)) * self._stored_width(weight)

    def _stored_width(self, weight: Any) -> int:
        return 4 if id(weight) in self.setup.masters else int(weight.element_size())

    def floor_bytes(self) -> int:
        """What the update holds, whatever the plan and the sizes."""
        weights_and_gradients = map(self.stored_bytes, (*self.weights, *self.trained))
        return sum(weights_and_gradients) + sum(self.state_sizes()) + sum(self._temporary_sizes())

    def state_sizes(self) -> list[int]:
        if not (optimizer := self.optimizer):
            return []
        tables = {id(part.weight) for part in self.model.modules() if isinstance(part, torch.nn.Embedding)}
        states = (optimizer.state_sizes(*self._shard(weight), id(weight) in tables) for weight in self.trained)
        return [size for state in states for size in state]

    def _temporary_sizes(self) -> list[int]:
        return self.optimizer.temporary_sizes(list(map(self._shard, self.trained))) if self.optimizer else []

    def _shard(self, weight: Any) -> tuple[tuple[int, ...], int]:
        return shard_shape(weight, self.cards), self.stored_bytes(weight)

    def record(self, checkpointed: bool = False) -> TracedStep:
        cost = CHECKPOINTED if checkpointed else EAGER
        with self.started(lambda: cost), self._checkpointed() if checkpointed else nullcontext():
            return self.run()

    def record_first(self) -> TracedStep:
        """Also freezes the weights that get no gradient, such as an idle image encoder's. No optimizer holds theirs."""
        reached: set[int] = set()
        with ExitStack() as hooks:
            for weight in self.trained:
                hooks.enter_context(weight.register_post_accumulate_grad_hook(lambda found: reached.add(id(found))))
            recording = self.record()
        if len(reached) == len(self.trained):
            return recording
        self.trained = [weight for weight in self.trained if weight.requires_grad_(id(weight) in reached).requires_grad]
        return self.record()

    @contextmanager
    def started(self, host_cost: Callable[[], HostCost]) -> Iterator[None]:
        """A new recording, with the model and its inputs on the card."""
        recorder, self.coming_state_bytes = self.recorder, sum(self.state_sizes())
        recorder.restart(host_cost)
        recorder.trace.is_expandable = self.question.expandable_segments
        for weight in self.weights:
            recorder.trace.allocate(self.stored_bytes(weight), WEIGHTS)
        recorder.mark(self.buffers, WEIGHTS)
        recorder.mark(self.example.tensors().values(), ACTIVATIONS)
        if self.cards > 1:
            self.sharding = Sharding(self.model, self.layers, self.cards, self._stored_width, recorder)
        with literals_remembered(), recorder, self.sharding.hooked() if self.sharding else nullcontext():
            try:
                if self.question.accumulate:
                    self._hold_gradients()
                yield
            finally:
                self._drop_gradients()

    def run(self) -> TracedStep:
        recorder = self.recorder
        recorder.begin_step()
        with torch.enable_grad():
            roots = self._forward()
            seeds = [torch.ones_like(root) for root in roots]
            self.backward_at = len(recorder.trace.events)
            if self.sharding:
                self.sharding.before_backward_from(roots[0])
            torch.autograd.backward(roots, seeds)
        if self.sharding:
            self.sharding.end_backward()
        recorder.mark((weight.grad for weight in self.trained if weight.grad is not None), GRADIENTS)
        self._update()
        del roots, seeds
        for tensor in self.example.tensors().values():
            tensor.grad = None
        if not self.question.accumulate:
            self._drop_gradients()
        return TracedStep(recorder.trace.copy(), max(recorder.card_us, recorder.host_us))

    def _forward(self) -> list[Any]:
        """What backward starts from: the scalars among the outputs, or else all of them."""
        example = self.example
        with (
            failures_explained(example.source, example.failure_lead) if example.has_made_up_inputs else nullcontext(),
            torch.autocast("cpu", example.autocast) if example.autocast else nullcontext(),
        ):
            result = _on_card(self.model, *example.args, **example.kwargs)
        if self.recorder.has_read_gate and _GATE_NOTE not in self.setup.notes:
            self.setup.notes.append(_GATE_NOTE)
        if isinstance(loss := getattr(result, "loss", None), torch.Tensor):
            result = loss
        outputs = [leaf for leaf in compat.tree_leaves(result) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
        if not outputs:
            raise nothing_to_train(example)
        losses = [output for output in outputs if output.numel() == 1]
        self.has_loss = bool(losses)
        return losses or outputs

    def _update(self) -> None:
        if not (optimizer := self.optimizer):
            return
        recorder, trace = self.recorder, self.recorder.trace
        for size in self.state_sizes() if self.coming_state_bytes else ():
            trace.allocate(size, OPTIMIZER)
        self.coming_state_bytes = 0
        sizes = [self.stored_bytes(weight) for weight in self.trained]
        for number in [trace.allocate(size, OPTIMIZER) for size in self._temporary_sizes()]:
            trace.free(number)
        if recorder.device.card:
            recorder.host_us += HOST_US * _LAUNCHES_PER_WEIGHT[optimizer.implementation] * len(sizes)
        recorder.card_us += optimizer.passes * sum(sizes) / (recorder.device.bytes_per_s * STREAMING_SHARE) * 1e6

    def _hold_gradients(self) -> None:
        if self.sharding:
            self.sharding.hold_gradients()
            return
        for weight in self.trained:
            weight.grad = torch.empty_like(weight)
        self.recorder.mark((weight.grad for weight in self.trained), GRADIENTS)

    def _drop_gradients(self) -> None:
        if self.sharding:
            self.sharding.drop_gradients()
        for weight in self.trained:
            weight.grad = None

    @contextmanager
    def _checkpointed(self) -> Iterator[None]:
        with ExitStack() as stack:
            for layer in self.layers:
                stack.enter_context(attribute_replaced(layer, "forward", partial(_under_checkpoint, layer.forward)))
            yield


def _on_card(forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The code of transformers takes its device from its inputs, so it is spared the cost of the mode."""
    is_portable = getattr(forward, "__module__", "").startswith("transformers.")
    with nullcontext() if is_portable else CudaMeans("meta"):
        return forward(*args, **kwargs)


def _under_checkpoint(forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(partial(_on_card, forward, **kwargs), *args, use_reentrant=False, preserve_rng_state=False)
