"""Run a PyTorch model within a memory budget, with the same gradients. docs/pytorch.md is the manual.

model = planner.torch.apply(model, budget="20GiB")
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from ..support.errors import InputError, require
from ..support.units import host_bytes, means_device

require("torch", "torch")

from ..pipeline.request import PlanSource, make_request  # noqa: E402
from ..support.budget_warning import BudgetWarning  # noqa: E402

if TYPE_CHECKING:
    from .compiled.compiler import Backend
    from .eager.report import Report

__all__ = ["BudgetWarning", "apply", "backend", "partitioner", "remove", "report"]


Model = TypeVar("Model")


def apply(
    model: Model,
    budget: int | str = "device",
    *,
    optimizer: Any = None,
    reserve: int | str = 0,
    split: bool = True,
    keep: Sequence[str] = (),
    recompute: Sequence[str] = (),
    offload: int | str = 0,
) -> Model:
    """Keep every training step of the model within `budget`, with no compiler. The model is changed in place.

    The budget is bytes, "20GiB", "60%" of the unplanned peak, "min", or "device" for what the card has left. It covers
    all that the step holds on the model's device. `optimizer`, an object or a name, sets its state aside from the
    start, and `reserve` any other size. With `split`, wide layers and the loss may run in chunks, which changes the
    order of sums; without it, results are eager's bit for bit. `offload` is the most pinned host memory that
    activations may be moved to. A list of models shares one budget, and comes back.
    """
    import torch

    from . import compat
    from .eager.attaching import attach
    from .eager.runtime import Options

    models = _modules_in(model)
    if not (optimizer is None or isinstance(optimizer, str | torch.optim.Optimizer)):
        raise InputError(
            f'optimizer is a torch.optim object or a name such as "adamw", not a {type(optimizer).__name__}'
        )
    is_device = budget is None or means_device(budget)
    request = make_request(None if is_device else budget, reserve=reserve, keep=keep, recompute=recompute)
    with compat.version_noted():
        attach(models, Options(request, optimizer, bool(split), host_bytes(offload)))
    return models if isinstance(model, list | tuple) else model  # type: ignore[return-value]


def report(model: Any) -> Report:
    """The budget, the measured peak, and what is recomputed and split. Print it."""
    from .eager.attaching import runtime_of
    from .eager.report import report_of

    if (runtime := runtime_of(_modules_in(model)[0])) is None:
        raise InputError(f"this {type(model).__name__} has no budget. Call planner.torch.apply on it first.")
    return report_of(runtime)


def remove(model: Model) -> Model:
    """Take the budget off. The model is then as it was before `apply`."""
    from .eager.attaching import detach

    for module in [part for each in _modules_in(model) for part in each.modules()]:
        detach(module)
    return model


def _modules_in(given: Any) -> list[Any]:
    import torch

    models = list(given) if isinstance(given, list | tuple) else [given]
    for model in models or [given]:
        if not isinstance(model, torch.nn.Module):
            raise InputError(
                f"a budget is applied to a torch.nn.Module or a list of them, not to a {type(model).__name__}"
            )
    return models


def backend(
    budget: int | str | None = None,
    *,
    plan: PlanSource | None = None,
    optimizer: str | None = None,
    accumulate: bool = False,
    reserve: int | str = 0,
    profile: bool = False,
    keep: Sequence[str] = (),
    recompute: Sequence[str] = (),
    effort: float = 1.0,
    inductor: bool = False,
    split: bool = False,
) -> Backend:
    """A backend for `torch.compile` that keeps each training step's peak within `budget`, or runs the given `plan`.

    The budget covers weights, inputs, activations, workspace and gradients. `optimizer` ("adam" or "sgd") adds that
    optimizer's memory, `accumulate` plans for held gradients from the first step on, and `reserve` sets bytes aside
    for anything else. `profile` plans with op times measured on this machine, and `inductor` runs the plan with
    fused kernels. `split` lets the plan run large ops in chunks of rows. The first forward pass raises
    BudgetError if no plan fits.
    """
    import torch

    from .compiled.compiler import Backend
    from .eager.device import device_for

    if means_device(budget):
        card = torch.accelerator.current_accelerator(check_available=True)
        budget = device_for(card or torch.device("cpu")).available_bytes(0)
    if inductor and plan is not None:
        raise InputError("Inductor splits ops up further, so no plan file fits its graph. Give it a budget instead.")
    request = make_request(
        budget,
        plan=plan,
        optimizer=optimizer,
        accumulate=accumulate,
        reserve=reserve,
        keep=keep,
        recompute=recompute,
        effort=effort,
        split=split,
    )
    if inductor and split:
        raise InputError("Inductor cannot run ops in chunks. Leave out inductor=True or split=True.")
    if request.file is not None:
        if request.wants_lowest:
            raise InputError('a plan is already made, so its budget cannot be "min"')
        stated = request.file.settings
        optimizer, accumulate = optimizer or stated.get("optimizer"), accumulate or stated.get("accumulate", False)
        request = replace(request, settings=replace(request.settings, optimizer=optimizer, accumulate=accumulate))
    return Backend(request, profile, inductor)


def partitioner(budget: int | str | None = None, **options: Any) -> Any:
    """A value for `torch._inductor.config.custom_partitioner_fn`. It takes `backend`'s options, except a plan."""
    from .compiled.inductor import Partitioner

    return Partitioner(backend(budget, inductor=True, **options)._shared)
