"""Trace a model that `torch.compile` would split, as one graph: its Python simply runs, on fake tensors."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from io import StringIO
from typing import Any

import torch
import torch.fx.traceback as fx_traceback
from torch.fx.experimental.symbolic_shapes import (
    DimDynamic,
    GuardOnDataDependentSymNode,
    ShapeEnv,
    StatelessSymbolicContext,
)

from ...importing.user_code import place_in
from ...support.attributes import attribute_replaced
from ...support.documents import Document
from ...support.errors import InputError
from ..compat import FakeTensorMode, FunctionalTensor, LocalSource, aot_function, tree_leaves
from ..joint.source_lines import LinesRecorded
from .dynamo import (
    JointGraphReached,
    NothingToTrain,
    nothing_to_train,
    stop_at_joint,
    symbol_names,
)
from .example import Example
from .unallocated import cpu_for_absent_gpu


def capture_across_breaks(example: Example, symbolic: bool) -> Document:
    """As `capture`, for a module. A branch on a tensor's contents is an error that names its line."""
    model = example.model
    state = dict(model.named_parameters()) | dict(model.named_buffers())
    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)
    fake = example.with_tensors(lambda at, tensor: _fake(mode, tensor, at, example.axes_of(at) if symbolic else []))
    inputs = list(fake.tensors().values())
    assumed: list[str] = []

    def step(*flat: Any) -> list[Any]:
        call = fake.with_tensors(lambda position, _: flat[len(state) + position])
        weights = dict(zip(state, flat, strict=False))
        # oneDNN's LSTM keeps its gates in a tensor whose fake is empty. Without it, each step is traced.
        with (
            _usual_branches(assumed),
            cpu_for_absent_gpu(),
            torch.backends.mkldnn.flags(enabled=False),
            LinesRecorded(),
        ):
            result = torch.func.functional_call(model, weights, call.args, dict(call.kwargs))
        return _tensors_in(result.loss if example.loss_only else result)

    partition = stop_at_joint([*state, *fake.tensors()], symbol_names(example, inputs), range(len(state)))
    traced = aot_function(step, _stop_without_gradients, partition_fn=partition, keep_inference_input_mutations=True)
    try:
        with _attributes_restored(model), _scopes_recorded(model), _printing_ignored():
            traced(*map(mode.from_tensor, state.values()), *inputs)
    except JointGraphReached as done:
        return done.document | {"meta": done.document["meta"] | {"warnings": assumed}}
    except NothingToTrain:
        pass
    except GuardOnDataDependentSymNode as error:
        raise InputError(
            f"{example.source}: {place_in(traceback.extract_tb(error.__traceback__))}graph break: what runs next "
            "depends on the contents of a tensor, so there is no one graph to plan. Use torch.cond or torch.where "
            "there, or import the branch that you train."
        ) from None
    raise nothing_to_train(example)


def _stop_without_gradients(*_: Any, **__: Any) -> None:
    raise NothingToTrain


def _fake(mode: Any, tensor: Any, position: int, axes: list[tuple[str, int]]) -> Any:
    named = {axis for _, axis in axes}
    sizes = [DimDynamic.DYNAMIC if axis in named else DimDynamic.STATIC for axis in range(tensor.dim())]
    return mode.from_tensor(
        tensor.detach().requires_grad_(tensor.requires_grad),
        static_shapes=False,
        source=LocalSource(f"input{position}"),
        symbolic_context=StatelessSymbolicContext(dynamic_sizes=sizes),
    )


def _tensors_in(result: Any) -> list[Any]:
    """Also those in a dataclass or another plain object."""
    found: list[Any] = []
    for leaf in tree_leaves(result):
        found += [leaf] if isinstance(leaf, torch.Tensor) else tree_leaves(getattr(leaf, "__dict__", None))
    return [item for item in found if isinstance(item, torch.Tensor)]


@contextmanager
def _usual_branches(assumed: list[str]) -> Iterator[None]:
    """Answer the tests on a tensor's contents whose answer in an ordinary training step is known."""
    truth = FunctionalTensor.__bool__

    def answer(tensor: Any) -> bool:
        try:
            return bool(truth(tensor))
        except GuardOnDataDependentSymNode:
            caller = sys._getframe(1)
            [frame] = traceback.extract_stack(caller, limit=1)
            if (frame.line or "").startswith("assert "):
                return True
            # transformers tests for rare events this way: a dropped layer, an overflow, a bad token.
            if not caller.f_globals.get("__name__", "").startswith("transformers."):
                raise
            assumed.append(f"{place_in([frame])}the tensor tested in `{frame.line}` is taken to be false.")
            return False

    with attribute_replaced(FunctionalTensor, "__bool__", answer):
        yield


@contextmanager
def _printing_ignored() -> Iterator[None]:
    """What the model prints would show fake tensors, whose numbers take no format such as `.3f`."""
    with ExitStack() as stack, redirect_stdout(StringIO()):
        for kind in (torch.Tensor, torch.SymFloat, torch.SymInt):
            stack.enter_context(attribute_replaced(kind, "__format__", lambda *_: "?"))
        yield


@contextmanager
def _attributes_restored(model: Any) -> Iterator[None]:
    """A forward that stores a tensor on its module must not leave a fake one there."""
    saved = [(module, dict(vars(module))) for module in model.modules()]
    try:
        yield
    finally:
        for module, attributes in saved:
            vars(module).clear()
            vars(module).update(attributes)


@contextmanager
def _scopes_recorded(model: Any) -> Iterator[None]:
    stack: list[str] = []

    def show() -> None:
        fx_traceback.current_meta["nn_module_stack"] = {path: (f"self.{path}", None) for path in stack[-1:]}

    def enter(module: Any, _args: Any) -> None:
        stack.append(paths[module])
        show()

    def leave(*_: Any) -> None:
        stack.pop()
        show()

    paths = {module: path for path, module in model.named_modules() if path}
    with ExitStack() as hooks, fx_traceback.preserve_node_meta():
        for module in paths:
            hooks.enter_context(module.register_forward_pre_hook(enter))
            hooks.enter_context(module.register_forward_hook(leave))
        yield
