"""Runs a program beside eager at several budgets, and says what came of each."""

import random
from collections import defaultdict
from dataclasses import dataclass
from enum import Enum
from functools import cached_property, partial
from math import inf

import numpy as np

import planner
import planner.torch

from .features import Trait
from .running import OtherRounding, Values, run
from .source import render

AMPLE, ALLOWED_OVER = "4GiB", 1.02
TOLERANCE, ROUGH_TOLERANCE = 1e-4, 0.04  # with `split`, as a share of a tensor's largest element
# Eager refuses with other errors. These are mistakes in a feature's source.
MISTAKES = (NameError, AttributeError, TypeError, KeyError)


class Outcome(Enum):
    SAME = "same results"
    ROUNDING = "within what rounding does to eager"
    BOTH_RAISE = "both raise"
    EAGER_DIES = "PyTorch itself crashes"
    UNREPEATABLE = "eager differs from itself"  # as when a hook copies what an op has yet to fill
    BUDGET_ERROR = "BudgetError at a tight budget"
    UNOBTAINABLE = "PlannerError where it is fair"
    HIDDEN = "over budget where a CPU hides it"  # in the program's own code. The simulated card hides nothing.
    # Failures, the gravest first.
    WRONG = "WRONG RESULT"
    ACCEPTED = "RUNS WHAT EAGER REFUSES"
    DIED = "PROCESS DIED"
    RAISED = "RAISES WHERE EAGER RUNS"
    LEFT_ON = "LEFT SOMETHING ON"
    SILENT_MISS = "SILENTLY OVER BUDGET"
    HUNG = "HUNG"  # late, since each try at shrinking it takes a whole timeout
    BAD_PROGRAM = "FAULT OF THE TEST ITSELF"

    @property
    def is_failure(self):
        return self.value.isupper()


@dataclass(frozen=True)
class Trial:
    """A budget by its rule, so that it still means the same when the program shrinks."""

    kind: str  # "ample", "min", "share", "bytes" (a share of eager's activations) or "first" (of its first step's peak)
    split: bool
    share: float = 1

    def budget(self, eager):
        peaks = eager.peaks or [2**32]
        return {
            "ample": AMPLE,
            "min": "min",
            "share": f"{self.share:.0%}",
            "bytes": int(eager.resident_bytes + self.share * (max(peaks) - eager.resident_bytes)),
            "first": int(self.share * peaks[0]),
        }[self.kind]


@dataclass(frozen=True)
class Verdict:
    trial: Trial
    outcome: Outcome
    detail: str = ""
    budget: int | str = "min"
    error: str = ""  # the name of its type
    used: frozenset = frozenset()


def trials_of(program, count=5):
    chance = random.Random(f"budgets {program.seed}")
    split = chance.random() < 0.5
    in_bytes = Trial("bytes", not split, chance.choice((0.55, 0.7, 0.85, 0.95)))
    trials = [
        Trial("min", False),
        Trial("min", True),
        Trial("share", split, chance.choice((0.7, 0.8, 0.9))),
        in_bytes,
        # Both are ample at first, and the second stops being so if the steps grow.
        chance.choice((Trial("ample", split), Trial("ample", not split), Trial("first", split, 1.15))),
    ]
    return [trials[at] for at in sorted(chance.sample(range(len(trials)), count))]


