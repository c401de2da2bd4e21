from itertools import accumulate

import pytest

pytest.importorskip("torch")

import torch
from torch.utils.checkpoint import checkpoint

import planner
from planner.torch import compat
from tests.torch.estimate.language_model import LOSSES, LanguageModel, tokens


def step_in_chunks(model, ids, chunks):
    """Each chunk's logits become their own gradient in place, as in a fused kernel."""
    hidden = model.embedding(ids)
    for layer in model.layers:
        hidden = checkpoint(layer, hidden, use_reentrant=False)
    with torch.no_grad():
        weight, rows = model.head.weight, hidden.flatten(0, 1)
        weight.grad, gradient = torch.zeros_like(weight), torch.empty_like(rows)
        for part, labels, into in zip(*(each.chunk(chunks) for each in (rows, ids.flatten(), gradient)), strict=True):
            logits = (part @ weight.T).exp_()
            logits /= logits.sum(1, keepdim=True)
            logits[torch.arange(len(labels)), labels] -= 1
            torch.mm(logits, weight, out=into)
            weight.grad.addmm_(logits.T, part)
            del logits
    hidden.backward(gradient.view_as(hidden))


def test_its_peak_is_that_of_a_real_loss_in_chunks():
    model, ids = LanguageModel(vocabulary=8192, width=64), tokens()
    found = planner.estimate(model, ids, device="100GFLOPS,10GB/s", budget="1TiB")
    with compat.cpu_allocations() as changes:
        step_in_chunks(model, ids, chunks=8)
    real_bytes = max(accumulate(changes)) + sum(weight.nbytes for weight in model.parameters())
    assert found.fused_loss.allocated_bytes == pytest.approx(real_bytes, rel=0.02)


@pytest.mark.parametrize("loss", LOSSES)
def test_no_way_of_writing_the_loss_makes_whole_logits(loss):
    found, logit_bytes = planner.estimate(LanguageModel(loss=loss), tokens(), device="h100"), 4 * 2048 * 8000
    assert found.checkpointing.parts["activations"] > 2 * logit_bytes
    assert found.fused_loss.parts["activations"] < logit_bytes / 3
    # The head's three products still run.
    assert found.fused_loss.time_us > 3 * 2 * 2048 * 128 * 8000 / 67e6


def test_a_head_with_no_layers_before_it_has_the_column():
    found = planner.estimate(LanguageModel(layers=0), tokens())
    assert found.checkpointing is None
    assert found.fused_loss.allocated_bytes < found.eager.allocated_bytes / 3


def test_layers_as_wide_as_the_vocabulary_are_not_taken_for_the_head():
    found = planner.estimate(LanguageModel(vocabulary=512), tokens(8))
    assert found.fused_loss.parts["activations"] > 2 * 4 * 8 * 2048 * 512


def test_a_classifier_has_no_such_column():
    assert planner.estimate(LanguageModel(vocabulary=100), tokens()).to_json()["fused_loss"] is None
