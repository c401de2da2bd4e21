"""The host time of a step, which a card has to wait for, beside checkpointing's. It needs no card.

    python benchmarks/host_time.py [MODEL]... [--rounds N]

The models have their real depth, but are so thin that a kernel takes about as long as a launch. Our budget is the peak
of checkpointing every layer. The last table sets the constants that `estimate` charges beside their measurements.
"""

import argparse
import random
import statistics
import time
from collections import defaultdict
from functools import partial
from operator import itemgetter

import peft
import torch
import transformers
from racing import start
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch_models import WithLoss
from torch_training import row

import planner
from planner.torch import measure
from planner.torch.eager import host_time

WIDTH, WORDS, LONGEST, JOB_STEPS = 32, 1024, 64, 60
FORWARD, BACKWARD = itemgetter(0), itemgetter(1)
SIZES = {"hidden_size": WIDTH, "intermediate_size": 112, "num_attention_heads": 2, "vocab_size": WORDS}


def decoder(family, layers):
    config = transformers.AutoConfig.for_model(
        family, **SIZES, num_hidden_layers=layers, num_key_value_heads=1, head_dim=16, use_cache=False
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules="all-linear"))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 112), nn.GELU(), nn.Linear(112, WIDTH))

    def forward(self, x):
        heads = self.qkv(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class OwnModel(nn.Module):
    """Its layers are no library's, so every one of them gets a tape of its own."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.layers = nn.Sequential(*(Layer() for _ in range(32)))

    def forward(self, ids, labels):
        return functional.cross_entropy(self.head(self.layers(self.embed(ids))).flatten(0, 1), labels.flatten())


# Each with the constant for the way in which `apply` runs its layers.
MODELS = {
    "Llama, LoRA": (lambda: WithLoss(with_lora(decoder("llama", 32))), "BORROWED"),
    "Qwen3": (lambda: WithLoss(decoder("qwen3", 28)), "BORROWED"),
    "BERT": (
        lambda: WithLoss(transformers.BertForMaskedLM(transformers.BertConfig(**SIZES, num_hidden_layers=24))),
        "BORROWED",
    ),
    "A user's own GPT": (OwnModel, "TAPED"),
}


def checkpointing(model):
    if isinstance(model, OwnModel):
        for layer in model.layers:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    else:
        model.model.gradient_checkpointing_enable({"use_reentrant": False})


class Launches(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += not op.is_view
        return op(*args, **kwargs or {})


class Run:
    def __init__(self, build, set_up=lambda model: None):
        torch.manual_seed(0)
        self.model, self.seconds = build().train(), []
        self.started = time.process_time()
        set_up(self.model)

    def step(self, length=LONGEST, clock=time.process_time):
        """How far the clock moves in forward and in backward."""
        ids = torch.randint(WORDS, (2, length))
        first = clock()
        loss = self.model(ids, ids)
        second = clock()
        loss.backward()
        self.model.zero_grad()
        return second - first, clock() - second

    def peak_bytes(self):
        resident_bytes = measure.storage_bytes([*self.model.parameters(), *self.model.buffers()])
        return resident_bytes + measure.added_peak_bytes(self.step, torch.device("cpu"))

    def job_seconds(self):
        for length in random.Random(0).choices(range(LONGEST // 8, LONGEST + 1), k=JOB_STEPS):
            self.step(length)
        return time.process_time() - self.started

    def over(self, other, part=sum):
        """The median ratio within a round, since a shared machine's speed drifts."""
        return statistics.median(part(own) / part(its) for own, its in zip(self.seconds, other.seconds, strict=True))

    def cost_over(self, eager):
        """Backward's is for each launch, since `estimate` charges the ops that run again one by one."""
        with Launches() as launches:
            own, plain = (run.step(clock=lambda: launches.count)[1] for run in (self, eager))
        return self.over(eager, FORWARD), self.over(eager, BACKWARD) * plain / own


def benchmark(name, rounds, costs):
    build, way = MODELS[name]
    eager, peer = Run(build), Run(build, checkpointing)
    tight = partial(planner.torch.apply, budget=int(1.01 * peer.peak_bytes()))
    ours, loose = Run(build, tight), Run(build, partial(planner.torch.apply, budget=3 * eager.peak_bytes()))
    runs, order = [eager, peer, ours, loose], random.Random(0)
    for number in range(-4, rounds):
        for run in order.sample(runs, len(runs)):
            run.seconds += [run.step()] * (number >= 0)
    job = Run(build, tight).job_seconds() / Run(build, checkpointing).job_seconds()
    ratios = ours.over(peer, FORWARD), ours.over(peer), job, loose.over(eager)
    times = (f"{1e3 * statistics.median(map(sum, run.seconds)):.0f}" for run in (eager, peer))
    row(name, *times, *(f"{ratio:.2f}" for ratio in ratios))
    costs["CHECKPOINTED"].append(peer.cost_over(eager))
    costs[way].append(ours.cost_over(eager))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of: {'; '.join(MODELS)}")
    parser.add_argument("--rounds", type=int, default=20, help="timed steps of each contender")
    arguments, costs = parser.parse_args(), defaultdict(list)
    start(arguments.rounds)
    row(
        "Model",
        "Eager, ms",
        "Checkpointing, ms",
        "Ours over that: forward",
        "step",
        "job",
        "When eager fits, over eager",
    )
    row("---", *["--:"] * 6)
    for name in arguments.models or MODELS:
        benchmark(name, arguments.rounds, costs)
    print()
    row("Way of running", "Forward: measured", "constant", "Backward: measured", "constant")
    row("---", *["--:"] * 4)
    for way, found in costs.items():
        pairs = zip(map(statistics.mean, zip(*found, strict=True)), getattr(host_time, way), strict=True)
        row(way.capitalize(), *(f"{figure:.2f}" for pair in pairs for figure in pair))


if __name__ == "__main__":
    main()
