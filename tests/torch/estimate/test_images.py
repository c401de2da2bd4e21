import pytest

import planner

pytest.importorskip("torch")
pytest.importorskip("transformers")

from planner.analysis.estimate import Question
from planner.importing.options import ImportOptions
from planner.torch.estimate.cuda import as_on_cuda
from planner.torch.estimate.models import pretrained_models
from planner.torch.estimate.recorder import Recorder
from planner.torch.estimate.step import WeightlessStep

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = SIZES | {"num_key_value_heads": 2, "vocab_size": 100, "pad_token_id": 0, "head_dim": 16}
VISION = SIZES | {"image_size": 32, "patch_size": 8}


def family(kind, text=(), vision=(), **more):
    parts = {"text_config": TEXT | dict(text), "vision_config": VISION | dict(vision)}
    return {"model_type": kind, "image_token_id": 99, **parts, **more}


LLAVA = family("llava")
FAMILIES = {
    "llava": (LLAVA, 16),
    "llava_next": (family("llava_next", image_grid_pinpoints=[[64, 64]]), 16 + 8 * 9),
    "idefics3": (family("idefics3", scale_factor=2), 4),
    "mistral3": (family("mistral3", vision={"head_dim": 16}), 4),
    "mllama": (
        family(
            "mllama",
            {"num_hidden_layers": 2, "cross_attention_layers": [1]},
            {"num_global_layers": 1, "intermediate_layers_indices": [0], "vision_output_dim": 64},
        ),
        0,
    ),
}


def step_of(models, **options):
    question = Question()
    return WeightlessStep(models.setup(ImportOptions(**options)), question, 1, Recorder(question.rates))


@pytest.fixture(autouse=True)
def on_a_card():
    with as_on_cuda(8.0, set()):
        yield


@pytest.mark.parametrize("kind", FAMILIES)
def test_each_layout_trains_the_image_encoder(kind):
    config, tokens = FAMILIES[kind]
    step = step_of(pretrained_models("config.json", config, kind), batch=2, seq=200, images=2)
    step.record_first()
    assert any("vision" in path and weight.requires_grad for path, weight in step.model.named_parameters())
    with step.recorder:
        assert (step.example.kwargs["input_ids"] == 99).sum(1).tolist() == [2 * tokens] * 2


def test_another_size_has_as_many_images_in_each_example():
    models = pretrained_models("config.json", LLAVA, "llava")
    step_of(models, batch=1, seq=20)
    step = step_of(models, batch=3, seq=50)
    step.record()
    assert (step.example.sizes, len(step.example.kwargs["pixel_values"])) == ({"batch": 3, "seq": 50}, 3)


def test_a_sequence_too_short_for_the_image_is_text_alone_and_says_so():
    setup = step_of(pretrained_models("config.json", LLAVA, "llava"), seq=8).setup
    assert "pixel_values" not in setup.example.kwargs
    assert any(note.startswith("No image is counted: an image takes 16 tokens") for note in setup.notes)
    with pytest.raises(planner.InputError, match="--seq must be at least 19"):
        step_of(pretrained_models("config.json", LLAVA, "llava"), seq=8, images=1)


def test_no_images_are_text_alone_and_a_text_model_takes_none():
    assert "pixel_values" not in step_of(pretrained_models("c", LLAVA, "llava"), images=0).example.kwargs
    for options in ({"images": 1}, {"image_size": 64}):
        with pytest.raises(planner.InputError, match="--image"):
            step_of(pretrained_models("c", TEXT | {"model_type": "llama"}, "llama"), **options)


def test_a_model_that_needs_other_inputs_is_told_which_it_got():
    config = TEXT | {"model_type": "xmod", "architectures": ["XmodForMaskedLM"]}
    with pytest.raises(planner.InputError, match=r"XmodForMaskedLM does not run on .*\(input_ids, labels\).*language"):
        step_of(pretrained_models("config.json", config, "xmod"), seq=8).record()
