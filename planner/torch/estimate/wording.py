"""What an estimate assumed, and the lines that make a real run match it."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from ...support.units import format_bytes, host_bytes
from .columns import Columns

_HALVES = (torch.bfloat16, torch.float16)
_PEFT_PREFIX = "base_model.model."
_LOADING = {
    "nf4": 'load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype={}',
    "int8": "load_in_8bit=True",
}


def setup(columns: Columns) -> str:
    """The model's class, and what was asked of it besides its sizes and its optimizer."""
    options, question, step = columns.options, columns.question, columns.step
    autocast = str(step.example.autocast).removeprefix("torch.")
    parts = {
        type(step.model).__name__: True,
        f"in {options.dtype}": options.dtype,
        f"LoRA of rank {options.lora}": options.lora,
        f"{options.quantize} weights": options.quantize,
        "float32 master weights": options.master_weights,
        f"autocast to {autocast}": step.example.autocast,
        "TF32": question.tf32,
        f"sharded over {step.cards} cards": step.cards > 1,
        "accumulated gradients": question.accumulate,
        "no splitting": not question.split,
        f"offloading up to {format_bytes(host_bytes(question.offload))}": host_bytes(question.offload),
        "expandable segments": question.expandable_segments,
    }
    return ", ".join(part for part, applies in parts.items() if applies)


def assumptions(columns: Columns, unfused: set[str], has_fused_loss: bool) -> Iterator[str]:
    step, question, device = columns.step, columns.question, columns.question.rates
    types = {weight.dtype for weight in step.weights if weight.is_floating_point()}
    names = " and ".join(sorted(str(dtype).removeprefix("torch.") for dtype in types))
    trained = sum(weight.numel() for weight in step.trained)
    yield f"Weights are {names}. {trained:,} are trained, in eager PyTorch with no compiler."
    yield from step.setup.notes
    yield from _about_optimizer(columns)
    if question.accumulate:
        yield "Gradients are held between micro-batches. The time is that of one micro-batch."
    if step.has_loss:
        yield "The step keeps only the loss of the model's outputs."
    else:
        yield "The model returns no loss, so each output gets a gradient, and the loss's own memory is not counted."
    if has_fused_loss:
        layers = " checkpoints every layer too, and" * bool(step.layers)
        yield f"The column with a fused loss{layers} makes the logits a chunk at a time, as Liger-Kernel does."
    if not step.model.training:
        yield "The model is in eval mode, so dropout is off."
    if any("expert" in name.lower() for name, _ in step.model.named_parameters()):
        yield "Experts get an even share of the tokens."
    yield from (f"Attention stores its scores, as {reason}." for reason in sorted(unfused))
    if step.cards > 1:
        yield f"FSDP2 shards each layer over {step.cards} cards, joined by their own links."
        yield "The batch and all figures are for one card."
    if host_bytes(question.offload):
        rate = f"{device.host_link_bytes_per_s / 1e9:.0f} GB/s"
        yield f"Copies to and from the host run at {rate} beside the kernels. Offloading is untested on a real card."
        yield "The plan's largest batch is at least the one shown, which is worked out without offloading."
    if card := device.card:
        if (
            torch.float32 in types
            and not (step.example.autocast or types.intersection(_HALVES))
            and card.capability >= 8
        ):
            yield "TF32 is on." if device.tf32 else "TF32 is off, as PyTorch leaves it. --tf32 turns it on."
        if card.capability < 8 and torch.bfloat16 in {*types, step.example.autocast}:
            yield "This card has no bfloat16, and computes it at the float32 rate. Use float16."
        outside = format_bytes(question.outside_bytes(step.cards))
        yield f"The card runs nothing else, and {outside} of it goes to CUDA's context{' and NCCL' * (step.cards > 1)}."


def _about_optimizer(columns: Columns) -> Iterator[str]:
    step = columns.step
    if step.optimizer is None:
        yield "No optimizer is counted. Name one with --optimizer."
        return
    yield f"The optimizer is {step.optimizer.description}."
    is_narrow = any(weight.dtype in _HALVES and id(weight) not in step.setup.masters for weight in step.trained)
    if is_narrow and step.optimizer.has_state_in_parameter_type:
        yield "Its state is in 16 bits, as the weights are. --master-weights makes both float32."


def code(columns: Columns, given_bytes: int | None) -> Iterator[str]:
    """`given_bytes` is the budget for `apply`, if it must be less than the one that was asked for."""
    step, question, options = columns.step, columns.question, columns.options
    half = next((weight.dtype for weight in step.weights if weight.dtype in _HALVES), torch.float32)
    if question.expandable_segments:
        yield "# Start the program with PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True in its environment."
    if question.rates.tf32:
        yield 'torch.set_float32_matmul_precision("high")'
    if options.quantize:
        yield f"# Load it with quantization_config=BitsAndBytesConfig({_LOADING[options.quantize].format(half)})."
    if options.master_weights and not options.lora:
        yield "model = model.float()"
    if options.lora:
        config = f"r={options.lora}, target_modules={_literal(step.setup.lora_targets)}"
        yield f"model = peft.get_peft_model(model, peft.LoraConfig({config}))"
    if step.cards > 1:
        policy = f", mp_policy=MixedPrecisionPolicy({half}, torch.float32)" * options.master_weights
        lists = dict.fromkeys(
            path.rpartition(".")[0] for path, part in step.model.named_modules() if part in step.layers
        )
        units = "".join(
            f"*model.get_submodule({_literal((_PEFT_PREFIX * bool(options.lora) + path).rstrip('.'))}), "
            for path in lists
        )
        yield f"for unit in [{units}model]: fully_shard(unit{policy})"
    if step.example.autocast:
        yield f'# Call the model under torch.autocast("cuda", {step.example.autocast}).'
    arguments = {
        "budget": given_bytes or (None if question.budget is None else columns.budget_bytes),
        "optimizer": question.optimizer,
        "split": None if question.split else False,
        "offload": question.offload if host_bytes(question.offload) else None,
    }
    spelled = (f", {name}={_literal(item)}" for name, item in arguments.items() if item is not None)
    yield f"model = planner.torch.apply(model{''.join(spelled)})"


def _literal(item: object) -> str:
    """As Python source that survives any terminal, with double quotes where they will do."""
    if isinstance(item, list):
        return f"[{', '.join(map(_literal, item))}]"
    text = ascii(item)
    return f'"{text[1:-1]}"' if isinstance(item, str) and '"' not in item else text
