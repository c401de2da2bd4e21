"""The estimate of a saved configuration, beside training on the CPU as people load and run that model.

Run it with `-s` to see the figures.
"""

import gc
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate

import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers")
pytest.importorskip("peft")

import peft
import torch
import transformers

import planner
from planner.analysis.estimate import Question
from planner.importing.options import ImportOptions
from planner.torch import compat
from planner.torch.estimate.cuda import as_on_cuda
from planner.torch.estimate.models import pretrained_models
from planner.torch.estimate.recorder import Recorder
from planner.torch.estimate.step import WeightlessStep
from tests.torch.estimate import checkpoints

PARTS = ("peak", "weights", "state")
BATCH, SEQ, IMAGE_TOKEN = 4, 64, 999
SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 1000, "num_key_value_heads": 2, "head_dim": 64, "use_cache": False, "pad_token_id": 0}
VISION = SIZES | {"image_size": 64, "patch_size": 8}
T5 = {"d_model": 128, "d_ff": 512, "num_layers": 2, "num_heads": 2, "vocab_size": 1000, "dropout_rate": 0.0}
T5 |= {"decoder_start_token_id": 0, "use_cache": False}
EXPERTS = TEXT | {"num_local_experts": 4, "num_experts_per_tok": 1}


def text(image_tokens=0):
    ids = torch.ones(BATCH, SEQ, dtype=torch.long)
    ids[:, 1 : 1 + image_tokens] = IMAGE_TOKEN
    return {"input_ids": ids, "labels": ids}


def images():
    return {"pixel_values": torch.randn(BATCH, 3, 64, 64)}


def qwens_inputs():
    inputs = text(16) | {"pixel_values": torch.randn(BATCH * 64, 3 * 2 * 8 * 8)}
    types = (inputs["input_ids"] == IMAGE_TOKEN).long()
    return inputs | {"image_grid_thw": torch.tensor([[1, 8, 8]] * BATCH), "mm_token_type_ids": types}


@dataclass
class Case:
    class_name: str
    config: dict
    options: dict = field(default_factory=dict)
    optimizer: str = "adamw_torch_fused"
    inputs: Callable = text
    packing: Callable | None = None
    loading: Callable = dict


def qlora(scheme):
    return {"dtype": "bfloat16", "lora": 8, "quantize": scheme}


LORA = {"dtype": "bfloat16", "lora": 8}
CASES = {
    "8-bit AdamW": Case("LlamaForCausalLM", TEXT, optimizer="adamw_bnb_8bit"),
    "paged Lion": Case("LlamaForCausalLM", TEXT, {"dtype": "bfloat16"}, "paged_lion_32bit"),
    "Adafactor": Case("LlamaForCausalLM", TEXT, {"dtype": "bfloat16"}, "adafactor"),
    "QLoRA": Case("LlamaForCausalLM", TEXT, qlora("nf4"), "paged_adamw_8bit"),
    "int8 LoRA": Case("LlamaForCausalLM", TEXT, qlora("int8")),
    "T5 in float16": Case("T5ForConditionalGeneration", T5, {"dtype": "float16", "lora": 8}),
    "T5 QLoRA": Case("T5ForConditionalGeneration", T5, qlora("nf4")),
    "FP8": Case("Qwen3ForCausalLM", TEXT, LORA, packing=checkpoints.as_fp8),
    "MXFP4": Case(
        "GptOssForCausalLM",
        EXPERTS,
        LORA,
        packing=checkpoints.as_mxfp4,
        loading=lambda: {"quantization_config": transformers.Mxfp4Config(dequantize=True)},
    ),
    "compressed-tensors": Case("LlamaForCausalLM", TEXT, LORA, packing=checkpoints.as_compressed_tensors),
    "Falcon LoRA": Case("FalconForCausalLM", SIZES | {"vocab_size": 1000, "use_cache": False}, {"lora": 8}),
    "Llama 4 LoRA": Case("Llama4ForCausalLM", EXPERTS | {"intermediate_size_mlp": 256}, {"lora": 8}),
    "LLaVA": Case(
        "LlavaForConditionalGeneration",
        {"text_config": TEXT, "vision_config": VISION | {"patch_size": 16}, "image_token_index": IMAGE_TOKEN},
        inputs=lambda: text(16) | images(),
    ),
    "Gemma 3": Case(
        "Gemma3ForConditionalGeneration",
        {"text_config": TEXT, "vision_config": VISION, "image_token_index": IMAGE_TOKEN, "mm_tokens_per_image": 16},
        {"lora": 8},
        inputs=lambda: text(16) | images() | {"token_type_ids": (text(16)["input_ids"] == IMAGE_TOKEN).long()},
    ),
    "Qwen2.5-VL": Case(
        "Qwen2_5_VLForConditionalGeneration",
        {
            "text_config": TEXT | {"rope_parameters": {"rope_type": "default", "mrope_section": [8, 12, 12]}},
            "vision_config": {"depth": 2, "hidden_size": 128, "intermediate_size": 256, "num_heads": 2}
            | {"out_hidden_size": 128, "patch_size": 8, "window_size": 32, "fullatt_block_indexes": [1]},
            "image_token_id": IMAGE_TOKEN,
        },
        {"image_size": 64},
        inputs=qwens_inputs,
    ),
    "CLIP": Case(
        "CLIPModel",
        {"text_config": SIZES | {"vocab_size": 1000}, "vision_config": VISION},
        inputs=lambda: {"input_ids": text()["input_ids"], "return_loss": True} | images(),
    ),
}


