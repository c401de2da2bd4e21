import pytest

import planner
from cli.render.estimate import present
from tests.cli.commands import printed_json, run, saved

torch = pytest.importorskip("torch")
nn = torch.nn

SCRIPT = """
import torch

def build(batch=2):
    return torch.nn.Linear(8192, 8192, bias=False).cuda(), torch.ones(batch, 8192, device="cuda")
"""


def layers(batch=256):
    blocks = (nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256)) for _ in range(6))
    return nn.Sequential(*blocks), torch.ones(batch, 256)


def shown(found, capsys):
    present(found, as_json=False)
    return " ".join(capsys.readouterr().out.split())


def test_script_that_does_not_fit_exits_with_3(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    found = printed_json("estimate", tmp_path / "train.py", "--budget", "500MiB", "--optimizer", "adamw", code=3)
    assert (found["budget_bytes"], found["checkpointing"], found["plan"]["fits"]) == (500 * 2**20, None, False)
    assert found["eager"]["parts"]["optimizer"] == 3 * 256 * 2**20
    assert sum(found["eager"]["parts"].values()) == found["eager"]["reserved_bytes"]


def test_report_ends_with_the_line_to_paste(capsys):
    found = planner.estimate(*layers(), device="rtx4090", optimizer="adamw", split=False)
    assert shown(found, capsys).endswith('model = planner.torch.apply(model, optimizer="adamw", split=False)')
    assert planner.Estimate.from_json(found.to_json()) == found


def test_a_sharded_plan_with_room_to_spare_is_quicker_than_checkpointing():
    def wide():
        blocks = (nn.Sequential(nn.Linear(4096, 16384), nn.GELU(), nn.Linear(16384, 4096)) for _ in range(12))
        return nn.Sequential(*blocks), torch.ones(2048, 4096)

    with torch.device("meta"):
        question = {"device": "h100", "shard": 32}
        peer = planner.estimate(*wide(), **question).checkpointing
        found = planner.estimate(*wide(), budget=int(1.2 * peer.allocated_bytes), **question)
    assert found.plan.fits and not found.eager.fits
    assert found.plan.time_us < peer.time_us


def test_changes_that_are_said_to_fit_do(capsys):
    pytest.importorskip("peft")
    question = {"budget": "45MiB", "optimizer": "adamw"}
    found = planner.estimate(*layers(), **question)
    assert "No plan fits" in shown(found, capsys)
    assert "--lora 16" in [change.options for change in found.changes]
    cards = int(found.changes[-1].options.removeprefix("--shard "))
    assert planner.estimate(*layers(), shard=cards, **question).fits


def test_largest_batch_fits_and_a_larger_one_does_not():
    question = {"budget": "200MiB", "split": False}
    for name, column in planner.estimate(*layers(), **question).runs.items():
        assert planner.estimate(*layers(column.largest_batch), **question).runs[name].fits, name
        if name != "plan":  # whose figure is cautious
            assert not planner.estimate(*layers(column.largest_batch * 51 // 50), **question).runs[name].fits, name


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--device", "rtx4099"], 'Did you mean "rtx4090"'),
        (["--device", "t4", "--tf32"], "has no TF32"),
        (["--device", "1TFLOPS,1TB/s"], "Give --budget"),
        (["--optimizer", "adamv"], "unknown optimizer"),
        (["--quantize", "nf4"], "--quantize needs --lora"),
        (["--lora-targets", "q_proj"], "--lora-targets needs --lora"),
    ],
)
def test_bad_question_is_refused_before_the_model_is_built(tmp_path, options, message):
    assert message in run("estimate", saved(tmp_path, {"model_type": "llama"}), *options, code=1).stderr


def test_graph_is_refused():
    assert "use `recompute plan`" in run("estimate", "sample:mlp", code=1).stderr


def test_lora_target_that_matches_nothing_is_refused():
    pytest.importorskip("peft")
    model = nn.Sequential()
    model.q_proj = nn.Linear(4, 4)
    with pytest.raises(planner.InputError, match=r'"qproj" matches no module\. Did you mean "q_proj"'):
        planner.estimate(model, torch.ones(1, 4), lora=2, lora_targets="q_proj,qproj")


@pytest.mark.parametrize("name", ["\U00020bb7", 'a"b', "a'b\\", "a\u202e\n"])
def test_the_line_to_paste_names_a_module_whatever_its_name(name):
    peft = pytest.importorskip("peft")
    model = nn.Sequential()
    model.add_module(name, nn.Linear(8, 8))
    line = planner.estimate(model, torch.ones(4, 8), lora=2).code[0]
    exec(line, names := {"peft": peft, "model": model})
    assert line.isascii() and line.isprintable()
    assert names["model"].targeted_module_names == [name]
