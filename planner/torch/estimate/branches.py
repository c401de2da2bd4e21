"""Which way a branch goes when it tests a gate, whose contents are not known.

`if keep.any():` guards work that must be counted, so it reads the gate at its most. A check for a rare event, such as
`if (loss > 1e4).any(): raise`, would then stop the step, and a `while` loop would never end. Those read zeros instead.
"""

from __future__ import annotations

import linecache
import os
import re
import sys
from collections import Counter
from pathlib import Path
from traceback import walk_stack

import torch

from ...support.errors import InputError

_OUR_FOLDER, _TORCH_FOLDER = f"{Path(__file__).parents[2]}{os.sep}", f"{Path(torch.__file__).parent}{os.sep}"
_CHECK = re.compile(r"(while\b|(el)?if\b.*:\s*raise\b)")
_MOST_TURNS = 10_000  # of one test, in one recording


class Branches:
    def __init__(self) -> None:
        self._turns: Counter[tuple[str, int]] = Counter()

    def answer(self, at_most: bool, at_zero: bool) -> bool:
        """For the test that the model's code is making now, given its two readings."""
        for frame, line in walk_stack(sys._getframe(1)):
            file = frame.f_code.co_filename
            if file.startswith(_OUR_FOLDER):
                continue
            # transformers tests this way only for rare events: a dropped layer, an overflow, a bad box.
            if frame.f_globals.get("__name__", "").startswith("transformers."):
                return at_zero
            text = linecache.getline(file, line).lstrip()
            if text.startswith("assert "):
                return not text.startswith("assert not ")
            if _CHECK.match(text + linecache.getline(file, line + 1)):
                return at_zero
            if not file.startswith(_TORCH_FOLDER):  # which may be checking, or only passing the call on
                break
        self._turns[file, line] += 1
        if self._turns[file, line] > _MOST_TURNS:
            raise InputError(
                f"{Path(file).name}, line {line}: this loop runs until a value that depends on the weights ends it, "
                "so its memory is not known. Give it a largest number of turns."
            )
        return at_most