@pytest.fixture(autouse=True)
def no_kernels_from_the_hub(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def estimated(path, optimizer, **options):
    """The eager step's peak, and its weights and optimizer's state."""
    question = Question(device="100GFLOPS,10GB/s", budget="1TiB", optimizer=optimizer)
    with as_on_cuda(8.0, set()):
        models = pretrained_models(str(path), json.loads(path.read_text()), "model")
        step = WeightlessStep(models.setup(ImportOptions(**options)), question, 1, Recorder(question.rates))
        trace = step.record_first().trace
    return trace.peak_bytes(), trace.peak_by_role()["weights"], sum(step.state_sizes())


def held_bytes(tensors):
    return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())


def weights_of(model):
    """With the scales that bitsandbytes keeps beside them."""
    owners = [*model.parameters(), *(getattr(module, "state", None) for module in model.modules())]
    scales = [getattr(getattr(owner, "quant_state", None), "absmax", getattr(owner, "SCB", None)) for owner in owners]
    return [*model.parameters(), *model.buffers(), *(scale for scale in scales if scale is not None)]


def trained(model, loss, optimizer_name, inputs, folder):
    """As `estimated`, from two steps with the optimizer that Trainer makes."""
    arguments = transformers.TrainingArguments(folder, optim=optimizer_name, use_cpu=True, report_to=[])
    optimizer = transformers.Trainer(model.train(), arguments).create_optimizer()
    gc.collect()
    with compat.cpu_allocations() as changes:
        for _ in range(2):
            loss().backward()
            optimizer.step()
            model.zero_grad()
        state = (item for state in optimizer.state.values() for name, item in state.items() if "qmap" not in name)
        state_bytes = held_bytes(item for item in state if torch.is_tensor(item) and item.dim())
        optimizer.state.clear()
    resident_bytes = held_bytes([*weights_of(model), *filter(torch.is_tensor, inputs.values())])
    return resident_bytes + max(accumulate(changes)), held_bytes(weights_of(model)), state_bytes


def assert_agree(name, modelled, real):
    errors = (f"{part} {ours / (own or 1) - 1:+.1%}" for part, ours, own in zip(PARTS, modelled, real, strict=True))
    print(f"\n{name}: real peak {real[0] / 2**20:.1f} MiB;", ", ".join(errors))
    assert modelled[0] == pytest.approx(real[0], rel=0.02)
    assert modelled[1:] == pytest.approx(real[1:], rel=0.01)


def saved(case, folder):
    model_class = getattr(transformers, case.class_name)
    model = model_class(model_class.config_class(**case.config))
    model.to(getattr(torch, case.options.get("dtype", "float32"))).save_pretrained(folder)
    if case.packing:
        case.packing(folder)
    return model_class


