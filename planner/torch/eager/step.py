"""A step, from its first call of the model to its last backward pass.

Our modes and hooks are on only inside a call of the model or of the autograd engine, and only through `with`. So an
exception, or a backward pass that never comes, leaves none of them behind.
"""

from __future__ import annotations

import gc
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks

from .. import compat
from .autograd_graph import nodes_behind, saved_tensors, usual_formulas
from .blocks import Place
from .counting import Counting
from .double_backward import OpTaper
from .inputs import arguments_of, given_bytes, tensors_behind
from .meter import Meter
from .modes import Mode
from .op_calls import OpCall
from .op_info import tensors_in
from .record import BACKWARD, FORWARD, Manner, PassKey
from .recording import Recording
from .restoring import Backward
from .segments import Segments
from .shared import MOST_CALLS, Shared
from .splitting.counts import Gauge
from .splitting.deferred import whole
from .splitting.modules import call_in_chunks
from .splitting.sites import SplitRules, Splitter
from .tape import Handle, Tape
from .taper import Taper
from .watcher import Watcher

_NOTHING = nullcontext()
_LOSS_TENSORS = 3  # a loss that we have not seen holds about this many more tensors of its input's size


class _Alive:
    """Lives as long as an autograd node that holds it."""


class Step:
    def __init__(self, shared: Shared, meter: Meter, rules: SplitRules, after_part: Callable[[], None]) -> None:
        self.shared, self.room, self.meter, self.after_part = shared, shared.room, meter, after_part
        self.with_grad, record = torch.is_grad_enabled(), meter.record
        self.splitter = Splitter(self, rules, shared.guards)
        self.counting = Counting(meter, record) if meter.mode is Mode.EAGER and record is not None else None
        self.watcher: Watcher | None = None
        if meter.mode is Mode.RECORDED:
            self.watcher = self._new_watcher()
            meter.recording = Recording(self.room, self.watcher, shared.weight_shapes, self.splitter.unmade_bytes)
        elif meter.is_watched:
            self.watcher = self._new_watcher()
        self.segments = Segments(shared, meter)
        self.segments.defer, self.taper = self.splitter.defer, self.segments.taper
        self.taper.may_defer = rules.is_allowed and (record is None or record.has_deferrals)
        self.taper.deferred_widths = None if record is None else record.deferred_widths

        self.depth = 0  # it is 1 while a call of the model runs under our modes
        self.backward: Backward | None = None
        self.backward_id = compat.backward_id()  # of the pass that the model is called from, if any
        self.has_graph = self.has_finished_backward = self.is_closed = False
        self.keeps_graph = False  # as its latest backward pass did
        self.loss_types: set[str] = set()
        self.loss_bytes = 0
        self.calls = Counter[str]()  # with gradients, by the module that the user's code has called
        self.is_off_course = False  # it runs other ops than its record, on a device that would not tell what they hold
        self.is_broken = False  # a forward or a backward pass has raised, so the step shows only a part of one
        self.dropped_bytes = 0  # as the first backward pass began, if the step was meant to run as eager
        self._turns = self._parts = self._given_bytes = self._nodes_before_backward = 0
        self._first_graph: list[weakref.ref[Any]] = []  # while any of these lives, so does the first call's graph
        self._result_sizes: tuple[int, ...] = (0, 0)  # of the latest call's results, and of its arguments

    @property
    def is_over(self) -> bool:
        """Whether the next call of the model begins another step."""
        if not self.with_grad or self.is_broken or self.has_finished_backward or self._parts > MOST_CALLS:
            return True
        return not any(part() for part in self._first_graph)

    @property
    def takes_evaluation(self) -> bool:
        """Whether a call without gradients, made now, may lie between two backward passes over one graph."""
        is_kept = self.keeps_graph and self._parts <= MOST_CALLS and any(part() for part in self._first_graph)
        return is_kept and not torch.is_grad_enabled()

    def latest_handles(self) -> Iterator[Handle]:
        """Those that no closed tape has."""
        if self.counting is not None:
            yield from self.counting.handles()
        if self.taper.tape is not None:
            yield from filter(None, (reference() for reference in self.taper.tape.every))
        yield from self.taper.packs

    # Calls of the model

    def call_model(self, module: Any, place: Place, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        first_node, self.is_broken = self._begin_call(place, args, kwargs), not self.has_graph
        if self.counting is not None and self._goes_on_eagerly(place, args, kwargs):
            has_hooks = not self.shared.device.has_allocator and _may_hook()
            hooks = saved_tensors_hooks(self.counting.pack, self.shared.unpacker) if has_hooks else _NOTHING
            with self.watcher or _NOTHING, hooks:
                result = call(*args, **kwargs)
        else:
            result = self._under_modes(module, place, call, args, kwargs)
        self.is_broken = False
        self._returned(result, first_node)
        return result

    def call_part(self, module: Any, place: Place, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """For a module inside a call of the model."""
        if self.taper.inside or compat.backward_id() != self.backward_id:  # such as someone else's checkpoint
            return call(*args, **kwargs)
        if self.depth:
            return self._run(module, place, call, args, kwargs, is_outermost=False)
        if place.block is None or self._goes_on_eagerly(place, args, kwargs):
            return call(*args, **kwargs)
        return self._under_modes(module, place, call, args, kwargs)

    def _under_modes(self, module: Any, place: Place, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        hooks, was_collecting = self._hooks(), gc.isenabled()
        try:
            # A tape dies in backward. Collected meanwhile, its parts would age, and bring on full collections.
            gc.disable()
            self.depth = 1
            with self._watcher_if_off(), hooks, self.segments.taping:
                result = self._run(module, place, call, args, kwargs, is_outermost=True)
            self.segments.close()
            return result
        finally:
            self.depth = 0
            if was_collecting:
                gc.enable()
            self.segments.reset()

    def _run(self, module: Any, place: Place, call: Any, args: Any, kwargs: Any, is_outermost: bool) -> Any:
        segments = self.segments
        outer = segments.enter(place, args, kwargs, is_outermost)
        try:
            if place.is_compiled:  # Dynamo would trace our mode into the graph. Its Function still goes on the tape.
                args, kwargs = _whole((args, kwargs))
                with segments.taping.suspended(), compat.modes_hidden_from_guards(True):
                    return call(*args, **kwargs)
            if place.has_fast_path and _needs_no_gradient(module, args, kwargs):
                args, kwargs = _whole((args, kwargs))
                self.taper.is_self_contained = False
                with segments.taping.suspended():
                    return call(*args, **kwargs)
            if place.block is None or (run := segments.begin_block(place, module, args, kwargs)) is None:
                segments.note_tap(module, args[0] if args else None, is_result=False)
                if place.chunked_width is not None and segments.block is not None and not place.is_unit:
                    result = call_in_chunks(self.splitter, module, place.path, place.chunked_width, call, args, kwargs)
                else:
                    result = call(*args, **kwargs)
                segments.note_tap(module, result, is_result=True)
                return result
            try:
                run.set_catchers()
                with _NOTHING if run.template is None else compat.suspended(segments.taping):
                    result = call(*args, **kwargs)
            finally:
                run.clear_catchers()
            segments.end_block(run, result)
            return result
        finally:
            segments.leave(place, outer)

    @contextmanager
    def resumed(self, given: tuple[int, ...]) -> Iterator[None]:
        """For a deferred tensor that the user's own code evaluates."""
        if self.depth or self.is_closed or compat.backward_id() != self.backward_id:
            yield
            return
        first_node, hooks = compat.next_sequence_nr(), self._hooks()
        try:
            self.depth = 1
            with self._watcher_if_off(), hooks, self.segments.taping:
                with compat.overrides_off():
                    self.segments.open_piece(given)
                yield
            self.segments.close()
        finally:
            self.depth = 0
            self.segments.reset()
        self._returned((), first_node)

    @contextmanager
    def on_other_card(self) -> Iterator[None]:
        """For a block that another runtime plans."""
        taper, outer = self.taper, self.taper.inside
        try:
            self.segments.pause()
            taper.inside = _on_other_card
            with compat.suspended(self.segments.taping):
                yield
        finally:
            taper.inside = outer
            self.segments.resume()

    @contextmanager
    def aside(self) -> Iterator[Gauge]:
        """For a trial on a few rows, which is neither on the tape nor in the record."""
        watcher = self.watcher
        assert watcher is not None
        gauge, outer = Gauge(self.room.tracker), (watcher.before_op, watcher.after_op, watcher.fixed_shapes)
        try:
            watcher.before_op, watcher.after_op, watcher.fixed_shapes = lambda _: None, gauge.note, gauge
            with _NOTHING if self.depth else watcher, compat.suspended(self.segments.taping):
                yield gauge
        finally:
            watcher.before_op, watcher.after_op, watcher.fixed_shapes = outer

    @compat.untraced
    def _begin_call(self, place: Place, args: Any, kwargs: Any) -> int:
        """Gives the sequence number of the first node that the call will make."""
        self.backward_id = compat.backward_id()
        if not self._turns and (count := self.calls[place.path]):
            self.meter.assume_losses(count, self._latest_scale())
        if torch.is_grad_enabled():
            self.calls[place.path] += 1
        with compat.overrides_off():
            self._given_bytes = given_bytes(arguments_of(args, kwargs))[1]
        return compat.next_sequence_nr()

    def _latest_scale(self) -> float:
        """Of this step over its record. One that has run as eager has no passes."""
        if self.meter.passes:
            return self.meter.passes[-1].scale
        return 1.0 if self.counting is None else self.counting.scale

    @compat.untraced
    def has_only_our_hooks(self) -> bool:
        return _other_hooks() is None and compat.may_hook_saved_tensors()

    @compat.untraced
    def _hooks(self) -> Any:
        """Inside a checkpoint around the model, what is saved is that checkpoint's affair."""
        others = _other_hooks()
        may_hook = compat.may_hook_saved_tensors() and not (others and compat.is_checkpoint_hook(others[0]))
        self.taper.begin_call_of_model(may_hook, others, self.room.small_bytes)
        return saved_tensors_hooks(self.taper.pack, self.shared.unpacker) if self.taper.has_hooks else _NOTHING

    @compat.untraced
    def _goes_on_eagerly(self, place: Place, args: Any, kwargs: Any) -> bool:
        if (counting := self.counting) is None or self.meter.mode is not Mode.EAGER:
            return False
        if place.block is not None and not place.starts_block:
            return True
        key = PassKey(FORWARD, place.path, self.segments.calls[place.path], 0)
        if counting.fits(key, given_bytes(arguments_of(args, kwargs))):
            self.segments.calls[place.path] += 1
            return True
        self.meter.surprise()
        self.shared.guards.stale_casts.before_first_tape(self.shared.guards.weights)
        counting.show_saved()
        return False

    @compat.untraced
    def _returned(self, result: Any, first_node: int) -> None:
        with compat.overrides_off():
            outputs = [tensor for tensor in tensors_behind([result]) if not tensor.is_nested]
            self.room.tracker.find_all(outputs)
            self._parts += 1
            if inner_nodes := range(first_node, compat.next_sequence_nr()):
                self.shared.calls.append(inner_nodes)
            if not self.has_graph and (nodes := [tensor.grad_fn for tensor in outputs if tensor.grad_fn is not None]):
                self.has_graph, alive = True, _Alive()
                self._first_graph = [weakref.ref(alive), *(tape.reference for tape in self.room.tapes()[-2:])]
                for node in nodes:
                    node.metadata[id(self)] = alive
            if outputs:
                self._result_sizes = given_bytes(outputs)[1], self._given_bytes
            self.shared.guards.after_call()
            if self.meter.mode is Mode.EAGER:
                self.shared.guards.stale_casts.after_eager_call(self.shared.guards.weights)
            else:
                current = self.meter.begin(self.segments.key_for_after(), self._result_sizes)
                if current.note is None or self.meter.recording is not None:
                    scored = [tensor for tensor in outputs if type(tensor) is torch.Tensor and tensor.requires_grad]
                    self.meter.prepare(current, _LOSS_TENSORS * given_bytes(scored)[1])
                else:
                    self.meter.prepare(current, need_bytes := current.note.rise.at(current.scale))
                    self.meter.expect(need_bytes)
        self.after_part()

    # What the watcher asks

    def _new_watcher(self) -> Watcher:
        shared = self.shared
        return Watcher(
            self.room.tracker, shared.device, shared.op_calls, self._before_op, self._after_op, self.meter.recover
        )

    def _watcher_if_off(self) -> Any:
        """A step that began as eager may have it on already."""
        return _NOTHING if self.watcher is None or self.watcher in compat.dispatch_modes() else self.watcher

    def _before_op(self, need_bytes: int) -> None:
        if self.meter.short_of(need_bytes):
            self.meter.make_room(need_bytes)
            if self.backward is not None and self.meter.recording is not None:
                self.backward.evict(need_bytes)

    def _after_op(self, call: OpCall) -> None:
        function = self.taper.function or compat.function_in_backward()
        is_named = function is not None and not hasattr(function, "is_transparent")  # ours mean nothing to a user
        place = f"{call.type} of {function.__name__}" if is_named else call.type
        if self.meter.recording is not None:
            self.meter.recording.ran(call, place)
        self.meter.note_peak(self.room.tracker.live_bytes + call.workspace_bytes, place)

    # Backward

    @compat.untraced
    def run_backward(self, run: Callable[[], Any], roots: Sequence[Any], manner: Manner) -> Any:
        """`run` calls the autograd engine."""
        if self.depth or self.backward is not None:  # it is part of a pass that is running
            with self._watching(roots, False):
                return run()
        if (outer_nodes := self._nodes_outside(roots)) is None:
            return run()
        backward, unpacker = Backward(self.meter, self._turns, manner, self.shared.offloader), self.shared.unpacker
        try:
            with compat.overrides_off():
                self._begin_backward(backward, roots, outer_nodes)
            if self.watcher is None and self._needs_watching():
                self.watcher, self.meter.is_watched = self._new_watcher(), True
            hooks = self._hooks() if manner.creates_graph and self.meter.mode is not Mode.EAGER else _NOTHING
            ops = _NOTHING if hooks is _NOTHING else OpTaper(self.taper)
            if ops is not _NOTHING:
                backward.around_restoring = self._between_tapes_of_gradients
            self.backward = unpacker.backward = backward
            with self._watching(roots, ops is not _NOTHING), self._watcher_if_off(), hooks, ops:
                result = run()
            self.segments.close()
        except BaseException:
            self.is_broken = True
            raise
        finally:
            self.backward = unpacker.backward = None
            self.segments.reset()
            self.room.busy = []
        with compat.overrides_off():
            backward.leave()
            self.splitter.end_backward()
        self.has_finished_backward |= not manner.creates_graph
        self.keeps_graph = manner.keeps_graph
        self.after_part()
        return result

    def _has_other_loss(self, key: PassKey, outer_count: int) -> bool:
        """A longer one than its record had, or one with other ops. Only on a CPU, where nothing else would tell."""
        if (record := self.meter.record) is None or self.shared.device.has_allocator:
            return False
        note = record.note_for(key)
        return note is not None and (note.outer_nodes < outer_count or not self.loss_types <= record.loss_types)

    def _find_saved_by(self, outer_nodes: list[Any], key: PassKey) -> None:
        """On a CPU, only now do we learn what the user's code has held since an earlier call or backward pass."""
        meter, tracker, recording = self.meter, self.room.tracker, self.meter.recording
        is_later = key.turn[0] > 0
        if recording is not None and is_later:
            recording.end()
        is_foreseen = meter.record is not None and meter.record.exact_note_for(key) is not None and not meter.is_watched
        for node in outer_nodes:
            before_bytes, number = tracker.counted_bytes, compat.sequence_nr_of(node)
            tracker.find_all(saved_tensors(node))
            if not (size := tracker.counted_bytes - before_bytes) or self.shared.device.has_allocator:
                continue
            if recording is not None:
                self.loss_bytes += size * (not is_later)
                meter.note_peak(recording.add_held_since(number, size), "")
            elif is_later and not is_foreseen and number < self._nodes_before_backward:
                meter.peak_bytes += size

    def _needs_watching(self) -> bool:
        """Whether the record cannot say what this backward pass holds. A CPU would not even tell us afterwards."""
        meter, device = self.meter, self.shared.device
        if meter.mode is Mode.CAREFUL or meter.is_wary:
            return not device.is_capturing()
        return self.is_off_course

    @contextmanager
    def _watching(self, roots: Sequence[Any], has_other_mode: bool) -> Iterator[None]:
        with (
            usual_formulas(roots) if self.watcher or has_other_mode else _NOTHING,
            self.watcher.summing_in_place(roots) if self.watcher else _NOTHING,
        ):
            yield

    @contextmanager
    def _between_tapes_of_gradients(self, reached: Tape) -> Iterator[None]:
        self.segments.close()
        yield
        self.segments.open_for_gradient(reached, self._turns)

    def _nodes_outside(self, roots: Sequence[Any]) -> list[Any] | None:
        """Those of the user's own code, on the way from the model to the loss. None if the model is not behind them."""
        calls, inner = self.shared.calls, []

        def is_inner(node: Any) -> bool:
            number = compat.sequence_nr_of(node)
            inner.append(any(number in nodes for nodes in reversed(calls) if nodes.stop > number))
            return inner[-1]

        outer = list(nodes_behind(roots, is_inner))
        return outer if any(inner) else None

    def _begin_backward(self, backward: Backward, roots: Sequence[Any], outer_nodes: list[Any]) -> None:
        meter, key = self.meter, PassKey(BACKWARD, "", 0, None, backward.turn)
        self._turns += 1
        self._nodes_before_backward = self._nodes_before_backward or compat.next_sequence_nr()
        self.room.begin_backward()
        meter.assume_losses(0, 1)
        self.loss_types.update(type(node).__name__ for node in outer_nodes)
        if self.counting is not None and meter.mode is Mode.EAGER:
            if self.counting.fits(key, self._result_sizes) and not self._has_other_loss(key, len(outer_nodes)):
                if not self.shared.device.has_allocator and self.counting.may_hold_more(key):
                    self.counting.show_saved()
                    self._find_saved_by(outer_nodes, key)
                    self.is_off_course = True
                return
            meter.surprise()
            self.counting.show_saved()
        if self.counting is not None and self._turns == 1:
            self.counting.scale, self.dropped_bytes = (
                self.segments.scale or self.counting.scale,
                self.room.dropped_bytes(),
            )
        self.room.tracker.find_all(
            tensors_in(roots)
        )  # a CPU's mean squared error lies in a storage as large as its input
        self._find_saved_by(outer_nodes, key)
        current = meter.begin(key, self._result_sizes)
        meter.prepare(current, 0)
        if meter.mode is Mode.PLANNED and not self.shared.device.has_allocator:
            self.is_off_course |= self.segments.has_new_calls or self._has_other_loss(key, len(outer_nodes))
        if current.note is not None and meter.recording is not None:
            current.note.packed, current.note.outer_nodes = self.segments.packed(), len(outer_nodes)
        elif current.note is not None:
            meter.expect(current.note.rise.at(current.scale))


for _frame in (Step.call_model, Step.call_part, Step._under_modes, Step._run):
    compat.untraced(_frame, callees_too=False)
_whole = compat.untraced(whole)


@compat.untraced
def _needs_no_gradient(module: Any, args: Any, kwargs: Any) -> bool:
    if module.training or not torch.is_grad_enabled():
        return not module.training
    return not any(tensor.requires_grad for tensor in (*arguments_of(args, kwargs), *module.parameters()))


def _other_hooks() -> Any:
    present = compat.saved_tensor_hooks()
    owner = present and getattr(present[0], "__self__", None)
    if isinstance(owner, Taper) and owner.inside is _on_other_card:
        return owner.other_hooks
    return None if isinstance(owner, Counting) else present


def _on_other_card(*_: Any) -> None:
    """As `Taper.inside`, it keeps calls off the tape."""


@compat.untraced
def _may_hook() -> bool:
    return compat.may_hook_saved_tensors() and compat.saved_tensor_hooks() is None
