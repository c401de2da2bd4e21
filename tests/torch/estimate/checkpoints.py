"""Small checkpoints in the quantized formats that models are published in."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file


def _rewritten(folder, change, stated):
    weights = load_file(folder / "model.safetensors")
    changed = {new: tensor for name, weight in weights.items() for new, tensor in change(name, weight).items()}
    save_file(changed, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": stated}))


def as_fp8(folder):
    def change(name, weight):
        if "proj" not in name:
            return {name: weight}
        scales = torch.ones([length // 64 for length in weight.shape])
        return {name: weight.to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}

    _rewritten(folder, change, {"quant_method": "fp8", "weight_block_size": [64, 64], "activation_scheme": "dynamic"})


def as_mxfp4(folder):
    def change(name, weight):
        if not name.endswith("_proj") or weight.dim() != 3:
            return {name: weight}
        groups = len(weight), weight.shape[2], weight.shape[1] // 32
        blocks, scales = torch.ones(*groups, 16, dtype=torch.uint8), torch.full(groups, 120, dtype=torch.uint8)
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}

    _rewritten(folder, change, {"quant_method": "mxfp4"})


def as_compressed_tensors(folder):
    pytest.importorskip("compressed_tensors")

    def change(name, weight):
        if "proj" not in name:
            return {name: weight}
        rows, columns = weight.shape
        return {
            f"{name}_packed": torch.ones(rows, columns // 8, dtype=torch.int32),
            f"{name}_scale": torch.full((rows, columns // 128), 0.01, dtype=weight.dtype),
            f"{name}_shape": torch.tensor(weight.shape),
        }

    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 128}
    stated = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head"],
    }
    _rewritten(folder, change, stated)
