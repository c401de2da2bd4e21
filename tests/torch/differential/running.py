"""Runs a program's source once, and records what it shows, raises, warns of, holds and leaves on."""

import linecache
import sys
import traceback
import types
import warnings
from collections import Counter
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

import numpy as np
import torch
from torch.autograd.profiler import profile, record_function
from torch.utils._python_dispatch import TorchDispatchMode

import planner
import planner.torch
from planner.support.attributes import attribute_replaced
from planner.torch.eager.runtime import Runtime
from planner.torch.eager.step import Step
from tests.torch.card import Card
from tests.torch.linked_card import SLOW, LinkedCard

MODULE, JUDGING, STEP_END = "differential_program", "judging", "end of a step"
# The program's own checkpoint saves the CPU's generator out of any runtime's sight. That takes nothing of a card.
GENERATOR_BYTES = torch.get_rng_state().nbytes
IN_SIGHT = ("in the model", "autograd::engine::evaluate_function", "Optimizer.step")


@dataclass
class Run:
    seen: dict = field(default_factory=dict)  # by step, name and occurrence
    steps: int = 0  # that ended
    error: type | None = None
    message: str = ""
    is_warned: bool = False
    left_on: list = field(default_factory=list)
    peaks: list = field(default_factory=list)  # of each step that ended, in bytes
    seen_peaks: list = field(default_factory=list)  # without the program's own code around the model
    resident_bytes: int = 0  # the most that is held between steps, and the gradients
    between_steps_bytes: int = 0
    used: set = field(default_factory=set)  # of "recomputed", "split" and "host_bytes"


@dataclass
class Values:
    dtype: torch.dtype
    array: np.ndarray


def snapshot(value):
    """A copy in NumPy's memory. `Tensor.numpy` would mark the storage as shared, which a runtime may act on."""
    if isinstance(value, torch.Generator):
        value = value.get_state()
    if not isinstance(value, torch.Tensor):
        return value
    kind = np.int64 if not value.is_floating_point() else np.float64 if value.dtype is torch.float64 else np.float32
    array = np.empty(tuple(value.shape), kind)
    torch.from_numpy(array).copy_(value.detach())
    return Values(value.dtype, array)


@contextmanager
def loaded(source):
    """As a real module, since pickle looks classes up by name and TorchScript reads source."""
    module = sys.modules[MODULE] = types.ModuleType(MODULE)
    module.__file__ = f"<{MODULE}>"
    linecache.cache[module.__file__] = (len(source), None, source.splitlines(keepends=True), module.__file__)
    try:
        exec(compile(source, module.__file__, "exec"), module.__dict__)
        yield module
    finally:
        del sys.modules[MODULE]


def switches():
    return {
        "a torch function mode": torch._C._len_torch_function_stack(),
        "a dispatch mode": torch._C._len_torch_dispatch_stack(),
        "saved-tensor hooks": torch._C._autograd._top_saved_tensors_default_hooks(True),
        "another grad mode": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        "another default dtype": torch.get_default_dtype(),
        "autocast": torch.is_autocast_enabled("cpu"),
    }


def run(source, apply=None, measure=False, on_card=False):
    """With no `apply`, this is eager. A card's allocator tells the peaks. Otherwise `measure` turns on the profiler.

    `on_card` may say when a card with a link to the host runs its copies: "early" or "late".
    """
    card = LinkedCard(on_card, rates=SLOW) if isinstance(on_card, str) else Card() if on_card else None
    result, hooks = Run(), nn_hooks()
    measure &= not on_card
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        span = spans_on(card, result) if card else record_function if measure else nullcontext
        with (
            loaded(source) as module,
            profile(profile_memory=True, use_kineto=True, enabled=measure) as profiled,
            card.installed() if card else calls_marked() if measure else nullcontext(),
        ):
            train(module, apply, result, span)
    result.left_on += [f"a race: {race}" for race in card.races[:1]] if card else []
    result.is_warned = any(issubclass(warning.category, planner.torch.BudgetWarning) for warning in said)
    for key in nn_hooks() - hooks:  # a program that raised had no chance to remove its own
        del torch.nn.modules.module._global_forward_hooks[key]
    if measure:
        read_peaks(profiled.kineto_results.experimental_event_tree(), result)
    return result


