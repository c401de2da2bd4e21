"""What each optimizer holds and moves, by our names and by those of transformers' Trainer."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

from ..support.errors import InputError, quote, suggest

Shape = tuple[int, ...]
State = Callable[[Shape, int], list[int]]  # the tensors held for a parameter of that shape and size

_FEWEST_QUANTIZED = 4096


def _copies(count: int) -> State:
    return lambda shape, size: [size] * count


def _float32_copies(count: int) -> State:
    return lambda shape, size: [4 * prod(shape)] * count


def _quantized_copies(count: int, bits: int = 8, block: int = 256) -> State:
    """Each has a float32 scale for each block. Small tensors keep float32 moments."""

    def state(shape: Shape, size: int) -> list[int]:
        if (elements := prod(shape)) < _FEWEST_QUANTIZED:
            return [4 * elements] * count
        return [elements * bits // 8, 4 * -(-elements // block)] * count

    return state


def _factored_moment(shape: Shape, size: int) -> list[int]:
    return [size // max(1, length) for length in shape[-2:]] if len(shape) > 1 else [size]


class _Rule(NamedTuple):
    title: str
    state: State
    # By implementation, the default first: temporary copies of a parameter, and passes over memory of its size.
    implementations: dict[str, tuple[int, int]]
    decay_copies_gradient: bool = False
    has_own_type: bool = False  # for its state, which is otherwise the parameter's
    works_in_float32: bool = False  # on copies of a 16-bit parameter and of its gradient


def _bitsandbytes(name: str, title: str, moments: int) -> dict[str, _Rule]:
    """Its kernels update in place."""
    wide, narrow = {"fused": (0, 3 + 4 * moments)}, {"fused": (0, 3 + moments)}
    return {
        f"{name}32bit": _Rule(f"{title} with float32 state", _float32_copies(moments), wide, has_own_type=True),
        f"{name}8bit": _Rule(f"8-bit {title}", _quantized_copies(moments), narrow, has_own_type=True),
    }


# A loop over parameters still holds the last one's temporary while it makes the next one's.
_ADAM = {"foreach": (1, 20), "fused": (0, 7), "single": (3, 20)}
_RULES = {
    "sgd": _Rule("SGD", _copies(0), dict.fromkeys(_ADAM, (0, 3)), True, has_own_type=True),
    "momentum": _Rule("SGD with momentum", _copies(1), {"foreach": (0, 8), "fused": (0, 5), "single": (0, 8)}, True),
    "adam": _Rule("Adam", _copies(2), _ADAM, True),
    "adamw": _Rule("AdamW", _copies(2), _ADAM),
    "adagrad": _Rule("Adagrad", _copies(1), {"foreach": (2, 13), "fused": (0, 5), "single": (2, 11)}, True),
    "rmsprop": _Rule("RMSprop", _copies(1), {"foreach": (1, 13), "single": (2, 13)}, True),
    "adafactor": _Rule("PyTorch's Adafactor", _factored_moment, {"single": (2, 17), "foreach": (1, 19)}),
    "trainer_adafactor": _Rule(
        "Trainer's Adafactor",
        lambda shape, size: _factored_moment(shape, 4 * prod(shape)),
        {"single": (3, 25)},
        has_own_type=True,
        works_in_float32=True,
    ),
    "schedule_free_adamw": _Rule("schedule-free AdamW or RAdam", _copies(2), {"foreach": (1, 23)}),
    "schedule_free_sgd": _Rule("schedule-free SGD", _copies(1), {"foreach": (0, 9)}),
    "adamw4bit": _Rule("4-bit AdamW", _quantized_copies(2, 4, 128), {"fused": (0, 4)}, has_own_type=True),
    **_bitsandbytes("adamw", "AdamW", 2),
    **_bitsandbytes("ademamix", "AdEMAMix", 3),
    **_bitsandbytes("lion", "Lion", 1),
    **_bitsandbytes("rmsprop", "RMSprop", 1),
}


@dataclass(frozen=True)
class Optimizer:
    name: str
    implementation: str  # "foreach" updates all parameters at once, "single" one at a time, "fused" in place
    weight_decay: bool = False
    spares_embeddings: bool = False  # from 8-bit state, as Trainer tells bitsandbytes to
    is_paged: bool = False

    def state_sizes(self, shape: Shape, size: int, is_embedding: bool = False) -> list[int]:
        is_spared = is_embedding and self.spares_embeddings
        return _RULES[self.name.replace("8bit", "32bit") if is_spared else self.name].state(shape, size)

    def temporary_sizes(self, trained: Sequence[tuple[Shape, int]]) -> list[int]:
        """The tensors that the update holds at its peak, given the shapes and sizes of all trained parameters."""
        rule = _RULES[self.name]
        sizes = [4 * prod(shape) if rule.works_in_float32 else size for shape, size in trained]
        copies = rule.implementations[self.implementation][0]
        decayed = int(self.weight_decay and rule.decay_copies_gradient and self.implementation != "fused")
        if self.implementation != "single":
            return sizes * (copies + decayed)
        pairs = [
            [size] * (copies - 1 + decayed + 2 * (size > own)) + [last][:copies]
            for last, size, (_, own) in zip([0, *sizes], sizes, trained, strict=False)
        ]
        return max(pairs, key=sum, default=[]) if copies else [max(sizes, default=0)] * decayed

    @property
    def description(self) -> str:
        how = {
            "foreach": "updates all weights at once",
            "fused": "updates in place",
            "single": "takes one weight at a time",
        }
        is_plain_8bit = self == OPTIMIZERS["adamw-8bit"]
        remarks = {
            "Embeddings keep float32 state, as Trainer arranges": self.spares_embeddings,
            "Trainer's adamw_bnb_8bit holds more, as it keeps float32 state for embeddings": is_plain_8bit,
            "Its paged state counts as on the card, though CUDA can move it to the host": self.is_paged,
        }
        title = f"{_RULES[self.name].title}{' and weight decay' * self.weight_decay}, which {how[self.implementation]}"
        return ". ".join([title, *(remark for remark, applies in remarks.items() if applies)])

    @property
    def passes(self) -> int:
        return _RULES[self.name].implementations[self.implementation][1]

    @property
    def has_state_in_parameter_type(self) -> bool:
        return not _RULES[self.name].has_own_type


def _trainers_bitsandbytes() -> dict[str, Optimizer]:
    plain = {
        f"{family}_{bits}bit": Optimizer(f"{family}{bits}bit", "fused", spares_embeddings=bits == 8)
        for family in ("adamw", "ademamix", "lion")
        for bits in (8, 32)
    }
    return plain | {f"paged_{name}": replace(optimizer, is_paged=True) for name, optimizer in plain.items()}


# On the command line, "sgd" has always counted momentum. Of the two Adafactors, Trainer's holds more.
OPTIMIZERS = {
    "adam": Optimizer("adam", "foreach"),
    "adamw": Optimizer("adamw", "foreach"),
    "adam-fused": Optimizer("adam", "fused"),
    "adamw-fused": Optimizer("adamw", "fused"),
    "adamw-8bit": Optimizer("adamw8bit", "fused"),
    "adafactor": Optimizer("trainer_adafactor", "single"),
    "adafactor-torch": Optimizer("adafactor", "single"),
    "adagrad": Optimizer("adagrad", "foreach"),
    "rmsprop": Optimizer("rmsprop", "foreach"),
    "sgd": Optimizer("momentum", "foreach"),
    "momentum": Optimizer("momentum", "foreach"),
    "sgd-plain": Optimizer("sgd", "foreach"),
    "sgd-decay": Optimizer("momentum", "foreach", weight_decay=True),
}
TRAINER_OPTIMIZERS = {
    "adamw_torch": OPTIMIZERS["adamw"],
    **dict.fromkeys(("adamw_torch_fused", "adamw_apex_fused"), OPTIMIZERS["adamw-fused"]),
    "adamw_bnb_8bit": Optimizer("adamw8bit", "fused", spares_embeddings=True),
    "adamw_torch_8bit": Optimizer("adamw8bit", "fused"),
    "adamw_torch_4bit": Optimizer("adamw4bit", "fused"),
    "ademamix": Optimizer("ademamix32bit", "fused"),
    **dict.fromkeys(("rmsprop_bnb", "rmsprop_bnb_32bit"), Optimizer("rmsprop32bit", "fused")),
    "rmsprop_bnb_8bit": Optimizer("rmsprop8bit", "fused", spares_embeddings=True),
    **dict.fromkeys(("schedule_free_adamw", "schedule_free_radam"), Optimizer("schedule_free_adamw", "foreach")),
    "schedule_free_sgd": Optimizer("schedule_free_sgd", "foreach"),
    **_trainers_bitsandbytes(),
}
# Words in those of Trainer's names whose memory depends on further settings, or that are not for CUDA.
_NOT_MODELLED = {"adalomo", "anyprecision", "apollo", "galore", "grokadamw", "lomo", "npu", "stable", "xla"}


def optimizer_named(name: str) -> Optimizer:
    """By our name, or as transformers' Trainer spells it: `adamw_torch_fused`, `paged_adamw_8bit`."""
    known, text = OPTIMIZERS | TRAINER_OPTIMIZERS, str(name).strip().lower()
    words = _words(text)
    alike = [own for unsaid in (set(), {"torch", "bnb"}) for own in known if _words(own) - unsaid == words - unsaid]
    if alike:
        return known[text if text in known else alike[0]]
    choices = f"{', '.join(OPTIMIZERS)}, or a name of Trainer's such as paged_adamw_8bit"
    if words & _NOT_MODELLED:
        raise InputError(f"the memory of Trainer's {quote(name)} is not modelled. Use the nearest of {choices}.")
    raise InputError(f"unknown optimizer {quote(name)}.{suggest(text, known) or f' Use one of {choices}.'}")


def _words(name: str) -> set[str]:
    return set(re.findall(r"\d+bit|[a-z]+|\d+", name))


def optimizer_bytes(
    name: str, shapes_and_bytes: Sequence[tuple[Shape, int]], implementation: str, *, weight_decay: bool = False
) -> tuple[int, int]:
    """The state and the update's temporaries for these trained parameters. Here "sgd" has no momentum.

    An optimizer that lacks the implementation runs its default one, and a name such as "adamw-fused" brings its own.
    """
    if implementation not in _ADAM:
        raise InputError(f"unknown optimizer implementation {quote(implementation)}. Use {', '.join(_ADAM)}.")
    if name in _RULES:
        known = _RULES[name].implementations
        optimizer = Optimizer(name, implementation if implementation in known else next(iter(known)), weight_decay)
    else:
        optimizer = optimizer_named(name)
    state = sum(sum(optimizer.state_sizes(shape, size)) for shape, size in shapes_and_bytes)
    return state, sum(optimizer.temporary_sizes(shapes_and_bytes))
