import json
import os
import subprocess
import sys

import pytest

import planner
from planner.importing.options import ImportOptions

pytest.importorskip("torch")
pytest.importorskip("transformers")

from planner.torch.capture import huggingface
from planner.torch.capture.untrusted_config import without_code

SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
LLAMA = {"model_type": "llama", "vocab_size": 50, **SIZES}


def built(config):
    options = ImportOptions(batch=1)
    example = huggingface.build_example("config.json", config, options)
    return example.model, huggingface.caveats(example, options)


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation", "_attn_implementation_internal"])
@pytest.mark.parametrize("name", ["someone/kernel", "flash_attention_2", "paged|someone/kernel@main:run"])
def test_pytorchs_attention_stands_in_for_one_that_may_come_from_the_hub(key, name):
    model, caveats = built(LLAMA | {key: name})
    assert model.config._attn_implementation == "sdpa"
    assert name in caveats[0]


def test_a_built_in_attention_is_used_as_asked():
    assert built(LLAMA | {"attn_implementation": "eager"})[0].config._attn_implementation == "eager"


def test_nested_configurations_name_no_code_either():
    part = {"experts_implementation": "sonicmoe", "auto_map": {"AutoModel": "someone/net--net.Net"}, "width": 3}
    config = {"attn_implementation": {"": "eager", "text_config": "someone/kernel"}, "parts": [part]}
    assert without_code(config, []) == {
        "attn_implementation": {"": "eager", "text_config": None},
        "parts": [{"experts_implementation": None, "width": 3}],
    }


def test_only_a_model_class_is_taken_from_the_architectures():
    assert type(built(LLAMA | {"architectures": ["pipeline"]})[0]).__name__ == "LlamaForCausalLM"


def test_a_backbone_on_the_hub_is_not_fetched(monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr("socket.getaddrinfo", lambda *_, **__: pytest.fail("went to the network"))
    with pytest.raises(planner.InputError, match="nothing that it names is downloaded"):
        built({"model_type": "upernet", "backbone": "someone/backbone"})
    assert constants.HF_HUB_OFFLINE is False


def test_the_package_that_runs_kernels_from_the_hub_is_never_imported(tmp_path):
    (tmp_path / "kernels.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w')")
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"attn_implementation": "someone/kernel"}))
    command = [sys.executable, "-m", "cli.main", "estimate", tmp_path, "--seq", "8", "--html", "/dev/stdout"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert not (tmp_path / "imported").exists()
    page = done.stdout.partition("</html>")[0]
    assert 'id="data"' in page
    assert tmp_path.name not in page
