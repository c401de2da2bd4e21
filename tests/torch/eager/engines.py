"""One of two gloo processes: python -m tests.torch.eager.engines ENGINE STORE RANK

It trains a model under that engine, without a budget and with one, and prints how the two compare.
"""

import json
import os
import sys
import warnings
import weakref

import torch
from torch import distributed, nn

import planner
from tests.torch.eager.steps import Stack


class Model(Stack):
    def forward(self, x, labels):
        return nn.functional.cross_entropy(super().forward(x), labels)


def with_sgd(model, wrapped):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def finish(loss):
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return wrapped, finish


def fsdp1(model):
    from torch.distributed.fsdp import FullyShardedDataParallel

    options = {"device_id": torch.device("cpu"), "use_orig_params": True}
    model.layers = nn.ModuleList(FullyShardedDataParallel(layer, **options) for layer in model.layers)
    model.head = FullyShardedDataParallel(model.head, **options)
    return with_sgd(wrapped := FullyShardedDataParallel(model, **options), wrapped)


def fsdp2_offloaded(model):
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    for part in (*model.layers, model):
        fully_shard(part, offload_policy=CPUOffloadPolicy(pin_memory=False))
    return with_sgd(model, model)


def tensor_parallel(model, gives_plain_tensors=True):
    from torch.distributed.tensor import init_device_mesh, parallel

    for layer in model.layers:
        styles = {"1": parallel.ColwiseParallel(use_local_output=gives_plain_tensors), "3": parallel.RowwiseParallel()}
        parallel.parallelize_module(layer, init_device_mesh("cpu", (2,)), styles)
    return with_sgd(model, model)


def zero(model, stage):
    import deepspeed

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # which would need a C++ build
    limits = ["param_persistence_threshold", "prefetch_bucket_size", "max_reuse_distance", "max_live_parameters"]
    sharding = {"stage": stage, "reduce_bucket_size": 100_000, "allgather_bucket_size": 100_000}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": sharding | {f"stage3_{name}": 0 for name in limits},
    }
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config, dist_init_required=False)
    return engine, lambda loss: [engine.backward(loss), engine.step()]


ENGINES = {
    "fsdp1": fsdp1,
    "fsdp2-offloaded": fsdp2_offloaded,
    "tensor-parallel": tensor_parallel,
    "tensor-parallel-dtensors": lambda model: tensor_parallel(model, gives_plain_tensors=False),
    "zero2": lambda model: zero(model, 2),
    "zero3": lambda model: zero(model, 3),
}


def train(engine, budget):
    torch.manual_seed(0)
    model, gathered, losses = Model(head=nn.Linear(32, 500)), [], []
    first = model.layers[0][1]
    if budget:
        planner.torch.apply(model, budget)
    call, finish = ENGINES[engine](model)
    if engine == "zero3":
        first.register_forward_pre_hook(lambda *_: gathered.append(weakref.ref(first.weight.untyped_storage())))
    for _ in range(4):
        loss = call(torch.randn(512, 32), torch.randint(500, (512,)))
        held = sum(storage() is not None for storage in gathered[-1:])
        finish(loss)
        losses.append(loss.item())
    return model, losses, held


def main(engine, store, rank):
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK=rank, RANK=rank, WORLD_SIZE="2")
    warnings.simplefilter("error", planner.torch.BudgetWarning)
    distributed.init_process_group("gloo", init_method=f"file://{store}", rank=int(rank), world_size=2)
    (_, expected, _), (model, losses, held) = (train(engine, budget) for budget in (None, "min"))
    found = {"expected": expected, "losses": losses, "held": held, "recomputed": planner.torch.report(model).recomputed}
    print(json.dumps(found), flush=True)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
