from functools import partial

import pytest

pytest.importorskip("torch")

import torch
import torch.nn.functional as F
from torch import nn

import planner
from planner.analysis.estimate import Question
from planner.importing.options import ImportOptions
from planner.torch.estimate.cuda import as_on_cuda
from planner.torch.estimate.models import live_models
from planner.torch.estimate.recorder import Recorder
from planner.torch.estimate.short_stack import quick_trace
from planner.torch.estimate.step import WeightlessStep
from planner.torch.estimate.values import literals_remembered, on_meta
from planner.torch.estimate.weightless import Weightless


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)


def test_autocast_follows_cudas_rules_and_leaves_the_cpus_as_they_were():
    with as_on_cuda(8.0, set()), torch.autocast("cuda", torch.bfloat16):
        x = F.linear(meta(4, 8, dtype=torch.float32), meta(8, 8, dtype=torch.float32))
        results = [x, F.gelu(x), x.softmax(-1), F.layer_norm(x, [8]), x.pow(2), x.sum()]
    assert [result.dtype for result in results] == [torch.bfloat16] * 2 + [torch.float32] * 4
    with torch.autocast("cpu"):
        assert F.linear(torch.ones(2, 2), torch.ones(2, 2)).softmax(-1).dtype is torch.bfloat16


def test_dropout_saves_a_byte_for_each_element():
    saved = []
    with as_on_cuda(8.0, set()), torch.autograd.graph.saved_tensors_hooks(saved.append, print):
        F.dropout(meta(100), 0.1)
    assert [tensor.nbytes for tensor in saved] == [100]


@pytest.mark.parametrize(
    ("capability", "dtype", "key_heads", "masked", "kernel"),
    [
        (8.0, torch.bfloat16, 2, False, "Flash"),
        (8.0, torch.bfloat16, 4, True, "Efficient"),
        (8.0, torch.float32, 4, False, "Efficient"),
        (7.5, torch.float16, 4, False, "Efficient"),
        (7.5, torch.bfloat16, 4, False, None),
        (8.0, torch.float32, 2, False, None),
    ],
)
def test_attention_kernel(capability, dtype, key_heads, masked, kernel):
    query, key, unfused = meta(1, 4, 16, 32, dtype=dtype), meta(1, key_heads, 16, 32, dtype=dtype), set()
    mask = torch.ones(16, 16, dtype=torch.bool, device="meta") if masked else None
    with as_on_cuda(capability, unfused):
        result = F.scaled_dot_product_attention(query, key, key, mask, enable_gqa=key_heads < 4)
    assert kernel in result.grad_fn.name() if kernel else unfused


def test_integers_have_their_real_contents_through_views_and_writes():
    with Weightless():
        ids = on_meta(torch.tensor([[5, 0, 7], [0, 0, 9]]))
        ids[0, 1:] += 1
        assert (ids > 0).sum(1).tolist() == [3, 1]
        assert meta(2, 3, 8)[ids > 5].shape == (2, 8)


def test_a_literal_on_the_card_keeps_its_numbers():
    with Weightless(), literals_remembered():
        assert (torch.tensor([2, 3], device="meta") + torch.as_tensor(1, device="cuda")).tolist() == [3, 4]
    with torch.device("meta"):
        assert torch.tensor([2]).is_meta


def test_batch_norm_trains():
    found = planner.estimate(nn.BatchNorm1d(256), torch.ones(2, 256))
    assert found.eager.parts["weights"] == 4 * 256 * 4 + 8


def test_experts_get_an_even_share():
    with Weightless():
        chosen = meta(12, 8).softmax(-1).topk(2).indices
        assert torch.bincount(chosen.flatten()).tolist() == [3] * 8


def test_layer_drop_skips_no_layer():
    class Dropping(nn.Linear):
        def forward(self, x):
            return x.sum() if torch.rand([]) < 0.99 else super().forward(x).sum()

    assert planner.estimate(Dropping(512, 512), torch.ones(1, 512)).eager.parts["gradients"] >= 512 * 512 * 4


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("rows", [1, 4096])
def test_short_stack_has_the_peak_of_the_whole(rows, checkpointed):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)) for _ in range(9)))
    question = Question()
    step = WeightlessStep(
        live_models(model, torch.ones(rows, 64)).setup(ImportOptions()), question, 1, Recorder(question.rates)
    )
    record = partial(WeightlessStep.record, checkpointed=checkpointed)
    assert quick_trace(step, record).peak_bytes() == record(step).trace.peak_bytes()


def test_weights_that_get_no_gradient_get_no_state():
    model = nn.Linear(512, 512, bias=False)
    model.idle = nn.Linear(512, 512)
    assert planner.estimate(model, torch.ones(1, 512), optimizer="sgd").eager.parts["optimizer"] == 512 * 512 * 4


def test_model_that_names_cuda_and_fails_under_checkpointing_still_gets_an_answer():
    class Counting(nn.Sequential):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x + torch.ones(8, device="cuda")).repeat(self.calls, 1).exp()[:1]

    found = planner.estimate(nn.Sequential(Counting(nn.Linear(8, 8)), Counting(nn.Linear(8, 8))), torch.ones(1, 8))
    assert (found.fits, found.checkpointing) == (True, None)
    assert any("fails under checkpointing" in note for note in found.assumptions)
