"""What a user can say about a model that is to be imported."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

from ..ir.dtypes import canonical_dtype
from ..support.errors import InputError, quote, suggest
from .quantization import SCHEMES

SETUPS = ("lora", "lora_targets", "quantize", "master_weights", "shard")

_FLOATS = ("float32", "bfloat16", "float16", "float64")


@dataclass(frozen=True)
class ImportOptions:
    """docs/importing.md describes each. They pass to the child process as JSON."""

    batch: int | None = None
    seq: int | None = None
    dtype: str | None = None
    autocast: str | None = None
    axes: Sequence[str] = ()
    static: bool = False
    cpu_attention: bool = False
    lora: int | None = None
    lora_targets: Sequence[str] = ()
    quantize: str | None = None
    master_weights: bool = False
    shard: int | None = None
    images: int | None = None
    image_size: int | None = None

    def __post_init__(self) -> None:
        if self.lora_targets and not self.lora:
            raise InputError("--lora-targets needs --lora RANK")
        if self.quantize and not self.lora:
            raise InputError("--quantize needs --lora RANK: quantized weights are frozen, so only adapters can train")

    @staticmethod
    def of(given: dict[str, Any]) -> ImportOptions:
        known = [field.name for field in fields(ImportOptions)]
        if unknown := [name for name in given if name not in known]:
            raise InputError(f"unknown import option {quote(unknown[0])}.{suggest(unknown[0], known)}")
        stated = {name: item for name, item in given.items() if item is not None}
        return ImportOptions(**{name: _CHECKS.get(name, _flag)(name, item) for name, item in stated.items()})

    @property
    def sizes(self) -> dict[str, int]:
        return {name: size for name, size in (("batch", self.batch), ("seq", self.seq)) if size is not None}

    def refuse_all_but(self, allowed: Sequence[str], source: str, what: str, hint: str = "") -> None:
        """An option that would change nothing is an error, so that nobody plans for the wrong size."""
        for field in fields(self):
            if getattr(self, field.name) and field.name not in allowed:
                flag = "--axis" if field.name == "axes" else f"--{field.name.replace('_', '-')}"
                raise InputError(f"{source}: {flag} does not apply to {what}.{hint}")


def _at_most(most: int, least: int = 1) -> Callable[[str, Any], Any]:
    def check(name: str, size: Any) -> Any:
        if type(size) is not int or not least <= size <= most:
            raise InputError(f"{name} must be a whole number from {least} to {most:,}, not {quote(size)}")
        return size

    return check


def _float_type(name: str, dtype: Any) -> Any:
    allowed = _FLOATS[1:3] if name == "autocast" else _FLOATS
    if (found := canonical_dtype(str(dtype))) not in allowed:
        raise InputError(f"{name} must be one of {', '.join(allowed)}, not {quote(found)}")
    return found


def _axes(_name: str, axes: Any) -> Any:
    return (axes,) if isinstance(axes, str) else tuple(map(str, axes))


def _flag(_name: str, flag: Any) -> Any:
    return bool(flag)


def _names(_name: str, names: Any) -> Any:
    listed = ",".join([names] if isinstance(names, str) else map(str, names))
    return tuple(listed.replace(",", " ").split())


def _scheme(name: str, scheme: Any) -> Any:
    if (found := str(scheme).lower()) not in SCHEMES:
        raise InputError(f"{name} must be {' or '.join(SCHEMES)}, not {quote(scheme)}")
    return found


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys(("batch", "seq", "lora", "shard"), _at_most(2**31 - 1)),
    "images": _at_most(1024, least=0),
    "image_size": _at_most(16_384),
    **dict.fromkeys(("dtype", "autocast"), _float_type),
    "axes": _axes,
    "lora_targets": _names,
    "quantize": _scheme,
}
