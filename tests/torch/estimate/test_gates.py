"""What a learned gate picks counts at its most, in each of the ways that people write one."""

import pytest

import planner

torch = pytest.importorskip("torch")
nn = torch.nn

ROWS, WIDE = 256, 1024
EVERY_ROW_BYTES = ROWS * WIDE * 4
NO_CARD = {"device": "100GFLOPS,10GB/s", "budget": "1TiB"}


class Gated(nn.Module):
    def __init__(self, pick):
        super().__init__()
        self.gate, self.up, self.pick = nn.Linear(4, 2), nn.Linear(4, WIDE), pick

    def forward(self, x):
        scores = self.gate(x)
        return self.up(self.pick(x, scores)).tanh().sum() + scores.sum()


def estimated(pick):
    return planner.estimate(Gated(pick), torch.ones(ROWS, 4), **NO_CARD)


def guarded(x, scores):
    keep = scores[:, 0] > 0.5
    if not keep.any():
        return x[:1]
    return x[keep]


def until_all_have_halted(x, scores):
    if (scores[:, 0] > 0.99).all():
        return x[:1]
    return x


def checked(x, scores):
    assert (scores > -1e4).all()
    if (scores.abs() > 1e4).any():
        raise ValueError("overflow")
    torch.distributions.Bernoulli(scores.sigmoid())
    while (scores > 1).any():
        scores = scores / 2
    return x[:1] if scores.isnan().any() else x


PICKS = {
    "threshold": lambda x, scores: x[scores[:, 0].sigmoid() > 0.9],
    "negation": lambda x, scores: x[~(scores[:, 0] <= 0)],
    "one minus": lambda x, scores: x[(1 - (scores[:, 0] < 1).float()).bool()],
    "where": lambda x, scores: x[torch.where(scores[:, 0] > scores[:, 1])[0]],
    "masked_select": lambda x, scores: x.masked_select(scores[:, :1] > 0).view(-1, 4),
    "nonzero": lambda x, scores: x[scores[:, 0].relu().nonzero()[:, 0]],
    "count": lambda x, scores: x[: int((scores[:, 0] > 0).sum())],
    "argmax of two": lambda x, scores: x[scores.argmax(-1) == 1],
    "gumbel": lambda x, scores: x[nn.functional.gumbel_softmax(scores, hard=True)[:, 0].bool()],
    "bernoulli": lambda x, scores: x[scores[:, 0].sigmoid().bernoulli().long() == 1],
    "guarded": guarded,
    "halting": until_all_have_halted,
    "checks": checked,
}


@pytest.fixture(scope="module")
def every_row():
    return estimated(lambda x, scores: x)


@pytest.mark.parametrize("name", PICKS)
def test_every_row_may_pass(name, every_row):
    assert every_row.eager.allocated_bytes > 2 * EVERY_ROW_BYTES
    assert estimated(PICKS[name]).eager.allocated_bytes == pytest.approx(every_row.eager.allocated_bytes, rel=0.01)


def test_a_known_mask_still_limits_a_gate_and_the_gate_is_named(every_row):
    found = estimated(lambda x, scores: x[(scores[:, 0] > 0) & (torch.arange(ROWS, device=x.device) < ROWS // 2)])
    assert found.eager.allocated_bytes == pytest.approx(every_row.eager.allocated_bytes / 2, rel=0.03)
    assert [any("at its most" in note for note in each.assumptions) for each in (found, every_row)] == [True, False]


def test_a_loop_that_only_the_weights_can_end_is_refused(monkeypatch):
    def pondering(x, scores):
        while True:
            if not (scores > 0).any():
                return x

    monkeypatch.setattr("planner.torch.estimate.branches._MOST_TURNS", 5)
    with pytest.raises(planner.InputError, match=r"test_gates.py, line \d+: this loop runs until"):
        estimated(pondering)
