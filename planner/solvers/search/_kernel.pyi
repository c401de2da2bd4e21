"""The compiled search and max-flow, from kernel/. A pass ends when its `work` is spent or `should_stop` says so."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

UNCUTTABLE: int

def minimum_cut(
    nodes: int, tails: NDArray[np.int64], heads: NDArray[np.int64], capacities: NDArray[np.int64]
) -> tuple[int, NDArray[np.bool_]] | None:
    """The least capacity that parts node 0 from node 1, and the fewest nodes that such a cut leaves on 1's side.

    None if every cut takes an arc whose capacity is UNCUTTABLE. All others together must stay below that.
    """

class Draft:
    """A valid order of runs on a storage graph."""

    @property
    def runs(self) -> list[int]: ...
    @property
    def run_count(self) -> int: ...
    @property
    def peak_bytes(self) -> int: ...
    @property
    def added_us(self) -> float: ...
    @property
    def work(self) -> int:
        """What making it took."""

class Kernel:
    def __init__(
        self,
        times_us: Sequence[float],
        workspace_bytes: Sequence[int],
        reads: Sequence[Sequence[int]],
        runs_once: Sequence[bool],
        deadlines: Sequence[tuple[int, int]],
        sizes: Sequence[int],
        producers: Sequence[int],
        kept: Sequence[int],
        never_saved: Sequence[int],
        turn: int,
        resident_bytes: int,
    ) -> None: ...
    def measure(self, runs: Sequence[int], /) -> Draft:
        """The runs must be a valid order."""

    def live_bytes(self, draft: Draft, /) -> list[int]:
        """At each run."""

    def postpone_reruns(self, draft: Draft, /) -> Draft:
        """Move each rerun as near its first use as it can go without raising the peak."""

    def fit(
        self,
        start: Draft,
        budget_bytes: int,
        price: float,
        elsewhere: float,
        foresight: float,
        most_runs: int,
        seed: int,
        work: int,
        should_stop: Callable[[], bool],
    ) -> Draft:
        """Evict what is cheapest to make again at the peak, until that fits. Failing that, the lowest draft met."""

    def trim(self, start: Draft, budget_bytes: int, seed: int, work: int, should_stop: Callable[[], bool]) -> Draft:
        """Take back the reruns that the budget does not need, dearest first."""

    def anneal(
        self,
        start: Draft,
        budget_bytes: int,
        price: float,
        hottest_us: float,
        good_enough_us: float,
        may_rerun: bool,
        descent_bytes: int,
        most_added_us: float,
        strictness: float,
        seed: int,
        work: int,
        should_stop: Callable[[], bool],
    ) -> Draft:
        """The best draft that local search meets: the quickest that fits or, with a descent, the lowest."""
