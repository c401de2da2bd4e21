import os
import subprocess
import sys
import time
import warnings
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

import planner  # noqa: E402
import planner.torch  # noqa: E402
from tests.torch.differential import features, training  # noqa: E402
from tests.torch.differential.isolation import judged  # noqa: E402
from tests.torch.differential.judge import Judge, Outcome, Trial  # noqa: E402
from tests.torch.differential.program import AROUND, FEATURES, TABLES, Program, Use, generate  # noqa: E402
from tests.torch.differential.running import run  # noqa: E402
from tests.torch.differential.shrink import shrink  # noqa: E402
from tests.torch.differential.source import render  # noqa: E402

ROOT = Path(__file__).parents[3]
MLP = (Use("mlp"),)
PLAIN = Program(blocks=(MLP, MLP))
EXACT, SPLIT, TIGHT = Trial("min", False), Trial("min", True), Trial("bytes", False, 0.6)


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize("which", ["--seeds 0:18", "--seeds 24:28 --card", "--seeds 30:34 --offload"])
def test_seeded_programs_give_eagers_results_within_their_budgets(which):
    done = python("-m", "tests.torch.differential", *which.split(), "--shrink", "1", "--timeout", "300")
    assert done.returncode == 0, done.stdout + done.stderr


def in_mlp(action, when=""):
    return Program(blocks=((Use("mlp", (Use(action, when=when),)),),) * 2)


def alone(name):
    use = (Use(name),)
    if name in features.ACTIONS:
        return in_mlp(name)
    if name in features.LAYERS:
        return Program(blocks=(use, use))
    if name in AROUND and name not in training.AROUND_BACKWARD:
        return Program(blocks=(MLP, (Use(name, MLP),)))
    places = {
        "embedding": features.EMBEDDINGS,
        "loss": training.LOSSES,
        "forward": training.FORWARDS,
        "backward": training.BACKWARDS | training.AROUND_BACKWARD,
        "update": training.UPDATES,
        "events": training.EVENTS,
    }
    return Program(blocks=PLAIN.blocks, **{place: use for place, table in places.items() if name in table})


def test_eager_refuses_just_the_features_that_say_so():
    refused = {name for name in FEATURES if run(render(replace(alone(name), steps=1))).error}
    assert refused == {name for name, feature in FEATURES.items() if features.REFUSED in feature.traits}


def test_every_feature_has_its_own_name_and_is_drawn():
    assert len(FEATURES) == sum(map(len, TABLES))
    assert set().union(*(generate(seed).names() for seed in range(3000))) == FEATURES.keys()


def test_source_runs_as_a_script():
    done = python("-c", render(in_mlp("dropout"), "1GiB", split=False))
    assert (done.returncode, done.stdout) == (0, ""), done.stderr


def runner(change=lambda model: None):
    """Stands in for `apply`. It keeps no budget, and does only what `change` does to the model."""

    def apply(model, **options):
        change(model)
        return model

    return apply


def outcome(change, program=PLAIN, trial=EXACT, **options):
    return Judge(program, apply=runner(change), **options).verdict(trial).outcome


def scaling_a_gradient(factor):
    return lambda model: model.head.bias.register_hook(lambda gradient: gradient * factor)


def before_forward(act):
    def hook(*_):
        act()

    return lambda model: model.register_forward_pre_hook(hook)


def raising(error):
    def act():
        raise error("no")

    return before_forward(act)


def running_layers_twice(model):
    for layer in model.modules():
        if type(layer).__name__.startswith("Block"):
            layer.register_forward_pre_hook(lambda layer, inputs: [layer.forward(*inputs), None][1])


@pytest.mark.parametrize(
    ("change", "program", "trial", "expected"),
    [
        (lambda model: None, PLAIN, EXACT, Outcome.SAME),
        (scaling_a_gradient(1 + 2e-7), PLAIN, EXACT, Outcome.WRONG),
        (scaling_a_gradient(1 + 2e-7), PLAIN, SPLIT, Outcome.SAME),
        (scaling_a_gradient(1.001), PLAIN, SPLIT, Outcome.WRONG),
        (scaling_a_gradient(torch.nan), PLAIN, SPLIT, Outcome.WRONG),
        (before_forward(lambda: torch.rand(1)), Program(steps=1), SPLIT, Outcome.WRONG),
        (running_layers_twice, PLAIN, EXACT, Outcome.SAME),
        (running_layers_twice, in_mlp("custom_op_counted", ">= 4"), SPLIT, Outcome.WRONG),
        (lambda model: None, in_mlp("write_saved", ">= 3"), EXACT, Outcome.BOTH_RAISE),
        (raising(RuntimeError), in_mlp("write_saved", ">= 3"), EXACT, Outcome.RAISED),
        (raising(planner.BudgetError), PLAIN, TIGHT, Outcome.BUDGET_ERROR),
        (raising(planner.BudgetError), PLAIN, Trial("ample", False), Outcome.RAISED),
        (raising(planner.PlannerError), alone("biases_data_written"), EXACT, Outcome.RAISED),
        (raising(planner.PlannerError), alone("weights_data_written"), EXACT, Outcome.UNOBTAINABLE),
        (raising(RuntimeError), alone("weights_data_written"), EXACT, Outcome.RAISED),
        (lambda model: None, PLAIN, TIGHT, Outcome.SILENT_MISS),
        (lambda model: None, PLAIN, Trial("bytes", False, 1), Outcome.SAME),
        (lambda model: warnings.warn("over", planner.torch.BudgetWarning, 1), PLAIN, TIGHT, Outcome.SAME),
    ],
)
def test_judge_tells_wrong_runners_from_right_ones(change, program, trial, expected):
    assert outcome(change, program, trial) is expected


def test_judge_sees_a_lost_version_check():
    def saving_unchecked(model):
        forward = model.forward

        def unchecked(*args):
            with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
                return forward(*args)

        model.forward = unchecked

    assert outcome(saving_unchecked, in_mlp("write_saved")) is Outcome.ACCEPTED


def test_judge_sees_a_mode_left_on():
    with ExitStack() as stack:
        assert outcome(lambda model: stack.enter_context(torch.device("cpu"))) is Outcome.LEFT_ON


def test_judge_reads_a_miss_off_the_simulated_card():
    assert outcome(lambda model: None, PLAIN, TIGHT, on_card=True) is Outcome.SILENT_MISS


def dying(model, **options):
    os._exit(3)


def hanging(model, **options):
    time.sleep(600)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    ("apply", "timeout_s", "expected"), [(dying, 300, Outcome.DIED), (hanging, 0.01, Outcome.HUNG)]
)
def test_judging_goes_on_after_a_run_dies_or_hangs(apply, timeout_s, expected):
    [(_, verdicts)] = judged([(PLAIN, [EXACT, SPLIT])], timeout_s=timeout_s, apply=apply)
    assert [verdict.outcome for verdict in verdicts] == [expected] * 2


def test_failure_shrinks_to_its_cause():
    cause = Use("custom_op_counted", when=">= 1")
    block = (Use("autocast", (Use("attention", (Use("scale"), cause)),)), Use("layer_norm"))
    large = Program(
        structure="named",
        form="dataclass",
        blocks=(MLP, block, block),
        loss=(Use("each_gathered", (Use("write"),)),),
        update=(Use("adam"),),
        events=(Use("growing"), Use("loss_scaled")),
    )
    small = shrink(large, lambda program: outcome(running_layers_twice, program) is Outcome.WRONG)
    assert small == Program(steps=1, blocks=((Use("mlp", (Use("custom_op_counted"),)),),))
