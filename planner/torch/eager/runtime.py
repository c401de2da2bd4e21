"""Holds the steps of some models to one budget: chooses how each runs, judges its peak, and keeps its record."""

from __future__ import annotations

import logging
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ...pipeline.request import Request
from ...support.budget_warning import warn
from ...support.units import exact_bytes, format_bytes
from .. import compat
from . import device as devices
from . import resident
from .backups import Vectors
from .blocks import Place
from .budget import SPARE, Budget
from .full_card import advice
from .history import History, Outlook
from .inputs import inputs_of, tensors_behind
from .journal import Journal
from .meter import Meter
from .modes import Mode, next_mode
from .offloading.offloader import Offloader
from .patterns import Patterns
from .record import Record
from .shared import Shared
from .splitting.sites import MOST_CHUNKS, SplitRules
from .state import State
from .step import Step
from .switches import Switches
from .tracker import FIXED
from .update import Update
from .wrapped import Shards

_LOG = logging.getLogger("recompute")
# A collective's buffers are freed when another thread or stream is done with them, which varies from step to step.
_COLLECTIVES_IN_FLIGHT, _MOST_SPARE = 4, 0.05
_MOST_KINDS = 64
_NEVER_CALLED = (
    "the model is being trained, but neither it nor any module of it has been called for that, so the budget is not "
    "enforced. Call model(...), and not model.forward(...)."
)
_RUNTIMES: weakref.WeakSet[Runtime] = weakref.WeakSet()


@dataclass(frozen=True)
class Options:
    """What `apply` was given. A request with no budget asks for what the device has."""

    request: Request
    optimizer: Any = None
    split: bool = True
    offload_bytes: int = 0


@dataclass
class _Open:
    step: Step
    history: History
    outlook: Outlook
    thread: int
    keeps_checkpoints: bool  # as it began
    whole: tuple[str, int] | None = None  # the latest wide result that the user's code has read whole


