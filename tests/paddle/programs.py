"""Small Paddle programs, built the same way each time."""

from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pytest

paddle = pytest.importorskip("paddle")
nn, static = paddle.nn, paddle.static


@dataclass
class Built:
    main: object
    startup: object
    fetches: list

    def feed(self, size=4):
        """Random data for each input, with `size` for every dynamic dimension."""
        random, feed = np.random.default_rng(0), {}
        for op in self.main.global_block().ops:
            if op.name() == "pd_op.data" and not op.result(0).persistable:
                shape = [size if dim < 0 else dim for dim in op.result(0).shape]
                is_integer = op.result(0).dtype == paddle.int64
                feed[op.attrs()["name"]] = random.integers(0, 10, shape) if is_integer else random.random(shape, "f")
        return feed

    def train(self, steps=3, feed=None):
        """What each step fetches, and then every parameter and running statistic."""
        with static_mode(), static.scope_guard(static.Scope()):
            paddle.seed(0)
            executor = static.Executor(paddle.CPUPlace())
            executor.run(self.startup)
            results = [a for _ in range(steps) for a in executor.run(self.main, feed or self.feed(), self.fetches)]
            names = [op.attrs()["parameter_name"] for op in self.main.global_block().ops if "parameter" in op.name()]
            return results + [np.array(static.global_scope().find_var(name).get_tensor()) for name in sorted(names)]


@contextmanager
def static_mode():
    paddle.enable_static()
    try:
        yield
    finally:
        paddle.disable_static()


def build(model):
    with static_mode():
        main, startup = static.Program(), static.Program()
        with static.program_guard(main, startup), paddle.utils.unique_name.guard():
            return Built(main, startup, model())


def data(name, shape):
    value = static.data(name, shape)
    value.stop_gradient = False
    return value


def minimize(loss, optimizer=None):
    _, pairs = (optimizer or paddle.optimizer.Adam()).minimize(loss)
    return [loss, *(gradient for _, gradient in pairs)]


def mlp(rows=64, width=32, layers=6):
    hidden = static.data("x", [rows, width])
    for _ in range(layers):
        hidden = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width), nn.Tanh())(hidden)
    return minimize(hidden.square().mean())


def cnn():
    layers = [layer for _ in range(4) for layer in (nn.Conv2D(4, 4, 3, padding=1), nn.BatchNorm2D(4), nn.ReLU())]
    hidden = nn.Sequential(*layers, nn.MaxPool2D(2))(static.data("x", [4, 4, 16, 16]))
    return minimize(hidden.mean(), paddle.optimizer.Momentum(0.1))


def transformer(batch=-1, seq=-1):
    layers = [nn.TransformerEncoderLayer(16, 2, 32, dropout=0.1, activation="gelu") for _ in range(2)]
    logits = nn.Sequential(nn.Embedding(10, 16), *layers, nn.Linear(16, 10))(static.data("ids", [batch, seq], "int64"))
    labels = static.data("labels", [batch, 1], "int64")
    optimizer = paddle.optimizer.AdamW(grad_clip=nn.ClipGradByGlobalNorm(1.0))
    return minimize(nn.functional.cross_entropy(logits.mean(1), labels), optimizer)


def vectors():
    hidden = x = data("x", [64, 8])
    for _ in range(3):
        left, right = paddle.split(hidden.sin(), 2, axis=1)
        hidden = paddle.concat([left * paddle.ones_like(right), right.exp()], 1)
        hidden = paddle.stack([hidden, hidden.cos()]).mean(0)
    loss = hidden.sum()
    return [loss, *static.gradients(loss, x)]


def branch():
    x = data("x", [16, 8])
    hidden = x.sin().cos()
    loss = static.nn.cond(hidden.mean() > 0, lambda: hidden.exp().sin(), lambda: hidden * x).tanh().sin().sum()
    return [loss, *static.gradients(loss, x)]


def loop():
    x = data("x", [16, 8])
    hidden = x.sin().cos()
    start = [paddle.zeros([1], "int64"), x.cos()]
    _, last = static.nn.while_loop(lambda i, y: i < 3, lambda i, y: [i + 1, y.tanh() * hidden], start)
    loss = last.sin().cos().sum()
    return [loss, *static.gradients(loss, x)]


def decomposed():
    paddle.base.core._set_prim_all_enabled(True)
    try:
        x = data("x", [16, 8])
        y = x.sin().cos().tanh().exp()
        return [y, *static.gradients(y, x)]
    finally:
        paddle.base.core._set_prim_all_enabled(False)
