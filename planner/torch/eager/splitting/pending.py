"""A call whose wide result has not been made yet.

Its operands are fixed at the call: each is an alias of our own, so nothing that happens to the user's tensor object
later, such as a change of `requires_grad`, reaches it. `guards` sees to writes into their storages.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import cache
from itertools import count
from math import prod
from typing import Any, Protocol

import torch

from ....support.errors import PlannerError
from ... import compat
from ..device import RuntimeDevice
from ..op_info import has_storage, mapped, tensors_in
from ..replay import copy_of
from ..suspects import Suspect
from ..traits import PRODUCTS, name_of, words
from .chunks import saved_parts
from .expression import Expression, Leaf, Modes, RowOp, Weight, in_order, version_of
from .late_writes import Witness, is_saved

_SERIALS = count()
_RESULT_NOT_SAVED = PRODUCTS | words("__getitem__ __mul__ __truediv__ add clone div float masked_fill mul sub to")


class Evaluator(Protocol):
    """The splitter of the step that deferred a product."""

    device: RuntimeDevice

    @property
    def checks_versions(self) -> bool: ...

    def count_for(self, source: Pending, rows: Expression, row_count: int, is_summed: bool) -> int: ...

    def joined(self, source: Pending, rows: Expression, row_count: int, count: int) -> Any: ...

    def summed(self, source: Pending, rows: Expression, row_count: int, count: int, scale: Any) -> torch.Tensor: ...

    def making_whole(self, pending: Pending) -> AbstractContextManager[Any]: ...

    def note(self, pending: Pending) -> None: ...

    def guard(self, witness: Witness, summed: Expression) -> None: ...

    def planned_rows(self, key: Any) -> int | None: ...

    def note_chunks(self, site: Site, count: int, rows_each: int) -> None: ...


@dataclass(eq=False)
class Site:
    """A wide product, with all that is still to be made from it."""

    evaluator: Evaluator
    key: Any  # names it in every step
    path: str
    device: torch.device
    width: int
    unit: int
    with_grad: bool
    count: int | None = None  # of chunks, once that has been chosen
    is_open: bool = False  # it is a module's input, and until that returns even narrow results stay deferred
    is_running: bool = False  # its own calls are, and what they write is no news to it
    tied_bytes: int = 0
    is_written: bool = False  # in place. Eager's backward then copies its gradient, and ours does not.
    is_bypassed: bool = False  # native code has been handed one, whose gradient so goes straight to the operands
    lost: str | None = None  # what has happened to its operands, if it can no longer be made
    suspects: dict[int, Suspect] = field(default_factory=dict)  # by the ids of their storages

    @contextmanager
    def running(self) -> Iterator[None]:
        outer, self.is_running = self.is_running, True
        try:
            yield
        finally:
            self.is_running = outer


class Pending:
    """Its rows lie along all axes but the last, which holds the columns."""

    def __init__(
        self, call: tuple[Any, Any, Any], rows: Expression, shape: Any, dtype: torch.dtype, modes: Modes
    ) -> None:
        self.call, self.rows, self.shape, self.dtype, self.modes = call, rows, torch.Size(shape), dtype, modes
        sites = dict.fromkeys(part.site for part in in_order([rows]) if isinstance(part, RowOp) and part.site)
        self.sites: list[Site] = sorted(sites, key=lambda site: not site.with_grad)  # a student's before a teacher's
        self.serial = next(_SERIALS)
        self.is_transposed = False  # its columns are its second axis, as `cross_entropy` takes them
        self.stack_axis: int | None = None  # if it is several wide tensors, which each row then has side by side
        self.is_given = False  # it stands for a module's input, which exists
        self.base: Pending | None = None  # whose storage it would share
        self.value: torch.Tensor | None = None
        self.made_version = 0  # of that
        # For each use in chunks with a gradient: what was evaluated, and the parts of that over this call's storage.
        self.witnesses: list[tuple[Witness, Expression, list[Expression]]] = []
        self.hooks: list[Callable[..., Any]] = []
        self.tensor: Callable[[], Any] = lambda: None
        self.followers: weakref.WeakSet[Pending] = weakref.WeakSet()
        for source in self.sources:
            source.followers.add(self)

    @property
    def was_chunked(self) -> bool:
        """With a gradient, which therefore never passes through the whole tensor."""
        return bool(self.witnesses)

    @property
    def sources(self) -> list[Pending]:
        return [item for item in _leaves((self.call[1], self.call[2])) if isinstance(item, Pending)]

    @property
    def is_open(self) -> bool:
        return any(site.is_open for site in self.sites)

    @property
    def row_count(self) -> int:
        shape = [size for axis, size in enumerate(self.shape) if axis != self.stack_axis]
        return int(prod(shape) // shape[1 if self.is_transposed else -1])

    @property
    def is_by_rows(self) -> bool:
        return not self.is_transposed and self.stack_axis is None

    @property
    def nbytes(self) -> int:
        return int(prod(self.shape) * self.dtype.itemsize)

    @property
    def is_made(self) -> bool:
        return self.value is not None or (self.base is not None and self.base.value is not None)

    @property
    def has_been_written(self) -> bool:
        """Since it was made. Its expression then no longer says what it holds."""
        made = (each for each in (self, self.base) if each is not None)
        return any(each.value is not None and version_of(each.value) != each.made_version for each in made)

    @property
    def is_in_use(self) -> bool:
        is_over = self.is_made or any(site.lost or site.is_running for site in self.sites)
        return self.tensor() is not None and not is_over

    @property
    def needs_gradient(self) -> bool:
        needs: dict[Expression, bool] = {}
        for part in in_order([self.rows]):
            if isinstance(part, Leaf):
                needs[part] = part.tensor.requires_grad
            else:
                needs[part] = part.modes.with_grad and any(map(needs.get, part.inputs))
        return needs[self.rows]

    @property
    def saves_its_result(self) -> bool:
        """Whether eager's backward might read it, and so refuse if it has been written to."""
        return name_of((self.base or self).call[0]) not in _RESULT_NOT_SAVED

    def earlier(self) -> list[Pending]:
        """Itself, and the calls that it follows from."""
        return _reached(self, lambda each: each.sources)

    def later(self) -> list[Pending]:
        return _reached(self, lambda each: list(each.followers))

    # Operands

    def leaves(self) -> list[Leaf]:
        return [part for part in in_order([self.rows]) if isinstance(part, Leaf)]

    def _operands(self) -> list[torch.Tensor]:
        given = (item for each in self.earlier() for item in _leaves((each.call[1], each.call[2])))
        return [
            tensor for tensor in tensors_in((*given, *(leaf.tensor for leaf in self.leaves()))) if has_storage(tensor)
        ]

    def reads(self, storage: Any) -> bool:
        with compat.overrides_off():
            return any(tensor.untyped_storage() is storage for tensor in self._operands())

    def copy_operands(self, storage: Any, copy: Callable[[], torch.UntypedStorage]) -> None:
        """Those over this storage. They keep their places in autograd's graph."""
        with compat.overrides_off():
            for leaf in self.leaves():
                if leaf.tensor.untyped_storage() is storage and not leaf.has_changed:
                    leaf.version = None
            for tensor in self._operands():
                if tensor.untyped_storage() is storage:
                    compat.set_data(tensor, copy_of(tensor, copy(), tensor.is_inference()))

    def fix_for_backward(self) -> Witness:
        """Backward will evaluate it again. What eager would not read then is copied, and the rest is watched."""
        evaluator = self.sites[0].evaluator
        with compat.overrides_off():
            for storage in {leaf.tensor.untyped_storage() for leaf in self.leaves() if has_storage(leaf.tensor)}:
                if not is_saved(self.rows, storage):
                    self.copy_operands(storage, cache(storage.clone))
        evaluator.guard(witness := Witness(self.sites[0].path, evaluator.checks_versions), self.rows)
        return witness

    def suspect(self, suspect: Suspect) -> None:
        self.sites[0].suspects.setdefault(id(suspect.storage()), suspect)

    def suspect_shared_operands(self) -> None:
        for storage in shared_with_numpy(self.rows):
            if id(storage) not in self.sites[0].suspects:
                self.suspect(Suspect(storage, "through NumPy"))

    def forgetter(self) -> Callable[[], None]:
        """Gives up the operands. It does not keep this call alive."""
        reference = weakref.ref(self)

        def forget() -> None:
            if (pending := reference()) is not None and pending.is_in_use:
                for site in pending.sites:
                    site.lost = "changed"
                with compat.overrides_off():
                    for tensor in pending._operands():
                        compat.set_data(tensor, tensor.new_empty(0))

        return forget

    def check(self) -> None:
        """That it would still come out as it would have at the time."""
        with compat.overrides_off():
            lost = next((site.lost for site in self.sites if site.lost), None)
            if any(leaf.tensor.numel() and not leaf.tensor.untyped_storage().nbytes() for leaf in self.leaves()):
                lost = "freed"
            suspects = [each for site in self.sites for each in site.suspects.values()]
            if not lost and (
                any(leaf.has_changed for leaf in self.leaves())
                or any(self.reads(each.storage()) and each.has_changed() for each in suspects)
            ):
                lost = "changed"
        if lost:
            raise PlannerError(
                f"the result of {self.sites[0].path or 'a linear layer'} was too large for the budget, so it was never "
                f"made whole, and now its weights or its input have been {lost}. Read it before "
                f"{'backward' if lost == 'freed' else 'they change'}, or pass split=False to planner.torch.apply."
            )

    # Making it whole

    def make(self) -> torch.Tensor:
        """Also makes whatever is in use and follows from what this makes, since that may now be written or hooked."""
        if self.value is None:
            unmade = [each for each in self.earlier() if each.value is None]
            if not self.is_made:
                self.check()
            followers = {other for each in unmade for other in each.later()}
            with self.sites[0].evaluator.making_whole(self), self.sites[0].running():
                self._make()
                waiting = sorted(
                    (each for each in followers if each.tensor() is not None), key=lambda each: each.serial
                )
                del unmade, followers
                for each in waiting:
                    each.make()
        assert self.value is not None
        return self.value

    def _make(self) -> torch.Tensor:
        if self.value is None:
            function, args, kwargs = self.call
            for source in sorted(self.sources, key=lambda each: each.serial):
                source._make()
            args, kwargs = mapped((args, kwargs), Pending, Pending._make)
            self.call, source = (None, (), {}), None  # type: ignore[assignment]
            with self.modes.restored():
                self.value = value = function(*args, **kwargs)
            self.made_version = version_of(value)
            for witness, evaluated, kin in self.witnesses:
                if not witness.is_over and kin and not saved_parts(evaluated).isdisjoint(kin):
                    witness.watch(value)
            for hook in self.hooks if value.requires_grad else ():
                value.register_hook(hook)
        return self.value


def _leaves(item: Any) -> Iterator[Any]:
    if isinstance(item, list | tuple | dict):
        for each in item.values() if isinstance(item, dict) else item:
            yield from _leaves(each)
    else:
        yield item


def _reached(start: Pending, neighbours: Callable[[Pending], list[Pending]]) -> list[Pending]:
    found, stack = dict[Pending, None](), [start]
    while stack:
        if (pending := stack.pop()) not in found:
            found[pending] = None
            stack += neighbours(pending)
    return list(found)


def fixed(tensor: torch.Tensor, small_bytes: int, is_saved: bool) -> torch.Tensor:
    """An alias with the place in autograd's graph that the tensor has now.

    It is a copy if a write could go unnoticed, unless eager's backward reads the tensor, and so would see that write.
    """
    if tensor.requires_grad and torch.is_grad_enabled():
        alias = _Alias.apply(tensor)
        if isinstance(base := tensor if tensor._base is None else tensor._base, torch.nn.Parameter):
            alias.weight = base  # so that a tape knows whose gradient it makes
        return alias
    if isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter) or not has_storage(tensor):
        return tensor.detach()
    is_unguarded = not tensor.untyped_storage().resizable() or tensor.nbytes <= small_bytes
    return tensor.detach().clone() if tensor.is_inference() or (is_unguarded and not is_saved) else tensor.detach()


def shared_with_numpy(result: Expression) -> list[torch.UntypedStorage]:
    """The storages of such leaves, other than weights."""
    with compat.overrides_off():
        leaves = [part for part in in_order([result]) if isinstance(part, Leaf) and not isinstance(part, Weight)]
        storages = [leaf.tensor.untyped_storage() for leaf in leaves if has_storage(leaf.tensor)]
    return [storage for storage in storages if not storage.resizable()]


class _Alias(torch.autograd.Function):  # type: ignore[misc]
    """A view's backward would hand on a view of the gradient, which the engine does not add to in place."""

    is_transparent = True

    @staticmethod
    def forward(context: Any, tensor: torch.Tensor) -> torch.Tensor:
        context.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor | None) -> torch.Tensor | None:
        return gradient
