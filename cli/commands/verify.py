from __future__ import annotations

from typing import Any

import click

from .. import options
from ..output import BAD_INPUT, BUDGET_NOT_MET, print_json
from ..source_options import import_options, source_options


@click.command("verify", short_help="Run a PyTorch model eagerly and under a plan, and measure both.")
@click.argument("source")
@options.budget_option
@click.option(
    "--runtime",
    type=click.Choice(["compile", "eager"], case_sensitive=False),
    help="eager checks planner.torch.apply, and compile the torch.compile backend. "
    "Default: eager, unless --plan, --profile, --inductor or --effort is given.",
)
@click.option("--split/--no-split", default=None, help="Whether wide ops may run in chunks. Default: only when eager.")
@click.option("--plan", type=click.Path(readable=False), metavar="FILE", help="Run this plan instead of making one.")
@click.option("--profile", is_flag=True, help="Plan with each op's time as measured on this machine.")
@click.option("--inductor", is_flag=True, help="Run the plan with Inductor's fused kernels.")
@click.option("--steps", type=click.IntRange(1, 1000), default=3, metavar="N", help="Time N steps of each. Default: 3.")
@options.override_options
@click.option("--effort", type=click.FloatRange(0, 1000), metavar="N", help="Scale the backend's search, as in plan.")
@source_options
@options.json_option
def command(source: str, as_json: bool, **request: Any) -> None:
    """Run a training step as plain eager and under a plan, and compare peak memory, time and gradients.

    SOURCE is train.py:build, a Hugging Face model name or a config.json. The model really runs, on the device that it
    is built on. Exits with 3 if the measured peak is over the budget, and with 1 if the plan changes the results.
    """
    from recompute_planner import verify

    report = verify(source, import_options=import_options(), **request)
    if as_json:
        print_json(report)
    else:
        from ..render.console import make_console
        from ..render.verify import draw

        draw(make_console(), report)
    if not report["agrees"]:
        raise click.exceptions.Exit(BAD_INPUT)
    if not report["fits"]:
        raise click.exceptions.Exit(BUDGET_NOT_MET)
