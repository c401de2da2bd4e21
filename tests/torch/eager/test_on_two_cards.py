"""A model spread over two simulated cards, as `device_map` spreads one."""

import warnings

import pytest

from tests.torch.eager.steps import Stack, backward, nn, planner, torch

pytest.importorskip("torch")
from planner.torch.eager import cards, device
from tests.torch.card import CPU, Card

FIRST = torch.device("cpu", 1)  # the last card is the plain CPU


class TwoCards(Card):
    """A storage says which card it is on. An op makes its results on the card of its operands, unless it moves one."""

    def __init__(self):
        super().__init__()
        self.first, self.target, self.is_forced = Card(), CPU, False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        given = [each for each in torch.utils._pytree.tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        if not self.is_forced:
            self.target = FIRST if any(each.untyped_storage().device == FIRST for each in given) else CPU
        return super().__torch_dispatch__(op, types, args, kwargs)

    def _memory_of(self, storage):
        if id(storage) not in self.memories and not hasattr(storage, "card"):
            storage.card = self.target
        if storage.card == CPU:
            return super()._memory_of(storage)
        memory = self.first._memory_of(storage)
        self.first._place()
        return memory

    def moved(self, tensor, target):
        self.target, self.is_forced = target, True
        try:
            return tensor.clone()
        finally:
            self.is_forced = False


class Move(torch.autograd.Function):
    @staticmethod
    def forward(context, x, both, target):
        context.back = both, x.untyped_storage().device
        return both.moved(x, target)

    @staticmethod
    def backward(context, gradient):
        return context.back[0].moved(gradient, context.back[1]), None, None


class Layer(nn.Sequential):
    def __init__(self):
        super().__init__(nn.LayerNorm(32), nn.Linear(32, 96), nn.GELU(), nn.Linear(96, 32))

    def forward(self, x):
        return x + super().forward(x)


class Spread(nn.Module):
    def __init__(self, both):
        super().__init__()
        self.both, self.layers, self.head = both, Stack(9, Layer).layers, nn.Linear(32, 512)
        for weight in self.layers[:6].parameters():
            weight.data = both.moved(weight.data, FIRST)

    def forward(self, x):
        for number, layer in enumerate(self.layers):
            x = layer(Move.apply(x, self.both, CPU) if number == 6 else x)
        return self.head(x)


@pytest.fixture
def train(monkeypatch):
    monkeypatch.setattr(torch.UntypedStorage, "device", property(lambda each: getattr(each, "card", CPU)))
    monkeypatch.setattr(cards, "card_of", lambda weight: weight.untyped_storage().device)

    def train(budget=None):
        both, results, peaks = TwoCards(), [], []
        with both.installed(), monkeypatch.context() as patch:
            modules = {CPU: both.module(), FIRST: both.first.module()}
            patch.setattr(device, "device_for", lambda where: device.Accelerator(where, modules[where]))
            torch.manual_seed(0)
            model, x, labels = Spread(both), both.moved(torch.randn(2048, 32), FIRST), torch.arange(2048) % 512
            if budget is not None:
                planner.torch.apply(model, budget)
            try:
                for _ in range(4):
                    model.zero_grad()
                    loss = backward(nn.functional.cross_entropy(model(x), labels))
                    peaks.append((both.first.take_peak(), both.take_peak()))
                    results.append([loss.item(), *(each.grad.tolist() for each in model.parameters())])
                report = budget and planner.torch.report(model)
            finally:
                planner.torch.remove(model)
        return results, peaks, report

    return train


def test_each_card_keeps_the_budget_and_the_logits_are_split(train):
    expected, eager_peaks, _ = train()
    with warnings.catch_warnings():
        warnings.simplefilter("error", planner.torch.BudgetWarning)
        found, peaks, report = train(budget := min(eager_peaks[-1]) // 2)
    torch.testing.assert_close(found[-1], expected[-1], rtol=1e-4, atol=1e-6)
    assert max(map(max, peaks)) <= budget
    assert peaks[-1][0] > 0.8 * budget
    assert "head" in report.split


def test_a_card_that_cannot_keep_the_budget_is_named(train):
    with pytest.warns(planner.torch.BudgetWarning, match="on cpu"), pytest.raises(planner.BudgetError, match="on cpu"):
        train("1MiB")
