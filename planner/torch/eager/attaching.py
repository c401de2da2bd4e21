"""Puts a runtime around the calls of some models and of their parts, and takes it off again."""

from __future__ import annotations

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from ...pipeline.request import make_request
from ...support.errors import InputError
from .. import compat
from . import cards, resident, stand_ins
from .blocks import Place, find_blocks, has_fast_path
from .device import RuntimeDevice
from .record import without_numbers
from .runtime import Options, Runtime
from .splitting.modules import chunked_width

_BUDGET = stand_ins.BUDGET_SLOT
_ATTACHED: weakref.WeakKeyDictionary[nn.Module, Attachment] = weakref.WeakKeyDictionary()


def attach(
    models: Sequence[nn.Module],
    options: Options,
    device: RuntimeDevice | None = None,
    units: Mapping[nn.Module, bool] | None = None,
) -> Runtime:
    """`estimate` gives its own `device`, and the modules that stand for FSDP's `units`, with whether each reshards."""
    modules = {module for model in models for module in model.modules()}
    for model in models:
        if isinstance(model, nn.DataParallel | torch.jit.ScriptModule):
            raise InputError(
                f"a {type(model).__name__} cannot take a budget. Use the plain model, or DistributedDataParallel."
            )
    for model, attachment in list(_ATTACHED.items()):
        if model not in modules and any(call.module() in modules for call in attachment.calls):
            raise InputError(
                f"a part of this model belongs to a {type(model).__name__} that has a budget already. "
                "Pass both models to one call of planner.torch.apply."
            )
    attachment = Attachment(models, options, device, units or {})
    if device is None:
        attachment.runtime.budget.refuse_if_weights_are_too_large()
    if options.optimizer is not None:
        resident.optimizer_needs(options.optimizer, [], torch.device("cpu"))
    for module in modules:
        detach(module)
    for model in models:
        vars(model)[_BUDGET] = _Budget(model, _plain(options))
        _ATTACHED[model] = attachment
    attachment.wrap()
    stand_ins.serve(attachment.runtime, attachment.note_change)
    for model in models:
        weakref.finalize(model, _model_has_gone, weakref.ref(attachment)).atexit = False
    return attachment.runtime


def _model_has_gone(reference: weakref.ref[Attachment]) -> None:
    """The runtime is in reference cycles, and must not keep the weights until the next collection."""
    if (attachment := reference()) is not None:
        for runtime in attachment.runtimes():
            runtime.state.read(attachment.models())
            if runtime.shared is not None:
                runtime.shared.guards.weights = ()
            if not attachment.models():
                stand_ins.leave(weakref.ref(runtime))
        attachment.runtime.switches.find(module for model in attachment.models() for module in model.modules())


def detach(model: nn.Module) -> None:
    """With the other models that share its budget."""
    for key in _released_marks(model):
        del compat.pre_hooks_of(model)[key]
    attachment = _ATTACHED.get(model)
    for each in [model] if attachment is None else attachment.models():
        _ATTACHED.pop(each, None)
        vars(each).pop(_BUDGET, None)
        if isinstance(vars(each).get(compat.CALL_SLOT), _Budget):
            del vars(each)[compat.CALL_SLOT]
    if attachment is not None:
        attachment.unwrap()
        for runtime in attachment.runtimes():
            runtime.update.abandon()
            if runtime.shared is not None:  # a graph that is still alive keeps what it has on the host
                runtime.shared.room.host = None
            stand_ins.leave(weakref.ref(runtime))


def runtime_of(model: nn.Module) -> Runtime | None:
    """Of the model, or of the first part of it that has a budget."""
    for module in model.modules():
        if module in _ATTACHED:
            return _ATTACHED[module].runtime
        if marks := _released_marks(module):
            return attach([module], compat.pre_hooks_of(module)[marks[0]].options)
        if (budget := vars(module).get(_BUDGET)) is not None and budget.module() is module:
            return _Budget.attach(budget)
    return None


