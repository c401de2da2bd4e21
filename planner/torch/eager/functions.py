"""How an `autograd.Function` goes on the tape, by what its code can reach (see `known_code`).

- Closed code is one call, and runs again as a whole. Whatever input it writes, or takes the address of, counts as
  changed, so a kernel that writes over its input is given a copy when it runs again.
- Code that does all its work through PyTorch is taped call by call, like the model's own. Its Python never runs again.
- Any other code is kept: its results are roots, and it may have written to every input that is not a weight.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch

from .. import compat
from .known_code import Reach, is_known_function, is_users_function, reach_of_function
from .op_info import has_storage, tensors_in
from .taper import Draft, Kept, Taper
from .taping_mode import active_taper
from .traits import Traits

_PLAIN = (torch.Tensor, bool, int, float, str, type(None), torch.dtype, torch.device)


def run_function(
    taper: Taper, kind: Any, args: Any, kwargs: dict[str, Any], run: Callable[[], Any], context: Any = None
) -> Any:
    """With a context, `run` is only the forward, and autograd has yet to pack what that saves."""
    if taper.inside or taper.tape is None:
        return run()
    outer = taper.function
    try:
        taper.function = outer or kind
        return _taped(taper, kind, args, kwargs, run, context)
    finally:
        taper.function = outer
        if taper.tape is not None and is_users_function(kind):
            taper.tape.has_users_function = True


def _taped(taper: Taper, kind: Any, args: Any, kwargs: dict[str, Any], run: Callable[[], Any], context: Any) -> Any:
    is_ours = hasattr(kind, "is_transparent")
    is_closed = is_ours and hasattr(kind, "is_closed")
    is_vouched_for = is_closed or taper.listener.may_rerun_by_name(kind.__name__)
    takes_anything = is_vouched_for or is_known_function(kind)
    reach = Reach.ARGUMENTS if is_vouched_for else reach_of_function(kind)
    if is_ours and not (kind.is_transparent or is_closed):
        reach = Reach.ANYTHING
    elif not (takes_anything or is_ours or kind.__module__.startswith("torch.")):
        reach = max(reach, _reach_of_arguments((*args, *kwargs.values())))
    if reach is Reach.STATE:
        outer, taper.tapes_without_grad = taper.tapes_without_grad, taper.tapes_without_grad or torch.is_grad_enabled()
        tape, taper.applying = taper.tape, kind
        try:
            return run()
        finally:
            taper.applying = None
            if taper.tape is tape:
                taper.tapes_without_grad = outer
    with compat.overrides_off():
        whole = _WholeCall(taper, kind, args, kwargs, reach is Reach.ARGUMENTS)
        if reach is Reach.ANYTHING and not is_ours:
            whole.note_inner_call(Traits("", exposes=True), whole.given)
    taper.inside = whole.note_inner_call
    try:
        with compat.modes_hidden_from_guards(False):
            result = run()
    finally:
        taper.inside = None
    with compat.overrides_off():
        whole.finish(result, tensors_in(getattr(context, "to_save", None) or ()))
    return result


def _reach_of_arguments(items: Any) -> Reach:
    reach = Reach.ARGUMENTS
    for item in items:
        if isinstance(item, list | tuple):
            reach = max(reach, _reach_of_arguments(item), Reach.STATE if isinstance(item, list) else reach)
        elif isinstance(item, torch.Generator):
            reach = max(reach, Reach.STATE)
        elif not isinstance(item, _PLAIN):
            return Reach.ANYTHING
    return reach


class _WholeCall:
    def __init__(self, taper: Taper, kind: Any, args: Any, kwargs: dict[str, Any], may_rerun: bool) -> None:
        self.taper, self.traits = taper, Traits(kind.__name__, probes=compat.ALL_KERNEL_PROBES)
        self.given = [tensor for tensor in tensors_in((*args, *kwargs.values())) if has_storage(tensor)]
        self.unchanged = {id(tensor.untyped_storage()): tensor for tensor in self.given}
        self.draft: Draft | None = None
        taper.before_call(self.traits, args)
        if may_rerun:
            kept = [item if isinstance(item, (*_PLAIN, list, tuple)) else Kept(item) for item in args]
            self.draft = taper.draft(_applier(kind), kept, kwargs, may_draw=True)
        self.versions = [compat.version_of(tensor) for tensor in self.given] if self.draft else []

    def note_inner_call(self, traits: Traits, written: list[torch.Tensor]) -> None:
        if traits.is_collective:
            self.draft = None
        for tensor in written:
            cell = self.taper.tracker.get(storage := tensor.untyped_storage())
            if cell is None or (cell.is_weight and traits.exposes):
                continue
            if (given := self.unchanged.pop(id(storage), None)) is not None:
                self.taper.end_contents([given], self.draft)
            elif cell.uses() and not traits.exposes:  # it writes to something that it was not even given
                self.draft = None
                self.taper.end_contents([tensor], None)

    def finish(self, result: Any, saved: list[torch.Tensor]) -> None:
        for tensor, version in zip(self.given, self.versions, strict=False):
            if compat.version_of(tensor) != version and id(tensor.untyped_storage()) in self.unchanged:
                self.draft = None  # native code wrote there, and said so only with `mark_dirty`
        self.taper.finish(self.draft, self.traits, result, saved)


@lru_cache(maxsize=1024)
def _applier(kind: Any) -> Callable[..., Any]:
    applier = partial(_apply, kind)
    applier.__name__ = kind.__name__  # type: ignore[attr-defined]
    return applier


def _apply(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    return compat.apply_function(kind, *(item.item if type(item) is Kept else item for item in args), **kwargs)


def catch_forward(taper: Taper, kind: Any, context: Any) -> None:
    """For an `apply` that has begun out of our sight. It has yet to look up its forward, which we lend it."""
    own, forward, with_grad = vars(kind).get("forward"), kind.forward, torch.is_grad_enabled()
    reach_of_function(kind)

    @compat.untraced
    def lent(*args: Any, **kwargs: Any) -> Any:
        delattr(kind, "forward") if own is None else setattr(kind, "forward", own)
        if active_taper() is not taper:
            return forward(*args, **kwargs)

        def run() -> Any:
            with torch.no_grad():
                return forward(*args, **kwargs)

        with torch.set_grad_enabled(with_grad):
            return run_function(taper, kind, args[1:] if args and args[0] is context else args, kwargs, run, context)

    kind.forward = staticmethod(lent)
