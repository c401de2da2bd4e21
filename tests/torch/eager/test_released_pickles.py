"""Models that version 0.2.0 pickled with a budget. Every later release must open them whole, so never rewrite them.

Each is six blocks of norm, up, act, down and squash under `layers`, and a `head`, all of plain `torch.nn` classes. It
was given its options below, trained for four steps with AdamW, and written by `torch.save` under PyTorch 2.13.
"""

import io
from pathlib import Path

import pytest

import planner
from tests.torch.training import assert_identical, functional, measured_peak, torch

pytestmark = pytest.mark.filterwarnings("error::planner.torch.BudgetWarning")

FIXTURES = Path(__file__).parents[2] / "fixtures"
SHARED = {"optimizer": "adamw", "keep": ["up"], "recompute": ["norm"]}
OPTIONS = {
    "bytes": {"budget": 950_000, "reserve": 50_000, "split": False, **SHARED},
    "share": {"budget": "85%", "reserve": 32 * 1024, **SHARED},
}


def opened(kind):
    return torch.load(FIXTURES / f"model_{kind}_v1.pt", weights_only=False)


def batch_of(seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(128, 16, generator=generator), torch.randint(256, (128,), generator=generator)


def backward(model, x, labels):
    functional.cross_entropy(model(x), labels).backward()


def gradients_of_steps(model):
    gradients = []
    for seed in range(4):
        backward(model, *batch_of(seed))
        gradients.append([weight.grad.clone() for weight in model.parameters()])
        model.zero_grad()
    return gradients


def outcome(model):
    gradients_of_steps(model)
    report = planner.torch.report(model)
    return report.budget_bytes, report.peak_bytes, report.recomputed, report.split


@pytest.mark.parametrize("kind", OPTIONS)
def test_it_trains_with_eagers_gradients(kind):
    found, expected = gradients_of_steps(opened(kind)), gradients_of_steps(planner.torch.remove(opened(kind)))
    if OPTIONS[kind].get("split", True):
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)
    else:
        assert_identical(found, expected)


@pytest.mark.parametrize("kind", OPTIONS)
def test_it_keeps_its_budget_with_room_for_the_reserve_and_the_optimizer(kind):
    def needed_bytes(model):
        batch, moments_bytes = batch_of(0), 2 * sum(weight.nbytes for weight in model.parameters())
        return measured_peak(model, batch, lambda: backward(model, *batch)) + moments_bytes + OPTIONS[kind]["reserve"]

    model, eager_bytes = opened(kind), needed_bytes(planner.torch.remove(opened(kind)))
    assert needed_bytes(model) <= (budget_bytes := planner.torch.report(model).budget_bytes) < eager_bytes
    assert budget_bytes == (950_000 if kind == "bytes" else pytest.approx(0.85 * eager_bytes, rel=0.03))


@pytest.mark.parametrize("kind", OPTIONS)
def test_it_runs_as_a_model_that_is_given_the_same_options_today(kind):
    found = outcome(opened(kind))
    expected = outcome(planner.torch.apply(planner.torch.remove(opened(kind)), **OPTIONS[kind]))
    assert found[:2] == pytest.approx(expected[:2], rel=0.01)
    assert found[2:] == expected[2:]
    recomputed = {module.rpartition(".")[2] for module in found[2]}
    assert "norm" in recomputed
    assert "up" not in recomputed


@pytest.mark.parametrize("kind", OPTIONS)
def test_it_can_be_pickled_again(kind):
    file = io.BytesIO()
    torch.save(opened(kind), file)
    file.seek(0)
    assert outcome(torch.load(file, weights_only=False)) == outcome(opened(kind))
