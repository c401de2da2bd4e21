from __future__ import annotations

from typing import Any

import click

from .. import options
from ..output import BUDGET_NOT_MET


@click.command("fit", short_help="Find the largest batch or sequence length that fits.")
@click.option(
    "--budget",
    metavar="SIZE",
    callback=options.checked_by(options.check_limit),
    help="The most the peak may be, such as 24GiB. Default: what the card of --device leaves.",
)
@click.option("--over", metavar="DIM", default="batch", help="The named dimension to grow. Default: batch.")
@options.slowdown_option
@options.planning_options
@click.option("-o", "--output", metavar="PLAN", type=click.Path(dir_okay=False), help="Write the plan for that size.")
def command(
    source: str, budget: str | None, over: str, max_slowdown: str | None, as_json: bool, output: str | None, **rest: Any
) -> None:
    """Find the largest size of a dimension that fits a budget, with and without a plan, and what it costs.

    With --max-slowdown, only plans that add at most that much time count. Exits with 3 if no size fits.
    """
    if not (budget or rest["device"]):
        raise click.UsageError("Give the card, as in --device t4, or a --budget.")
    if output == "-":
        raise click.UsageError("-o needs a file's name here.")
    options.refuse_overwriting(source, output)
    from recompute_planner import fit

    from ..render.fit import present
    from ..searching import searching
    from ..source_options import load_graph

    graph = load_graph(source)
    with searching(rest) as search:
        found = fit(graph, budget or "device", over, max_slowdown=max_slowdown, **search)
    if output and found.plan:
        found.plan.save(output)
    present(found, as_json)
    if not found.largest:
        raise click.exceptions.Exit(BUDGET_NOT_MET)
