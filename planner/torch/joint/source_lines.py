"""The line of the model's code that each node of a joint graph came from."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Collection
from functools import lru_cache
from itertools import takewhile
from pathlib import Path, PureWindowsPath
from traceback import walk_stack
from typing import Any

import torch
import torch.fx.traceback as fx_traceback
from torch import fx
from torch.overrides import TorchFunctionMode

from ...importing.user_code import is_models_code

_FRAME = re.compile(r'^ *File "(.+)", line ([0-9]+), in ', re.MULTILINE)
_NEVER_THE_MODELS = ("<", str(Path(torch.__file__).parent) + os.sep, str(Path(__file__).resolve().parents[2]) + os.sep)


def source_lines(graph: fx.Graph, forward: Collection[fx.Node]) -> dict[fx.Node, str]:
    """As "train.py:12". A node of backward has the line of the forward op that it differentiates."""
    lines = {node: line for node in graph.nodes if (line := _line_in(node.meta.get("stack_trace") or ""))}
    by_number = {node.meta.get("seq_nr"): line for node, line in lines.items() if node in forward}
    for node in graph.nodes:
        if node not in lines and node not in forward and (line := by_number.get(node.meta.get("seq_nr", -1))):
            lines[node] = line
    return lines


@lru_cache(maxsize=4096)
def _line_in(stack_trace: str) -> str | None:
    """The innermost of the model's own code, or else of a library such as timm."""
    frames = [frame for frame in _FRAME.findall(stack_trace) if not frame[0].startswith(_NEVER_THE_MODELS)]
    if not frames:
        return None
    path, line = ([frame for frame in frames if is_models_code(frame[0])] or frames)[-1]
    return f"{PureWindowsPath(path).name}:{line}"  # which takes both kinds of slash


class LinesRecorded(TorchFunctionMode):  # type: ignore[misc]
    """Gives each traced node the calls that led to it since this mode was made, as Dynamo would."""

    def __init__(self) -> None:
        super().__init__()
        self._outermost = sys._getframe(1)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        calls = takewhile(lambda call: call[0] is not self._outermost, walk_stack(sys._getframe(1)))
        stack = [f'File "{frame.f_code.co_filename}", line {line}, in forward\n' for frame, line in calls]
        fx_traceback.current_meta["stack_trace"] = "".join(reversed(stack))
        try:
            return func(*args, **(kwargs or {}))
        finally:
            fx_traceback.current_meta.pop("stack_trace", None)
