"""Options that several commands share. A value that cannot be read is a usage error."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, TypeVar

import click

from recompute_planner import InputError

from .source_options import source_options

Command = TypeVar("Command", bound=Callable[..., Any])
OUTPUT_FILE = click.Path(dir_okay=False, allow_dash=True)


def together(*decorators: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def checked_by(check: Callable[[str], object]) -> Callable[[click.Context, click.Parameter, str | None], str | None]:
    def callback(_context: click.Context, _parameter: click.Parameter, text: str | None) -> str | None:
        try:
            if text is not None:
                check(text)
        except InputError as error:
            raise click.BadParameter(str(error)) from None
        return text

    return callback


def check_limit(text: str) -> None:
    """Any budget but min."""
    from recompute_planner.text import means_device, parse_share, parse_size

    if not means_device(text):
        (parse_share if "%" in text else parse_size)(text)


def _check_budget(text: str) -> None:
    from recompute_planner.text import means_lowest

    if not means_lowest(text):
        check_limit(text)


def _check_share(text: str) -> None:
    from recompute_planner.text import parse_share

    parse_share(text)


def _check_device(text: str) -> None:
    from recompute_planner.text import parse_device

    parse_device(text)


def _complete_device(_context: click.Context, _parameter: click.Parameter, start: str) -> list[str]:
    from recompute_planner.text import DEVICES

    return [name for name in DEVICES if name.startswith(start.lower())]


def _check_optimizer(text: str) -> None:
    from recompute_planner.text import optimizer_named

    optimizer_named(text)


def _complete_optimizer(_context: click.Context, _parameter: click.Parameter, start: str) -> list[str]:
    from recompute_planner.text import OPTIMIZERS

    return [name for name in OPTIMIZERS if name.startswith(start.lower())]


def _not_nan(_context: click.Context, _parameter: click.Parameter, number: float | None) -> float | None:
    if number != number:
        raise click.BadParameter("it should be a number")
    return number


def _bindings(_context: click.Context, _parameter: click.Parameter, texts: tuple[str, ...]) -> dict[str, int]:
    bindings: dict[str, int] = {}
    for text in (part for listed in texts for part in listed.split(",")):
        name, _, size = (part.strip() for part in text.partition("="))
        if not name or not size.isdecimal() or len(size) > 18:
            raise click.BadParameter(f"{text!r} should be a name and a whole number, as in batch=32")
        if bindings.setdefault(name, int(size)) != int(size):
            raise click.BadParameter(f"{name!r} is given two sizes")
    return bindings


graph_argument = click.argument("source", metavar="GRAPH", type=click.Path(allow_dash=True, readable=False))
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON in place of the report.")
budget_option = click.option(
    "--budget",
    metavar="SIZE",
    callback=checked_by(_check_budget),
    help="The most the peak may be: 24GiB, 60% of the baseline's, min, or device for what the card leaves.",
)
slowdown_option = click.option(
    "--max-slowdown", metavar="PERCENT", callback=checked_by(_check_share), help="The most time to add, such as 10%."
)
# These arrive as keyword arguments named as the API's options.
size_options = together(
    click.option("--dim", "dims", metavar="NAME=N", multiple=True, callback=_bindings, help="Bind a named dimension."),
    click.option(
        "--dynamic",
        type=click.Choice(["value", "dim"], case_sensitive=False),
        help="What counts as 1 where a dimension is unbound: the whole value (default), or that dimension.",
    ),
    click.option(
        "--device",
        metavar="NAME",
        callback=checked_by(_check_device),
        shell_complete=_complete_device,
        help="The card, for op times and --budget device (default a100), or rates such as 100TFLOPS,900GB/s.",
    ),
    click.option(
        "--optimizer",
        metavar="NAME",
        type=str.lower,
        callback=checked_by(_check_optimizer),
        shell_complete=_complete_optimizer,
        help="Count this optimizer's state and temporaries: adamw, adamw-fused, adamw-8bit, adafactor, sgd...",
    ),
    click.option("--accumulate", is_flag=True, help="Count the gradients held between micro-batches."),
)
override_options = together(
    click.option("--keep", metavar="PATTERN", multiple=True, help="Never recompute ops of this type, name or scope."),
    click.option("--recompute", metavar="PATTERN", multiple=True, help="Never save the results of such ops."),
)
search_options = together(
    click.option(
        "--effort",
        type=click.FloatRange(0, 1000),
        default=1.0,
        callback=_not_nan,
        metavar="N",
        help="Scale the search: 0 is quickest, 1 the default, 10 ten times as long.",
    ),
    click.option(
        "--time-limit",
        type=click.FloatRange(0),
        callback=_not_nan,
        metavar="SECONDS",
        help="Stop then, with the best plan so far.",
    ),
)
split_option = click.option("--split", is_flag=True, help="Also run ops that are too large in chunks of rows.")
planning_options = together(
    split_option, size_options, override_options, search_options, graph_argument, source_options, json_option
)


def refuse_two_goals(budget: str | None, max_slowdown: str | None) -> None:
    if budget and max_slowdown:
        raise click.UsageError("Give --budget or --max-slowdown, not both.")


def refuse_overwriting(source: str, *outputs: str | None) -> None:
    """Before any work is done, so that a long search does not end in an error."""
    from recompute_planner.text import check_not_input, check_writable

    targets = [output if output == "-" else os.path.realpath(output) for output in outputs if output]
    if len(set(targets)) < len(targets):
        raise click.UsageError("Two outputs would go to the same place.")
    for output in (output for output in outputs if output and output != "-"):
        try:
            check_not_input(output, source)
        except InputError as error:
            raise click.UsageError(str(error)) from None
        check_writable(output)
