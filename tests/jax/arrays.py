"""Weights, and ways to compare and measure JAX programs. Without JAX, importing this skips the importing file."""

import numpy as np
import pytest

jax = pytest.importorskip("jax")
jnp = jax.numpy


def weights(layers=4, width=16):
    return [
        jnp.asarray(np.random.default_rng(layer).normal(0, 0.25, (width, width)), "float32") for layer in range(layers)
    ]


def assert_close(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for one, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-4, atol=1e-5)


def compiled_bytes(function, *args):
    memory = jax.jit(function).lower(*args).compile().memory_analysis()
    return memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes
