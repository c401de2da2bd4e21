"""Each example runs as its first line says, and meets its budget with no warning."""

import os
import socket
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(folder, needs, *arguments):
    if missing := [name for name in needs.split() if find_spec(name) is None]:
        pytest.skip(f"{missing[0]} is not installed")
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else None
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=env, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    assert "BudgetWarning" not in done.stderr
    return done.stdout


def save_small_model(tmp_path):
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=4000, **sizes)).save_pretrained(
        tmp_path / "model"
    )
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "make": 1, "the": 2}, unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?", eos_token="make")
    tokenizer.save_pretrained(tmp_path / "model")


def test_lora_with_trainer(tmp_path):
    save_small_model(tmp_path)
    assert "chunks  base_model.model.lm_head" in run(tmp_path, "peft", EXAMPLES / "lora_trainer.py", "model", "8MiB")


@pytest.mark.parametrize("name", ["trl_sft.py", "trl_dpo.py"])
def test_trl(tmp_path, name):
    save_small_model(tmp_path)
    assert "Steps: " in run(tmp_path, "trl", EXAMPLES / name, "model", "1GiB")


def test_lightning(tmp_path):
    assert "Recomputed:" in run(tmp_path, "lightning", EXAMPLES / "lightning_module.py")


def test_fsdp2_under_torchrun(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ["--master-addr", "127.0.0.1", "--master-port", str(free.getsockname()[1])]
    launch = ["-m", "torch.distributed.run", "--nproc-per-node", "2", *address]
    assert "chunks  lm_head" in run(tmp_path, "torch transformers", *launch, EXAMPLES / "fsdp2.py")


def test_flax(tmp_path):
    losses = run(tmp_path, "flax optax", EXAMPLES / "flax_nnx.py").splitlines()[0].split()[1:]
    assert float(losses[-1]) < float(losses[0])