class Judge:
    """With `on_card`, both sides run on the simulated card. `apply` is what is being judged."""

    def __init__(self, program, on_card=False, memory=True, apply=planner.torch.apply, offloads=False):
        if offloads:
            chance = random.Random(f"offloading {program.seed}")
            on_card = chance.choice(("early", "late"))
            apply = partial(apply, offload=chance.choice(("200KiB", "2MiB", "64MiB")))
        self.program, self.run, self.apply = program, partial(run, on_card=on_card), apply
        self.memory = memory and Trait.UNMEASURED not in program.traits()
        self.source, self.on_card = render(program), on_card

    @cached_property
    def eager(self):
        return self.run(self.source, measure=True)

    def verdicts(self):
        return [self.verdict(trial) for trial in trials_of(self.program)]

    def verdict(self, trial):
        if self.eager.error and issubclass(self.eager.error, MISTAKES):
            return Verdict(trial, Outcome.BAD_PROGRAM, f"eager: {self.eager.error.__name__}: {self.eager.message}")
        budget = trial.budget(self.eager)
        # Only these runs are profiled, since a runtime may take another path under a profiler.
        measure = self.memory and isinstance(budget, int)
        ours = self.run(self.source, partial(self.apply, budget=budget, split=trial.split), measure)
        ours.peaks *= measure
        findings = [self.of_results(ours, trial), self.of_errors(ours, trial), self.of_what_is_held(ours, budget)]
        findings = [finding for finding in findings if finding] or [(Outcome.SAME, "")]
        outcome, detail = max(findings, key=lambda finding: finding[0].is_failure)
        error = ours.error.__name__ if outcome is Outcome.RAISED else ""
        return Verdict(trial, outcome, detail, budget, error, frozenset(ours.used))

    def of_results(self, ours, trial):
        steps = min(ours.steps, self.eager.steps)
        tolerance = trial.split * (ROUGH_TOLERANCE if Trait.ROUGH in self.program.traits() else TOLERANCE)
        off = {key: share for key, share in differences(self.eager, ours, steps).items() if share > tolerance}
        if not off:
            return None
        if not self.is_repeatable:
            return Outcome.UNREPEATABLE, ""
        if trial.split:
            off = {key: share for key, share in off.items() if share > tolerance + 4 * self.drift[key]}
            if not off:
                return Outcome.ROUNDING, ""
        step, name, _ = key = min(off, key=lambda key: key[0])
        if off[key] < inf:
            return Outcome.WRONG, f"step {step}: {name} is off by {off[key]:.2g} of its largest element"
        wanted, got = (brief(each.seen.get(key, "absent")) for each in (self.eager, ours))
        return Outcome.WRONG, f"step {step}: {name} is {got}, and in eager {wanted}"

    def of_errors(self, ours, trial):
        eager = self.eager
        if eager.error and ours.steps > eager.steps:
            return Outcome.ACCEPTED, f"step {eager.steps}: eager raises {eager.error.__name__}: {eager.message}"
        if not ours.error:
            return None
        detail = f"step {ours.steps}: {ours.error.__name__}: {ours.message}"
        if eager.error and ours.steps == eager.steps:
            return Outcome.BOTH_RAISE, detail
        if issubclass(ours.error, planner.BudgetError):
            return Outcome.RAISED if trial.kind == "ample" else Outcome.BUDGET_ERROR, detail
        is_fair = issubclass(ours.error, planner.PlannerError) and self.program.may_be_unobtainable(trial.split)
        return Outcome.UNOBTAINABLE if is_fair else Outcome.RAISED, detail

    def of_what_is_held(self, ours, budget):
        if ours.left_on:
            return Outcome.LEFT_ON, ", ".join(ours.left_on)
        if ours.is_warned or (ours.error and issubclass(ours.error, planner.BudgetError)):
            return None
        # A runtime may learn that a step has ended only when the next begins, so the last is not judged.
        if not ours.peaks:
            return None
        is_hidden = Trait.HIDDEN in self.program.traits() and not self.on_card
        for outcome, peaks in (
            (Outcome.SILENT_MISS, [] if is_hidden else ours.seen_peaks),
            (Outcome.HIDDEN, ours.peaks),
        ):
            for step, peak in enumerate(peaks[:-1]):
                if peak > ALLOWED_OVER * budget:
                    return outcome, f"step {step} holds {peak:,} bytes, {peak / budget:.2f} of the budget"
        return None

    @cached_property
    def is_repeatable(self):
        return not any(differences(self.eager, self.run(self.source), self.eager.steps).values())

    @cached_property
    def drift(self):
        """How far rounding alone moves each of eager's results.

        A ReLU, a maximum or a branch can turn one last bit into a large difference, so no fixed tolerance is sound.
        Each noise is tried with both signs: whatever lies on such an edge is then pushed over it once.
        """
        drift = defaultdict(float)
        for seed, sign in ((0, 1), (0, -1), (1, 1), (1, -1)):
            with OtherRounding(seed, sign):
                moved = self.run(self.source)
            for key, share in differences(self.eager, moved, moved.steps).items():
                drift[key] = max(drift[key], share)
        return drift


def differences(eager, other, steps):
    """Of all that either run showed in its first steps, how far it is off. 0 is the same bits."""
    keys = [key for key in eager.seen | other.seen if key[0] < steps]
    off = [key for key in keys if not is_same(eager.seen.get(key, "absent"), other.seen.get(key, "absent"))]
    # A gradient that should be zero is all rounding noise, so it is measured against the other gradients.
    floors = defaultdict(float)
    for (step, name, _), value in eager.seen.items() if off else ():
        if isinstance(value, Values):
            floors[step, name.split(":")[0]] = max(floors[step, name.split(":")[0]], 0.01 * largest(value.array))
    return {
        key: share_off(eager.seen.get(key), other.seen.get(key), floors[key[0], key[1].split(":")[0]]) for key in off
    }


def is_same(wanted, got):
    if not (isinstance(wanted, Values) and isinstance(got, Values)):
        return type(wanted) is type(got) and wanted == got
    one, two = wanted.array, got.array
    return wanted.dtype == got.dtype and (np.array_equal(one, two) or np.array_equal(one, two, equal_nan=True))


def largest(array):
    return float(np.abs(array).max(initial=0, where=np.isfinite(array)))


def share_off(wanted, got, floor):
    if not (isinstance(wanted, Values) and isinstance(got, Values) and wanted.dtype.is_floating_point):
        return inf
    one, two = wanted.array, got.array
    if (wanted.dtype, one.shape) != (got.dtype, two.shape):
        return inf
    is_finite = np.isfinite(one) & np.isfinite(two)
    if not np.array_equal(one[~is_finite], two[~is_finite], equal_nan=True):
        return inf
    return largest(one[is_finite].astype(float) - two[is_finite]) / max(largest(one), floor, 1e-30)


def brief(value):
    if not isinstance(value, Values):
        return str(value)
    return f"{value.dtype}{list(value.array.shape)} of sum {sum(value.array.ravel().tolist()):.6g}"
