import json

import pytest
from click.testing import CliRunner

from cli.main import recompute
from cli.render.console import make_console
from cli.render.verify import draw
from planner.support.errors import BudgetError, InputError
from tests.torch.training import Mlp, torch

SCRIPT = """
import torch
from torch import nn

def build():
    print("building")
    layers = (nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.GELU(), nn.Dropout(0.1)) for _ in range(6))
    return nn.Sequential(*layers), (torch.randn(1024, 64),)
"""


def test_verify_measures_a_script_against_eager(tmp_path, capsys):
    (tmp_path / "train.py").write_text(SCRIPT)
    arguments = ["verify", f"{tmp_path}/train.py:build", "--budget", "70%", "--effort", "0", "--profile", "--json"]
    result = CliRunner().invoke(recompute, arguments)
    assert result.exit_code == 0, result.output
    report = json.loads(result.stdout)
    planned = report["planned"]
    assert planned["peak_bytes"] == pytest.approx(planned["modelled_peak_bytes"], rel=0.01)
    assert planned["peak_bytes"] <= report["budget_bytes"] < report["eager"]["peak_bytes"]
    assert report["identical_to"] == "eager"
    draw(make_console(), report)
    assert "equal eager's bit for bit" in capsys.readouterr().out


def compare(**request):
    from planner.torch import trial
    from planner.torch.capture.example import Example

    return trial.compare(Example(Mlp(dropout=0.3), (torch.randn(1024, 64),)), steps=1, effort=0, **request)


def test_verify_catches_a_mask_that_is_drawn_again(monkeypatch):
    monkeypatch.setattr("planner.torch.generators.set_state", lambda device, state: None)
    report = compare(budget="min")
    assert (report["agrees"], report["identical_to"]) == (False, None)
    assert report["difference"]["gradients"] > 1e-3


def test_verify_passes_on_a_budget_that_cannot_be_met():
    with pytest.raises(BudgetError):
        compare(budget="1KiB")


def test_verify_checks_the_eager_runtime_from_its_first_step():
    from planner.torch.capture.example import Example
    from planner.torch.trial import compare_eager
    from tests.torch.training import Mlp, torch

    found = compare_eager(Example(Mlp(dropout=0.1), (torch.randn(512, 64),)), 1, "60%", split=False)
    assert (found["fits"], found["identical_to"]) == (True, "eager")
    assert found["planned"]["first_peak_bytes"] <= found["budget_bytes"] < 0.61 * found["eager"]["peak_bytes"]


def test_a_configuration_is_trained_on_tokens_that_differ(tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.LlamaConfig(**sizes, vocab_size=64).save_pretrained(tmp_path)
    seen, forward = set(), torch.nn.Embedding.forward
    monkeypatch.setattr(
        torch.nn.Embedding, "forward", lambda own, ids: seen.update(ids.flatten().tolist()) or forward(own, ids)
    )
    from planner.torch.trial import verify_source

    assert verify_source(str(tmp_path / "config.json"), {"batch": 2, "seq": 32}, 1, runtime="eager", budget="1GiB")[
        "agrees"
    ]
    assert len(seen) > 16


@pytest.mark.parametrize(
    ("options", "runtime"),
    [
        ({"budget": "60%", "keep": [], "split": None, "profile": False, "effort": None}, "eager"),
        ({"budget": "device", "optimizer": "adamw", "split": False}, "eager"),
        ({"budget": "device", "effort": 0}, "compile"),
        ({"runtime": "compile"}, "compile"),
    ],
)
def test_apply_is_checked_unless_an_option_is_only_the_backends(options, runtime, monkeypatch):
    from planner.torch import trial
    from planner.torch.capture.example import Example

    monkeypatch.setattr(trial, "load_example", lambda *_: Example(Mlp(), (torch.randn(512, 64),)))
    report = trial.verify_source("train.py", {}, 1, **options)
    assert (report["runtime"], report["fits"], report["agrees"]) == (runtime, True, True)


def test_the_command_checks_apply_by_default(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    result = CliRunner().invoke(recompute, ["verify", f"{tmp_path}/train.py", "--budget", "70%", "--json"])
    assert (result.exit_code, json.loads(result.stdout)["runtime"]) == (0, "eager")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"runtime": "eager", "profile": True}, "--profile is an option of the compile backend"),
        ({"runtime": "apply"}, 'runtime is "eager" or "compile"'),
        ({"budjet": "50%"}, 'Did you mean "budget"'),
    ],
)
def test_an_option_that_cannot_apply_is_refused_before_the_model_is_built(options, message):
    from planner.torch.trial import verify_source

    with pytest.raises(InputError, match=message):
        verify_source("absent.py", {}, 1, **options)
