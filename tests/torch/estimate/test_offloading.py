"""The estimate with offloading, beside a real step on the simulated card."""

import json

import pytest

from tests.torch.eager.steps import Stack, backward, nn, planner, torch

pytest.importorskip("torch")
from planner.cost.devices import parse_device
from tests.torch.eager.test_on_a_card import MIB, rows, train
from tests.torch.linked_card import LinkedCard

RATES = "50GFLOPS,2000GB/s"


class Model(Stack):
    def __init__(self, _=None):
        super().__init__(10)

    def forward(self, x):
        return super().forward(x).square().mean()


def test_it_agrees_with_the_simulated_card():
    def step(model, number, card):
        return backward(model(rows()))

    asked = {"budget": 6 * MIB, "split": False, "offload": "64MiB"}
    found, without = (
        planner.estimate(Model(), (rows(),), device=RATES, **asked | more) for more in ({}, {"offload": 0})
    )
    results, peaks, report = train(Model, step=step, card=LinkedCard(rates=parse_device(RATES)), steps=3, **asked)
    assert results == train(Model, step=step, steps=3)[0]
    assert found.fits and found.plan.allocated_bytes == pytest.approx(max(peaks), rel=0.03)
    assert found.plan.host_bytes == pytest.approx(report.host_bytes, abs=2048 * 48 * 4)  # one value
    assert found.eager.time_us < found.plan.time_us < without.plan.time_us
    assert without.plan.host_bytes == 0 and 'offload="64MiB"' in found.code[-1]


def test_the_page_has_what_is_on_the_host(tmp_path):
    found = planner.estimate(Model(), (rows(),), device=RATES, budget="6MiB", offload="64MiB", html=tmp_path / "a.html")
    text = (tmp_path / "a.html").read_text()
    data = json.loads(text.partition('id="data">')[2].partition("</script>")[0])
    assert data["plan"]["host_bytes"] == found.plan.host_bytes > 0
    assert "On the host" in text and "untested on a real card" in text


def test_expandable_segments_apply_to_every_column():
    class Growing(nn.Module):
        """Each result is too large for the blocks that those before it have freed."""

        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.ones(()))

        def forward(self, x):
            return self.scale * sum(x.repeat(count).sum() for count in range(1, 9))

    usual, expandable = (
        planner.estimate(Growing(), (torch.empty(2**22),), device="t4", expandable_segments=each)
        for each in (False, True)
    )
    assert usual.eager.reserved_bytes > 3 * usual.eager.allocated_bytes
    assert all(run.reserved_bytes < 1.3 * run.allocated_bytes for run in expandable.runs.values())
    assert "expandable_segments:True" in expandable.code[0]
