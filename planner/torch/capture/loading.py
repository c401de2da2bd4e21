"""A source's model with real weights, for commands that run it. Call this in the child process."""

from __future__ import annotations

import os

from ...importing.locating import is_configuration, is_script, locate, read_source_json
from ...importing.options import ImportOptions
from ...importing.user_code import Script
from ...support.errors import InputError, require
from .example import Example
from .setups import set_up
from .unallocated import cpu_for_absent_gpu


def load_example(source: str, options: ImportOptions) -> Example:
    """From `train.py:build`, a config.json or a Hugging Face name."""
    if options.quantize or options.shard:
        raise InputError(f"{source}: --quantize and --shard are only modelled, so this command cannot run them")
    example = _built(source, options)
    return set_up(example, options).example if options.lora or options.master_weights or example.adapter else example


def _built(source: str, options: ImportOptions) -> Example:
    located = locate(source, options)
    if is_script(located):
        with cpu_for_absent_gpu():
            result, sizes = Script(located).call(options.sizes)
        return Example.from_result(result, source).adjusted(options, sizes)
    config = read_source_json(located) if os.path.isfile(located) else None
    if config is not None and not is_configuration(config):
        raise InputError(f"{source}: this needs a PyTorch model: train.py:build, a config.json or a Hugging Face name")
    require("transformers", "huggingface")
    from .huggingface import build_example

    return build_example(located, config, options)
