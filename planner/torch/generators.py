"""Draw the same random numbers again, without disturbing the generator."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch


def get_state(device: torch.device) -> torch.Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)


def set_state(device: torch.device, state: torch.Tensor) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)


def state_bytes(device: torch.device) -> int:
    """What one saved state takes of the device's own memory. An accelerator's state lies on the host."""
    return int(get_state(device).nbytes) if device.type == "cpu" else 0


@contextlib.contextmanager
def rewound(states: Mapping[torch.device, torch.Tensor]) -> Iterator[None]:
    present = {device: get_state(device) for device in states}
    try:
        for device, state in states.items():
            set_state(device, state)
        yield
    finally:
        for device, state in present.items():
            set_state(device, state)


def rewinder(cards: Mapping[torch.device, Any]) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Gives a context in which the CPU and these cards draw again what they are about to draw now.

    Each card comes with its module, such as `torch.cuda`.
    """
    return partial(_all_rewound, cards, _states(cards))


def _states(cards: Mapping[torch.device, Any]) -> list[Any]:
    # As a tensor, each of the CPU's states would take 5 KiB of a budget.
    return [torch.default_generator.clone_state(), *[module.get_rng_state(card) for card, module in cards.items()]]


@contextlib.contextmanager
def _all_rewound(cards: Mapping[torch.device, Any], states: list[Any]) -> Iterator[None]:
    def restore(states: list[Any]) -> None:
        torch.default_generator.set_state(states[0].get_state())
        for (card, module), state in zip(cards.items(), states[1:], strict=True):
            module.set_rng_state(state, card)

    present = _states(cards)
    try:
        restore(states)
        yield
    finally:
        restore(present)


def replay(device: torch.device, state: torch.Tensor, op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with rewound({device: state}):
        return op(*args, **kwargs)
