import json

import pytest

import planner
from planner.importing.options import ImportOptions

pytest.importorskip("torch")
pytest.importorskip("transformers")

from planner.torch.capture import huggingface

TINY = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64, "vocab_size": 50}
GPT2 = {"model_type": "gpt2", "n_embd": 32, "n_layer": 1, "n_head": 2, "vocab_size": 50, "n_positions": 64}


def input_shapes(config, **options):
    example = huggingface.build_example("config.json", dict(config), ImportOptions(**options))
    return {name: tuple(tensor.shape) for name, tensor in example.kwargs.items()}


def test_a_folder_with_a_configuration_gives_a_training_graph(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(GPT2 | {"torch_dtype": "bfloat16"}), encoding="utf-8-sig")
    graph = planner.load(tmp_path, seq=16)
    assert graph.dims == {"batch": 1, "seq": 16}
    assert [graph.values[name].shape for name in graph.outputs] == [()]
    assert {graph.values[name].dtype for name in graph.parameters} == {"bfloat16"}
    assert [graph.values[name].shape for name in graph.parameters].count((50, 32)) == 1
    assert [op.scope for op in graph.forward if "attention" in op.op] == ["transformer.h.0.attn"]
    assert (graph.name, graph.meta["source"]) == ("gpt2", "config.json")
    assert graph.meta["warnings"] == ["--batch is not given, so it is 1."]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"model_type": "bert"}, {"input_ids": (2, 512), "labels": (2, 512)}),
        (
            {"model_type": "bert", "architectures": ["BertForSequenceClassification"]},
            {"input_ids": (2, 512), "labels": (2,)},
        ),
        ({"model_type": "bert", "architectures": ["BertModel"]}, {"input_ids": (2, 512)}),
        ({"model_type": "vit", "image_size": 32}, {"pixel_values": (2, 3, 32, 32), "labels": (2,)}),
    ],
)
def test_inputs_and_labels_follow_the_task(config, expected):
    assert input_shapes(TINY | config, batch=2) == expected


def test_a_name_is_looked_up_on_the_hub(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(GPT2))
    files = {("org/tiny", "config.json"): tmp_path / "config.json"}
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *key: files[key])
    assert huggingface.build_example("org/tiny", None, ImportOptions(batch=2)).sizes == {"batch": 2, "seq": 64}
    with pytest.raises(planner.InputError, match="org/tony: no such file, and no configuration of that name"):
        huggingface.build_example("org/tony", None, ImportOptions(batch=2))


def test_an_unknown_model_type_gets_a_suggestion():
    with pytest.raises(planner.InputError, match='Did you mean "llama"'):
        input_shapes({"model_type": "llamma"})


def test_seq_is_refused_for_images():
    with pytest.raises(planner.InputError, match="--seq does not apply"):
        input_shapes(TINY | {"model_type": "vit"}, seq=8)


@pytest.mark.parametrize(
    ("stated", "built", "is_said"),
    [
        ("LlamaForRewardModel", "LlamaForCausalLM", True),
        ("OwnForSequenceClassification", "LlamaForSequenceClassification", True),
        ("MistralForCausalLM", "LlamaForCausalLM", True),
        ("LlamaModel", "LlamaModel", False),
    ],
)
def test_another_class_never_stands_in_unsaid(stated, built, is_said):
    config = TINY | {"model_type": "llama", "architectures": [stated]}
    example = huggingface.build_example("config.json", config, ImportOptions())
    assert type(example.model).__name__ == built
    assert any(stated in note and built in note for note in example.assumed) == is_said


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ({"hidden_act": "silo"}, '"hidden_act" is "silo", which is not known'),
        ({"torch_dtype": "float17"}, '"torch_dtype" is "float17", which is not known'),
        ({"torch_dtype": "int8"}, "cannot be trained"),
        ({"model_type": None}, '"model_type" must name a family'),
        ({"hidden_size": 33}, "no model can be built from this configuration.*not a multiple"),
    ],
)
def test_a_setting_that_makes_no_sense_is_named(setting, cause):
    with pytest.raises(planner.InputError, match=cause):
        input_shapes(TINY | {"model_type": "llama"} | setting)


def test_image_size_is_in_pixels_also_for_a_model_of_latents():
    pytest.importorskip("diffusers")
    config = {"_class_name": "DiTTransformer2DModel", "num_layers": 1, "num_attention_heads": 1}
    expected = {"hidden_states": (2, 4, 8, 8), "timestep": (2,), "class_labels": (2,)}
    assert input_shapes(config, batch=2, image_size=64) == expected
    with pytest.raises(planner.InputError, match='Did you mean "UNet2DModel"'):
        input_shapes({"_class_name": "Unet2dModl"})


def test_a_model_of_too_many_modules_is_refused_while_it_is_built(monkeypatch):
    monkeypatch.setattr(huggingface, "MOST_MODULES", 10)
    with pytest.raises(planner.InputError, match="more than the limit of 10 modules"):
        input_shapes(GPT2)
