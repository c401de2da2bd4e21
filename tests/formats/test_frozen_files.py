"""Files that version 1 wrote. Every later release must open them alike, so never rewrite them or these figures."""

import hashlib
import json

import pytest

import planner
from planner.formats.graph_writer import content_hash
from tests.fuzzing import FIXTURES

GRAPH, PLAN = FIXTURES / "graph_v1.json", FIXTURES / "plan_v1.json"
SPLIT_GRAPH, SPLIT_PLAN = FIXTURES / "graph_split_v1.json", FIXTURES / "plan_split_v1.json"
CONTENT_HASH = "392618a26a33b0ea8fb68fe1d95aed221445c8c85a8af3fa05cb21294d09efa3"
FROZEN = {
    "graph_split_v1.json": "135e7a13bd54f65583fb6fec82d809be0b4dc55ed843d092ce224cc9b26d7c9a",
    "graph_v1.json": "c9ab0465619dde0b32919f71fe4d1ce7b3b969a85273f306ae4a81859bea35bd",
    "model_bytes_v1.pt": "f1eea7fed4cd82f15b1b8173d43e08e8cf6e3ec84a0c47b1c1ed579fa7e71c15",
    "model_share_v1.pt": "e08c6311bf3655965f942f7fb4d46f7ccbac25a7a05cb6b80ee4d13d60c116a3",
    "plan_split_v1.json": "1df7b0e86cbdc6c4631f5460fa1c6f6fd93499fcd650f9eb0a9bc222f2e931b6",
    "plan_v1.json": "49c6472ad9bbfbca501ba5682f1894562d9efed8e47b4fe67ef87d2dad20e98c",
}


def test_the_fixtures_are_as_they_were_frozen():
    def content(path):  # Git may give a text file other line endings
        return path.read_text(encoding="utf-8").encode() if path.suffix == ".json" else path.read_bytes()

    assert {name: hashlib.sha256(content(FIXTURES / name)).hexdigest() for name in FROZEN} == FROZEN


def test_a_version_1_graph_keeps_its_hash():
    assert content_hash(planner.load(GRAPH)) == CONTENT_HASH


def test_a_version_1_plan_replays_to_its_figures():
    plan = planner.check(planner.load(GRAPH), PLAN)
    assert (plan.peak_bytes, plan.saved_bytes, plan.time_us) == (24588, 4608, 70)
    assert (plan.baseline.peak_bytes, plan.baseline.saved_bytes, plan.baseline.time_us) == (29200, 20992, 68)


def test_a_new_plan_has_every_key_of_version_1():
    assert planner.plan(planner.load(GRAPH)).to_json().keys() >= json.loads(PLAN.read_text()).keys()


def test_a_version_1_plan_with_splits_replays_to_its_figures():
    plan = planner.check(planner.load(SPLIT_GRAPH), SPLIT_PLAN)
    assert [(split.at, split.chunks) for split in plan.splits] == [("addmm_2", 4)]
    assert (plan.peak_bytes, plan.saved_bytes, plan.recomputed) == (459044, 26624, ["addmm", "gelu"])
    assert (plan.baseline.peak_bytes, plan.baseline.saved_bytes, plan.budget_bytes) == (1745188, 663556, 460800)


@pytest.mark.filterwarnings("error:.*over the .* that it was made for")
def test_a_version_1_plan_with_splits_runs_on_the_pytorch_that_it_was_made_with():
    torch = pytest.importorskip("torch")
    if not torch.__version__.startswith("2.13."):
        pytest.skip("the plan was made with PyTorch 2.13")
    from tests.torch.training import functional, measured_peak, nn, train

    class Wide(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 8))
            self.head = nn.Linear(8, 512)

        def forward(self, x, labels):
            return functional.cross_entropy(self.head(self.body(x)), labels)

    torch.manual_seed(0)
    model, batch = Wide(), (torch.randn(256, 8), torch.randint(512, (256,)))
    backend = planner.torch.backend(plan=SPLIT_PLAN)
    found, expected = (train(model, each, [batch], lambda call, batch: call(*batch)) for each in (backend, None))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)
    call = torch.compile(model, backend=planner.torch.backend(plan=SPLIT_PLAN))
    assert measured_peak(model, batch, lambda: call(*batch).backward()) <= 460800
