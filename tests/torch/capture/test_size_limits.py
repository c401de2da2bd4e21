import pytest

import planner

torch = pytest.importorskip("torch")
nn = torch.nn


class Positioned(nn.Module):
    """`positions` gives what is added to the tokens, from the module, the ids and their length."""

    def __init__(self, positions):
        super().__init__()
        self.tokens, self.table, self.positions = nn.Embedding(10, 8), nn.Embedding(40, 8), positions

    def forward(self, ids):
        return (self.tokens(ids) + self.positions(self, ids, ids.shape[1])).square().mean()


def asserted(model, ids, seq):
    assert seq < 30
    return model.table.weight[0]


def raised(model, ids, seq):
    if seq > 33:
        raise ValueError("too long")
    return model.table.weight[0]


def after_a_branch(model, ids, seq):
    return model.table.weight[:seq] if seq > 20 else model.table.weight[0]


def after_a_graph_break(model, ids, seq):
    print("step")
    return model.table(torch.arange(seq))


LIMITS = {
    "assertion": (asserted, 29),
    "exception": (raised, 33),
    "slice": (lambda model, ids, seq: model.table.weight[:seq], 40),
    "embedding": (lambda model, ids, seq: model.table(torch.arange(seq)[None]), 40),
    "offset": (lambda model, ids, seq: model.table(torch.arange(2, seq + 2)), 38),
    "indexing": (lambda model, ids, seq: model.table.weight[torch.arange(seq)], 40),
    "counted_tokens": (lambda model, ids, seq: model.table(ids.ne(0).cumsum(1)), 39),
    "relative": (lambda model, ids, seq: model.table(torch.arange(seq)[:, None] - torch.arange(seq) + seq).sum(0), 20),
    "after_a_branch": (after_a_branch, 40),
    "after_a_graph_break": (after_a_graph_break, 40),
    "clamped": (lambda model, ids, seq: model.table(torch.arange(seq).clamp(max=39)), None),
    "wrapped": (lambda model, ids, seq: model.table(torch.arange(seq) % 40), None),
    "only_a_branch": (lambda model, ids, seq: model.table.weight[int(seq > 20)], None),
}


@pytest.mark.parametrize("kind", LIMITS)
def test_a_graph_states_the_longest_sequence_that_its_model_really_runs(kind):
    positions, limit = LIMITS[kind]
    model = Positioned(positions)
    graph = planner.load(model, torch.ones(2, 8, dtype=torch.long))
    assert graph.dims == {"batch": 2, "seq": 8}
    assert graph.meta.get("largest_dims") == (limit and {"seq": limit})
    model(torch.ones(2, limit or 1000, dtype=torch.long))
    if limit:
        with pytest.raises((AssertionError, ValueError, IndexError, RuntimeError)):
            model(torch.ones(2, limit + 1, dtype=torch.long))


@pytest.mark.parametrize(
    ("kind", "key", "longest"),
    [("gpt2", "largest_dims", 96), ("roberta", "largest_dims", 94), ("llama", "trained_dims", 96)],
)
def test_only_a_table_of_positions_limits_a_hugging_face_model(kind, key, longest):
    pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = {"model_type": kind, "vocab_size": 50, "max_position_embeddings": 96, **sizes}
    graph = planner.load(config, batch=2, seq=8)
    assert {name: item for name, item in graph.meta.items() if name.endswith("_dims")} == {key: {"seq": longest}}
