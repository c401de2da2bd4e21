import pytest

import planner
from tests.jax.arrays import assert_close, jnp

pytestmark = pytest.mark.filterwarnings("ignore:Using .Module.sow")
nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # Flax can lag behind the newest JAX


class Net(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        # The norm would cancel a bias, whose gradient would then be only rounding noise.
        self.linear, self.norm = nnx.Linear(8, 8, use_bias=False, rngs=rngs), nnx.BatchNorm(8, rngs=rngs)
        self.first, self.second = nnx.Dropout(0.5, rngs=rngs), nnx.Dropout(0.5)
        self.second.rngs = self.first.rngs

    def __call__(self, x):
        hidden = self.first(nnx.gelu(self.norm(self.linear(x))))
        self.sow(nnx.Intermediate, "mean", hidden.mean())
        return (self.second(hidden) ** 2).mean()


def trained(step):
    model, x = Net(), jnp.linspace(-1, 1, 128).reshape(16, 8)
    results = [step(model, x) for _ in range(2)]
    return results, model.norm.mean[...], model.first.rngs.count[...], model.mean.get_value()


def loss(model, x):
    return model(x)


@pytest.mark.parametrize("planned", [planner.jax.apply(loss), lambda model, x: planner.jax.apply(model)(x)])
def test_statistics_shared_streams_and_sown_values_are_updated(planned):
    assert_close(trained(nnx.jit(nnx.value_and_grad(planned))), trained(nnx.jit(nnx.value_and_grad(loss))))


def test_value_and_grad_updates_them_too():
    planned = planner.jax.value_and_grad(loss)
    assert_close(trained(nnx.jit(lambda model, x: planned(model, x)[0])), trained(nnx.jit(loss)))
