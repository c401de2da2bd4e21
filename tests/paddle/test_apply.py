import numpy as np
import pytest

import planner
from planner.paddle import opinfo
from tests.paddle import programs
from tests.paddle.programs import build, nn, paddle, static, static_mode

QUICK = {"effort": 0.02}
DIMS = {"batch": 4, "ids_1": 6}


def saved(built, path):
    with static_mode():
        paddle.save(built.main, str(path))
    return planner.load(path)


def assert_identical(found, expected):
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_array_equal(one, other)


@pytest.mark.parametrize("model", ["mlp", "cnn", "transformer", "vectors", "branch", "loop", "decomposed"])
@pytest.mark.parametrize("budget", [None, "min"])
def test_losses_gradients_and_state_are_equal_bit_for_bit_over_steps(model, budget):
    plain, planned = build(getattr(programs, model)), build(getattr(programs, model))
    expected = plain.train()
    plan = planner.paddle.apply(planned.main, budget, dims=DIMS if model == "transformer" else None, **QUICK)
    assert plan.recomputed
    assert planned.main.num_ops() > plain.main.num_ops()
    assert_identical(planned.train(), expected)


def test_batch_norm_is_recomputed_but_updates_its_statistics_once():
    planned = build(programs.cnn)
    assert "batch_norm_0" in planner.paddle.apply(planned.main).recomputed
    assert_identical(planned.train(), build(programs.cnn).train())


@pytest.mark.parametrize("mode", ["upscale_in_train", "downscale_in_infer"])
def test_dropout_is_drawn_once_and_its_output_remade_from_the_mask(mode):
    def model():
        hidden = static.data("x", [64, 16])
        for _ in range(3):
            hidden = nn.functional.dropout(nn.Linear(16, 16)(hidden).sin(), 0.3, mode=mode)
        return programs.minimize(hidden.mean())

    planned = build(model)
    recomputed = planner.paddle.apply(planned.main).recomputed
    assert "dropout_0.apply" in recomputed
    assert "dropout_0" not in recomputed
    assert_identical(planned.train(), build(model).train())


