"""The options that describe a model to import, which every command that takes a graph shares."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from .output import complain, printable

if TYPE_CHECKING:
    from recompute_planner import Graph

Command = TypeVar("Command", bound=Callable[..., Any])

_KEY = "recompute.import_options"
_SIZE = click.IntRange(min=1)
_OPTIONS: dict[tuple[str, ...], dict[str, Any]] = {
    ("--batch",): {"type": _SIZE, "metavar": "N", "help": "Import the model at this batch size."},
    ("--seq",): {"type": _SIZE, "metavar": "N", "help": "Import the model at this sequence length."},
    ("--images",): {"type": click.IntRange(min=0), "metavar": "N", "help": "Images in each example, for estimate."},
    ("--image-size",): {"type": _SIZE, "metavar": "N", "help": "The side of an image, in pixels."},
    ("--dtype",): {"metavar": "TYPE", "help": "A Hugging Face model's weight type. Default: its config's."},
    ("--autocast",): {"metavar": "TYPE", "help": "Import under torch.autocast: bfloat16 or float16."},
    ("--axis", "axes"): {"multiple": True, "metavar": "NAME=[INPUT:]N", "help": "Name an axis of a model's inputs."},
    ("--static",): {"is_flag": True, "help": "Import with fixed sizes only, which is quicker."},
    ("--cpu-attention",): {"is_flag": True, "help": "Import attention as a CPU runs it, not fused."},
    ("--lora",): {"type": _SIZE, "metavar": "RANK", "help": "Train LoRA adapters of this rank, and freeze the rest."},
    ("--lora-targets",): {"metavar": "NAMES", "help": "The modules to adapt: q_proj,v_proj. Default: all-linear."},
    ("--quantize",): {"type": click.Choice(["nf4", "int8"], case_sensitive=False), "help": "Quantize frozen weights."},
    ("--master-weights",): {"is_flag": True, "help": "Keep trained weights in float32, and compute in 16 bits."},
    ("--shard",): {"type": _SIZE, "metavar": "N", "help": "Shard the model over N cards, as FSDP does."},
}


def source_options(command: Command) -> Command:
    """Add the options. The command does not receive them: `load_graph` does."""
    for names, settings in reversed(_OPTIONS.items()):
        command = click.option(*names, expose_value=False, callback=_remember, **settings)(command)
    return command


def import_options() -> dict[str, Any]:
    """Those given to the running command, as keywords for `planner.load`."""
    return dict(click.get_current_context().meta.get(_KEY, {}))


def load_graph(source: str) -> Graph:
    """Load any source, and show on stderr what its importer had to assume."""
    from recompute_planner import load

    graph = load(source, **import_options())
    warnings = graph.meta.get("warnings")
    for warning in warnings if isinstance(warnings, list) else ():
        complain(printable(f"warning: {warning}"))
    return graph


def _remember(context: click.Context, option: click.Parameter, value: Any) -> None:
    if value or type(value) is int:
        context.meta.setdefault(_KEY, {})[option.name] = value
