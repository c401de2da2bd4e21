"""One self-contained HTML page. Users' text travels only as JSON, and the script puts it in text nodes."""

from __future__ import annotations

import base64
import hashlib
import html
import json
from importlib import resources
from string import Template
from typing import Any, Literal

from ...support.documents import Document
from ...support.names import printable

_UNSAFE_IN_A_SCRIPT = str.maketrans({"<": "\\u003c", ">": "\\u003e", "&": "\\u0026"})


def document(kind: Literal["plan", "step"], name: str, data: Document) -> str:
    """`kind` names the sections and the script that follow the summary."""
    script = "\n".join(map(_read, ("common.js", f"{kind}.js", "timelines.js")))
    return Template(_read("page.html")).substitute(
        title=html.escape(printable(name)),
        style=_read("page.css"),
        sections=Template(_read(f"{kind}.html")).substitute(timelines=_read("timelines.html")),
        data=json.dumps(_visible(data), separators=(",", ":")).translate(_UNSAFE_IN_A_SCRIPT),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _read(name: str) -> str:
    return (resources.files(__package__) / name).read_text(encoding="utf-8")


def _visible(item: Any) -> Any:
    """With control and direction characters spelled out in every string."""
    if isinstance(item, str):
        return printable(item)
    if isinstance(item, dict):
        return {printable(key): _visible(child) for key, child in item.items()}
    return [_visible(child) for child in item] if isinstance(item, list | tuple) else item
