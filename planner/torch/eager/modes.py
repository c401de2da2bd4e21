"""How a step runs, and the one table that chooses."""

from __future__ import annotations

from enum import Enum


class Mode(Enum):
    RECORDED = "recorded"  # every op is watched and measured, and all that is cheap to hold is dropped
    PLANNED = "planned"  # calls go on tapes, and values are dropped as the record says that room is needed
    EAGER = "eager"  # it is expected to fit as it is, so its bytes are only counted
    CAREFUL = "careful"  # it has surprised us, so from there on it drops all that it can


class Event(Enum):
    UNKNOWN = "a step begins that no record can be trusted for"
    TIGHT = "a step begins that needs a plan"
    ROOMY = "a step begins that fits as it is"
    SURPRISE = "the step is larger than its record allows, or takes another course"


_TRANSITIONS = {
    Mode.RECORDED: {
        Event.UNKNOWN: Mode.RECORDED,
        Event.TIGHT: Mode.PLANNED,
        Event.ROOMY: Mode.EAGER,
        Event.SURPRISE: Mode.RECORDED,
    },
    Mode.PLANNED: {
        Event.UNKNOWN: Mode.RECORDED,
        Event.TIGHT: Mode.PLANNED,
        Event.ROOMY: Mode.EAGER,
        Event.SURPRISE: Mode.CAREFUL,
    },
    Mode.EAGER: {
        Event.UNKNOWN: Mode.RECORDED,
        Event.TIGHT: Mode.PLANNED,
        Event.ROOMY: Mode.EAGER,
        Event.SURPRISE: Mode.CAREFUL,
    },
    # Whatever the inputs look like, they did not tell the truth last time.
    Mode.CAREFUL: {
        Event.UNKNOWN: Mode.RECORDED,
        Event.TIGHT: Mode.RECORDED,
        Event.ROOMY: Mode.RECORDED,
        Event.SURPRISE: Mode.CAREFUL,
    },
}


def next_mode(mode: Mode, event: Event) -> Mode:
    """`mode` is that of the running step, or else the one in which the last step of its kind ended."""
    return _TRANSITIONS[mode][event]
