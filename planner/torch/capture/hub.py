"""Finds the configuration that a name on the Hugging Face hub stands for, and an adapter's base model."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

from ...formats.text import read_json
from ...importing.configurations import check_sizes, library_of
from ...importing.locating import CONFIGURATION_FILES, file_of, is_configuration
from ...importing.user_code import cause_of
from ...support.documents import Document
from ...support.errors import InputError, at, quote


class Resolved(NamedTuple):
    config: Document  # of the model to build
    adapter: Document | None = None


def resolved(source: str, config: Document | None) -> Resolved:
    """`config` is the content of a file, or None for a name on the hub."""
    is_local = config is not None
    config = _downloaded(source) if config is None else config
    found = Resolved(_base_of(config, source, is_local), config) if library_of(config) == "peft" else Resolved(config)
    check_sizes(found.config, source)
    return found


def _base_of(adapter: Document, source: str, may_be_local: bool) -> Document:
    if (kind := adapter["peft_type"]) != "LORA":
        raise InputError(f"{source}: this adapter is of the kind {quote(kind)}, and only LoRA is modelled")
    name = adapter.get("base_model_name_or_path")
    if not (isinstance(name, str) and name):
        raise InputError(f"{source}: this adapter names no base model. Give that model, with --lora RANK.")
    with at(f"{source}: this is an adapter, and its base model cannot be read"):
        if may_be_local and os.path.isdir(name):
            base = _read(file_of(name), name)
        elif name.startswith((".", "/", "~")) or name.count("/") > 1 or "\\" in name:
            raise InputError(
                f"{quote(name)} is a folder where the adapter was made. Give that model, with --lora RANK."
            )
        else:
            base = _downloaded(name)
        if library_of(base) == "peft":
            raise InputError(f"{name} is an adapter too. Give the model under both, with --lora RANK.")
    return base


def _downloaded(name: str) -> Document:
    import huggingface_hub
    from huggingface_hub import errors

    for file in CONFIGURATION_FILES:
        try:
            path = huggingface_hub.hf_hub_download(name, file)
        except Exception as error:  # the hub's client raises its own errors and those of its HTTP library
            if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError):
                continue
            if (path := _cached(name)) is None:
                raise InputError(
                    f"{name}: no such file, and no configuration of that name came from the Hugging Face hub: "
                    f"{_why_not_fetched(error)} A local config.json works too."
                ) from None
        return _read(path, f"{name}/{file}")
    raise InputError(
        f"{name}: this repository has no config.json, adapter_config.json or diffusion model. "
        "If it holds converted weights, such as GGUF files, name the model that they were made from."
    )


def _cached(name: str) -> str | None:
    """With no hub to ask, it is not known that a repository lacks the first of the files."""
    import huggingface_hub

    try:
        paths = [huggingface_hub.try_to_load_from_cache(name, file) for file in CONFIGURATION_FILES]
    except ValueError:  # not a repository's name
        return None
    return next((path for path in paths if isinstance(path, str)), None)


def _why_not_fetched(error: Any) -> str:
    from huggingface_hub import constants, errors

    if isinstance(error, errors.GatedRepoError):
        return "the model is gated. Ask for access on its page, and then run `hf auth login`."
    if isinstance(error, errors.RepositoryNotFoundError):
        return "it has no such repository, or none that you may see. Check the spelling."
    if constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE is set, and the model is not in the cache."
    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error
    if status := getattr(getattr(cause, "response", None), "status_code", None):
        return f"it answered with HTTP status {status}."
    what = "it could not be reached" if isinstance(error, errors.LocalEntryNotFoundError) else "the request failed"
    return f"{what} ({cause_of(cause)})."


def _read(path: str, shown: str) -> Document:
    try:
        content = read_json(path, may_hold_infinity=is_configuration)
    except InputError as error:
        raise InputError(str(error).replace(os.fspath(path), shown)) from None
    if not is_configuration(content):
        raise InputError(
            f'{shown}: it has no "model_type", so it is not for transformers, nor for diffusers, timm or peft. '
            "Build the model in a script, and give that as train.py:build."
        )
    return dict(content)
