"""From a model and its example inputs to a graph document with named dimensions."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from warnings import catch_warnings

import torch

from ...importing.locating import without_folders
from ...importing.options import ImportOptions
from ...importing.user_code import failures_explained, place_in
from ...support.documents import Document
from ...support.errors import InputError
from .. import compat
from ..compat import ObservedException, TorchDynamoException, TorchRuntimeError
from .across_breaks import capture_across_breaks
from .attention import gpu_attention
from .autocast import cuda_autocast_rules
from .dynamo import capture
from .example import Example
from .overlay import overlay
from .setups import set_up
from .shorten import shortened
from .size_limits import NO_BOUNDS, largest_size
from .unallocated import construction

Tracer = Callable[[Example, bool], Document]

_MOST_INPUT_BYTES = 2**32  # that are made only to see whether the model takes them


def import_example(example: Example, options: ImportOptions, name: str) -> Document:
    """Trace the model on fake tensors. It is left as it was, and none of its kernels run."""
    with failures_explained(example.source), construction(real_bytes=0):
        setup = set_up(example, options, in_place=False)
    example, warnings = _on_the_models_device(setup.example), setup.notes
    if (options.shard or 1) > 1 or setup.has_stand_ins:
        warnings.append("the graph stands in for a sharded or quantized step, so no runtime takes a plan file from it.")
    with (
        failures_explained(example.source, example.failure_lead),
        compat.version_noted(),
        _as_in_training(example, options),
        _quietly(warnings),
    ):
        if options.static or not example.axes:
            document = _trace(example, warnings)[0]
        else:
            document = _trace_with_names(example, warnings)
        limits = _largest_dims(example, document)
    if getattr(example.model, "training", True) is False:
        warnings.append("the model is in eval mode, so dropout is off. Call model.train() if that is not meant.")
    for dim, size in document["dims"].items():
        if dim not in example.axes:
            warnings.append(f"the size {dim} depends on data, and is taken to be {size}. Change it with --dim {dim}=N.")
    meta = {
        "source": without_folders(example.source, example.source),
        "framework": f"PyTorch {torch.__version__}",
        "largest_dims": limits,
        "warnings": list(dict.fromkeys(without_folders(warning, example.source) for warning in warnings)),
    }
    return document | {"name": name, "meta": {key: item for key, item in meta.items() if item}}


def _largest_dims(example: Example, document: Document) -> dict[str, int]:
    def bounds_at(name: str, size: int) -> Document | None:
        if sum(tensor.nbytes for tensor in example.tensors().values()) * size > _MOST_INPUT_BYTES * sizes[name]:
            return NO_BOUNDS
        with construction(real_bytes=0):
            larger = example.resized({other: max(2, own) for other, own in sizes.items()} | {name: size})
        try:
            traced, _ = _trace_symbolic(larger, lambda example, symbolic: _trace(example, [], symbolic)[0])
        except Exception:  # the model's own error, in any of the forms that tracing gives it
            return None
        return dict(traced["meta"]["bounds"])

    sizes, bounds = example.sizes, document["meta"]["bounds"]
    names = [name for name in sizes if name in document["dims"]]
    found = {name: largest_size(name, sizes[name], bounds, partial(bounds_at, name)) for name in names}
    return {name: size for name, size in found.items() if size}


def _on_the_models_device(example: Example) -> Example:
    weights = example.model.parameters() if isinstance(example.model, torch.nn.Module) else ()
    if not any(weight.is_meta for weight in weights):
        return example
    return example.with_tensors(lambda _, tensor: tensor.detach().to("meta").requires_grad_(tensor.requires_grad))


@contextmanager
def _as_in_training(example: Example, options: ImportOptions) -> Iterator[None]:
    device = next((tensor.device.type for tensor in example.tensors().values()), "cpu")
    with ExitStack() as stack:
        stack.enter_context(torch.enable_grad())
        if example.autocast:
            stack.enter_context(torch.autocast(device, example.autocast))
        if not options.cpu_attention:
            stack.enter_context(gpu_attention())
            if example.autocast and device == "cpu":
                stack.enter_context(cuda_autocast_rules())
        yield


@contextmanager
def _quietly(warnings: list[str]) -> Iterator[None]:
    """PyTorch logs a traceback for each error that it raises while tracing, and repeats its warnings at each pass."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with catch_warnings(record=True, action="always") as caught:
            yield
    finally:
        logging.disable(before)
    if any("Disabling autocast" in str(warning.message) for warning in caught):
        warnings.append("the model's own CUDA autocast is off, as there is no GPU here. --autocast stands in for it.")


