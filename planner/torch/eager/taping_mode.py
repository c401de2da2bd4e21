"""The function mode that hands a forward pass's calls to its taper."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.compiler import is_dynamo_compiling

from .. import compat
from .taper import Taper

_SUSPENDED = threading.local()


class TapingMode(compat.FunctionMode):
    """The taper itself is compiled code, which Dynamo could not trace when it meets this mode."""

    def __init__(self, taper: Taper) -> None:
        super().__init__()
        self.taper, self._handle = taper, taper.handle

    @compat.untraced
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling():
            return function(*args, **(kwargs or {}))
        return self._handle(function, types, args, kwargs)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Off the stack of modes, though an autograd.Function still finds its taper through `active_taper`."""
        outer = getattr(_SUSPENDED, "taper", None)
        try:
            _SUSPENDED.taper = self.taper
            with compat.suspended(self):
                yield
        finally:
            _SUSPENDED.taper = outer


def active_taper() -> Taper | None:
    """The one that this thread's calls go on, if any."""
    mode = compat.top_function_mode(TapingMode)
    return getattr(_SUSPENDED, "taper", None) if mode is None else mode.taper