@contextmanager
def calls_marked():
    call_model, resumed = Runtime.call_model, Step.resumed

    def marked_call(*args):
        with record_function(IN_SIGHT[0]):
            return call_model(*args)

    @contextmanager
    def marked_evaluation(*args):
        with record_function(IN_SIGHT[0]), resumed(*args):
            yield

    with attribute_replaced(Runtime, "call_model", marked_call), attribute_replaced(Step, "resumed", marked_evaluation):
        yield


def spans_on(card, result):
    @contextmanager
    def span(name):
        peak_bytes = card.allocator.peak_allocated_bytes
        yield
        card.allocator.peak_allocated_bytes = peak_bytes
        if name == STEP_END:
            result.peaks.append(card.take_peak())
            result.seen_peaks.append(result.peaks[-1])
            result.between_steps_bytes = max(result.between_steps_bytes, card.allocated_bytes)

    return span


def nn_hooks():
    return {key for key, hook in torch.nn.modules.module._global_forward_hooks.items() if hook.__module__ == MODULE}


def train(module, apply, result, span):
    occurrences, before, models = Counter(), switches(), []

    def see(name, value):
        with span(JUDGING):
            for key, item in value.items() if isinstance(value, dict) else [(None, value)]:
                place = module.S.step, name if key is None else f"{name}: {key}"
                occurrences[place] += 1
                result.seen[*place, occurrences[place]] = snapshot(item)

    def attach(model, **options):
        models[:] = [model]
        return apply(model, **options) if apply else model

    module.see = see
    try:
        for model in module.train(attach, planner.torch.remove):
            with span(STEP_END):
                models[:], result.steps = [model], result.steps + 1
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        result.error, result.message = type(error), f"{' '.join(str(error).split())[:300]} (in {frame.name})"
    result.left_on = [name for name, state in switches().items() if state != before[name]]
    for model in models:
        result.resident_bytes = result.between_steps_bytes + sum(weight.nbytes for weight in model.parameters())
        result.used = used_by(model)
        planner.torch.remove(model)


def used_by(model):
    try:
        report = planner.torch.report(model)
    except planner.PlannerError:  # it has no budget
        return set()
    return {name for name in ("recomputed", "split", "host_bytes") if getattr(report, name)}


def changes_in(events):
    """(time, name, address, change) for each allocation and free, and for both ends of the judge's own spans."""
    for event in events:
        if event.name == "[memory]" and abs(event.extra_fields.alloc_size) != GENERATOR_BYTES:
            yield event.start_time_ns, "bytes", event.extra_fields.ptr, event.extra_fields.alloc_size
        elif event.name in (JUDGING, STEP_END) or event.name.startswith(IN_SIGHT):
            name = IN_SIGHT if event.name.startswith(IN_SIGHT) else event.name
            yield from ((event.start_time_ns, name, None, 1), (event.end_time_ns, name, None, -1))
        yield from changes_in(event.children)


def read_peaks(events, result):
    levels, live, peak, seen_peak, between_steps = Counter(), {None}, 0, 0, 0
    for _, name, address, change in sorted(changes_in(events), key=lambda item: item[0]):
        if change > 0:
            live.add(address)
        elif address not in live:  # an earlier run's garbage
            continue
        levels[name] += change
        if not levels[JUDGING]:
            peak = max(peak, levels["bytes"])
            seen_peak = max(seen_peak, levels["bytes"] * bool(levels[IN_SIGHT]))
        if name == STEP_END and change > 0:
            result.peaks.append(peak)
            result.seen_peaks.append(seen_peak)
            peak, seen_peak, between_steps = 0, 0, max(between_steps, levels["bytes"])
    result.resident_bytes += between_steps


class OtherRounding(TorchDispatchMode):
    """Moves each matrix product by a little more than summing in another order would."""

    PRODUCTS = ("mm", "addmm", "matmul", "linear")  # the last two stay whole under inference_mode

    def __init__(self, seed, sign):
        super().__init__()
        self.chance, self.sign = np.random.default_rng(seed), sign

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        made = op(*args, **kwargs or {})
        if op.overloadpacket.__name__ in self.PRODUCTS and made.numel():
            share = torch.finfo(made.dtype).eps * (8 if made.element_size() > 2 else 0.5)
            noise = torch.from_numpy(self.chance.standard_normal(tuple(made.shape), np.float32))
            made.add_(noise * made.abs().mean(-1, keepdim=True), alpha=self.sign * share)
        return made
