"""`planner.torch.apply` beside eager, checkpointing, selective checkpointing and our backend, on one CPU core.

python benchmarks/torch_apply.py [MODEL]... [--rounds N] [--no-backend]
"""

import argparse
import contextlib
from functools import partial

import torch
from racing import MIB, Contender, applied, duel, start
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch_models import MODELS, MORE_MODELS
from torch_training import row

import planner

aten = torch.ops.aten
HEAVY = [aten.mm.default, aten.addmm.default, aten.bmm.default, aten.convolution.default]
HEAVY.append(aten._scaled_dot_product_flash_attention_for_cpu.default)
SELECTIVE = {"context_fn": partial(create_selective_checkpoint_contexts, HEAVY)}


def checkpointing(paths, **options):
    def set_up(model):
        for layer in map(model.get_submodule, paths):
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False, **options)

    return set_up


def benchmark(name, rounds, with_backend):
    torch.manual_seed(0)
    model, inputs, layers = (MODELS | MORE_MODELS)[name]()
    paths = [path for path, module in model.named_modules() if module in layers]
    eager, layered = Contender(model, inputs, warm_up=2), Contender(model, inputs, checkpointing(paths))
    runs = {
        "eager": (eager, None),
        "`apply`, 1% above eager's peak": (applied(model, inputs, int(1.01 * eager.peak_bytes), split=False), eager),
        "checkpoint every layer": (layered, None),
        "`apply`, at that peak": (applied(model, inputs, layered.peak_bytes, split=False), layered),
    }
    with contextlib.suppress(RuntimeError):  # it refuses a layer that changes a cached result in place
        runs["selective checkpointing"] = Contender(model, inputs, checkpointing(paths, **SELECTIVE)), layered
    if with_backend and name != "Experts":  # whose routing breaks the graph
        torch._dynamo.reset()
        compiled = partial(torch.compile, backend=planner.torch.backend(layered.peak_bytes))
        runs["`backend`, at that peak"] = Contender(model, inputs, compiled, warm_up=2), layered
    changes = {
        label: duel(run, peer, rounds if "apply" in label else max(3, rounds // 3))
        for label, (run, peer) in runs.items()
        if peer
    }
    for label, (run, peer) in runs.items():
        against = "{:+.1%} ± {:.1%}".format(*changes[label]) if peer else ""
        figures = f"{run.peak_bytes / MIB:.1f}", f"{1e3 * run.median_seconds:.0f}", against, f"{run.first_seconds:.2f}"
        row(name, label, *figures, f"{run.error(eager):.0e}" if run.error(eager) else "0")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(MODELS | MORE_MODELS)}")
    parser.add_argument("--rounds", type=int, default=75, help="timed steps of `apply`; the others get a third")
    parser.add_argument("--no-backend", action="store_true", help="leave out the backend, which is slow to start")
    arguments = parser.parse_args()
    start(arguments.rounds)
    row("Model", "Run", "Peak, MiB", "Step, ms", "Against its peer", "First step, s", "Gradient difference")
    row("---", "---", *["--:"] * 5)
    for name in arguments.models or MODELS | MORE_MODELS:
        benchmark(name, arguments.rounds, not arguments.no_backend)


if __name__ == "__main__":
    main()
