"""Work on a second core, in a fork that already has the model. A fresh process would spend seconds on imports."""

from __future__ import annotations

import multiprocessing
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import torch

from ...support.termination import end_with_parent

Result = TypeVar("Result")


def started(work: Callable[[], Result]) -> Callable[[], Result]:
    """Gives the call that waits for the result. Work that fails is done again here, to raise its error in place."""
    if sys.platform != "linux":  # elsewhere a fork is unsafe, or there is none
        return work
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def run() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        end_with_parent(parent.join)
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        with suppress(Exception, KeyboardInterrupt):
            sender.send(work())

    def result() -> Result:
        try:
            found: Result = receiver.recv()
        except EOFError:
            found = work()
        process.join()
        return found

    process = multiprocessing.get_context("fork").Process(target=run, daemon=True)
    process.start()
    sender.close()
    return result
