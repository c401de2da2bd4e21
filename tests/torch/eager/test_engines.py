"""Engines and optimizers that are too slow to start, or too large to install, for CI."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.torch.eager.steps import Stack, assert_close, assert_identical, backward, planner, torch, train

pytestmark = pytest.mark.skipif("TEST_ENGINES" not in os.environ, reason="scripts/test-engines runs it")


@pytest.mark.parametrize(
    "engine", ["fsdp1", "fsdp2-offloaded", "tensor-parallel", "tensor-parallel-dtensors", "zero2", "zero3"]
)
def test_two_processes_train_as_they_do_without_a_budget(tmp_path, engine):
    command = [sys.executable, "-m", "tests.torch.eager.engines", engine, str(tmp_path / "store")]
    how = {"cwd": Path(__file__).parents[3], "env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"}}
    ranks = [subprocess.Popen([*command, str(rank)], text=True, stdout=subprocess.PIPE, **how) for rank in range(2)]
    try:
        for found in [json.loads(rank.communicate(timeout=300)[0].splitlines()[-1]) for rank in ranks]:
            assert found["losses"] == pytest.approx(found["expected"], rel=1e-5)
            assert not found["held"] if engine == "zero3" else found["recomputed"]
            assert not engine.startswith("tensor") or "layers.*.1" in found["recomputed"]  # the layer on DTensors
    finally:
        for rank in ranks:
            rank.kill()


def test_an_8_bit_optimizer_is_charged_the_state_that_it_makes():
    import bitsandbytes

    from planner.torch.eager.resident import optimizer_needs

    model = Stack(head=torch.nn.Linear(32, 8192))
    optimizer = bitsandbytes.optim.AdamW8bit(model.parameters())
    state_bytes, temporary_bytes = optimizer_needs(optimizer, [], torch.device("cpu"))
    model(torch.randn(4, 32)).sum().backward()
    optimizer.step()
    made = {id(item): item for state in optimizer.state.values() for item in state.values() if torch.is_tensor(item)}
    assert state_bytes == pytest.approx(sum(item.nbytes for item in made.values()), rel=0.01)
    assert temporary_bytes == 0


def test_timms_checkpointing_gives_way_until_the_budget_is_removed():
    import timm

    model, images, calls = timm.create_model("test_vit").train(), torch.randn(8, 3, 160, 160), []
    model.set_grad_checkpointing()
    model.blocks[0].attn.register_forward_pre_hook(lambda *_: calls.append(1))

    def step(model, _):
        calls.clear()
        return backward(model(images).square().mean())

    expected = train(model, step, given_bytes=images.nbytes)
    ours = train(model, step, int(1.01 * expected.peak), given_bytes=images.nbytes, split=False)
    assert_identical(ours, expected)
    assert len(calls) == 1 and ours.peak <= 1.01 * expected.peak
    step(planner.torch.remove(ours.model), 0)
    assert len(calls) == 2


def test_ligers_kernels_and_fused_head_are_planned_around(monkeypatch):
    """With TRITON_INTERPRET=1, they run on a CPU. It writes every argument back, so their results are all kept."""
    import transformers
    import triton.language
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    monkeypatch.setattr("liger_kernel.ops.rms_norm.rsqrt", lambda x: triton.language.rsqrt(x))  # it has no libdevice
    apply_liger_kernel_to_llama(swiglu=False)  # that kernel fails in the interpreter
    sizes = {"vocab_size": 128, "hidden_size": 32, "intermediate_size": 128, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=3, use_cache=False, **sizes))
    ids = torch.randint(128, (1, 32))

    def step(model, _):
        return backward(model(input_ids=ids, labels=ids).loss)

    expected, ours = train(model, step, steps=2), train(model, step, "min", steps=2)
    assert_close(ours, expected)
    assert ours.peak < 0.95 * expected.peak
    assert "model.layers.*.mlp.up_proj" in planner.torch.report(ours.model).recomputed


def test_an_mlp_with_ligers_kernels_runs_in_chunks(monkeypatch):
    import triton.language
    from liger_kernel.transformers import LigerGEGLUMLP, LigerRMSNorm

    monkeypatch.setattr("liger_kernel.ops.rms_norm.rsqrt", lambda x: triton.language.rsqrt(x))
    monkeypatch.setattr("liger_kernel.ops.geglu.tanh", lambda x: 2 * triton.language.sigmoid(2 * x) - 1)
    sizes = SimpleNamespace(hidden_size=32, intermediate_size=8192)
    norm = partial(LigerRMSNorm, 32, in_place=False)
    model, x = Stack(2, lambda: torch.nn.Sequential(norm(), LigerGEGLUMLP(sizes))), torch.randn(32, 32)
    model.requires_grad_(False).layers[0][0].requires_grad_()

    def step(model, _):
        return backward(model(x).square().mean())

    expected, ours = train(model, step, steps=2), train(model, step, "min", steps=2)
    assert_close(ours, expected)
    assert "layers.*.1" in planner.torch.report(ours.model).split
