"""Thin stand-ins for the entry points of PyTorch that have no hook, and the global hooks that it does have.

They are there only while some model has a budget, and pass straight on whatever does not concern one.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any

import torch
from torch.nn.modules import module as modules
from torch.optim import optimizer as optimizers

from .. import compat
from .functions import catch_forward, run_function
from .record import Manner
from .runtime import Runtime
from .splitting.deferred import Deferred, through_function, whole
from .taping_mode import active_taper

BUDGET_SLOT = "_recompute_budget"  # the attribute of a model that its copies and pickles carry
_INSTALLED = ExitStack()
_LOCK = threading.RLock()
# Each runtime, with what to tell of a module that has been given a part. It is replaced whole, never changed.
_served: dict[weakref.ref[Runtime], Any] = {}


def serve(runtime: Runtime, note_change: Callable[[Any], None]) -> None:
    global _served
    with _LOCK:
        if not _served:
            _install()
        _served = {**_served, weakref.ref(runtime): weakref.WeakMethod(note_change)}


def leave(runtime: weakref.ref[Runtime]) -> None:
    global _served
    with _LOCK:
        _served = {each: note for each, note in _served.items() if each() is not None and each() is not runtime()}
        if not _served:
            _INSTALLED.close()


def _runtimes() -> list[Runtime]:
    return [runtime for reference in _served if (runtime := reference()) is not None]


def _install() -> None:
    _INSTALLED.close()
    home, name = compat.ENGINE_ENTRY
    _replace(home, name, _for_the_engine(getattr(home, name)))
    _replace(compat.FUNCTION_BASE, "apply", classmethod(_apply_function))
    if compat.FUNCTION_BASE is torch.autograd.Function:  # an `apply` that was bound earlier goes straight to C++
        _replace(torch.autograd.function.BackwardCFunction, "__init__", _make_context)
    for kind in (torch.ScriptFunction, torch.ScriptMethod):
        _replace(kind, "__call__", _for_torchscript(kind.__call__))
    _replace(torch.UntypedStorage, "resize_", _for_resizing(torch.UntypedStorage.resize_))
    for name in ("__setitem__", "copy_", "fill_"):
        _replace(torch.UntypedStorage, name, _for_storage_write(getattr(torch.UntypedStorage, name)))
    _replace(torch.Tensor, "data", property(data, _set_data, doc=compat.TENSOR_DATA.__doc__))
    _replace(torch.Tensor, "numpy", _for_numpy(torch.Tensor.numpy))
    _replace(torch.nn.Parameter, "data_ptr", data_ptr)
    _replace(torch.nn.Module, "__jit_ignored_attributes__", [compat.CALL_SLOT, BUDGET_SLOT])
    _INSTALLED.enter_context(optimizers.register_optimizer_step_pre_hook(_before_update))
    _INSTALLED.enter_context(optimizers.register_optimizer_step_post_hook(_after_update))
    _INSTALLED.enter_context(modules.register_module_module_registration_hook(_registered))
    _INSTALLED.enter_context(modules.register_module_parameter_registration_hook(_registered))


def _replace(owner: Any, name: str, stand_in: Any) -> None:
    if name in vars(owner):
        _INSTALLED.callback(setattr, owner, name, vars(owner)[name])
    else:
        _INSTALLED.callback(delattr, owner, name)
    setattr(owner, name, stand_in)


# Autograd


def _for_the_engine(run_engine: Callable[..., Any]) -> Callable[..., Any]:
    @compat.untraced
    def run_backward(roots: Any, seeds: Any, keeps_graph: bool, creates_graph: bool, *args: Any, **kwargs: Any) -> Any:
        run = partial(run_engine, roots, seeds, keeps_graph, creates_graph, *args, **kwargs)
        manner = Manner(bool(keeps_graph), bool(creates_graph), len(args[0]) if args else 0)
        runtimes = _runtimes()
        for runtime in runtimes:
            if (step := runtime.step_for_backward()) is not None:
                run = partial(step.run_backward, run, roots, manner)
        idle = [runtime for runtime in runtimes if runtime.awaits_training]
        try:
            result = run()
        except torch.OutOfMemoryError as error:
            for runtime in _runtimes()[:1]:
                runtime.explain(error)
            raise
        for runtime in idle:  # an update by hand calls no hook of ours
            runtime.warn_if_never_called()
        return result

    return run_backward


@compat.untraced
def _apply_function(kind: Any, *args: Any, **kwargs: Any) -> Any:
    # DDP passes every output through a Function of its own, which is no reason to make the logits.
    if Deferred in map(type, args) and not kind.__module__.startswith("torch.nn.parallel"):
        if (result := through_function(kind, args, kwargs)) is not None:
            return result
        args = whole(args)
    if (taper := active_taper()) is None:
        return compat.apply_function(kind, *args, **kwargs)
    return run_function(taper, kind, args, kwargs, partial(compat.apply_function, kind, *args, **kwargs))


@compat.untraced
def _make_context(context: Any) -> None:
    if (taper := active_taper()) is not None and not taper.inside and taper.applying is not compat.function_of(context):
        catch_forward(taper, compat.function_of(context), context)


def _for_torchscript(call: Callable[..., Any]) -> Callable[..., Any]:
    """It ignores `__torch_function__`, so a gradient would go past the hooks on a deferred tensor."""

    @compat.untraced
    def __call__(script: Any, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = whole((args, kwargs))
        return call(script, *args, **kwargs)

    return __call__


# Storages


def _for_resizing(resize: Callable[..., Any]) -> Callable[..., Any]:
    @compat.untraced
    def resize_(storage: Any, size: int) -> Any:
        resize(storage, size)
        for runtime in _runtimes():
            if runtime.shared is not None:
                runtime.shared.room.tracker.resized(storage)
        return storage

    return resize_


def _for_storage_write(write: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(write)
    @compat.untraced
    def guarded(storage: Any, *args: Any, **kwargs: Any) -> Any:
        for runtime in _runtimes():
            if runtime.shared is not None and (cell := runtime.shared.room.tracker.get(storage)) is not None:
                with compat.overrides_off():
                    runtime.shared.guards.before_write(cell)
        return write(storage, *args, **kwargs)

    return guarded


@compat.untraced
def data(tensor: torch.Tensor) -> torch.Tensor:
    _handed_out(tensor, "through `.data`")
    return compat.TENSOR_DATA.__get__(tensor)


@compat.untraced
def _set_data(tensor: torch.Tensor, other: torch.Tensor) -> None:
    for runtime in _runtimes():
        runtime.before_swap(tensor, other)
    compat.set_data(tensor, other)


def _for_numpy(to_numpy: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(to_numpy)
    @compat.untraced
    def numpy(tensor: torch.Tensor, **options: Any) -> Any:
        array = to_numpy(tensor, **options)
        _handed_out(tensor, "through NumPy")
        return array

    return numpy


@compat.untraced
def data_ptr(weight: torch.Tensor) -> int:
    if compat.backward_id() == -1 and not torch.compiler.is_compiling():
        for runtime in _runtimes():
            runtime.note_alias(weight, "through its address", is_likely=False)
    return int(torch.Tensor.data_ptr(weight))


def _handed_out(tensor: torch.Tensor, how: str) -> None:
    if not torch.compiler.is_compiling():
        for runtime in _runtimes():
            runtime.note_alias(tensor, how)


# Hooks


@compat.untraced
def _before_update(optimizer: Any, args: Any, kwargs: Any) -> None:
    for runtime in () if torch.compiler.is_compiling() else _runtimes():
        runtime.before_update(optimizer, has_closure=any(map(callable, (*args[1:], *kwargs.values()))))


@compat.untraced
def _after_update(optimizer: Any, *_: Any) -> None:
    for runtime in () if torch.compiler.is_compiling() else reversed(_runtimes()):
        runtime.after_update(optimizer)


@compat.untraced
def _registered(module: Any, *_: Any) -> None:
    for reference in () if torch.compiler.is_compiling() else _served.values():
        if (note_change := reference()) is not None:
            note_change(module)
