from types import SimpleNamespace

import pytest

import planner
from planner.importing.options import ImportOptions
from planner.importing.quantization import configured_quantization
from planner.passes.optimizer_memory import optimizer_notes

torch = pytest.importorskip("torch")
nn = torch.nn

WIDTH, LAYERS = 64, 4
WEIGHTS = LAYERS * WIDTH * WIDTH


def stack(dtype=torch.bfloat16):
    layers = (nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.Tanh()) for _ in range(LAYERS))
    return nn.Sequential(*layers).to(dtype), torch.ones(2, WIDTH, dtype=dtype)


def role_bytes(graph):
    sizes = planner.plan(graph).simulations.problem.sizes
    return [sum(sizes[name] for name in names) for names in (graph.parameters, graph.gradients)]


@pytest.mark.parametrize(("scheme", "packed"), [("nf4", WEIGHTS // 2), ("int8", WEIGHTS)])
def test_quantized_weights_and_adapters_leave_the_users_model_alone(scheme, packed):
    pytest.importorskip("peft")
    model, x = stack()
    graph = planner.load(model, x, lora=2, quantize=scheme, static=True)
    adapters = LAYERS * 2 * 2 * WIDTH * 4
    assert role_bytes(graph) == [packed + WEIGHTS // 64 * 4 + adapters, adapters]
    assert [(weight.dtype, weight.requires_grad) for weight in model.parameters()] == [(x.dtype, True)] * LAYERS


def test_master_weights_end_the_assumption_of_16_bit_state():
    graphs = [planner.load(*stack(), master_weights=master, static=True) for master in (False, True)]
    assert [role_bytes(graph) for graph in graphs] == [[2 * WEIGHTS] * 2, [4 * WEIGHTS] * 2]
    problems = [planner.plan(graph, optimizer="adam").simulations.problem for graph in graphs]
    assert [len(optimizer_notes(problem.graph)) for problem in problems] == [1, 0]


def test_sharded_graph_saves_no_gathered_weight():
    graph = planner.load(*stack(), shard=4, master_weights=True, static=True)
    assert role_bytes(graph) == [WEIGHTS, WEIGHTS]
    assert planner.plan(graph).baseline.saved_bytes < 2 * WIDTH * WIDTH
    assert sum(op.op == "reduce_scatter" for op in graph.backward) > 1


@pytest.mark.parametrize(("cpu_attention", "dtype"), [(False, "float32"), (True, "bfloat16")])
def test_autocast_follows_cudas_rules_unless_the_plan_is_for_a_cpu(cpu_attention, dtype):
    model = nn.Sequential(nn.Linear(8, 8), nn.Softmax(-1))
    graph = planner.load(model, torch.ones(2, 8), autocast="bf16", static=True, cpu_attention=cpu_attention)
    assert graph.values[graph.outputs[0]].dtype == dtype


@pytest.mark.parametrize(
    ("config", "sizes"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_use_double_quant": True}, (32768, 1040)),
        ({"load_in_8bit": True}, (65536, 1024)),
        ({"quant_method": "gptq", "bits": 4, "group_size": 128}, (32768, 1280)),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, (65536, 16)),
    ],
)
def test_configured_quantization(config, sizes):
    assert configured_quantization(config).sizes(256, 256) == sizes


def test_type_and_quantization_come_from_the_configuration():
    pytest.importorskip("transformers")
    from planner.torch.estimate.models import pretrained_models

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = {
        "model_type": "llava",
        "architectures": ["LlavaForConditionalGeneration"],
        "text_config": sizes | {"dtype": "bfloat16"},
        "vision_config": sizes,
        "quantization_config": {"quant_method": "awq", "bits": 4, "modules_to_not_convert": ["vision_tower"]},
    }
    model = pretrained_models("config.json", config, "llava").setup(ImportOptions()).example.model
    packed = [path for path, weight in model.named_parameters() if weight.dtype is torch.uint8]
    assert model.lm_head.weight.dtype is torch.bfloat16
    assert packed and not any("vision_tower" in path for path in packed)


def test_unknown_quantization_is_a_warning():
    model, x = stack()
    model.config = SimpleNamespace(quantization_config={"quant_method": "aqlm"})
    assert '"aqlm" count at their full size' in planner.load(model, x, static=True).meta["warnings"][0]


class Plain(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias


class Activated(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


class Router(nn.Linear):
    def forward(self, x):
        return super().forward(x).max(-1)


def test_a_subclass_is_adapted_if_it_maps_rows_and_quantized_if_it_does_no_more():
    pytest.importorskip("peft")
    from planner.torch.capture.example import Example
    from planner.torch.capture.setups import set_up

    def model():
        return nn.ModuleDict({kind.__name__.lower(): kind(WIDTH, WIDTH) for kind in (Plain, Activated, Router)})

    setup = set_up(Example(model()), ImportOptions(lora=1, quantize="nf4"))
    packed = [path for path, weight in setup.example.model.named_parameters() if weight.dtype is torch.uint8]
    assert (setup.lora_targets, packed) == (["plain", "activated"], ["plain.base_layer.weight"])
    with pytest.raises(planner.InputError, match='"router" is a Router'):
        set_up(Example(model()), ImportOptions(lora=1, lora_targets=["router"]))


@pytest.mark.parametrize(("device", "weight_bytes"), [("a100", 2), ("h100", 1)])
def test_fp8_stays_packed_only_on_a_card_that_computes_in_it(device, weight_bytes):
    pytest.importorskip("peft")
    model, x = stack()
    model.config = SimpleNamespace(quantization_config={"quant_method": "fp8", "weight_block_size": [64, 64]})
    held = planner.estimate(model, x, lora=1, device=device).eager.parts["weights"] - LAYERS * 2 * WIDTH * 4
    assert held == pytest.approx(weight_bytes * WEIGHTS, rel=0.01)
