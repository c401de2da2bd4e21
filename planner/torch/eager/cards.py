"""A model whose layers lie on several cards, as under `device_map`. Each card has a runtime, with the whole budget.

The card of the last weight has the model's own, so that the logits can be split. To it, a block on another card is the
user's code. To that block's runtime, the block is a model.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import nn


def card_of(weight: torch.Tensor) -> torch.device | None:
    return None if weight.device.type in ("cpu", "meta") else weight.device


def spread(
    models: Sequence[nn.Module], blocks: Iterable[Sequence[nn.Module]]
) -> tuple[torch.device | None, dict[nn.Module, torch.device]]:
    """The model's own card, if there are several, and the card of each module in a block that is wholly on another."""
    weights = (weight for model in models for _, weight in model.named_parameters(remove_duplicate=False))
    cards = [card for card in map(card_of, weights) if card is not None]
    if len(set(cards)) < 2:
        return None, {}
    elsewhere = {}
    for block in blocks:
        own = {card_of(weight) for module in block for weight in module.parameters()}
        if len(own) == 1 and (card := own.pop()) not in (None, cards[-1]):
            elsewhere.update({part: card for module in block for part in module.modules()})
    return cards[-1], elsewhere
