from dataclasses import dataclass

import pytest

import planner
from planner.formats.graph_writer import content_hash

torch = pytest.importorskip("torch")
nn = torch.nn


class Model(nn.Module):
    """Two linear layers, and a forward pass that the test gives."""

    def __init__(self, forward):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
        self.run = forward

    def forward(self, x):
        return self.run(self, x)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(16, 48)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        return nn.functional.scaled_dot_product_attention(q, k, v, dropout_p=0.1).transpose(1, 2).flatten(2)


def types(graph):
    return [op.op.removeprefix("aten.") for op in graph.forward]


def figures(graph, **dims):
    baseline = planner.plan(graph, dims=dims).baseline
    return baseline.peak_bytes, baseline.saved_bytes, pytest.approx(baseline.time_us)


def test_tied_weights_views_writes_random_ops_flops_and_scopes_are_kept():
    model = nn.Sequential(nn.Embedding(10, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 10, bias=False))
    model[3].weight = model[0].weight
    graph = planner.load(model, torch.zeros(4, dtype=torch.long), static=True)
    by_type = dict(zip(types(graph), graph.forward, strict=True))
    assert [graph.values[name].shape for name in graph.parameters].count((10, 8)) == 1
    assert graph.values[by_type["t"].outputs[0]].view_of in graph.parameters
    assert len({name for op in graph.ops for name in op.writes}) == 3
    assert by_type["native_dropout"].random
    assert (by_type["mm"].flops, by_type["mm"].scope) == (2 * 4 * 8 * 10, "3")


def test_importing_runs_nothing_and_leaves_the_model_as_it_was():
    model = nn.Sequential(*(nn.BatchNorm1d(4) for _ in range(6)))
    planner.load(model, torch.randn(8, 4))
    assert len(model) == 6
    assert all(layer.num_batches_tracked == 0 and layer.weight.grad is None for layer in model)


def test_nested_inputs_and_outputs_flatten_to_their_leaves():
    model = Model(lambda self, x: {"a": [self.first(x["p"][0])], "b": (self.second(x["p"][1] + x["q"]), None)})
    graph = planner.load(model, {"p": [torch.ones(2, 8), torch.ones(2, 8)], "q": torch.ones(2, 8)})
    assert [graph.values[name].shape for name in graph.inputs + graph.outputs] == [("batch", 8)] * 5
    assert len(graph.grad_outputs) == 2


def test_named_dimensions_give_the_figures_of_an_import_at_that_size():
    # The example's batch and length equal other sizes of the model, so they cannot be told by their values.
    model = nn.Sequential(*(Attention() for _ in range(6)))
    graph = planner.load(model, torch.ones(8, 16, 16))
    assert graph.dims == {"batch": 8, "seq": 16}
    assert figures(graph, batch=3, seq=70) == figures(planner.load(model, torch.ones(3, 70, 16), static=True))


def test_convolution_workspace_follows_the_named_dimensions():
    model = nn.Sequential(nn.Conv2d(16, 32, 3, stride=2), nn.BatchNorm2d(32))
    graph = planner.load(model, torch.ones(1, 16, 8, 8), axes=["height=2"])
    larger = planner.load(model, torch.ones(9, 16, 41, 8), static=True)
    assert figures(graph, batch=9, height=41) == figures(larger)
    assert content_hash(graph) == content_hash(planner.load(model, torch.ones(1, 16, 8, 8), static=True))


def test_a_copy_that_a_batch_of_one_skips_is_counted_at_larger_batches():
    model = Model(lambda self, x: self.second(self.first(x).transpose(0, 1).contiguous()))
    graph = planner.load(model, torch.ones(1, 5, 8))
    assert graph.dims == {"batch": 1, "seq": 5}
    assert figures(graph, batch=7) == figures(planner.load(model, torch.ones(7, 5, 8), static=True))
    assert "--static" in graph.meta["warnings"][0]


def test_layers_that_are_alike_but_shrink_their_input_are_each_followed():
    model = nn.Sequential(*(nn.Conv2d(2, 2, 2, stride=2) for _ in range(6)))
    graph = planner.load(model, torch.ones(2, 2, 128, 128))
    assert figures(graph, batch=5) == figures(planner.load(model, torch.ones(5, 2, 128, 128), static=True))
    assert "warnings" not in graph.meta


def test_rows_that_a_mask_selects_are_counted_at_their_most():
    model = Model(lambda self, x: self.first(x[x[:, 0] > 0]).sin())
    graph = planner.load(model, torch.ones(4, 8))
    assert figures(graph, batch=50)[:2] == figures(planner.load(model, torch.ones(50, 8), static=True))[:2]


def test_plan_of_an_imported_graph_runs_in_the_backend():
    model, x = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.GELU()), torch.randn(2, 3, 8, 8)
    plan = planner.plan(planner.load(model, x))
    [expected] = torch.autograd.grad(model(x).sum(), model[0].weight)
    torch._dynamo.reset()
    torch.compile(model, backend=planner.torch.backend(plan=plan))(x).sum().backward()
    assert plan.recomputed
    assert torch.equal(model[0].weight.grad, expected)


