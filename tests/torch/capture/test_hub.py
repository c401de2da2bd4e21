"""Against a hub of our own, on this machine."""

import http.server
import json
import threading
from functools import partial

import pytest

import planner

pytest.importorskip("torch")
pytest.importorskip("huggingface_hub")

import huggingface_hub

from planner.torch.capture import hub

BASE = {"model_type": "llama"}
FILES = {
    "maker/base/config.json": BASE,
    "maker/tuned/adapter_config.json": {"peft_type": "LORA", "base_model_name_or_path": "maker/base"},
    "maker/on-gated/adapter_config.json": {"peft_type": "LORA", "base_model_name_or_path": "maker/gated"},
    "maker/on-folder/adapter_config.json": {"peft_type": "LORA", "base_model_name_or_path": "/data/base"},
    "maker/prompts/adapter_config.json": {"peft_type": "PROMPT_TUNING"},
    "maker/pipeline/transformer/config.json": {"_class_name": "FluxTransformer2DModel"},
    "maker/other/config.json": {"layers": 3},
}
REFUSALS = {"maker/gated": (401, "GatedRepo"), "maker/absent": (401, "RepoNotFound"), "maker/barred": (403, "")}


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        name, _, file = self.path.lstrip("/").partition("/resolve/main/")
        found = FILES.get(f"{name}/{file}")
        status, code = (200, "") if found else REFUSALS.get(name, (404, "EntryNotFound"))
        body = json.dumps(found).encode()
        self.send_response(status)
        headers = {"ETag": str(abs(hash(self.path))), "X-Repo-Commit": "a" * 40, "X-Error-Code": code}
        for key, item in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, item)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def endpoint():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(autouse=True)
def our_hub(endpoint, tmp_path, monkeypatch):
    download = partial(huggingface_hub.hf_hub_download, endpoint=endpoint, token=False)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)


def test_an_adapter_leads_to_its_base_model_also_offline(monkeypatch):
    expected = (BASE, FILES["maker/tuned/adapter_config.json"])
    assert hub.resolved("maker/tuned", None) == expected
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert hub.resolved("maker/tuned", None) == expected
    with pytest.raises(planner.InputError, match="HF_HUB_OFFLINE is set"):
        hub.resolved("maker/pipeline", None)


def test_a_pipeline_leads_to_its_denoiser():
    assert hub.resolved("maker/pipeline", None).config == {"_class_name": "FluxTransformer2DModel"}


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("gated", "the model is gated"),
        ("on-gated", "this is an adapter.*maker/gated.*is gated"),
        ("absent", "no such repository"),
        ("barred", "HTTP status 403"),
        ("empty", "has no config.json"),
        ("on-folder", "a folder where the adapter was made"),
        ("prompts", '"PROMPT_TUNING", and only LoRA'),
        ("other", 'maker/other/config.json: it has no "model_type"'),
    ],
)
def test_a_failure_names_its_cause_and_only_a_gate_calls_for_a_login(name, cause):
    with pytest.raises(planner.InputError, match=cause) as raised:
        hub.resolved(f"maker/{name}", None)
    assert ("login" in str(raised.value)) == ("gated" in name)
