"""What an estimate does when a plan does not fit at once, or at all."""

import pytest

pytest.importorskip("torch")

import torch
from torch import nn

import planner
from planner.analysis.estimate import Question
from planner.importing.options import ImportOptions
from planner.torch.estimate import columns
from planner.torch.estimate.models import live_models
from planner.torch.estimate.watching import WatchedRecorder
from tests.torch.estimate.language_model import LanguageModel, tokens


def uneven_layers(rows):
    """Blocks of three sizes, which the allocator cannot reuse for each other."""
    with torch.device("meta"):
        widths = (1100, 1900, 1500) * 2
        blocks = (nn.Sequential(nn.Linear(1024, width), nn.GELU(), nn.Linear(width, 1024)) for width in widths)
        return nn.Sequential(*blocks), torch.ones(rows, 1024)


def columns_of(example, **asked):
    question = Question(**asked)
    return columns.Columns(live_models(*example), ImportOptions(), question, WatchedRecorder(question.rates))


def test_the_last_try_is_at_the_peak_of_checkpointing(monkeypatch):
    monkeypatch.setattr(columns, "_MOST_TRIES", 1)
    found = planner.estimate(*uneven_layers(190_000), device="t4", split=False)
    assert found.fits
    assert found.code[-1].endswith(f"budget={found.checkpointing.allocated_bytes}, split=False)")


def test_the_longest_sequence_fits_and_the_next_round_one_does_not():
    def tries(seq):
        return columns_of((model, tokens(1, seq)), budget="120MiB", split=False).tries

    model = LanguageModel(layers=2)
    found = planner.estimate(model, tokens(1, 1024), budget="120MiB", split=False)
    assert [change.options for change in found.changes][:2] == [f"--seq {found.longest_seq}", "--split"]
    assert tries(found.longest_seq)[-1].run.allocated_bytes == found.changes[0].allocated_bytes <= found.budget_bytes
    assert not any(column.run.fits for column in tries(found.longest_seq * 9 // 8))


def test_more_cards_are_not_offered_where_the_activations_are_too_large():
    found = planner.estimate(*uneven_layers(100_000), budget="1GiB", optimizer="adamw", split=False)
    assert found.changes[0].options == f"--batch {found.plan.largest_batch}"
    assert [change.name for change in found.changes] == ["A smaller batch"]


def test_a_peak_in_the_update_gets_the_fused_optimizer_unless_that_is_in_use():
    def options(optimizer, budget):
        found = planner.estimate(*uneven_layers(1), budget=budget, optimizer=optimizer)
        return [change.options for change in found.changes if "optimizer" in change.options]

    assert options("adamw", "330MiB") == ["--optimizer adamw-fused"]
    assert options("adamw-fused", "230MiB") == ["--optimizer adamw-8bit"]


def test_a_hopeless_step_is_not_recorded_to_its_end():
    found = columns_of(uneven_layers(100_000), budget="1GiB", split=False)
    assert not found.eager.run.fits
    whole_step = found.recorder.op_count
    assert found.tries == []
    assert found.recorder.op_count - whole_step < whole_step / 4
