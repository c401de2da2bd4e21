"""Leaving nothing behind when a process is told to end."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_ENDING = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP", "SIGQUIT")]


@contextmanager
def cleaning_up(clean: Callable[[], object]) -> Iterator[None]:
    """As `finally`, which does not run when a signal such as SIGTERM ends the process. It still ends by that signal."""

    def end(number: int, _frame: object) -> None:
        try:
            clean()
        finally:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    # Only the main thread may set a handler, and one that the program has set stays in charge.
    is_main = threading.current_thread() is threading.main_thread()
    fatal = [number for number in _ENDING if is_main and signal.getsignal(number) is signal.SIG_DFL]
    try:
        for number in fatal:
            signal.signal(number, end)
        yield
    finally:
        clean()
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


def end_with_parent(wait_for_parent: Callable[[], object]) -> None:
    """For a worker process. A parent that is killed cannot stop its workers, so each watches for that itself."""

    def watch() -> None:
        wait_for_parent()
        os._exit(1)

    threading.Thread(target=watch, name="recompute: watching the parent", daemon=True).start()
