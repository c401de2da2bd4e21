"""What is live at the peak, by the line of code that made it."""

from __future__ import annotations

from collections import Counter

from ..memory.simulate import Simulation
from ..support.documents import Document
from .holdings import Holders


def lines_at_peak(before: Simulation, after: Simulation) -> list[Document]:
    """A row for each line with activations at either peak, largest first. The weights' gradients are left out."""
    rows: dict[str, Document] = {}
    for key, simulation in (("bytes", after), ("baseline_bytes", before)):
        problem = simulation.problem
        gradients = {problem.storage_of[name] for name in problem.graph.gradients}
        for copy in sorted(simulation.live_at(simulation.peak_step), key=lambda copy: -copy.bytes):
            op = problem.producers.get(copy.name)
            if op and op.source and copy.bytes and copy.name not in gradients:
                blank = {"source": op.source, "largest": copy.name, "baseline_bytes": 0, "bytes": 0}
                rows.setdefault(op.source, blank)[key] += copy.bytes
    return sorted(rows.values(), key=lambda row: -max(row["baseline_bytes"], row["bytes"]))


def with_main_lines(rows: list[Document], holders: Holders, before: Simulation, after: Simulation) -> list[Document]:
    """The rows of `holdings`, each with the `source` that holds most of it: at the plan's peak, else the baseline's."""
    main: dict[tuple[str, str], str] = {}
    for simulation in (before, after):
        own = holders if simulation.problem is holders.problem else Holders(simulation.problem)
        held: Counter[tuple[tuple[str, str], str]] = Counter()
        for copy in simulation.live_at(simulation.peak_step):
            kind, name, _ = own.of_storage(copy.name)
            if kind != "state" and (source := simulation.problem.producers[copy.name].source):
                held[(kind, name), source] += copy.bytes
        main |= dict(key for key, _ in reversed(held.most_common()))
    return [row | {"source": main.get((row["kind"], row["name"]))} for row in rows]
