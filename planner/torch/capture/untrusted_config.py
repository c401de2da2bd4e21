"""A config.json is anyone's data, and must not choose code to run or files to fetch.

Three things hold that. The keys that name code are taken out here, the hub is switched off while the model is built,
and the process that builds it cannot import `kernels` (see importing/child.py).
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ...support.attributes import attribute_replaced
from ...support.errors import InputError, quote

_IMPLEMENTATION = re.compile(r"_*(?:attn|experts)_implementation(?:_internal)?")
# What needs only PyTorch. Any other name may stand for a kernel on the hub, as "flash_attention_2" does.
_BUILT_IN = ("auto", "batched_mm", "eager", "grouped_mm", "sdpa")
# Classes in a repository's own files, and a file that timm would unpickle.
_CODE_KEYS = ("auto_map", "custom_pipelines", "checkpoint_path")
# Those of an adapter's settings that bear on memory. Some others name a module to import.
_LORA_KEYS = (
    *("r", "rank_pattern", "lora_dropout", "bias", "lora_bias", "use_dora", "trainable_token_indices"),
    *("target_modules", "target_parameters", "exclude_modules", "modules_to_save"),
    *("layers_to_transform", "layers_pattern"),
)


def without_code(item: Any, replaced: list[str]) -> Any:
    """A copy of a configuration, with its nested ones. `replaced` gathers the implementations that were taken out."""
    if isinstance(item, list):
        return [without_code(child, replaced) for child in item]
    if not isinstance(item, dict):
        return item
    return {
        key: _built_in(child, replaced) if _IMPLEMENTATION.fullmatch(key) else without_code(child, replaced)
        for key, child in item.items()
        if key not in _CODE_KEYS
    }


def lora_settings(adapter: dict[str, Any], source: str) -> dict[str, Any]:
    """The arguments for peft's LoraConfig that an adapter_config.json may choose."""
    if adapter.get("layer_replication"):
        raise InputError(f'{source}: "layer_replication" is not modelled. Build this model in a script.')
    targets = adapter.get("target_modules") or ""
    if not (isinstance(targets, str | list) and all(isinstance(name, str) for name in targets)):
        raise InputError(f'{source}: "target_modules" must be a pattern or a list of names')
    for key, kind in (("r", int), ("lora_dropout", int | float)):
        if not isinstance(adapter.get(key) or 0, kind):
            raise InputError(f"{source}: {quote(key)} must be a number, not {quote(adapter[key])}")
    return {"r": 8} | {key: adapter[key] for key in _LORA_KEYS if adapter.get(key)}


def _built_in(choice: Any, replaced: list[str]) -> Any:
    """None leaves the choice to transformers. An object has a choice for each nested configuration."""
    if isinstance(choice, dict):
        return {part: _built_in(own, replaced) for part, own in choice.items()}
    if choice is None or choice in _BUILT_IN:
        return choice
    replaced.append(quote(choice))
    return None


@contextmanager
def hub_switched_off(source: str) -> Iterator[None]:
    from huggingface_hub import constants, errors

    try:
        with attribute_replaced(constants, "HF_HUB_OFFLINE", True):
            yield
    except errors.OfflineModeIsEnabled:
        raise InputError(
            f"{source}: the configuration names another repository, such as a backbone's, and nothing that it names "
            'is downloaded. Put that one\'s config.json under "backbone_config", or build the model in a script.'
        ) from None
