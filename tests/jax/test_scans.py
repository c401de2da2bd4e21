import pytest

import planner
from tests.jax.arrays import assert_close, compiled_bytes, jax, jnp, weights


def rollout(length, wrap=lambda tick: tick):
    def loss(params, x):
        def tick(x, _):
            return x + 0.1 * jnp.tanh(jax.nn.gelu(x @ params[0]) @ params[1]), None

        return jnp.mean(jax.lax.scan(wrap(tick), x, length=length)[0] ** 2)

    return loss


ARGUMENTS = weights(2), jax.ShapeDtypeStruct((256, 16), jnp.float32)


def test_checkpoints_nest_to_go_below_a_checkpointed_body_and_the_plan_can_be_saved(tmp_path):
    budget = compiled_bytes(jax.grad(rollout(400, jax.checkpoint)), *ARGUMENTS) // 3
    planned = planner.jax.apply(rollout(400), budget, effort=0)
    assert compiled_bytes(jax.grad(planned), *ARGUMENTS) <= budget
    planned.plans[0].save(tmp_path / "plan.json")
    again = planner.jax.apply(rollout(400), plan=tmp_path / "plan.json")
    assert compiled_bytes(jax.grad(again), *ARGUMENTS) <= budget


def test_checkpoints_do_not_nest_where_a_checkpointed_body_fits():
    budget = compiled_bytes(jax.value_and_grad(rollout(400, jax.checkpoint)), *ARGUMENTS)
    planned = planner.jax.value_and_grad(rollout(400), budget, effort=0)
    assert 0.9 * budget < compiled_bytes(planned, *ARGUMENTS) <= budget


@pytest.mark.parametrize(
    ("policy", "reverse"), [((0.25,), False), ((0, "min"), False), ((1, None, 2), False), ((0, None, 3), True)]
)
def test_every_kind_of_policy_keeps_the_gradients(policy, reverse):
    from planner.jax.capture import FunctionCall
    from planner.jax.scan_body import BodyPlanner
    from planner.jax.scans import ScanPolicy, Scans

    @jax.jit
    def layers(w, x, shifts):
        def tick(carry, shift):
            x, count = carry
            x = jnp.sin(jnp.tanh(x @ w) + shift * count)
            return (x, count + 1), x.sum(0)

        (x, _), sums = jax.lax.scan(tick, (x, 0), shifts, reverse=reverse)
        return x.sum() + (sums * shifts[:, None]).sum()

    def loss(*arrays):
        return jax.lax.cond(arrays[1][0, 0] > 0, layers, lambda *_: 0.0, *arrays)

    def rewritten(*arrays):
        return Scans(FunctionCall(loss, arrays, {}), BodyPlanner()).under(ScanPolicy(*policy))(arrays)

    arrays = weights(1)[0] / 2, jnp.ones((4, 16)), jnp.linspace(0, 0.1, 13)  # no chunk divides 13
    found, expected = (jax.jit(jax.value_and_grad(each, (0, 1, 2))) for each in (rewritten, loss))
    assert str(found.trace(*arrays).jaxpr) != str(expected.trace(*arrays).jaxpr)
    assert_close(found(*arrays), expected(*arrays))
