"""Which library a model's configuration is for, and whether its sizes make sense."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..support.documents import Document
from ..support.errors import InputError, quote

MOST_LAYERS, MOST_EXPERTS, MOST_LABELS, WIDEST = 1000, 2_000_000, 1_000_000, 2**26
MOST_MODULES = 100_000  # for what the names below do not foresee

# By library, the key that names a model's kind.
_KEYS = {"transformers": "model_type", "peft": "peft_type", "diffusers": "_class_name", "timm": "architecture"}
# The least and the most, by the names that configurations give to a size. Optional parts have 0 layers or experts.
_RANGES = {
    r"num_hidden_layers|n_layers?": (1, MOST_LAYERS),
    r"(num|n|encoder|decoder)_(\w+_)?(layers|blocks)|(\w+_)?layers_per_block|depths?": (0, MOST_LAYERS),
    r"(num|n)_(local_|routed_)?experts": (0, MOST_EXPERTS),
    r"num_labels|num_classes": (0, MOST_LABELS),
    r"hidden_size|d_model|n_embd|vocab_size|num_attention_heads|n_heads?|num_key_value_heads": (1, WIDEST),
    r"intermediate_size|d_ff|head_dim|image_size|patch_size|sample_size": (0, WIDEST),
}


def library_of(config: Document) -> str | None:
    """A configuration for transformers that has lost its "model_type" is still one, and is told so."""
    otherwise = None if config.keys().isdisjoint(("architectures", "hidden_size")) else "transformers"
    return next((library for library, key in _KEYS.items() if key in config), otherwise)


def model_kind(config: Document) -> str:
    """Such as "llama" or "UNet2DModel"."""
    return str(config.get(_KEYS[library_of(config) or ""]))


@contextmanager
def unknown_words_named(config: Document, source: str) -> Iterator[None]:
    """Libraries look a setting such as "hidden_act" up in a table, and then fail with no word of where it stood."""
    try:
        yield
    except (AttributeError, KeyError) as error:
        word = error.name if isinstance(error, AttributeError) else next(iter(error.args), None)
        places = [f"{place}{key}" for place, part in _parts(config, "") for key, item in part.items() if item == word]
        if not (places and isinstance(word, str)):
            raise
        raise InputError(f"{source}: {quote(places[0])} is {quote(word)}, which is not known") from None


def check_sizes(config: Document, source: str) -> None:
    for place, part in _parts(config, ""):
        for key, stated in part.items():
            for least, most in (bounds for names, bounds in _RANGES.items() if re.fullmatch(names, str(key))):
                for size in filter(_is_number, stated if isinstance(stated, list) else [stated]):
                    said = f"{source}: {quote(f'{place}{key}')} is {quote(size)}"
                    if size > most:
                        raise InputError(f"{said}, which is past the limit of {most:,}")
                    # A nested part may leave a size at 0 or -1, for its owner to fill in or to do without.
                    if size < least and not (place and size in (0, -1)):
                        raise InputError(f"{said}, but must be at least {least}")
        heads, groups = part.get("num_attention_heads"), part.get("num_key_value_heads")
        if type(heads) is int and type(groups) is int and groups > 0 and heads % groups:
            raise InputError(f'{source}: "{place}num_key_value_heads" is {groups}, which does not divide {heads} heads')


def _parts(config: Document, place: str) -> Iterator[tuple[str, Document]]:
    yield place, config
    for key, item in config.items():
        if isinstance(item, dict):
            yield from _parts(item, f"{place}{key}.")


def _is_number(item: Any) -> bool:
    return type(item) in (int, float)