def test_a_size_that_the_model_fixes_gets_no_name():
    assert planner.load(nn.Conv1d(4, 4, 1), torch.ones(2, 4, 6)).dims == {"batch": 2}


def test_batch_resizes_the_example():
    graph = planner.load(nn.Linear(8, 8), torch.ones(2, 8), batch=5, static=True)
    assert graph.values[graph.inputs[0]].shape == (5, 8)


def test_attention_with_dropout_is_fused_unless_the_cpus_is_asked_for():
    x = torch.ones(2, 5, 16)
    assert "_scaled_dot_product_efficient_attention" in types(planner.load(Attention(), x, static=True))
    assert "bmm" in types(planner.load(Attention(), x, static=True, cpu_attention=True))


@pytest.mark.parametrize(
    ("dtype", "key_shape", "kernel"),
    [
        (torch.bfloat16, (1, 2, 5, 8), "flash"),
        (torch.bfloat16, (1, 4, 7, 8), "efficient"),  # causal, and not square
        (torch.bfloat16, (1, 4, 5, 320), "efficient"),
        (torch.float32, (1, 2, 5, 8), None),  # grouped queries
        (torch.float32, (1, 4, 5, 6), None),  # heads of 24 bytes
    ],
)
def test_attention_gets_the_kernel_that_a_card_would_choose(dtype, key_shape, kernel):
    def attend(query, key):
        return nn.functional.scaled_dot_product_attention(query, key, key, None, 0.1, True, enable_gqa=key_shape[1] < 4)

    inputs = [torch.ones(shape, dtype=dtype, requires_grad=True) for shape in ((1, 4, 5, key_shape[-1]), key_shape)]
    fused = [name for name in types(planner.load(attend, tuple(inputs), static=True)) if "attention" in name]
    assert fused == ([f"_scaled_dot_product_{kernel}_attention"] if kernel else [])


def test_the_cpus_attention_is_back_after_an_import():
    model, x = Attention(), torch.ones(2, 5, 16)
    planner.load(model, x, static=True)
    torch.compile(model, backend="aot_eager")(x).sum().backward()
    assert model.qkv.weight.grad.abs().sum() > 0


def test_autocast_gives_activations_in_the_lower_precision():
    graph = planner.load(nn.Linear(8, 8), torch.ones(2, 8), autocast="bf16", static=True)
    assert graph.values[graph.outputs[0]].dtype == "bfloat16"


def test_a_model_on_the_meta_device_is_imported():
    graph = planner.load(nn.Linear(2**20, 2**20, device="meta"), torch.ones(2, 2**20), static=True)
    assert planner.plan(graph).baseline.peak_bytes > 2 * 4 * 2**40


def test_a_hook_on_the_model_is_part_of_its_graph():
    model = Model(lambda self, x: self.first(x))
    model.register_forward_pre_hook(lambda module, args: module.second(args[0]))
    assert types(planner.load(model, torch.ones(2, 8), static=True)).count("addmm") == 2


def test_a_graph_break_is_named_and_both_sides_are_kept():
    @dataclass
    class Result:
        value: torch.Tensor

    def forward(self, x):
        self.last = hidden = self.first(x)
        assert hidden.isfinite().all()
        print(f"{hidden.mean().item():.3f}")
        return Result(self.second(hidden))

    model = Model(forward)
    graph = planner.load(model, torch.ones(2, 8))
    assert [op.scope for op in graph.forward if op.op == "aten.addmm"] == ["first", "second"]
    assert (len(graph.gradients), graph.dims) == (4, {"batch": 2})
    assert "test_model.py, line" in graph.meta["warnings"][0]
    assert "graph break" in graph.meta["warnings"][0]
    assert not hasattr(model, "last")


def test_a_branch_on_data_is_an_error_that_names_its_line():
    model = Model(lambda self, x: self.first(x) if x.sum() > 0 else self.second(x))
    with pytest.raises(planner.InputError, match=r"test_model.py, line \d+: graph break"):
        planner.load(model, torch.ones(2, 8))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lambda: nn.Linear(3, 8), {}, "same reduction dim"),
        (lambda: nn.Linear(8, 8).requires_grad_(False), {}, "no output needs a gradient"),
        (lambda: nn.Linear(8, 8), {"seq": 4}, "say which axis --seq means"),
        (lambda: nn.Linear(8, 8), {"axes": "rows=inpt:0"}, 'Did you mean "input"'),
        (lambda: nn.Linear(8, 8), {"axes": "rows=2"}, "too few axes"),
        (lambda: nn.Linear(8, 8), {"dtype": "bf16"}, "--dtype does not apply"),
    ],
)
def test_a_model_that_cannot_be_imported_gets_a_plain_error(model, options, message):
    with pytest.raises(planner.InputError, match=message):
        planner.load(model(), torch.ones(2, 8), **options)