@pytest.mark.parametrize("name", CASES)
def test_transformers(name, tmp_path):
    case, loading = CASES[name], {}
    if "bit" in case.optimizer or "quantize" in case.options:
        pytest.importorskip("bitsandbytes")
    model_class = saved(case, tmp_path)
    modelled = estimated(tmp_path / "config.json", case.optimizer, batch=BATCH, seq=SEQ, **case.options)
    if scheme := case.options.get("quantize"):
        nf4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.bfloat16}
        settings = nf4 if scheme == "nf4" else {"load_in_8bit": True}
        loading = {"quantization_config": transformers.BitsAndBytesConfig(**settings)}
    model = model_class.from_pretrained(tmp_path, **loading, **case.loading())
    inputs = case.inputs()
    with torch.no_grad():
        model.train()(**inputs)  # compressed-tensors unpacks its weights now, and int8 layers take their scales
    if rank := case.options.get("lora"):
        targets = r".*_proj" if "Llama4" in case.class_name else "all-linear"  # peft cannot adapt its router
        model = peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules=targets))
    real = trained(model, lambda: model(**inputs).loss, case.optimizer, inputs, tmp_path)
    assert_agree(name, modelled, real)


@pytest.mark.parametrize("settings", [{"load_in_4bit": True}, {"load_in_8bit": True}])
def test_live_model_that_was_loaded_quantized(settings, tmp_path):
    pytest.importorskip("bitsandbytes")
    model_class = saved(Case("LlamaForCausalLM", TEXT, {"dtype": "bfloat16"}), tmp_path)
    model = model_class.from_pretrained(tmp_path, quantization_config=transformers.BitsAndBytesConfig(**settings))
    inputs, question = text(), {"device": "100GFLOPS,10GB/s", "budget": "1TiB", "optimizer": "adamw_torch_fused"}
    before = planner.estimate(model.train(), inputs, lora=8, **question).eager
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
    after = planner.estimate(model, inputs, **question).eager
    peak_bytes, *_ = trained(model, lambda: model(**inputs).loss, "adamw_torch_fused", inputs, tmp_path)
    assert [before.allocated_bytes, after.allocated_bytes] == pytest.approx([peak_bytes] * 2, rel=0.02)


def test_adapter(tmp_path):
    base = saved(Case("LlamaForCausalLM", TEXT), tmp_path / "base").from_pretrained
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"], modules_to_save=["lm_head"], use_dora=True)
    peft.get_peft_model(base(tmp_path / "base"), config).save_pretrained(tmp_path / "adapter")
    modelled = estimated(tmp_path / "adapter/adapter_config.json", "adamw_torch_fused", batch=BATCH, seq=SEQ)
    model, inputs = (
        peft.PeftModel.from_pretrained(base(tmp_path / "base"), tmp_path / "adapter", is_trainable=True),
        text(),
    )
    assert_agree(
        "adapter", modelled, trained(model, lambda: model(**inputs).loss, "adamw_torch_fused", inputs, tmp_path)
    )


def test_diffusers(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"] * 2, "up_block_types": ["CrossAttnUpBlock2D"] * 2}
    sizes = {"block_out_channels": [32, 64], "layers_per_block": 1, "cross_attention_dim": 32, "attention_head_dim": 2}
    model = diffusers.UNet2DConditionModel(sample_size=16, **blocks, **sizes)
    model.save_config(tmp_path)
    modelled = estimated(tmp_path / "config.json", "adamw_torch_fused", batch=BATCH)
    inputs = {
        "sample": torch.randn(BATCH, 4, 16, 16),
        "timestep": torch.ones(BATCH, dtype=torch.long),
        "encoder_hidden_states": torch.randn(BATCH, 77, 32),
    }

    def loss():
        return torch.nn.functional.mse_loss(model(**inputs).sample, inputs["sample"])

    assert_agree("U-Net", modelled, trained(model, loss, "adamw_torch_fused", inputs, tmp_path))


def test_timm(tmp_path):
    timm = pytest.importorskip("timm")
    config = {"architecture": "resnet10t", "num_classes": 10, "pretrained_cfg": {"input_size": [3, 64, 64]}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    modelled = estimated(tmp_path / "config.json", "adamw_torch_fused", batch=BATCH)
    model, inputs = timm.create_model("resnet10t", num_classes=10), images()

    def loss():
        return torch.nn.functional.cross_entropy(model(inputs["pixel_values"]), torch.ones(BATCH, dtype=torch.long))

    assert_agree("timm", modelled, trained(model, loss, "adamw_torch_fused", inputs, tmp_path))
