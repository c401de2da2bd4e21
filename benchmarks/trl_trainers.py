"""TRL's SFT and DPO on a pretrained model: TRL's defaults, and the same with `apply`. One CPU core.

    python benchmarks/trl_trainers.py [sft|dpo]... [--lora] [--tokens N] [--steps N]

It downloads HuggingFaceTB/SmolLM2-135M-Instruct. Our budgets are the defaults' own peak, and halfway from there to the
peak without checkpointing. Flops and times are those of the last step.
"""

import argparse
import gc
import sys
import time
from itertools import accumulate, zip_longest
from pathlib import Path
from pydoc_data.topics import topics

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
import transformers
from racing import MIB, start
from torch_training import row

import planner
from planner.torch import measure
from tests.torch.eager.trl_runs import trainer_of

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Clock(transformers.TrainerCallback):
    def on_step_begin(self, *_, **__):
        self.began_ns, self.began_s = time.time_ns(), time.process_time()

    def on_step_end(self, *_, **__):
        self.seconds = time.process_time() - self.began_s


def train(kind, arguments, budget=None, **settings):
    """The peak of the whole run, and the flops of the last step's linear layers and its seconds."""
    count = 2 if kind == "dpo" and not arguments.lora else 1
    models = [transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32) for _ in range(count)]
    if budget is not None:
        planner.torch.apply(models, budget)
    # DPO runs two answers for each prompt. All rows are cut to one length, so that the runs can be compared.
    length, tokenizer = (
        arguments.tokens // (2 if kind == "dpo" else 1),
        transformers.AutoTokenizer.from_pretrained(NAME),
    )
    pages = tokenizer(list(topics.values())).input_ids
    texts = [tokenizer.decode(ids[: length * (3 if kind == "dpo" else 5) // 4]) for ids in pages if len(ids) > length]
    settings |= {"max_length": length, "per_device_train_batch_size": 1}
    trainer = trainer_of(
        kind, models[0], tokenizer, texts, arguments.steps, *models[1:], lora=arguments.lora, **settings
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(clock := Clock())
    gc.collect()
    with torch.profiler.profile(profile_memory=True, with_flops=True) as profile:
        trainer.train()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    added_bytes = max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
    products = [
        each for each in events if each.name() in ("aten::mm", "aten::addmm") and each.start_ns() > clock.began_ns
    ]
    # Under a dispatch mode an op shows twice, one inside the other.
    pairs = zip_longest(products, products[1:])
    flops = sum(each.flops() for each, later in pairs if later is None or later.start_ns() >= each.end_ns())
    weights = [weight for model in models for weight in model.parameters()]
    return measure.storage_bytes(weights) + added_bytes, flops, clock.seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kinds", nargs="*", metavar="sft|dpo", default=["sft", "dpo"])
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--tokens", type=int, default=512, help="in a step")
    parser.add_argument("--steps", type=int, default=4)
    arguments = parser.parse_args()
    start(1)
    row("Trainer", "Run", "Peak, MiB", "Repeated flops, as a share of the defaults'", "Step, s")
    row("---", "---", *["--:"] * 3)
    for kind in arguments.kinds:
        plain, peer = train(kind, arguments, gradient_checkpointing=False), train(kind, arguments)
        runs = {
            "checkpointing off": plain,
            "TRL's defaults": peer,
            "with `apply`, at their peak": train(kind, arguments, int(1.005 * peer[0])),
            "with `apply`, halfway": train(kind, arguments, int(1.005 * (peer[0] + plain[0]) / 2)),
        }
        for label, (peak_bytes, flops, seconds) in runs.items():
            share = (flops - plain[1]) / (peer[1] - plain[1])
            row(kind + ", LoRA" * arguments.lora, label, f"{peak_bytes / MIB:,.0f}", f"{share:.2f}", f"{seconds:.1f}")


if __name__ == "__main__":
    main()
