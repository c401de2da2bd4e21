"""Stock models at their real sizes on a CUDA card: `apply` at the peak of checkpointing, Liger-Kernel or offloading.

    python benchmarks/real_sizes.py [WORKLOAD]...

It needs transformers and peft, and leaves out the rows with Liger-Kernel if that is absent. The weights are random.
With no card, the same code runs on the CPU at toy sizes, whose times say nothing. It exits with 1 if a row has other
gradients, is silently over its budget, or crashes.
"""

import argparse
import gc
import multiprocessing
import random
import statistics
import sys
import warnings
from dataclasses import dataclass
from importlib.util import find_spec

import peft
import torch
import transformers

import planner
from planner.torch import measure

HAS_CARD = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if HAS_CARD else torch.device("cpu")
SETTLING, TIMED, JOB_STEPS = 3, 4, 60 if HAS_CARD else 8
LINE = "{:12}{:22}{:>10}{:>10}{:>11}{:>9}{:>8}{:>10}  {}"
NAMES = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size"
TOY = (32, 96, 4, 2, 2048)


@dataclass(frozen=True)
class Workload:
    family: str
    sizes: tuple  # in the order of NAMES
    batch: int
    length: int
    target: float  # our time over checkpointing's. With Liger-Kernel on both sides it is 1.
    has_lora: bool = False
    is_job: bool = False  # each step has another length, and all are timed, from the very first
    offload: str | None = None  # then the peer is checkpointing with transformers' own `offload=True`

    def build(self):
        sizes = dict(zip(NAMES, self.sizes if HAS_CARD else TOY, strict=True), use_cache=False)
        if self.family == "bert":
            config = transformers.BertConfig(**sizes)
            return transformers.AutoModelForMaskedLM.from_config(config, dtype=torch.bfloat16)
        heads = {"num_key_value_heads": 8} if HAS_CARD else {"num_key_value_heads": 1, "head_dim": 16}
        config = transformers.AutoConfig.for_model(self.family, **sizes, **heads, tie_word_embeddings=True)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        adapters = peft.LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(model, adapters) if self.has_lora else model

    def lengths(self):
        longest = self.length if HAS_CARD else 64
        if self.is_job:
            return random.Random(0).choices(range(longest // 8, longest + 1), k=JOB_STEPS)
        return [longest] * (SETTLING + TIMED)


LLAMA_1B = (2048, 8192, 16, 32, 128256)
WORKLOADS = {
    "llama_lora": Workload("llama", LLAMA_1B, 1, 8192, 0.85, has_lora=True),
    "qwen3_full": Workload("qwen3", (1024, 3072, 28, 16, 151936), 4, 2048, 0.85),
    "bert_large": Workload("bert", (1024, 4096, 24, 16, 30522), 16, 512, 1.0),
    "llama_host": Workload("llama", LLAMA_1B, 1, 16384, 0.85, has_lora=True, offload="32GiB"),
    "llama_job": Workload("llama", LLAMA_1B, 2, 2048, 1.0, has_lora=True, is_job=True),
}


def train(workload, has_liger, budget=None):
    """The peak, the time, and a sample of the last gradients. Checkpointing stays on, as a trainer would leave it."""
    gc.collect()
    torch.manual_seed(0)
    with DEVICE:
        model = workload.build().train()
    offloads = {"offload": True} if workload.offload and budget is None and HAS_CARD else {}  # it pins memory
    model.gradient_checkpointing_enable({"use_reentrant": False}, **offloads)
    if has_liger:
        from liger_kernel.transformers import _apply_liger_kernel_to_instance

        _apply_liger_kernel_to_instance(model.get_base_model() if workload.has_lora else model)
    if budget is not None:
        planner.torch.apply(model, budget, offload=workload.offload or 0)
    times_us = []

    def step(length):
        model.zero_grad()
        ids = torch.randint(model.config.vocab_size, (workload.batch, length), device=DEVICE)
        model(input_ids=ids, labels=ids).loss.backward()

    def steps():
        times_us.extend(measure.elapsed_us(lambda each=each: step(each), DEVICE) for each in workload.lengths())

    held = torch.cuda.memory_allocated() if HAS_CARD else measure.storage_bytes([*model.parameters(), *model.buffers()])
    peak_bytes = held + measure.added_peak_bytes(steps, DEVICE)
    gradients = (weight.grad.flatten() for weight in model.parameters() if weight.grad is not None)
    sample = torch.cat([gradient[:: 1 + len(gradient) // 1024].float().cpu() for gradient in gradients])
    return peak_bytes, sum(times_us) if workload.is_job else statistics.median(times_us[SETTLING:]), sample


def race(name):
    """In a process of its own, since Liger-Kernel patches transformers for good."""
    transformers.logging.set_verbosity_error()
    workload, has_failed = WORKLOADS[name], False
    for has_liger in (False, True)[: 1 + bool(HAS_CARD and workload.family != "bert" and find_spec("liger_kernel"))]:
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always", planner.torch.BudgetWarning)
            peer_bytes, peer_us, expected = train(workload, has_liger)
            peak_bytes, time_us, found = train(workload, has_liger, budget := int(1.01 * peer_bytes))
        error, target = float((found - expected).norm() / expected.norm()), 1.0 if has_liger else workload.target
        if not error < 0.05:
            verdict = "FAILED: other gradients"
        elif any(each.category is planner.torch.BudgetWarning for each in said):
            verdict = "told of a miss"
        elif peak_bytes > 1.01 * budget:
            verdict = "FAILED: over budget"
        else:
            verdict = "ok" if time_us <= target * peer_us or not HAS_CARD else "slower than its target"
        sizes = (f"{size / 2**20:,.1f}" for size in (peer_bytes, peak_bytes))
        times = f"{peer_us / 1e3:,.0f}", f"{time_us / peer_us:.2f}", f"{target:.2f}"
        print(
            LINE.format(
                name,
                ("offload=True" if workload.offload else "checkpointing") + ", Liger" * has_liger,
                *sizes,
                *times,
                f"{error:.0e}",
                verdict,
            ),
            flush=True,
        )
        has_failed |= verdict.startswith("FAILED")
    sys.exit(has_failed)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(WORKLOADS)}")
    names, has_failed = parser.parse_args().workloads or list(WORKLOADS), False
    if unknown := set(names) - WORKLOADS.keys():
        parser.error(f"unknown workload {unknown.pop()}")
    print(
        LINE.format("Workload", "Peer", "Its MiB", "Ours", "Its ms", "Ours/its", "Target", "Gradient", ""), flush=True
    )
    for name in names:
        (process := multiprocessing.get_context("spawn").Process(target=race, args=(name,))).start()
        process.join()
        has_failed |= process.exitcode != 0
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
