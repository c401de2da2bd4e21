"""Import a Hugging Face model by its name or configuration. This runs in the child process."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ...importing.configurations import model_kind
from ...importing.options import ImportOptions
from ...support.documents import Document
from ...support.errors import require


def import_pretrained(source: str, config: Document | None, options: dict[str, Any]) -> Document:
    """`config` is the content of a config.json, or None for a name on the hub."""
    require("transformers", "huggingface")
    from . import huggingface
    from .model import import_example
    from .unallocated import construction

    chosen = ImportOptions.of(options)
    with construction(real_bytes=0):
        example = huggingface.build_example(source, config, chosen)
    # Such a file's name says nothing, and its folder's is not for others to see.
    name = source if config is None else Path(source).stem
    document = import_example(example, chosen, model_kind(config) if config and name == "config" else name)
    meta = document["meta"]
    no_loss = f"{type(example.model).__name__} is imported without a loss: each of its outputs gets a gradient."
    if caveats := huggingface.caveats(example, chosen) + [no_loss] * (not example.loss_only):
        meta.setdefault("warnings", []).extend(caveats)
    # Rotary positions have no table to run out of, and people do train past their stated length.
    longest = huggingface.longest_seq(example.model.config)
    if longest and "seq" in document["dims"] and "seq" not in meta.get("largest_dims", ()):
        meta["trained_dims"] = {"seq": longest}
    return document
