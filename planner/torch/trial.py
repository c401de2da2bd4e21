"""Run a training step as plain eager and under a plan, and compare them. This runs in the child process."""

from __future__ import annotations

import contextlib
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch

from ..importing.options import ImportOptions
from ..importing.user_code import failures_explained
from ..support.documents import Document
from ..support.errors import InputError, quote, suggest
from ..support.units import means_device, means_lowest
from . import BudgetWarning, apply, backend, measure, report
from .capture.example import Example
from .capture.loading import load_example
from .compat import tree_leaves
from .eager.device import device_for

Results = dict[str, list[torch.Tensor | None]]
UNLIMITED = "1PiB"
_STEPS_TO_SETTLE = 4  # one to record, perhaps another with other chunks, one to try the plan, and one that trusts it


def verify_source(
    source: str, options: dict[str, Any], steps: int, runtime: str | None = None, **request: Any
) -> Document:
    # Only `split` is on by default anywhere, so any other flag that is off asks for nothing.
    request = {
        name: item for name, item in request.items() if item is not None and (item is not False or name == "split")
    }
    runtime = _runtime_for(request, runtime)
    example = load_example(source, ImportOptions.of(options))
    example.fill_inputs()
    with failures_explained(source), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", BudgetWarning)
        outcome = (compare_eager if runtime == "eager" else compare)(example, steps, **request)
    notes = [str(each.message).removeprefix("recompute: ") for each in caught if each.category is BudgetWarning]
    return {"source": source, "runtime": runtime, **outcome, "notes": list(dict.fromkeys(notes + outcome["notes"]))}


def _runtime_for(request: Document, stated: str | None) -> str:
    """`apply`, which is what we recommend, unless the request has an option that only the backend has."""
    of_apply, of_backend = (inspect.signature(runtime).parameters.keys() - {"model"} for runtime in (apply, backend))
    if unknown := sorted(request.keys() - of_apply - of_backend):
        raise InputError(f"verify has no option {quote(unknown[0])}.{suggest(unknown[0], of_apply | of_backend)}")
    if stated not in (None, "eager", "compile"):
        raise InputError(f'runtime is "eager" or "compile", not {quote(stated)}')
    backend_only = sorted(request.keys() - of_apply)
    # Leaving out the effort changes no result, so that one may stay in a command that names the runtime.
    if stated == "eager" and (unusable := [name for name in backend_only if name != "effort"]):
        raise InputError(f"--{unusable[0]} is an option of the compile backend, and does not go with --runtime eager")
    return stated or ("compile" if backend_only else "eager")


def compare(example: Example, steps: int, **request: Any) -> Document:
    trial = Trial(example)
    if means_device(request.get("budget")):
        request["budget"] = device_for(trial.device).available_bytes(measure.storage_bytes(trial.resident))
    planning = backend(**request)
    runs = {"planned": trial.compiled(planning), "eager": trial.model}
    found = {"planned": trial.results(runs["planned"])}
    notes = []
    try:
        found["eager"] = trial.results(trial.model)
    except torch.OutOfMemoryError:
        del runs["eager"]
        notes.append("Plain eager ran out of memory, so there is nothing to compare with.")
    for call in runs.values():  # the second step is the first whose plan knows the whole step
        trial.step(call)
    figures: dict[str, Document] = {name: {"peak_bytes": trial.peak_bytes(call)} for name, call in runs.items()}
    times = [{name: trial.time_us(call) for name, call in runs.items()} for _ in range(steps)]
    for name in runs:
        figures[name]["time_us"] = min(each[name] for each in times)
    plan = planning.last_plan
    if plan is None:
        raise InputError(f"{example.source}: torch.compile captured nothing that needs a gradient")
    is_whole = not planning._shared.is_in_pieces
    figures["planned"]["modelled_peak_bytes"] = plan.peak_bytes if is_whole else None
    budget_bytes = plan.budget_bytes if is_whole or planning._shared.request.is_in_bytes else None
    return {
        "device": str(trial.device),
        "budget_bytes": budget_bytes,
        "fits": budget_bytes is None or figures["planned"]["peak_bytes"] <= budget_bytes,
        "eager": figures.get("eager"),
        "planned": figures["planned"],
        **_agreement(trial, found, request),
        "notes": notes,
    }


def compare_eager(example: Example, steps: int, budget: int | str | None = None, **request: Any) -> Document:
    """The first step counts too, since `apply` promises that it fits."""
    trial, eager, expected, notes = Trial(example), None, None, []

    def figures(peak_bytes: int) -> Document:
        return {"peak_bytes": peak_bytes, "time_us": min(trial.time_us(trial.model) for _ in range(steps))}

    try:
        expected = trial.results(trial.model)
        eager = figures(trial.peak_bytes(trial.model))
    except torch.OutOfMemoryError:
        notes.append("Plain eager ran out of memory, so there is nothing to compare with.")
    options = {name: item for name, item in request.items() if name != "effort"}
    apply(example.model, "device" if budget is None else budget, **options)
    found = [trial.results(trial.model)]  # of a first step
    apply(example.model, "device" if budget is None else budget, **options)
    peaks = [trial.peak_bytes(trial.model) for _ in range(_STEPS_TO_SETTLE)]
    found.append(trial.results(trial.model))
    planned, outcome = figures(peaks[-1]), report(example.model)
    planned["modelled_peak_bytes"], planned["first_peak_bytes"] = outcome.plan and outcome.plan.peak_bytes, peaks[0]
    agreement: Document = {"difference": None, "identical_to": None, "agrees": True}
    if expected is not None:
        gaps = {part: max(_difference(tensors, each[part]) for each in found) for part, tensors in expected.items()}
        allowed = trial.rounding if options.get("split", True) or trial.device.type != "cpu" else 0.0
        worst = max(gaps.values())
        agreement = {"difference": gaps, "identical_to": None if worst else "eager", "agrees": worst <= allowed}
    highest_bytes = peaks[-1] if means_lowest(budget) else max(peaks)
    return {
        "device": str(trial.device),
        "budget_bytes": None if means_lowest(budget) else outcome.budget_bytes,
        "fits": means_lowest(budget) or highest_bytes <= (outcome.budget_bytes or 0),
        "eager": eager,
        "planned": planned,
        "split": outcome.split,
        **agreement,
        "notes": notes,
    }