class Runtime:
    def __init__(
        self, models: Sequence[nn.Module], options: Options, device: devices.RuntimeDevice | None = None
    ) -> None:
        self.models, self.options, self.request = [weakref.ref(model) for model in models], options, options.request
        self.patterns = Patterns(self.request.settings.keep, self.request.settings.recompute)
        self.state = State(options.optimizer)
        self.state.read(models)
        # What `attaching` knows of the modules, and does with them.
        self.paths: list[str] = []
        self.block_paths: set[str] = set()
        self.has_units = False
        self.card: torch.device | None = None  # if the model lies on several
        self.card_count = 1  # that share the host's memory
        self.switches = Switches()
        self.before_step: Callable[[], None] = lambda: None
        self.before_backward: Callable[[], None] = lambda: None
        self.wrap_modules: Callable[[Collection[str] | None], None] = lambda _: None  # inside blocks. None is all.
        self.most_chunks_in_blocks = MOST_CHUNKS
        self.keeps_block_inputs = False

        self._given_device = device
        self.shared: Shared | None = None
        self.histories: dict[Any, History] = defaultdict(History)
        self.open: _Open | None = None
        self.thread: int | None = None  # that is inside a call of the model
        self.compiler: Any = None  # that `torch.compile` has on around that call
        self.update = Update(self.state)
        self._collective_bytes = 0
        self._has_seen_training = self._may_fill_card = False

        self.budget, self.journal = Budget(self.request, options.split, self.state, self.update), Journal()
        self._warned: set[str] = set()
        _RUNTIMES.add(self)

    # Calls of the model

    def call_model(
        self, module: Any, place: Callable[[], Place], call: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        """For a call from outside it."""
        if (step := self._step_for(module, place(), args, kwargs)) is None:
            return call(*args, **kwargs)
        # One graph of the whole model would leave nothing to plan. So each block is compiled, and nothing else.
        compiler = (compat.active_compiler() or None) if self.block_paths and place().block is None else None
        try:
            self.thread, self.compiler = threading.get_ident(), compiler
            if compiler is not None:
                compat.set_compiler(None)
            # Only a module's own call gathers its partitioned weights.
            if step.has_only_our_hooks() and not self.state.is_partitioned:
                self.switches.give_way()
            return step.call_model(module, place(), call, args, kwargs)
        except torch.OutOfMemoryError as error:
            self.explain(error)
            raise
        finally:
            self.thread = self.compiler = None
            self.switches.restore()
            if compiler is not None:
                compat.set_compiler(compiler)

    @compat.untraced
    def _step_for(self, module: nn.Module, place: Place, args: Any, kwargs: Any) -> Step | None:
        current = self.open
        if compat.is_being_traced():
            return None
        if compat.is_transformed():
            self.warn_once("transform", "under vmap or another transform of torch.func, the budget is not enforced.")
            return None
        if compat.backward_id() != -1:  # someone else's checkpoint may be running it again
            hooks = compat.saved_tensor_hooks()
            if (current is not None and current.step.backward is not None) or (
                hooks and compat.is_checkpoint_hook(hooks[0])
            ):
                return None
        if wrapper := compat.active_ddp() or (isinstance(module, nn.parallel.DistributedDataParallel) and module):
            self.state.ddp = weakref.ref(wrapper)
        if current is None or (current.step.is_over and not current.step.takes_evaluation):
            with compat.overrides_off():
                self.close()
                self.open = current = self._start(module, place, args, kwargs)
        # Another thread's draws would spoil ours, and ours would rewind its.
        is_alone = not any(each._is_busy_beside(current.thread) for each in list(_RUNTIMES) if each is not self)
        current.step.taper.may_draw = is_alone and not current.step.shared.device.is_capturing()
        return current.step

    def _is_busy_beside(self, thread: int) -> bool:
        current = self.open
        return current is not None and current.thread != thread and not (self.thread is None and current.step.is_over)

    def step_for_backward(self) -> Step | None:
        """The one that a call of the autograd engine on this thread belongs to."""
        if self.thread is None and compat.backward_id() == -1:
            self.before_backward()
        current, thread = self.open, threading.get_ident()
        if current is None or self.thread not in (None, thread):
            return None
        # With a card, a backward pass runs its hooks, and so any pass inside it, on a thread of the engine's.
        is_elsewhere = current.thread != thread and any(
            each.open and each.open.thread == thread for each in list(_RUNTIMES)
        )
        return None if is_elsewhere or compat.is_being_traced() else current.step

    @property
    def awaits_training(self) -> bool:
        return not (self._has_seen_training or self.state.gradients())

    def warn_if_never_called(self) -> None:
        if not self._has_seen_training and self.state.gradients():
            self.warn_once("idle", _NEVER_CALLED)

    @compat.untraced
    def note_other_thread(self) -> None:
        if compat.backward_id() == -1:
            self.warn_once("thread", "two threads are inside the model at once, and the budget holds for only one.")

    def note_alias(self, tensor: torch.Tensor, how: str, is_likely: bool = True) -> None:
        """The user's code can now write to it without counting a version. Inside the model, the tape would see that."""
        if self.shared is None or self.has_units or self.thread == threading.get_ident():
            return
        guards = self.shared.guards
        if guards.has_anything_to_guard or (guards.stale_casts.has_cast and compat.is_any_autocast_enabled()):
            guards.before_outside_write(tensor, how, may_copy=is_likely)

    def before_swap(self, tensor: torch.Tensor, other: torch.Tensor) -> None:
        if self.shared is not None and not self.has_units:
            if isinstance(tensor, nn.Parameter):
                self.state.note_swap(other, self.shared.room.tracker)
            self.shared.guards.before_swap(tensor, other, () if self.open is None else self.open.step.latest_handles())

    def _start(self, module: nn.Module, place: Place, args: Any, kwargs: Any) -> _Open:
        self.before_step()
        tensors, with_grad = tensors_behind((*args, *kwargs.values())), torch.is_grad_enabled()
        shared, gradients = self._shared_for(tensors), self.state.gradients() if with_grad else []
        state_bytes = self._take_stock(shared, tensors, gradients)
        trained = sum([weight.requires_grad for weight in self.state.weights]) if with_grad else 0
        context = place.path, module.training, with_grad, compat.is_any_autocast_enabled(), trained, bool(gradients)
        inputs = inputs_of(context, tensors, kwargs)
        if len(self.histories) > _MOST_KINDS:
            del self.histories[next(iter(self.histories))]
        history = self.histories[inputs.kind]
        record = history.nearest(inputs)
        self.budget.review(history, record if with_grad else None, inputs, state_bytes)

        outlook = Outlook(inputs, state_bytes, shared.room.tracker.live_bytes, self.budget.limit_bytes)
        # Eager would hold on to every weight that ZeRO-3 has gathered, and no record shows that.
        may_be_eager = not (self.patterns.forces_reruns or self.state.is_partitioned)
        event = history.forecast(record, outlook, self.request.wants_lowest, may_be_eager)
        mode = next_mode(history.mode, event)
        if mode is Mode.RECORDED and shared.device.is_capturing():  # a recorded step reads results back
            mode = Mode.CAREFUL
        if mode is Mode.RECORDED:
            is_new_size = record is None or inputs.growth_over(record.inputs) > 1
            if with_grad and (self.request.wants_lowest or (self.request.is_share and is_new_size)):
                outlook = outlook._replace(limit_bytes=None)  # it depends on what this step will show
            elif record is not None and not is_new_size and outlook.limit_bytes is not None:
                history.note_retry(record)
        step = self._new_step(shared, mode, record, history, outlook)
        return _Open(step, history, outlook, threading.get_ident(), self.switches.stay_on)

    def _take_stock(self, shared: Shared, inputs: list[torch.Tensor], gradients: list[torch.Tensor]) -> int:
        """Count what is held as a step begins. Gives the bytes of the weights and of the optimizers' state."""
        tracker, device = shared.room.tracker, shared.device
        state_bytes = self.state.count(tracker)
        tracker.find_all(gradients, FIXED)
        tracker.find_all(inputs)
        if device.has_allocator:
            tracker.hidden_bytes = device.allocated_bytes() - tracker.counted_bytes
        else:
            tracker.hidden_bytes = self.state.bucket_bytes(tracker.device)
        # NCCL and cuBLAS take their memory during the first step.
        is_second = device.has_allocator and self.journal.steps_by_mode.total() == 1
        if self.request.budget is None and (self.budget.nbytes is None or is_second):
            self.budget.nbytes = device.available_bytes(tracker.live_bytes)
        return state_bytes

    def _new_step(self, shared: Shared, mode: Mode, record: Record | None, history: History, outlook: Outlook) -> Step:
        room, aim_bytes, is_recorded = shared.room, outlook.limit_bytes, mode is Mode.RECORDED
        if aim_bytes is not None and not self.request.wants_lowest:
            in_flight_bytes = (
                min(_COLLECTIVES_IN_FLIGHT * self._collective_bytes, _MOST_SPARE * aim_bytes) * self.has_units
            )
            if not shared.device.has_allocator:  # DDP replaces its buckets once, and nothing there tells us when
                in_flight_bytes += min(self.state.bucket_bytes(room.tracker.device), 2 * _MOST_SPARE * aim_bytes)
            aim_bytes = int(aim_bytes * (1 - SPARE) - in_flight_bytes) - history.margin_bytes * (not is_recorded)
            if record is not None and not is_recorded:  # below its lowest peak, a step would only run slower
                lowest_bytes = record.lowest.at(1) + outlook.start_bytes - record.start_bytes
                aim_bytes -= max(0, min(history.full_card.margin_bytes, aim_bytes - lowest_bytes))
        room.begin_step()
        if shared.offloader is not None:
            shared.offloader.begin_step()
        room.small_bytes = min(2**16, max(2**10, (aim_bytes or 0) // 4096))
        room.stride = int(max(len(self.block_paths), record.ranks if record else 0) ** 0.5) + 1
        room.stride = 1 if self.keeps_block_inputs else room.stride
        shared.guards.weights = self.state.weights
        shared.weight_shapes, shared.has_partitioned_weights = self.state.shapes, self.state.is_partitioned
        # FSDP's weights are DTensors too, but plain tensors in forward unless their mesh has another axis.
        shared.shards = Shards() if self.state.mesh_axes > self.has_units else None
        shared.guards.vectors = Vectors((), room.tracker.device) if self.has_units else self.state.vectors
        shared.guards.begin_step(
            aim_bytes or outlook.start_bytes, () if mode is Mode.EAGER or self.has_units else self.state.storages
        )
        self.wrap_modules(None if is_recorded or record is None else record.chunked_modules)
        gradient_bytes = (
            shared.device.held_for_gradients(self.state.gradient_bytes(room.tracker.device, missing_only=True))
            if is_recorded and torch.is_grad_enabled()
            else 0
        )
        rules = SplitRules(
            self.options.split, gradient_bytes, history.margin_bytes, self.most_chunks_in_blocks, self._note_whole
        )
        if torch.is_grad_enabled():
            self.journal.begin_step()
        meter = Meter(room, shared.device, mode, None if is_recorded else record, aim_bytes)
        meter.gradient_bytes, meter.is_watched = gradient_bytes, history.is_off_course and not is_recorded
        if is_recorded or self.journal.steps_by_mode.total() == 1:  # a share is known only after the first
            self._may_fill_card = shared.device.may_be_filled_by(self.budget.nbytes or 0)
        if mode is Mode.PLANNED and record is not None and (self._may_fill_card or history.full_card.margin_bytes):
            meter.is_wary = history.full_card.is_wary(outlook.inputs.elements)
        return Step(shared, meter, rules, self.judge)

    def _shared_for(self, tensors: list[torch.Tensor]) -> Shared:
        """A trainer may move the model after `apply`."""
        if self.shared is None or (self.state.is_stale and self._given_device is None):
            where = self.card or resident.device_of(self.state.weights, tensors)
            if self.shared is None or where != self.shared.device.torch_device:
                device = self._given_device or devices.device_for(where)
                self.shared, self.state.is_stale = Shared(device, self.patterns, self.switches), True
                self.shared.guards.refills.resident = self.state.weights_and_buffers
                self._connect_host(self.shared)
                self.histories.clear()
                self.budget.move_to(device.torch_device, self.card is not None)
        return self.shared

    def _connect_host(self, shared: Shared) -> None:
        if not (host_bytes := self.options.offload_bytes // self.card_count):
            return
        if (link := shared.device.host_link()) is None:
            _LOG.info("nothing is offloaded, since %s has no memory apart from the host's", shared.device.torch_device)
            return

        def say(cause: str) -> None:
            pinned = format_bytes(offloader.memory.pinned_bytes)
            self.warn_once(
                "pin", f"only {pinned} of host memory could be pinned, and the plan makes do with that: {cause}"
            )

        shared.room.host = offloader = Offloader(shared.room, shared.device, link, host_bytes, say)

    # The peak

    @compat.untraced
    def judge(self) -> None:
        """After each part of a step."""
        if (current := self.open) is None:
            return
        step, meter = current.step, current.step.meter
        if step.counting is not None and (step.meter.mode is Mode.EAGER or step.has_finished_backward):
            meter.note_peak(step.counting.peak_bytes - step.dropped_bytes, "")
        peak_bytes, is_measured = meter.peak()
        if meter.split_bytes and (text := advice(meter.split_bytes, self.budget.nbytes or 0)):
            self.warn_once("pieces", f"steps recompute more than their budget asks for, since {text}")
        if step.with_grad:
            self._has_seen_training = True
            self.journal.note_peak(peak_bytes, is_measured)
            if step.has_finished_backward and meter.recording is None:
                self.budget.note_eager_peak(self._eager_peak_of(current))
        self.journal.highest_peak_bytes = max(self.journal.highest_peak_bytes, peak_bytes)
        limit_bytes = current.outlook.limit_bytes
        if limit_bytes is None or self.request.wants_lowest or peak_bytes <= (self.budget.limit_bytes or 0):
            return
        if self.request.is_share and step.with_grad and not step.has_finished_backward:
            return  # the budget may yet rise with this step
        cause = self._cause(current)
        if (
            meter.record is not None
            and meter.record.lowest.at(1) <= limit_bytes
            and step.meter.mode is not Mode.CAREFUL
        ):
            meter.surprise()
            if step.shared.device.has_allocator:  # what the allocator saw and we did not will be there next time too
                current.history.margin_bytes += min(peak_bytes - limit_bytes, int(_MOST_SPARE * limit_bytes))
        self._note_miss(peak_bytes, f"at {meter.peak_at}: {cause}", is_measured)

    def _eager_peak_of(self, current: _Open) -> int:
        step, record = current.step, current.step.meter.record
        if step.counting is not None:
            return step.counting.peak_bytes
        peaks = (each.note.eager_peak.at(each.scale) for each in step.meter.passes if each.note is not None)
        return max(peaks, default=0) + (0 if record is None else current.outlook.state_bytes - record.state_bytes)

    def _cause(self, current: _Open) -> str:
        step = current.step
        if current.whole is not None:
            return _read_whole(*current.whole)
        if not step.with_grad:
            return "a pass without gradients has nothing to recompute. Use a smaller batch for it."
        if step.meter.mode is Mode.RECORDED:
            return "no such step had been seen, and dropping all that could be dropped was not enough."
        if step.meter.mode is Mode.CAREFUL:
            return (
                "it took another course, or had larger tensors, than the step that was recorded. The next is recorded."
            )
        return "more was held than when it was recorded. The next steps are planned tighter."

    def _note_miss(self, peak_bytes: int, cause: str, is_measured: bool = True) -> None:
        self.journal.highest_peak_bytes = max(self.journal.highest_peak_bytes, peak_bytes)
        budget_bytes = self.budget.nbytes
        if budget_bytes is not None and peak_bytes > budget_bytes and not self.request.wants_lowest:
            size = exact_bytes(peak_bytes) if is_measured else f"about {format_bytes(peak_bytes)} (modelled)"
            self.warn_once("miss", f"a step took {size}, over the budget of {format_bytes(budget_bytes)}, {cause}")

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warn(message if self.card is None else f"on {self.card}, {message}")

    def _note_whole(self, path: str, size: int) -> None:
        if self.open is not None and not self.open.step.has_finished_backward:
            self.open.whole = path, size
        elif self.shared is not None:
            self._note_miss(self._level() + size, f"because {_read_whole(path, size)}")

    def _level(self) -> int:
        """Between steps."""
        assert self.shared is not None
        tracker, device = self.shared.room.tracker, self.shared.device
        if device.has_allocator:
            return device.allocated_bytes()
        self.state.count(tracker)
        tracker.find_all(self.state.gradients(), FIXED)
        return tracker.seen.scaled_bytes + tracker.seen.fixed_bytes + self.state.bucket_bytes(tracker.device)

    # Optimizers

    @compat.untraced
    def before_update(self, optimizer: Any, has_closure: bool) -> None:
        if self.shared is None:
            return
        guards = self.shared.guards
        guards.stale_casts.before_update(optimizer)
        if guards.has_anything_to_guard:
            need_bytes = self.state.temporary_bytes + (
                0 if optimizer.state else 3 * self.state.gradient_bytes(guards.tracker.device)
            )
            room_bytes = max(self.budget.limit_bytes or 0, self.journal.peak_bytes) - self._level() - need_bytes
            for weight in (each for group in optimizer.param_groups for each in group["params"]):
                if weight.grad is not None:
                    room_bytes -= guards.before_outside_write(weight, "by an optimizer", max(0, room_bytes))
        if compat.backward_id() == -1 and not has_closure and self.state.trains(optimizer):
            if self.open is not None and self.open.step.has_finished_backward and self.open.step.meter.recording:
                self.open.step.meter.recording.end()  # or its last pass would count the optimizer's new state
            self.update.begin(optimizer, self.shared)

    @compat.untraced
    def after_update(self, optimizer: Any) -> None:
        if not self.state.trains(optimizer):
            return
        self.warn_if_never_called()
        if self.shared is None:
            return
        is_recorded = self.open is not None and self.open.step.meter.mode is Mode.RECORDED
        if self.update.end(optimizer, self.shared, self._level, is_recorded) and not self.request.is_share:
            self.journal.peak_bytes = max(self.journal.peak_bytes, self.update.latest_bytes)
            self._note_miss(self.update.latest_bytes, "in the optimizer's update, which no recomputation can shrink.")
        elif self.open is not None and self.open.step.has_finished_backward:
            self.journal.peak_bytes = max(self.journal.peak_bytes, self.update.latest_bytes)

    # The end of a step

    def close(self) -> None:
        """End the open step, and keep what it has shown."""
        current, self.open = self.open, None
        self.update.abandon()
        if current is None:
            return
        if current.keeps_checkpoints != self.switches.stay_on:
            self.histories.clear()
        step, start_s = current.step, time.perf_counter()
        self._note_full_card(current)
        step.is_closed, recording, record = True, step.meter.recording, step.meter.record
        if recording is not None:
            recording.end()
        if step.watcher is not None:
            step.room.tracker.forget_unseen()
        if step.is_broken or (step.has_graph and not step.has_finished_backward):
            if step.counting is not None:  # its graph may live on
                step.counting.show_saved()
            current.history.mode = step.meter.mode if step.meter.mode is Mode.CAREFUL else current.history.mode
            return
        if step.counting is not None and step.keeps_graph:
            step.counting.show_saved()
        current.history.mode, current.history.is_off_course = step.meter.mode, step.is_off_course
        if recording is not None and recording.notes and current.keeps_checkpoints == self.switches.stay_on:
            record = self._keep_record(current)
        if step.has_finished_backward:
            shift_bytes = 0 if record is None else current.outlook.state_bytes - record.state_bytes
            self.journal.add(step, self._eager_peak_of(current), shift_bytes, self.budget.nbytes or 0)
        self.journal.planning_s += (time.perf_counter() - start_s) * (recording is not None)

    def _note_full_card(self, current: _Open) -> None:
        meter, limit_bytes, card = current.step.meter, current.outlook.limit_bytes, current.history.full_card
        if limit_bytes is not None and (self._may_fill_card or meter.full_at_bytes or card.margin_bytes):
            card.note_step(meter.mode is Mode.PLANNED, meter.device.cache_flushes(), limit_bytes, meter.full_at_bytes)

    def explain(self, error: torch.OutOfMemoryError) -> None:
        if self.shared is not None and (text := advice(self.shared.device.split_bytes(), self.budget.nbytes or 0)):
            error.add_note(f"recompute: {text}")

    def _keep_record(self, current: _Open) -> Record:
        step, log, (inputs, state_bytes, start_bytes, limit_bytes) = (
            current.step,
            current.step.splitter.log,
            current.outlook,
        )
        assert step.meter.recording is not None and step.watcher is not None
        notes = step.meter.recording.notes
        has_seen_every_block = (
            not step.segments.calls.keys() & self.block_paths or self.block_paths <= step.segments.calls.keys()
        )
        record = Record(
            inputs,
            notes,
            state_bytes,
            start_bytes,
            limit_bytes,
            log.chunk_rows,
            log.widths,
            log.modules,
            log.has_choices,
            log.could_split_finer,
            step.watcher.underrated_bytes,
            has_seen_every_block,
            step.segments.rank,
            step.loss_types,
            step.loss_bytes,
            max(step.calls.values(), default=1),
        )
        current.history.add(record)
        self._collective_bytes = max(self._collective_bytes, step.watcher.collective_bytes)
        if not step.has_finished_backward:
            return record
        if self.paths and not self.journal.steps_by_mode:
            self.patterns.check(self.paths, step.room.costs.types())
        state_bytes = self.state.count(step.room.tracker)
        self.update.announce(state_bytes, step.room.tracker.device)
        self.budget.note_record(current.history, record, state_bytes)
        if limit_bytes is None:
            self._note_miss(step.meter.peak()[0], "before the peak that the share is of was known.")
        return record


compat.untraced(Runtime.call_model, callees_too=False)


def _read_whole(path: str, size: int) -> str:
    return (
        f"the result of {path or 'a linear layer'} ({format_bytes(size)}) was read whole. "
        "A reduction over its last axis would not need that."
    )
