import gc

import pytest

from tests.torch.eager.steps import planner, torch

pytest.importorskip("trl")

from planner.torch import measure
from tests.torch.eager.trl_runs import small_model, small_texts, small_tokenizer, trainer_of

pytestmark = pytest.mark.filterwarnings("error::planner.torch.BudgetWarning")


def train(kind, lora, budget=None):
    """The peak, the trained model, and how often one layer has run with gradients."""
    models, calls = [small_model() for _ in range(2 if kind == "dpo" and not lora else 1)], []
    models[0].model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(torch.is_grad_enabled()))
    if budget is not None:
        planner.torch.apply(models, budget)
    trainer = trainer_of(kind, models[0], small_tokenizer(), small_texts(8), 3, *models[1:], lora=lora)
    gc.collect()
    resident_bytes = measure.storage_bytes([weight for model in models for weight in model.parameters()])
    return resident_bytes + measure.added_peak_bytes(trainer.train, torch.device("cpu")), models[0], sum(calls)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("kind", ["sft", "dpo", "grpo"])
def test_a_trainer_with_its_defaults_on_keeps_its_own_peak_and_results(kind, lora):
    own_bytes, expected, checkpointed_calls = train(kind, lora)
    peak_bytes, model, calls = train(kind, lora, budget := int(1.01 * own_bytes))
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=1e-6)
    assert peak_bytes <= budget and 2 * calls == checkpointed_calls


def test_a_fused_head_that_sets_the_peak_is_named():
    name = "ChunkedLogProbFunction"
    with pytest.warns(planner.torch.BudgetWarning, match=name), pytest.raises(planner.BudgetError, match=name):
        train("sft", True, "8MiB")