@pytest.mark.parametrize("mode", ["upscale_in_train", "downscale_in_infer"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("rate", [0.3, 1.0])
@pytest.mark.parametrize("rows", [16, 0])
def test_remade_dropout_has_the_same_bits_for_any_input(mode, dtype, rate, rows):
    def model():
        x = static.data("x", [-1, 6], dtype)
        x.stop_gradient = False
        y = nn.functional.dropout(x, rate, mode=mode).square()  # the square's gradient shows what dropout made
        return [y, *static.gradients(y.sum(), [y.get_defining_op().operand_source(0), x])]

    feed = {"x": np.tile(np.array([-np.inf, np.inf, np.nan, -1.5, -0.0, np.finfo(dtype).max], dtype), (rows, 1))}
    planned = build(model)
    plan = planner.paddle.apply(planned.main, dims={"batch": 16}, recompute=["dropout_0.apply"])
    assert "dropout_0.apply" in plan.recomputed
    found, expected = planned.train(feed=feed), build(model).train(feed=feed)
    assert [array.tobytes() for array in found] == [array.tobytes() for array in expected]


def test_dropout_after_an_infinite_mask_trains_the_same():
    def model():
        scores = static.data("x", [64, 8])
        hidden_keys = paddle.to_tensor([0.0] * 6 + [-np.inf] * 2)
        for _ in range(3):
            scores = nn.functional.dropout(nn.Linear(8, 8)(scores) + hidden_keys, 0.2).exp().tanh()
        return programs.minimize(scores.square().mean())

    planned = build(model)
    assert "dropout_0.apply" in planner.paddle.apply(planned.main, "min", **QUICK).recomputed
    expected = build(model).train()
    assert all(np.isfinite(array).all() for array in expected)
    assert_identical(planned.train(), expected)


@pytest.mark.parametrize("odd", [np.inf, np.nan])
def test_recomputed_batch_norm_spreads_what_is_not_finite_as_it_does_unplanned(odd):
    planned = build(programs.cnn)
    feed = planned.feed()
    feed["x"][0, 0, 0, 0] = odd
    assert "batch_norm_0" in planner.paddle.apply(planned.main).recomputed
    assert_identical(planned.train(feed=feed), build(programs.cnn).train(feed=feed))


def test_program_runs_the_schedule_itself():
    built = build(programs.mlp)
    types = {op.name: op.op for op in planner.paddle.load(built.main).ops}
    plan = planner.paddle.apply(built.main, "min", **QUICK)
    ran = [op.name() for op in built.main.global_block().ops if op.name() not in ("pd_op.data", "builtin.parameter")]
    assert ran == [types[name] for name in plan.schedule.steps]


def test_value_that_feeds_no_loss_can_still_be_fetched():
    def with_metric():
        x = programs.data("x", [8, 8])
        hidden = x.sin().cos().sin()
        loss, metric, unused = hidden.sum(), hidden.max(), paddle.zeros_like(hidden)
        return [metric, unused, *static.gradients(loss, x)]

    planned = build(with_metric)
    assert planner.paddle.apply(planned.main).recomputed
    assert_identical(planned.train(), build(with_metric).train())


def test_measured_peak_follows_the_plan():
    def measured_bytes(built):
        core, feed = paddle.base.core, built.feed()
        with static_mode(), static.scope_guard(static.Scope()):
            executor = static.Executor(paddle.CPUPlace())
            executor.run(built.startup)
            before = core.host_memory_stat_current_value("Allocated", 0)
            peaks = []
            for _ in range(30):  # on a busy machine, Paddle frees late in some steps
                core.host_memory_stat_reset_peak_value("Allocated", 0)
                executor.run(built.main, feed, built.fetches[:1])
                peaks.append(core.host_memory_stat_peak_value("Allocated", 0) - before)
            return min(peaks)

    plain, planned = (build(lambda: programs.mlp(rows=8192)) for _ in range(2))
    plan = planner.paddle.apply(planned.main, "50%", **QUICK)
    scratch_bytes = 2 * 8192 * 32 * 4  # layer norm's gradient kernel holds two activations of its own on CPU
    assert measured_bytes(planned) < plan.peak_bytes + scratch_bytes < 0.6 * measured_bytes(plain)


@pytest.mark.parametrize("model", ["cnn", "transformer", "vectors"])
def test_plan_for_the_saved_file_applies_to_the_program(model, tmp_path):
    built = build(getattr(programs, model))
    made = planner.plan(saved(built, tmp_path / "program.json"))
    made.save(tmp_path / "plan.json")
    assert planner.paddle.apply(built.main, plan=tmp_path / "plan.json").schedule == made.schedule


def test_named_dimensions_give_the_figures_of_fixed_ones():
    dynamic, fixed = (planner.paddle.load(build(lambda s=s: programs.transformer(*s)).main) for s in [(-1, -1), (4, 6)])
    plan = planner.plan(dynamic, dims=DIMS)
    assert plan.unbound_values == 0
    assert plan.baseline.saved_bytes == pytest.approx(planner.plan(fixed).baseline.saved_bytes, rel=0.01)


def test_infinite_constant_is_read_from_a_saved_file(tmp_path):
    built = build(lambda: [static.data("x", [2]) + paddle.full([2], -float("inf")) * float("nan")])
    assert len(saved(built, tmp_path / "program.json").forward) == 4


def test_decomposed_backward_is_found_by_its_seed():
    graph = planner.paddle.load(build(programs.decomposed).main)
    assert [op.op for op in graph.forward] == ["pd_op.sin", "pd_op.cos", "pd_op.tanh", "pd_op.exp"]


def test_what_a_loop_pushes_for_its_gradient_is_saved():
    assert "while_0.stack" in planner.plan(planner.paddle.load(build(programs.loop).main)).saved


def test_inference_program_gets_a_derived_backward(tmp_path):
    layer = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 2))
    paddle.jit.save(layer, str(tmp_path / "model"), [static.InputSpec([None, 8])])
    plan = planner.plan(planner.load(tmp_path / "model.json"), dims={"batch": 10})
    assert plan.baseline.saved_bytes == 3 * 10 * 16 * 4  # ReLU's output, and GELU's input and output


@pytest.mark.parametrize("model", [programs.cnn, programs.transformer, programs.vectors])
def test_shape_only_operands_are_those_that_paddle_marks(model):
    built = build(model)
    for op in built.main.global_block().ops:
        if op.name().endswith("_grad"):
            marked = tuple(
                index for index in range(op.num_operands()) if op.is_no_need_buffer(op.operand_source(index))
            )
            assert opinfo.SHAPE_OPERANDS.get(op.name().removeprefix("pd_op."), ()) == marked, op.name()


@pytest.mark.parametrize(
    ("model", "options", "error", "message"),
    [
        (programs.mlp, {"budget": "1KiB", **QUICK}, planner.BudgetError, "the lowest peak found is"),
        (programs.transformer, {"budget": "1GiB"}, planner.InputError, 'dims={"batch": 32, "ids_1": 32}'),
        (lambda: [static.data("x", [2]).sin()], {}, planner.InputError, "no backward pass"),
    ],
)
def test_refusal_leaves_the_program_as_it_was(model, options, error, message):
    built = build(model)
    before = str(built.main)
    with pytest.raises(error, match=message):
        planner.paddle.apply(built.main, **options)
    assert str(built.main) == before


def test_plan_for_another_program_is_refused():
    plan = planner.plan(planner.paddle.load(build(programs.vectors).main))
    with pytest.raises(planner.InvalidSchedule, match="made for another graph"):
        planner.paddle.apply(build(programs.mlp).main, plan=plan)


def test_layer_is_not_a_program():
    with pytest.raises(planner.InputError, match=r"expected a paddle\.static\.Program, not Linear"):
        planner.paddle.load(nn.Linear(2, 2))