class Attachment:
    """Only a recorded step needs to know every module. Others pass through the blocks, and what lies around them."""

    def __init__(
        self,
        models: Sequence[nn.Module],
        options: Options,
        device: RuntimeDevice | None,
        units: Mapping[nn.Module, bool],
    ) -> None:
        self.runtime, self._units = Runtime(models, options, device), weakref.WeakKeyDictionary(units)
        self.runtime.before_step, self.runtime.wrap_modules = self.refresh, partial(self._wrap_inner, None)
        self.other_cards: dict[torch.device, Runtime] = {}
        self.runtime.before_backward = self._refresh_roots
        self.calls: list[_Call] = []
        self._outer: list[_Call] = []
        self._inner: dict[torch.device | None, list[_Call]] = defaultdict(list)  # by other card
        self._wrapped: dict[torch.device | None, frozenset[str] | None] = {}  # the paths of those, or None for all
        self._has_changed = False
        self._ids: set[int] = set()
        self._hooks = ExitStack()

    def models(self) -> list[nn.Module]:
        return [model for reference in self.runtime.models if (model := reference()) is not None]

    def runtimes(self) -> list[Runtime]:
        return [self.runtime, *self.other_cards.values()]

    def wrap(self) -> None:
        self.unwrap()
        runtime, models, seen = self.runtime, self.models(), set[nn.Module]()
        runtime.state.read(models)
        runtime.paths, runtime.block_paths, runtime.has_units = [], set(), False
        runs = [block for model in models for block in find_blocks(model)]
        blocks = {module: (number, run) for number, run in enumerate(runs) for module in run}
        inside = {part for module in blocks for child in module.children() for part in child.modules()} - blocks.keys()
        runtime.card, elsewhere = cards.spread(models, runs)
        self._serve_cards(set(elsewhere.values()))
        for number, model in enumerate(models):
            for path, module in model.named_modules(seen, prefix=str(number) if len(runtime.models) > 1 else ""):
                place = self._place_of(module, path, *blocks.get(module, (None, [])))
                self._add(module, place, module in inside, elsewhere.get(module))
        self._ids, self._has_changed = set(map(id, seen)), False
        runtime.switches.find(seen, len(runs))
        for call in self._outer if runtime.block_paths else ():
            if call.module() in models and (compiler := compat.compiler_of(call.inner)) is not None:
                call.compiler, call.place = compiler, replace(call.place, is_compiled=False)
        for call in self._outer:
            call.install()

    def _serve_cards(self, others: set[torch.device]) -> None:
        for card in self.other_cards.keys() - others:
            stand_ins.leave(weakref.ref(self.other_cards.pop(card)))
        for card in sorted(others - self.other_cards.keys(), key=str):
            runtime = self.other_cards[card] = Runtime(self.models(), self.runtime.options)
            runtime.card, runtime.wrap_modules = card, partial(self._wrap_inner, card)
            stand_ins.serve(runtime, self.note_change)
        for runtime in self.other_cards.values():
            runtime.state.read(self.models())
            runtime.block_paths = set()
        for runtime in self.runtimes():
            runtime.card_count = 1 + len(others)

    def _place_of(self, module: nn.Module, path: str, block: int | None, run: list[nn.Module]) -> Place:
        return Place(
            path,
            block,
            starts_block=bool(run) and module is run[0],
            ends_block=bool(run) and module is run[-1],
            is_unit=module in self._units or compat.is_sharded_unit(module),
            is_compiled=vars(module).get(compat.CALL_SLOT) is not None or compat.uncompiled(module) is not module,
            has_fast_path=has_fast_path(module),
            chunked_width=chunked_width(module)
            if self.runtime.options.split and not self.runtime.state.is_partitioned
            else None,
            mark=self.runtime.patterns.mark_of_module(path),
        )

    def _add(self, module: nn.Module, place: Place, is_inside_block: bool, card: torch.device | None) -> None:
        runtime, inner = self.runtime if card is None else self.other_cards[card], vars(module).get(compat.CALL_SLOT)
        if card is None or is_inside_block:
            call = _Call(runtime, module, place, inner)
        else:
            call = _CallOnOtherCard(runtime, module, place, inner, self.runtime)
        self.calls.append(call)
        is_marked = place.mark != runtime.patterns.mark_of_module(place.path.rpartition(".")[0])
        is_special = place.is_unit or place.is_compiled or place.has_fast_path or is_marked
        (self._inner[card] if is_inside_block and not is_special else self._outer).append(call)
        self.runtime.paths.append(place.path)
        if place.starts_block and type(module).forward is not nn.Module.forward:
            runtime.block_paths.add(place.path)
        if place.is_unit:
            self._hook_unit(module, self._units.get(module))

    def _hook_unit(self, unit: nn.Module, reshards: bool | None) -> None:
        """FSDP's own hooks run outside these two."""
        runtime, reference = self.runtime, weakref.ref(unit)
        runtime.has_units, inner = True, compat.module_inside_unit(unit)

        @compat.untraced
        def gathered(*_: Any) -> None:
            if not torch.compiler.is_compiling() and runtime.open is not None:
                runtime.open.step.segments.resume()

        @compat.untraced
        def before_resharding(*_: Any) -> None:
            if not torch.compiler.is_compiling() and runtime.open is not None and runtime.open.step.depth:
                if compat.frees_weights_after_forward(reference()) if reshards is None else reshards:
                    runtime.open.step.splitter.before_resharding()
                runtime.open.step.segments.pause()

        self._hooks.enter_context(inner.register_forward_pre_hook(gathered))
        self._hooks.enter_context(inner.register_forward_hook(before_resharding, prepend=True))

    def unwrap(self) -> None:
        self._hooks.close()
        for call in self.calls:
            call.uninstall()
        self.calls, self._outer, self._inner, self._wrapped = [], [], defaultdict(list), {}

    def _wrap_inner(self, card: torch.device | None, paths: Collection[str] | None) -> None:
        wanted = None if paths is None else frozenset(paths)
        if wanted == self._wrapped.get(card, frozenset()):
            return
        if not all(call.is_free or call.is_installed for call in self._inner[card]):
            self.wrap()  # some have been compiled
        self._wrapped[card] = wanted
        for call in self._inner[card]:
            call.install() if wanted is None or without_numbers(call.place.path) in wanted else call.uninstall()

    def note_change(self, module: nn.Module) -> None:
        """It has been given a part or a weight."""
        self._has_changed |= id(module) in self._ids

    @compat.untraced
    def refresh(self) -> None:
        """Before a step. Since the last, the model may have been given adapters, or been compiled or sharded."""
        if self._has_changed or not all(call.is_installed for call in self._outer):
            self.wrap()
        elif self.runtime.journal.steps_by_mode.total() < 2 or self.runtime.state.is_stale:
            self.runtime.state.read(self.models())
            if self.runtime.shared is None and (self.other_cards or cards.spread(self.models(), [])[0]):
                self.wrap()  # its layers may have been moved since `apply`

    def _refresh_roots(self) -> None:
        """`model.compile()` takes our place, and then no call of ours would ever notice."""
        if not all(isinstance(vars(model).get(compat.CALL_SLOT), _Call) for model in self.models()):
            self.wrap()


