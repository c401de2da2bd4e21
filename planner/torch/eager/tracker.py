"""Counts the live storages of one device.

Each storage carries its `Cell` as an attribute, so the cell dies with it and takes its bytes off the count. This module
is compiled (see tracker.pxd), so no Python code runs then: that is cheap, and Ctrl-C cannot land in it.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterable
from itertools import count
from typing import Any

import torch

from .. import compat
from .op_info import has_storage

# A storage's group is the sum of these flags.
FIXED = 1  # its size does not depend on the batch: a weight, a gradient of one, an optimizer's state
UNSEEN = 2  # only a recorded step meets it, as it does the gradients that flow through backward

_NEW_NAMES = (sys.intern(f"_recompute_cell_{number}") for number in count())
_FREE_NAMES: list[str] = []  # so that a weight does not gather an attribute for every tracker that there has been


class Ledger:
    """The bytes of some cells, by whether they are FIXED."""

    def __init__(self) -> None:
        self.scaled_bytes = self.fixed_bytes = 0

    def add(self, size: int, group: int) -> None:
        if group & 1:
            self.fixed_bytes += size
        else:
            self.scaled_bytes += size


class Cell:
    """A live storage. Apart from its size, it says which value of a tape the storage holds at present."""

    def __init__(self, storage: Any, ledger: Ledger, size: int, group: int) -> None:
        self.storage = weakref.ref(storage)
        self.ledger, self.nbytes, self.group = ledger, size, group
        ledger.add(size, group)
        self.is_weight = False
        self.is_saved = False  # autograd has asked for it, so eager would hold it too

        self.tape: Any = None  # a weak reference to the latest tape that met these contents
        self.value = self.version = 0  # their number there, and their version then
        self.earlier: tuple[tuple[Any, int], ...] = ()  # the tapes before that one, with their numbers
        self.origin: tuple[Any, int] | None = None  # and the tape that made them

        self.dtype: torch.dtype | None = None  # a tensor of this type can be read with no further check
        self.is_blank = False  # just filled, as for a kernel that we may not see to write its results into
        self.is_exposed = False  # its address has gone to code that may write there at any time
        self.has_stale_cast = False  # it is a weight that has been written since autocast may have cast it

    def __del__(self) -> None:
        self.ledger.add(-self.nbytes, self.group)

    def uses(self) -> list[tuple[Any, int]]:
        """The live tapes that know these contents, each with its number for them."""
        found = self.earlier if self.tape is None else (*self.earlier, (self.tape, self.value))
        return [(reference(), value) for reference, value in found if reference() is not None]

    def forget_contents(self) -> None:
        self.tape, self.earlier, self.origin = None, (), None


class Tracker:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.seen, self.unseen = Ledger(), Ledger()
        self.hidden_bytes = 0  # memory that we know of only by its size
        self.most_bytes = 0  # that it has counted at once, since this was last reset
        self.name = _FREE_NAMES.pop() if _FREE_NAMES else next(_NEW_NAMES)

    def __del__(self) -> None:
        if _FREE_NAMES is not None:  # or else Python is shutting down
            _FREE_NAMES.append(self.name)

    def add(self, storage: torch.UntypedStorage, group: int) -> Cell:
        size = storage.nbytes() if storage.device == self.device else 0
        cell = Cell(storage, self.unseen if group & 2 else self.seen, size, group)
        setattr(storage, self.name, cell)
        self.most_bytes = max(self.most_bytes, self.seen.scaled_bytes + self.seen.fixed_bytes)
        return cell

    def get(self, storage: torch.UntypedStorage) -> Cell | None:
        cell: Any = getattr(storage, self.name, None)
        return cell if cell is not None and (cell.ledger is self.seen or cell.ledger is self.unseen) else None

    def find(self, storage: torch.UntypedStorage) -> Cell:
        """Its cell, which from now on is not UNSEEN."""
        cell = self.get(storage)
        if cell is None:
            return self.add(storage, 0)
        if cell.ledger is self.unseen:
            self.regroup(cell, 0)
        return cell

    def find_all(self, tensors: Iterable[torch.Tensor], group: int | None = None) -> list[Cell]:
        cells = []
        for tensor in tensors:
            for part in (tensor,) if type(tensor) is torch.Tensor else compat.inner_tensors(tensor):
                if has_storage(part) and not compat.is_wrapped(part):
                    cells.append(self.find(part.untyped_storage()))
                    if group is not None:
                        self.regroup(cells[-1], group)
        return cells

    def regroup(self, cell: Cell, group: int) -> None:
        cell.ledger.add(-cell.nbytes, cell.group)
        cell.ledger, cell.group = self.unseen if group & 2 else self.seen, group
        cell.ledger.add(cell.nbytes, group)

    def leave_out_if_lent(self, storage: torch.UntypedStorage) -> None:
        """Memory that turns up in a step from NumPy or a file is not the allocator's, and no plan could free it."""
        if not storage.resizable() and self.get(storage) is None:
            setattr(storage, self.name, Cell(storage, self.seen, 0, 0))

    def resized(self, storage: torch.UntypedStorage) -> None:
        cell = self.get(storage)
        if cell is not None and storage.device == self.device:
            cell.ledger.add(storage.nbytes() - cell.nbytes, cell.group)
            cell.nbytes = storage.nbytes()

    def forget_unseen(self) -> None:
        self.unseen = Ledger()

    @property
    def counted_bytes(self) -> int:
        return self.seen.scaled_bytes + self.seen.fixed_bytes + self.unseen.scaled_bytes + self.unseen.fixed_bytes

    @property
    def live_bytes(self) -> int:
        return self.counted_bytes + self.hidden_bytes
