"""The estimate beside the real step, with the real libraries, as the CPU's allocator sees it."""

import gc
from functools import partial
from itertools import accumulate

import pytest

pytest.importorskip("torch")

import torch
from torch.utils.checkpoint import checkpoint

import planner
from planner.torch import compat

transformers = pytest.importorskip("transformers")

NO_CARD = {"device": "100GFLOPS,10GB/s", "budget": "1TiB"}
OPTIMIZERS = {
    "adamw": lambda weights: torch.optim.AdamW(weights, foreach=True),
    "adamw-fused": lambda weights: torch.optim.AdamW(weights, fused=True),
    "adafactor": lambda weights: transformers.Adafactor(weights),
    "adafactor-torch": torch.optim.Adafactor,
    "adagrad": lambda weights: torch.optim.Adagrad(weights, foreach=True),
    "rmsprop": lambda weights: torch.optim.RMSprop(weights, foreach=True),
    "sgd-decay": lambda weights: torch.optim.SGD(weights, momentum=0.9, weight_decay=0.1, foreach=True),
}


def llama(**sizes):
    usual = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4, "num_attention_heads": 4}
    config = transformers.LlamaConfig(**usual | {"vocab_size": 2000, "use_cache": False} | sizes)
    return transformers.LlamaForCausalLM(config)


def tokens(batch, seq=64):
    ids = torch.arange(batch * seq).view(batch, seq) % 1000
    return {"input_ids": ids, "labels": ids}


def held_bytes(tensors):
    storages = [getattr(tensor, "to_local", lambda t=tensor: t)().untyped_storage() for tensor in tensors]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def real_peak(model, inputs, optimizer=None, steps=2, more=()):
    resident = held_bytes([*model.parameters(), *model.buffers(), *inputs.values(), *more])
    gc.collect()
    with compat.cpu_allocations() as changes:
        optimizer = optimizer and optimizer([weight for weight in model.parameters() if weight.requires_grad])
        for _ in range(steps):
            model(**inputs).loss.backward()
            if optimizer:
                optimizer.step()
            model.zero_grad()
        del optimizer
    return resident + max(accumulate(changes))


def close_to(peak_bytes):
    return pytest.approx(peak_bytes, rel=0.02)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("batch", [1, 8])
def test_eager_and_checkpointing(batch, tied):
    model, inputs = llama(tie_word_embeddings=tied), tokens(batch)
    found = planner.estimate(model, inputs, **NO_CARD)
    assert found.eager.allocated_bytes == close_to(real_peak(model, inputs))
    for layer in model.model.layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False)
    assert found.checkpointing.allocated_bytes == close_to(real_peak(model, inputs))


@pytest.mark.parametrize(("split", "budget"), [(False, 40 * 2**20), (True, 34 * 2**20)])
def test_plan_is_what_apply_achieves(split, budget):
    model, inputs = llama(), tokens(8)
    found = planner.estimate(model, inputs, optimizer="adamw", split=split, **NO_CARD | {"budget": budget})
    assert (found.eager.fits, found.plan.fits) == (False, True)
    exec(found.code[-1], {"model": model, "planner": planner})
    peak_bytes = real_peak(model, inputs, OPTIMIZERS["adamw"], steps=4)
    planner.torch.remove(model)
    assert found.plan.allocated_bytes == close_to(peak_bytes)
    assert peak_bytes <= budget


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer(name):
    model, inputs = llama(), tokens(1, 8)
    found = planner.estimate(model, inputs, optimizer=name, **NO_CARD)
    assert found.eager.allocated_bytes == close_to(real_peak(model, inputs, OPTIMIZERS[name]))


@pytest.mark.parametrize("targets", [None, ["q_proj", "v_proj"]])
def test_lora(targets):
    peft = pytest.importorskip("peft")
    model, inputs = llama(), tokens(4)
    found = planner.estimate(model, inputs, lora=8, lora_targets=targets, optimizer="adamw", **NO_CARD)
    scope = {"model": model, "peft": peft}
    exec(found.code[0], scope)
    assert found.eager.allocated_bytes == close_to(real_peak(scope["model"], inputs, OPTIMIZERS["adamw"]))


def test_experts():
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 4}
    config = transformers.MixtralConfig(**sizes, num_hidden_layers=2, vocab_size=1000, use_cache=False)
    model, inputs = transformers.MixtralForCausalLM(config), tokens(8)
    found = planner.estimate(model, inputs, **NO_CARD)
    assert found.eager.allocated_bytes == close_to(real_peak(model, inputs))
    assert "Experts get an even share of the tokens." in found.assumptions


@pytest.fixture
def four_cards():
    store = pytest.importorskip("torch.testing._internal.distributed.fake_pg").FakeStore()
    torch.distributed.init_process_group("fake", rank=0, world_size=4, store=store)
    yield torch.distributed.device_mesh.init_device_mesh("cpu", (4,))
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize(("batch", "master_weights"), [(1, False), (8, False), (1, True)])
def test_fsdp(four_cards, batch, master_weights):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    if master_weights and compat.VERSION == (2, 12):
        pytest.skip("this version's FSDP holds the last unit's reduce-scatter input while it makes the next")
    model, inputs = llama(hidden_size=256, intermediate_size=768), tokens(batch, 2 if master_weights else 32)
    found = planner.estimate(model, inputs, shard=4, master_weights=master_weights, optimizer="adamw", **NO_CARD)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if master_weights else MixedPrecisionPolicy()
    for unit in (*model.model.layers, model):
        fully_shard(unit, mesh=four_cards, mp_policy=policy)
    assert found.eager.allocated_bytes == close_to(real_peak(model, inputs, OPTIMIZERS["adamw"]))


@pytest.mark.parametrize("scheme", ["nf4", "int8"])
def test_quantized_weights(scheme):
    bnb = pytest.importorskip("bitsandbytes")
    model = llama()
    found = planner.estimate(model, tokens(1), lora=1, lora_targets="q_proj", quantize=scheme, **NO_CARD)
    stored = [*model.buffers(), torch.empty(4, 2, 128)]  # and the adapters
    for path, weight in model.named_parameters():
        if "proj" not in path:
            stored.append(weight)
        elif scheme == "nf4":
            packed, state = bnb.functional.quantize_4bit(weight.detach(), quant_type="nf4")
            stored += [packed, state.absmax]
        else:
            stored += bnb.functional.int8_vectorwise_quant(weight.detach().half())[:2]
    assert found.eager.parts["weights"] == held_bytes(stored)


def test_eight_bit_state():
    bnb = pytest.importorskip("bitsandbytes")
    model, inputs = llama(), tokens(1, 8)
    found = planner.estimate(model, inputs, optimizer="adamw-8bit", **NO_CARD)
    optimizer = bnb.optim.AdamW8bit(model.parameters())
    model(**inputs).loss.backward()
    optimizer.step()
    state = [item for state in optimizer.state.values() for item in state.values() if torch.is_tensor(item)]
    assert found.eager.parts["optimizer"] == pytest.approx(held_bytes(state), rel=0.001)