class _Call:
    """Stands in for a module's `__call__`, around its hooks too."""

    def __init__(self, runtime: Runtime, module: nn.Module, place: Place, inner: Callable[..., Any] | None) -> None:
        self.runtime, self.module, self.kind = runtime, weakref.ref(module), type(module)
        self.place, self.inner = place, inner
        self.compiler: Any = None  # of `model.compile()`, for a model with blocks

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        runtime, module = self.runtime, self.module()
        call = self.inner or compat.plain_call(module)
        if torch.compiler.is_dynamo_compiling():
            return call(*args, **kwargs)
        if runtime.thread is None:
            if self.compiler is not None:  # as under `torch.compile(model)`
                arguments = module, self._present_place, compat.plain_call(module), args, kwargs
                return compat.compiled_by(self.compiler, runtime.call_model, *arguments)
            return runtime.call_model(module, self._present_place, call, args, kwargs)
        if runtime.thread != threading.get_ident() or runtime.open is None:
            runtime.note_other_thread()
            return call(*args, **kwargs)
        place = self.place
        # Dynamo passes over PyTorch's own modules, which are better off on a tape.
        if runtime.compiler is not None and place.block is not None and not self.kind.__module__.startswith("torch.nn"):
            place, call = replace(place, is_compiled=True), partial(compat.compiled_by, runtime.compiler, call)
        return runtime.open.step.call_part(module, place, call, args, kwargs)

    @compat.untraced
    def _present_place(self) -> Place:
        """A step may begin by wrapping the model afresh."""
        call = vars(self.module()).get(compat.CALL_SLOT)
        return call.place if isinstance(call, _Call) else self.place

    @property
    def is_installed(self) -> bool:
        module = self.module()
        return type(module) is self.kind and vars(module).get(compat.CALL_SLOT) is self

    @property
    def is_free(self) -> bool:
        return (module := self.module()) is None or vars(module).get(compat.CALL_SLOT) is None

    def install(self) -> None:
        if (module := self.module()) is not None:
            vars(module)[compat.CALL_SLOT] = self

    def uninstall(self) -> None:
        if (module := self.module()) is not None and vars(module).get(compat.CALL_SLOT) is self:
            del vars(module)[compat.CALL_SLOT]
            if self.inner is not None:
                vars(module)[compat.CALL_SLOT] = self.inner

    def __reduce__(self) -> tuple[Any, ...]:
        """Most modules leave this slot out of a copy, but a recurrent or a parametrized one does not."""
        budget = vars(self.module()).get(_BUDGET)
        return budget.__reduce__() if budget is not None else (type(None), ())


