"""Puts on tapes the ops of a backward pass that creates a graph, as for a gradient penalty.

Those ops save tensors too, and often more than the forward pass did. They are called from C++, so only a dispatch mode
sees them. That is slow, and other backward passes do without it.
"""

from __future__ import annotations

from typing import Any

from .. import compat
from .op_info import OP_INFO, dispatches_itself, has_storage
from .taper import Taper
from .traits import TRAITS


class OpTaper(compat.DispatchMode):
    def __init__(self, taper: Taper) -> None:
        super().__init__()
        self.taper = taper

    @compat.untraced
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        taper, info, kwargs = self.taper, OP_INFO[op], kwargs or {}
        if types and compat.is_faking():
            return op(*args, **kwargs)
        if types and info.kernel is not op and any(map(dispatches_itself, types)):
            return NotImplemented
        if info.is_view or taper.tape is None or (traits := TRAITS[op]) is None:
            return info.kernel(*args, **kwargs)
        with compat.versions_shared():
            taper.before_call(traits, args)
            taper.end_contents(filter(has_storage, info.written_tensors(args, kwargs)), None)
            # A Function's backward may call kernels that we do not see, and nothing here tells us that it is running.
            is_repeatable = not (traits.needs_care or compat.is_in_python_backward())
            draft = taper.draft(op, args, kwargs, may_draw=False) if is_repeatable else None
        result = info.kernel(*args, **kwargs)
        with compat.versions_shared():
            taper.finish(draft, traits, result)
        return result
