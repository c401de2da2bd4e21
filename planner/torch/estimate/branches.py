"""Which way a branch goes when it tests a gate, whose contents are not known.

`if keep.any():` guards work that must be counted, so it reads the gate at its most. A check for a rare event, such as
`if (loss > 1e4).any(): raise`, would then stop the step, and a `while` loop would never end. Those read zeros instead.
"""

from __future__ import annotations

import linecache
import re
import sys
from collections import Counter
from pathlib import Path
from traceback import walk_stack

from ...importing.user_code import is_models_code
from ...support.errors import InputError

_CHECK = re.compile(r"\s*(while\b|(el)?if\b.*:\s*raise\b)")
_MOST_TURNS = 10_000  # of one test, in one recording


class Branches:
    def __init__(self) -> None:
        self._turns: Counter[tuple[str, int]] = Counter()

    def answer(self, at_most: bool, at_zero: bool) -> bool:
        """For the test that the model's code is making now, given its two readings."""
        calls = ((frame.f_code.co_filename, line) for frame, line in walk_stack(sys._getframe(1)))
        file, line = next((call for call in calls if is_models_code(call[0])), ("", 0))
        # transformers tests this way only for rare events: a dropped layer, an overflow, a bad box.
        if "transformers" in Path(file).parts:
            return at_zero
        text = linecache.getline(file, line)
        if text.lstrip().startswith("assert"):
            return not text.lstrip().startswith("assert not ")
        if _CHECK.match(text + linecache.getline(file, line + 1)):
            return at_zero
        self._turns[file, line] += 1
        if self._turns[file, line] > _MOST_TURNS:
            raise InputError(
                f"{Path(file).name}, line {line}: this loop runs until a value that depends on the weights ends it, "
                "so its memory is not known. Give it a largest number of turns."
            )
        return at_most
