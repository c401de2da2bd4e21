"""A library's own layer may borrow the tape of one like it. That must never outlast what made the two alike."""

import pytest

from tests.torch.eager.steps import assert_identical, backward, planner, torch, train  # isort: skip
from planner.torch.eager import borrowing
from tests.torch.eager.families import FAMILIES, language, loss_of

pytest.importorskip("transformers")


@pytest.fixture
def borrowed(monkeypatch):
    """For each block that has returned: whether it ran on a borrowed tape."""
    found, end_block = [], borrowing.end_block

    def noting(taper, note, run, result):
        found.append(run.template is not None)
        return end_block(taper, note, run, result)

    monkeypatch.setattr(borrowing, "end_block", noting)
    return found


def borrowed_in_each_step(built, borrowed, change=lambda model, number: None):
    model, inputs = built
    counts = []

    def step(model, number):
        change(model, number)
        borrowed.clear()
        loss = backward(loss_of(model, inputs))
        counts.append(sum(borrowed))
        return loss

    expected = train(model, step, steps=5)
    ours = train(model, step, int(0.85 * expected.peak), steps=5, split=False)
    assert_identical(ours, expected)
    assert planner.torch.report(ours.model).recomputed
    return counts[5:]


@pytest.mark.parametrize("name", ["llama", "bert", "lora", "vit", "mixtral"])
def test_stock_layers_come_to_borrow_and_change_no_bit(name, borrowed):
    if not FAMILIES[name].is_available:
        pytest.skip(f"it needs {FAMILIES[name].needs}")
    if name == "mixtral" and not hasattr(torch.nn.functional, "grouped_mm"):
        pytest.skip("without grouped products, the experts read their routing on the host")
    assert borrowed_in_each_step(FAMILIES[name].build(), borrowed)[-1] == 4


def test_the_cache_that_transformers_makes_by_default_does_not_stop_that(borrowed):
    model, inputs = language("Llama")
    model.config.use_cache = True
    assert borrowed_in_each_step((model, inputs), borrowed)[-1] == 4


def test_a_layer_whose_settings_change_gets_a_tape_of_its_own_first(borrowed):
    def change(model, number):
        if number == 2:
            model.bert.encoder.layer[1].output.dropout.p = 0.4

    assert borrowed_in_each_step(FAMILIES["bert"].build(), borrowed, change) == [0, 4, 3, 4, 4]


def test_a_layer_that_is_given_a_hook_stops_borrowing(borrowed):
    scale = [1.0]

    def change(model, number):
        scale[0] = 1 + number
        if number == 2:
            model.model.layers[1].mlp.up_proj.register_forward_hook(lambda _, __, result: result * scale[0])

    assert borrowed_in_each_step(language("Llama"), borrowed, change) == [0, 4, 3, 3, 3]
