"""Contenders that each train a copy of one model, timed in turn by CPU time on one thread."""

import copy
import random
import statistics
import sys
import time
import warnings

import torch
from torch_training import change_and_noise, keep_freed_memory, processor

import planner
from planner.torch import measure

MIB = 2**20


class Contender:
    """`set_up(model)` changes the copy, and may return what to call in its place to get the loss."""

    def __init__(self, model, inputs, set_up=lambda model: None, warm_up=1):
        self.model, self.inputs, self.seconds = copy.deepcopy(model).train(), inputs, []
        started = time.process_time()
        call = set_up(self.model)
        self.call = self.model if call is None else call
        self.gradients = self.step(keep=True)  # copies, or `apply` would count them as held by the step
        self.first_seconds = time.process_time() - started
        for _ in range(warm_up - 1):
            self.step()
        self.resident_bytes = measure.storage_bytes([*self.model.parameters(), *self.model.buffers(), *inputs])
        self.peak_bytes = self.resident_bytes + measure.added_peak_bytes(self.step, torch.device("cpu"))
        print(f"ready at {self.peak_bytes / MIB:.1f} MiB in {time.process_time() - started:.1f} s", file=sys.stderr)

    def step(self, keep=False):
        torch.manual_seed(0)
        self.call(*self.inputs).backward()
        gradients = [weight.grad.clone() for weight in self.model.parameters() if keep and weight.requires_grad]
        self.model.zero_grad()
        return gradients

    def error(self, other):
        gaps = ((ours - theirs).abs().max() for ours, theirs in zip(self.gradients, other.gradients, strict=True))
        return float(max(gaps) / max(gradient.abs().max() for gradient in other.gradients))

    @property
    def median_seconds(self):
        return statistics.median(self.seconds)

    def against(self, other, rounds):
        """The median ratio of their times in each of the last rounds, less one, and its noise."""
        pairs = zip(self.seconds[-rounds:], other.seconds[-rounds:], strict=True)
        return change_and_noise([ours / theirs for ours, theirs in pairs])


def applied(model, inputs, budget, **options):
    # One step to record, perhaps another with other chunk counts, and one to try the plan.
    return Contender(model, inputs, lambda copy: planner.torch.apply(copy, budget, **options), warm_up=3)


def race(contenders, rounds):
    order = random.Random(0)
    for _ in range(rounds):
        for contender in order.sample(contenders, len(contenders)):
            started = time.process_time()
            contender.step()
            contender.seconds.append(time.process_time() - started)


def duel(ours, peer, rounds):
    """As `against`, but the two always run back to back, since a shared machine's speed drifts within seconds."""
    race([ours, peer], rounds)
    return ours.against(peer, rounds)


def start(rounds):
    torch.set_num_threads(1)
    warnings.simplefilter("always", planner.torch.BudgetWarning)
    keep_freed_memory()
    print(f"{processor()}, one thread, PyTorch {torch.__version__}, median CPU time of {rounds} steps\n")