class _CallOnOtherCard(_Call):
    def __init__(self, runtime: Runtime, module: nn.Module, place: Place, inner: Any, own: Runtime) -> None:
        super().__init__(runtime, module, place, inner)
        self.own = own  # the model's

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        own = self.own
        if torch.compiler.is_dynamo_compiling() or own.open is None or own.thread != threading.get_ident():
            return super().__call__(*args, **kwargs)
        with own.open.step.on_other_card():
            return super().__call__(*args, **kwargs)


compat.untraced(_Call.__call__, callees_too=False)
compat.untraced(_CallOnOtherCard.__call__, callees_too=False)


# Copies and pickles


def _plain(options: Options) -> dict[str, Any]:
    """A copy of the model has other weights, and so another optimizer, unless that is only a name."""
    request = options.request
    return {
        "budget": request.budget,
        "reserve": request.reserve_bytes,
        "keep": list(request.settings.keep),
        "recompute": list(request.settings.recompute),
        "optimizer": options.optimizer if isinstance(options.optimizer, str) else None,
        "split": options.split,
        "offload": options.offload_bytes,
    }


class _Budget:
    """All that a deep copy or a pickle of the model carries. The copy's first call gives it a runtime of its own."""

    def __init__(self, module: nn.Module, fields: dict[str, Any]) -> None:
        self.module, self.fields = weakref.ref(module), fields

    def __reduce__(self) -> tuple[Any, ...]:
        module = self.module()
        return (type(None), ()) if module is None else (restore_budget, (module, self.fields))

    def attach(self) -> Runtime:
        fields, module = self.fields, self.module()
        assert module is not None
        request = make_request(
            fields["budget"], reserve=fields["reserve"], keep=fields["keep"], recompute=fields["recompute"]
        )
        return attach([module], Options(request, fields["optimizer"], fields["split"], fields.get("offload", 0)))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        if torch.compiler.is_compiling():
            return compat.plain_call(module)(*args, **kwargs)
        _attach_copy(self)
        return vars(module)[compat.CALL_SLOT](*args, **kwargs)


@compat.untraced
def _attach_copy(budget: _Budget) -> None:
    budget.attach()


def restore_budget(module: nn.Module, fields: dict[str, Any]) -> _Budget:
    """Pickled models name this function. It runs while the module is still an empty shell."""
    budget = vars(module)[compat.CALL_SLOT] = _Budget(module, fields)
    return budget


class _Mark:
    """Models pickled by the first release carry their `Options` in this forward pre-hook."""

    options: Options

    @compat.untraced
    def __call__(self, module: nn.Module, args: Any) -> None:
        if not torch.compiler.is_compiling():
            attach([module], self.options)


def _released_marks(module: nn.Module) -> list[int]:
    return [key for key, hook in compat.pre_hooks_of(module).items() if isinstance(hook, _Mark)]
