import functools

import numpy as np
import pytest

import planner
from tests.jax.arrays import assert_close, compiled_bytes, jax, jnp, weights

QUICK = {"effort": 0.02}


def with_dropout(params, x, key):
    for w in params:
        key, drawn = jax.random.split(key)
        x = jax.nn.gelu(x @ w) * jax.random.bernoulli(drawn, 0.8, x.shape)
    return jnp.mean(x**2)


@jax.custom_vjp
def doubling_gradient(x):
    return x


doubling_gradient.defvjp(lambda x: (x, None), lambda _, cotangent: (2 * cotangent,))


def with_control_flow(params, x, key):
    for _ in range(4):
        x = jnp.sin(jnp.sin(x) @ params[0])
    x = jax.checkpoint(lambda h: jnp.sin(h @ params[0]))(x)
    x, _ = jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, jnp.stack(params[1:]))
    x = jax.lax.cond(x.sum() > 0, jnp.exp, jnp.cos, doubling_gradient(jax.nn.relu(x)))
    return jnp.sum(jnp.sort(x)[jnp.arange(3)] * np.linspace(0, 1, 16))


def chain(params, x):
    for w in params:
        x = jnp.sin(jnp.sin(x @ w))
    return x.sum()


@pytest.fixture(scope="module")
def arguments():
    return (
        weights(3),
        jnp.asarray(np.linspace(-1, 1, 64 * 16, dtype="f").reshape(64, 16)),
        jax.random.key(7, impl="rbg"),
    )


@pytest.mark.parametrize("loss", [with_dropout, with_control_flow])
def test_gradients_equal_jaxs_under_jit(loss, arguments):
    expected = jax.jit(jax.value_and_grad(loss))(*arguments)
    direct = planner.jax.value_and_grad(loss, "min", **QUICK)
    assert_close(jax.jit(direct)(*arguments), expected)
    assert direct.plans[0].recomputed


def test_gradients_are_equal_bit_for_bit_op_by_op_and_keys_are_redrawn(arguments):
    planned = planner.jax.value_and_grad(with_dropout, recompute=["*"], keep=["dot_general"])
    with jax.disable_jit():
        found, expected = planned(*arguments), jax.value_and_grad(with_dropout)(*arguments)
    assert any(name.startswith("random_bits") for name in planned.plans[0].recomputed)
    assert all(jax.tree.leaves(jax.tree.map(np.array_equal, found, expected)))


def test_applied_function_composes_with_transformations(arguments):
    params, x, _ = arguments
    planned = planner.jax.apply(chain)
    assert_close(planned(params, x), chain(params, x))
    assert planned.plans == []
    for transform in (
        lambda f: jax.grad(f, argnums=1),
        lambda f: jax.grad(jax.jit(f), argnums=(0, 1)),
        lambda f: jax.jit(jax.vmap(jax.grad(f), in_axes=(None, 0))),
    ):
        assert_close(transform(planned)(params, x), transform(chain)(params, x))
    assert len(planned.plans) == 3


def test_value_that_the_function_closes_over_gets_its_gradient(arguments):
    params, x, _ = arguments
    found = jax.jit(jax.grad(lambda params: planner.jax.apply(lambda x: chain(params, x))(x)))(params)
    assert_close(found, jax.jit(jax.grad(chain))(params, x))


def test_nested_results_keywords_and_static_arguments(arguments):
    def model(params, x, activation, *, scale, steps):
        for _ in range(steps):
            x = getattr(jnp, activation)(x @ params["w"] * scale)
        return x.sum(), {"hidden": x, "top": x.argmax(), "constant": 1.0}

    params, x = {"w": arguments[0][0], "unused": jnp.ones(3)}, arguments[1]
    call = {"scale": 0.5, "steps": 2}
    expected = jax.value_and_grad(model, (0, 1), has_aux=True)(params, x, "sin", **call)
    assert_close(planner.jax.value_and_grad(model, argnums=(0, 1), has_aux=True)(params, x, "sin", **call), expected)
    assert_close(jax.value_and_grad(planner.jax.apply(model), (0, 1), True)(params, x, "sin", **call), expected)


