from __future__ import annotations

from typing import Any

import click

from .. import options
from ..output import BUDGET_NOT_MET
from ..source_options import import_options, source_options


@click.command("estimate", short_help="Say whether a training step fits on a card, with no GPU.")
@click.argument("source", metavar="SOURCE", type=click.Path(allow_dash=True, readable=False))
@click.option("--device", metavar="NAME", help="The card, such as rtx4090 or h100. Default: a100.")
@click.option(
    "--budget",
    metavar="SIZE",
    callback=options.checked_by(options.check_limit),
    help="The most that may be allocated: 20GiB, 60% of eager's peak, or device (default): what the card leaves.",
)
@click.option("--optimizer", metavar="NAME", help="adamw, adamw-fused, adamw-8bit, adafactor, sgd and others.")
@click.option("--accumulate", is_flag=True, help="Count the gradients held between micro-batches.")
@click.option("--tf32", is_flag=True, help="Run float32 products in TF32, which PyTorch leaves off.")
@click.option("--split/--no-split", default=True, help="Whether the plan may run wide ops in chunks. Default: it may.")
@click.option("--offload", metavar="SIZE", default="0", help="The most pinned host memory that the plan may use.")
@click.option("--expandable-segments", is_flag=True, help="Model PyTorch's allocator with expandable_segments:True.")
@click.option("--html", metavar="FILE", type=click.Path(dir_okay=False), help="Write the report as a web page.")
@source_options
@options.json_option
def command(source: str, as_json: bool, **question: Any) -> None:
    """Compare eager training, checkpointing, a fused loss and a plan on a card: memory, time and the largest batch.

    SOURCE is a Hugging Face name, a config.json or train.py:build. No weights are read. Exits with 3 if no plan fits.
    """
    if question["html"] == "-":
        raise click.UsageError("--html needs a file's name here.")
    from recompute_planner import estimate

    from ..render.estimate import present

    options.refuse_overwriting(source, question["html"])
    found = estimate(source, **question, **import_options())
    present(found, as_json)
    if not found.fits:
        raise click.exceptions.Exit(BUDGET_NOT_MET)