def _trace(example: Example, warnings: list[str], symbolic: bool = False) -> tuple[Document, Tracer]:
    """The graph at the example's sizes, and the tracer that could capture it."""
    try:
        return capture(example, symbolic), capture
    except TorchDynamoException as error:
        headline = _headline(error)
        is_break = not isinstance(error, TorchRuntimeError | ObservedException) and headline != "Observed exception"
        what = f"graph break ({headline})" if is_break else headline
        where = place_in(getattr(error, "real_stack", None) or ()) + what
    if not isinstance(example.model, torch.nn.Module):
        hint = " Only an nn.Module can be imported across one." if is_break else ""
        raise InputError(f"{example.source}: {where}.{hint}")
    try:
        # If the model is simply wrong, this raises its own error, which is plainer than Dynamo's account of it.
        with failures_explained(example.source, example.failure_lead):
            document = capture_across_breaks(example, symbolic)
    except InputError as error:
        if is_break and "graph break" not in str(error):
            raise InputError(f"{error} (while tracing across {where})") from error
        raise
    note = "The whole step is imported as one graph. torch.compile makes others, so a plan file will not apply."
    warnings += [f"{where}. {note}", *document["meta"]["warnings"]]
    return document, capture_across_breaks


def _headline(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__


def _trace_with_names(example: Example, warnings: list[str]) -> Document:
    """With named dimensions and, if that can be, the very ops that `torch.compile` traces for the example."""
    # PyTorch takes a size of 1 to be a constant.
    probe = example.resized({name: max(2, size) for name, size in example.sizes.items()})
    # Nobody compiles just a model's loss, so there is no graph to match and one trace can be spared.
    first = probe if example.loss_only else example
    fixed, tracer = _trace(first, warnings)
    if fixed["dims"].keys() & example.axes.keys():  # the user has marked the inputs as dynamic
        return fixed
    try:
        named = _named(fixed, first, probe, tracer, warnings)
        # The graph must not be left with the probe's size for a dimension that turned out to be fixed.
        if all(name in named["dims"] or size == probe.sizes[name] for name, size in example.sizes.items()):
            return named | {"dims": {name: example.sizes.get(name, size) for name, size in named["dims"].items()}}
        problem = "the model works only with a size of 1"
    except Exception as error:  # whatever went wrong, the graph at fixed sizes stands
        problem = _headline(error)
    warnings.append(f"the graph has fixed sizes, as {' and '.join(example.axes)} could not be followed: {problem}")
    return fixed if first.sizes == example.sizes else tracer(example, False)


def _named(fixed: Document, example: Example, probe: Example, tracer: Tracer, warnings: list[str]) -> Document:
    symbolic, twins = _trace_symbolic(probe, tracer)
    named = overlay(fixed, symbolic, example.sizes, twins)
    if named is None and twins and probe.sizes == example.sizes:  # the dropped layers were not like the kept ones
        symbolic, twins = tracer(probe, True), {}
        named = overlay(fixed, symbolic, example.sizes, twins)
    if named is not None:
        return named | {"meta": symbolic["meta"]}
    if not example.loss_only and tracer is capture:
        warnings.append(
            "PyTorch traces other ops at the example's own sizes than at others, and this graph is for any size. "
            "To make a plan file for torch.compile, add --static."
        )
    if twins:
        named = overlay(tracer(probe, False), symbolic, probe.sizes, twins)
    return (named or (tracer(probe, True) if twins else symbolic)) | {"meta": symbolic["meta"]}


def _trace_symbolic(example: Example, tracer: Tracer) -> tuple[Document, dict[str, str]]:
    # A model that counts its layers fails on a short stack, and is traced whole.
    with shortened(example.model) as twins, suppress(Exception):
        if twins:
            return tracer(example, True), twins
    return tracer(example, True), {}