def _agreement(trial: Trial, found: dict[str, Results], request: Document) -> Document:
    """Compiling can round differently from eager. The unplanned graph tells that from a fault of the plan."""
    if "eager" not in found:
        return {"difference": None, "identical_to": None, "agrees": True}
    difference = {part: _difference(tensors, found["planned"][part]) for part, tensors in found["eager"].items()}
    if not any(difference.values()):
        return {"difference": difference, "identical_to": "eager", "agrees": True}
    is_fused = request.get("inductor", False)
    unplanned = trial.results(trial.compiled(backend(UNLIMITED, inductor=is_fused)))
    worst = max(_difference(tensors, found["planned"][part]) for part, tensors in unplanned.items())
    allowed = trial.rounding if is_fused or trial.device.type != "cpu" else 0.0
    return {"difference": difference, "identical_to": None if worst else "unplanned", "agrees": worst <= allowed}


def _difference(expected: list[torch.Tensor | None], found: list[torch.Tensor | None]) -> float:
    """The largest difference between two elements, as a share of the largest element."""
    gap = scale = 0.0
    for pair in zip(expected, found, strict=True):
        given = [tensor for tensor in pair if tensor is not None and tensor.numel()]
        if given:
            wide = torch.promote_types(given[0].dtype, torch.float64)
            left, right = (
                torch.zeros(()) if each is None else each.to(wide).nan_to_num(1e30, 1e30, -1e30) for each in pair
            )
            gap, scale = max(gap, (left - right).abs().max().item()), max(scale, left.abs().max().item())
    return gap / (scale or 1.0)


class Trial:
    """One model and its inputs, stepped from the same start each time."""

    def __init__(self, example: Example) -> None:
        if not isinstance(example.model, torch.nn.Module):
            raise InputError(
                f"{example.source}: verify needs a torch.nn.Module, to find the weights and their gradients"
            )
        self.example = example
        self.buffers = list(example.model.buffers())
        self.resident = [*example.model.parameters(), *self.buffers, *example.tensors().values()]
        self.trained = [tensor for tensor in self.resident if tensor.requires_grad and tensor.is_leaf]
        self.device = self.resident[0].device if self.resident else torch.device("cpu")
        self._first_buffers = [_on_host(buffer) for buffer in self.buffers]
        self.model: Callable[..., Any] = example.model
        if example.loss_only:
            self.model = lambda *args, **kwargs: example.model(*args, **kwargs).loss

    @property
    def rounding(self) -> float:
        """How far two runs may differ when their kernels add in another order."""
        dtypes = [tensor.dtype for tensor in self.trained] + [self.example.autocast or torch.float64]
        return float(max(torch.finfo(dtype).eps for dtype in dtypes) ** 0.5)

    def compiled(self, compiler: Any) -> Callable[..., Any]:
        return torch.compile(self.model, backend=compiler)  # type: ignore[no-any-return]

    def step(self, call: Callable[..., Any], look: Callable[[list[torch.Tensor]], None] = lambda _: None) -> None:
        example = self.example
        with torch.autocast(self.device.type, example.autocast) if example.autocast else contextlib.nullcontext():
            result = call(*example.args, **example.kwargs)
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
        if not outputs:
            raise InputError(f"{example.source}: no output needs a gradient, so there is no backward pass to plan")
        losses = [output for output in outputs if output.dim() == 0]
        torch.autograd.backward(losses or [_AnyLoss.apply(output) for output in outputs])
        look(losses or outputs)
        for tensor in self.trained:
            tensor.grad = None

    def results(self, call: Callable[..., Any]) -> Results:
        found: Results = {}

        def look(losses: list[torch.Tensor]) -> None:
            parts = {"loss": losses, "gradients": [tensor.grad for tensor in self.trained], "buffers": self.buffers}
            found.update({part: [_on_host(tensor) for tensor in tensors] for part, tensors in parts.items()})

        with torch.no_grad():
            for buffer, first in zip(self.buffers, self._first_buffers, strict=True):
                buffer.copy_(first)
        torch.manual_seed(0)
        self.step(call, look)
        return found

    def peak_bytes(self, call: Callable[..., Any]) -> int:
        return measure.storage_bytes(self.resident) + measure.added_peak_bytes(lambda: self.step(call), self.device)

    def time_us(self, call: Callable[..., Any]) -> float:
        return measure.elapsed_us(lambda: self.step(call), self.device)


def _on_host(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else tensor.detach().to_dense().to("cpu", copy=True)


class _AnyLoss(torch.autograd.Function):  # type: ignore[misc]
    """Stands for the loss of a model that computes none. It holds nothing, and gives an arbitrary gradient."""

    @staticmethod
    def forward(context: Any, output: torch.Tensor) -> torch.Tensor:
        context.like = (output.shape, torch.empty_like(output, device="meta").stride())
        return output.new_zeros(())

    @staticmethod
    def backward(context: Any, seed: torch.Tensor) -> torch.Tensor:
        generator = torch.Generator(seed.device).manual_seed(0)
        return seed.new_empty_strided(*context.like).uniform_(-1, 1, generator=generator)