def test_callback_runs_once(arguments):
    calls = []

    def loss(params, x):
        hidden = jnp.sin(x @ params[0])
        jax.debug.callback(lambda value: calls.append(float(value)), hidden[0, 0])
        return chain(params, hidden)

    jax.block_until_ready(jax.jit(planner.jax.value_and_grad(loss))(*arguments[:2]))
    jax.effects_barrier()
    assert len(calls) == 1


LARGE = jax.ShapeDtypeStruct((16384, 16), jnp.float32)


def test_a_share_holds_by_xlas_own_figure():
    planned = planner.jax.value_and_grad(chain, "55%", **QUICK)
    found = compiled_bytes(planned, weights(6), LARGE)
    assert found == planned.plans[0].peak_bytes <= 0.55 * compiled_bytes(jax.value_and_grad(chain), weights(6), LARGE)


def test_a_budget_that_xla_meets_without_a_plan_recomputes_nothing():
    budget = compiled_bytes(jax.value_and_grad(chain), weights(2), LARGE)
    planned = planner.jax.apply(chain, budget, **QUICK)
    assert compiled_bytes(jax.grad(planned), weights(2), LARGE) <= budget
    assert not planned.plans[0].recomputed


def test_a_budget_that_xla_misses_is_refused():
    with pytest.raises(planner.BudgetError, match="XLA's own figures"):
        compiled_bytes(planner.jax.value_and_grad(chain, "1MiB", effort=0), weights(1), LARGE)


def test_a_function_that_cannot_be_compiled_alone_gets_a_warning(arguments):
    planned = planner.jax.apply(lambda params, x: jax.lax.psum(chain(params, x), "rows"), "1GiB")
    with pytest.warns(planner.jax.BudgetWarning, match="modelled peak only"):
        jax.jit(jax.vmap(jax.grad(planned), (None, 0), axis_name="rows")).trace(*arguments[:2])


def test_an_accelerator_gets_barriers_and_no_conditional(monkeypatch, arguments):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    step = jax.jit(planner.jax.value_and_grad(chain, recompute=["sin", "cos"]))
    text = step.trace(*arguments[:2]).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("optimization_barrier") > 2 and "stablehlo.case" not in text
    assert_close(step(*arguments[:2]), jax.value_and_grad(chain)(*arguments[:2]))


def test_live_arrays_stay_within_the_plan_without_jit(monkeypatch):
    def live_bytes():
        return sum(array.nbytes for array in jax.live_arrays())

    def measured(step, values):
        results = bind(step, values)
        peaks.append(live_bytes() - before)
        return results

    before, peaks, bind = live_bytes(), [], planner.jax.run._bind
    monkeypatch.setattr(planner.jax.run, "_bind", measured)
    planned = planner.jax.value_and_grad(chain, "60%", **QUICK)
    planned(weights(), jnp.ones((4096, 16)))
    assert max(peaks) == pytest.approx(planned.plans[0].peak_bytes, rel=0.01)


def test_plan_file_made_from_the_command_lines_graph_is_applied(arguments, tmp_path):
    params, x, _ = arguments
    planner.plan(planner.load(chain, inputs=(params, x)), optimizer="adam").save(tmp_path / "plan.json")
    planned = planner.jax.value_and_grad(chain, plan=tmp_path / "plan.json")
    assert_close(planned(params, x), jax.value_and_grad(chain)(params, x))
    with pytest.raises(planner.InvalidSchedule, match="made for another graph"):
        planned(params, x[:8])


@pytest.mark.parametrize(
    ("function", "options", "error", "message"),
    [
        (chain, {"budget": "1KiB", **QUICK}, planner.BudgetError, "does not fit in 1.00 KiB: the lowest peak found is"),
        (chain, {"budget": "1GiB", "plan": "plan.json"}, planner.InputError, "either the plan or"),
        (chain, {"argnums": 2}, planner.InputError, "argnums is 2"),
        (chain, {"has_aux": True}, planner.InputError, "must return a pair"),
        (functools.partial(lambda params, x: x @ params[0]), {}, planner.InputError, "must return a real scalar"),
    ],
)
def test_what_cannot_be_done_is_refused(function, options, error, message, arguments):
    with pytest.raises(error, match=message):
        planner.jax.value_and_grad(function, **options)(*arguments[:2])
