"""Every private name of PyTorch that we use, and every difference between its versions.

Dynamo, AOTAutograd and Inductor take seconds to import, so their names load on first use.
"""

from __future__ import annotations

import copy
import functools
import importlib
import inspect
import itertools
import operator
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

from ..support.errors import PlannerError

OLDEST_TESTED, NEWEST_TESTED = (2, 9), (2, 14)
VERSION = tuple(int(part) for part in torch.__version__.split(".")[:2])

_HOMES = {
    "torch._C": "DispatchKey",
    "torch._dynamo": "maybe_mark_dynamic",
    "torch._dynamo.backends.common": "aot_autograd",
    "torch._dynamo.backends.debugging": "boxed_nop",
    "torch._dynamo.exc": "ObservedException TorchDynamoException TorchRuntimeError",
    "torch._dynamo.pgo": "get_code_state",
    "torch._dynamo.source": "LocalSource",
    "torch._functorch.aot_autograd": "aot_function",
    "torch._functorch.partitioners": "min_cut_rematerialization_partition",
    "torch._inductor": "list_mode_options",
    "torch._inductor.compile_fx": "compile_fx compile_fx_inner",
    "torch._inductor.custom_graph_pass": "CustomPartitionerFn",
    "torch._ops": "OpOverload",
    "torch._subclasses.fake_tensor": "FakeTensorMode unset_fake_temporarily",
    "torch._subclasses.functional_tensor": "FunctionalTensor",
    "torch.utils._python_dispatch": "_disable_current_modes is_traceable_wrapper_subclass",
    "torch.utils._pytree": "tree_leaves tree_leaves_with_path tree_map_only",
    "torch.utils._sympy.functions": "FloorDiv",
    "torch.utils._sympy.interp": "sympy_interp",
    "torch.utils._sympy.reference": "PythonReferenceAnalysis",
}
_PLACES = {name.lstrip("_"): (module, name) for module, names in _HOMES.items() for name in names.split()}


def __getattr__(name: str) -> Any:
    if name not in _PLACES:
        raise AttributeError(name)
    module, attribute = _PLACES[name]
    try:
        globals()[name] = getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError) as error:
        raise PlannerError(f"{module}.{attribute} cannot be loaded ({error}). {tested_versions()}") from error
    return globals()[name]


def tested_versions() -> str:
    oldest, newest = (".".join(map(str, version)) for version in (OLDEST_TESTED, NEWEST_TESTED))
    return f"This is PyTorch {torch.__version__}, and recompute-planner is tested on {oldest} to {newest}."


def version_hint() -> str:
    """What to add to a failure that an untested PyTorch may have caused."""
    return "" if OLDEST_TESTED <= VERSION <= NEWEST_TESTED else f" {tested_versions()}"


@contextmanager
def version_noted() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        hint = version_hint().strip()
        if hint and not isinstance(error, PlannerError) and hint not in getattr(error, "__notes__", ()):
            error.add_note(hint)
        raise


# Tensors, ops and modules

schema_of: Callable[[Any], Any] = operator.attrgetter("_schema")
version_of: Callable[[Any], int] = operator.attrgetter("_version")
storage_key: Callable[[Any], int] = operator.attrgetter("_cdata")
UNSAFE_VIEW = torch.ops.aten._unsafe_view.default


def uncompiled(model: Any) -> Any:
    return getattr(model, "_orig_mod", model)


def has_forward_hooks(model: Any) -> bool:
    return bool(getattr(model, "_forward_pre_hooks", None) or getattr(model, "_forward_hooks", None))


def children_of(module: Any) -> dict[str, Any]:
    """The module's own table of them, which `named_children` gives without repeats and gaps."""
    return module._modules  # type: ignore[no-any-return]


def flash_attention(*args: Any, **kwargs: Any) -> Any:
    return torch.ops.aten._scaled_dot_product_flash_attention(*args, **kwargs)


def efficient_attention(*args: Any, **kwargs: Any) -> Any:
    return torch.ops.aten._scaled_dot_product_efficient_attention(*args, **kwargs)


@contextmanager
def traced_as(op: Any, keys: tuple[Any, ...], kernel: Callable[..., Any]) -> Iterator[None]:
    """Only tracing goes through the Python dispatcher, so real kernels, in this thread or another, are untouched."""
    before = dict(op.py_kernels)
    op.py_kernels.update(dict.fromkeys(keys, kernel))
    op._dispatch_cache.clear()
    try:
        yield
    finally:
        op.py_kernels.clear()
        op.py_kernels.update(before)
        op._dispatch_cache.clear()


# Autograd


def next_sequence_nr() -> int:
    return int(torch.autograd._get_sequence_nr())


def sequence_nr_of(node: Any) -> int:
    return int(node._sequence_nr())


def backward_keeps_graph() -> bool:
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def frees_tangents() -> bool:
    """Before 2.13, autograd holds the gradients that it gave a compiled backward pass until that returns."""
    return hasattr(torch.autograd.Function, "boxed_grads_call")


def saved_tensor_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """The pack and unpack hooks in force."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)  # type: ignore[no-any-return]


def active_ddp() -> Any:
    """The DistributedDataParallel whose forward is running, or None."""
    return torch.nn.parallel.DistributedDataParallel._get_active_ddp_module()


# The CPU's allocator


def is_profiling() -> bool:
    return bool(torch.autograd._profiler_enabled())


@contextmanager
def cpu_allocations() -> Iterator[list[int]]:
    """The list is filled on exit. The legacy profiler reports the same allocations as Kineto, and prints nothing."""
    profiler = torch._C._profiler
    flags = (False, True, False, False, False)  # memory only
    changes: list[int] = []
    config = profiler.ProfilerConfig(profiler.ProfilerState.CPU, *flags, profiler._ExperimentalConfig())
    torch.autograd._enable_profiler_legacy(config)
    try:
        yield changes
    finally:
        threads = torch.autograd._disable_profiler_legacy()
    events = [event for events in threads for event in events if event.kind() == "memory_alloc"]
    if len(threads) > 1:
        events.sort(key=threads[0][0].cpu_elapsed_us)
    changes += (event.cpu_memory_usage() for event in events)


# Dynamo and AOTAutograd


def size_hint(size: Any) -> int:
    """A symbolic size's value in the example, without tying the compiled code to it."""
    if not isinstance(size, torch.SymInt):
        return int(size)
    if hint := getattr(torch.fx.experimental.symbolic_shapes, "optimization_hint", None):
        return int(hint(size))
    return int(torch.fx.experimental.symbolic_shapes.hint_int(size, _UNKNOWN_SIZE))


_UNKNOWN_SIZE = 8192  # what later versions take a size that depends on data to be


def example_sizes(shape_env: Any) -> Any:
    """The value of each symbol in the example inputs."""
    return shape_env.backed_var_to_val if hasattr(shape_env, "backed_var_to_val") else shape_env.var_to_val


def source_name(placeholder: Any) -> str:
    """How Dynamo reached a graph's input, as in `L['self']._modules['fc']`."""
    name = getattr(getattr(placeholder, "_dynamo_source", None), "name", placeholder.name)
    return str(name() if callable(name) else name)


def boxed(method: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """Marked so that AOTAutograd passes one list, which the callee may empty."""

    def run(args: list[Any]) -> Any:
        return method(args)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def graph_break_reason() -> Any:
    """Why Dynamo ended the graph that it is compiling."""
    tracer = getattr(importlib.import_module("torch._dynamo.symbolic_convert").tls, "current_tx", None)
    return tracer and tracer.output.compile_subgraph_reason


def whole_graph_settings(more_compilations: int = 0) -> Any:
    """A context in which Dynamo cuts no graph at DDP's buckets, or at a Hugging Face model's `logger.warning_once`."""
    import logging

    config = importlib.import_module("torch._dynamo.config")
    ignored = "ignore_logging_functions" if hasattr(config, "ignore_logging_functions") else "ignore_logger_methods"
    added = {logging.Logger.warning_once} if hasattr(logging.Logger, "warning_once") else set()
    limit = config.recompile_limit + more_compilations
    return config.patch({"optimize_ddp": False, ignored: getattr(config, ignored) | added, "recompile_limit": limit})


def recompile_limit() -> int:
    return int(importlib.import_module("torch._dynamo.config").recompile_limit)


def intercept_frames() -> None:
    """Let a backend with a `convert_frame(convert, code)` method stand around Dynamo's work on each of its frames,
    and with the context `around_call()` around each call of what it compiles.

    Dynamo's settings are global, and it has no hook that knows the backend. Other backends' frames pass untouched.
    """
    wrapper = importlib.import_module("torch._dynamo.convert_frame").CatchErrorsWrapper
    convert = wrapper.__call__
    if hasattr(convert, "intercepts_frames"):
        return

    def intercepted(self: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
        if (backend := _our_backend(self)) is None:
            return convert(self, frame, *args, **kwargs)
        return backend.convert_frame(lambda: convert(self, frame, *args, **kwargs), frame.f_code)

    intercepted.intercepts_frames = True  # type: ignore[attr-defined]
    wrapper.__call__ = intercepted

    # Dynamo does enter a backend's `backend_ctx_ctor`, but undoes part of that context's exit if it held a mode.
    context = importlib.import_module("torch._dynamo.eval_frame")._TorchDynamoContext
    compiling = context.__call__

    def compiling_for_backend(self: Any, target: Any) -> Any:
        compiled, backend = compiling(self, target), _our_backend(self.callback)
        if backend is None or compiled is target or not inspect.isfunction(compiled):
            return compiled  # a module comes here again with its `__call__`

        @functools.wraps(compiled)
        def call(*args: Any, **kwargs: Any) -> Any:
            with backend.around_call():  # no local holds the result: a compilation may leave this frame in a cycle
                return compiled(*args, **kwargs)

        vars(call)["_torchdynamo_wrapper_id"] = id(call)
        return untraced(call, callees_too=False)

    context.__call__ = compiling_for_backend


def _our_backend(backend: Any) -> Any:
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    backend = getattr(backend, "compiler_fn", backend)
    return backend if type(backend).__module__.startswith(__package__) else None


def graph_breaks() -> Counter[str]:
    """What Dynamo has failed to trace so far, by message."""
    counters = importlib.import_module("torch._dynamo.utils").counters
    return Counter(counters.get("graph_break")) + Counter(counters.get("unimplemented"))


# Inductor


Strides = tuple[int, ...] | None  # None where they are dynamic, or there is no tensor


class Buffer(NamedTuple):
    """One of the names in Inductor's wrapper."""

    bytes: int
    is_on_cpu: bool
    parts: list[str]  # the buffers that pick up its results, if a library's kernel returns it
    op: Any  # that kernel's op
    is_view: bool
    meta: dict[str, Any]  # of that op's node
    operand_strides: list[Strides]


class _Written(BaseException):
    """Ends a compilation before its kernels are built. Inductor would wrap an Exception."""


def inductor_wrapper(
    half: Any, num_outputs: int, phase: str, input_strides: list[Strides]
) -> tuple[str, dict[str, Buffer], list[Strides]]:
    """The Python wrapper that Inductor writes for a graph, which stays as it is; its buffers; its results' strides."""
    inductor = importlib.import_module("torch._inductor.compile_fx")
    lowering = importlib.import_module("torch._inductor.graph").GraphLowering
    module = torch.fx.GraphModule(half, copy.deepcopy(half.graph))
    results = module.graph.output_node().args[0][:num_outputs]
    visible = [at for at, node in enumerate(results) if isinstance(node, torch.fx.Node)]
    module.graph.output_node().meta["user_visible_output_idxs"] = visible
    inputs = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    for at, strides in enumerate(input_strides):
        if strides is not None and isinstance(inputs[at], torch.Tensor) and len(strides) == inputs[at].dim():
            inputs[at] = inputs[at].as_strided(inputs[at].shape, strides)

    def stop(source: str) -> None:
        graph = inductor.V.graph
        raise _Written(source, _buffers(graph), [_strides(output) for output in graph.graph_outputs])

    settings = dict.fromkeys(_OFF_FOR_A_DRY_RUN, False)
    before, lowering.save_output_code = lowering.save_output_code, stop
    try:
        with inductor.config.patch(settings), torch._guards.TracingContext.report_output_strides():
            inductor.compile_fx_inner(
                module, inputs, is_backward=phase == "backward", is_inference=phase == "inference"
            )
    except _Written as written:
        return written.args
    finally:
        lowering.save_output_code = before
    nothing = [None] * len(module.graph.output_node().args[0])  # the graph has no op to run
    return f"def call(args): return {tuple(nothing)}", {}, list(nothing)


def _strides(node: Any) -> Strides:
    try:
        return tuple(int(stride) for stride in node.get_stride())
    except (AttributeError, NotImplementedError, TypeError):
        return None


_OFF_FOR_A_DRY_RUN = (
    *("fx_graph_cache", "fx_graph_remote_cache", "cpp_wrapper", "graph_partition", "triton.cudagraphs"),
    *("max_autotune", "max_autotune_gemm", "memory_planning"),
)


def _buffers(graph: Any) -> dict[str, Buffer]:
    ir = importlib.import_module("torch._inductor.ir")
    hints = example_sizes(graph.sizevars.shape_env)
    parts: dict[str, list[str]] = {}
    for buffer in graph.buffers:
        if isinstance(buffer, ir.MultiOutput):
            parts.setdefault(buffer.inputs[0].get_name(), []).append(buffer.get_name())
    found = {}
    for buffer in graph.buffers:
        size, layout, op = 0, getattr(buffer, "layout", None), getattr(buffer, "op_overload", None)
        if isinstance(layout, ir.Layout):
            elements = ir.sympy.sympify(layout.storage_size()).xreplace(hints)
            elements = ir.sympy.sympify(elements)
            size = int(elements.xreplace(dict.fromkeys(elements.free_symbols, _UNKNOWN_SIZE))) * layout.dtype.itemsize
        op = op if isinstance(op, torch._ops.OpOverload) else None
        is_view = op is not None and op.is_view
        is_on_cpu = getattr(buffer.get_device(), "type", "cpu") == "cpu"
        meta = getattr(getattr(buffer, "fx_node", None), "meta", {})
        operands = [_strides(operand) for operand in getattr(buffer, "inputs", ())]
        found[buffer.get_name()] = Buffer(
            size, is_on_cpu, parts.get(buffer.get_name(), []), op, is_view, meta, operands
        )
    return found


def inductor_configured(settings: dict[str, Any]) -> Any:
    return importlib.import_module("torch._inductor.config").patch(settings)


def inductor_settings() -> str:
    settings = importlib.import_module("torch._inductor.config").save_config_portable()
    plain = {key: item for key, item in settings.items() if isinstance(item, bool | int | float | str)}
    return repr((torch.__version__, torch.get_num_threads(), sorted(plain.items())))


def inductor_cache_folder() -> str | None:
    config = importlib.import_module("torch._inductor.config")
    if config.force_disable_caches or not config.fx_graph_cache:
        return None
    return str(importlib.import_module("torch._inductor.runtime.cache_dir_utils").cache_dir())


def is_keying_joint_graph() -> bool:
    """AOTAutograd's cache and Inductor's ask a partitioner for the same identity. Only the stack tells them apart."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "autograd_cache_key":
        frame = frame.f_back
    return frame is not None


# Running without a compiler

Function = TypeVar("Function", bound=Callable[..., Any])

storage_users: Callable[[int], int] = torch._C._storage_Use_Count
tensor_users: Callable[[Any], int] = operator.methodcaller("_use_count")
kernel_of: Callable[[Any], Any] = operator.attrgetter("_op")
current_node: Callable[[], Any] = torch._C._current_autograd_node
modes_off: Callable[[], Any] = torch._C._DisableTorchDispatch
autocast_off: Callable[[], Any] = torch._C._DisableAutocast
overrides_off: Callable[[], Any] = torch._C.DisableTorchFunction
subclass_overrides_off: Callable[[], Any] = torch._C.DisableTorchFunctionSubclass
wrapper_tensor: Callable[..., Any] = torch.Tensor._make_wrapper_subclass
ENGINE_ENTRY = (torch.autograd, "_engine_run_backward")
# The class through which `Function.apply` reaches its C++ method. From 2.14 it has no Python layer, and is that method.
FUNCTION_BASE = (
    torch.autograd.function._SingleLevelFunction
    if isinstance(vars(torch.autograd.Function)["apply"], classmethod)
    else torch.autograd.Function
)
function_of: Callable[[Any], Any] = operator.attrgetter("_forward_cls")  # of its context
CALL_SLOT = "_compiled_call_impl"  # `Module.__call__` defers to it, and neither pickle nor deepcopy copies it


def untraced(function: Function, callees_too: bool = True) -> Function:
    """As `torch.compiler.disable`, but with no cost for each call, and without importing Dynamo."""
    frames = torch._C._dynamo.eval_frame
    skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip if callees_too else default))
    return function


set_compiler: Callable[[Any], Any] = torch._C._dynamo.eval_frame.set_eval_frame
# What `torch.compile` hands each new frame to. It is None or False outside it.
active_compiler: Callable[[], Any] = torch._C._dynamo.eval_frame.get_eval_frame_callback


def compiler_of(call: Any) -> Any:
    """What `module.compile()` has on while this runs, or None."""
    if not (inspect.isfunction(call) and hasattr(call, "_torchdynamo_orig_callable")):
        return None
    return inspect.getclosurevars(call).nonlocals.get("callback")


def compiled_by(compiler: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    outer = set_compiler(compiler)
    try:
        return call(*args, **kwargs)
    finally:
        set_compiler(outer)


untraced(compiled_by, callees_too=False)


class DispatchMode(TorchDispatchMode):  # type: ignore[misc]
    """A mode under which compiled code still compiles. Its handler must be `untraced`."""

    supports_higher_order_operators = True
    only_looks = True  # ops give the same results without it

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


# Before 2.10, Dynamo's guards fail under any dispatch mode, so that every call compiles again.
GUARDS_IGNORE_MODES = VERSION >= (2, 10)
_MODE_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.Python).add(torch._C.DispatchKey.PythonTLSSnapshot)


def modes_hidden_from_guards(is_hidden: bool) -> Any:
    """A context in which the modes stay on their stack, but are or are not reached."""
    if GUARDS_IGNORE_MODES or not torch._C._len_torch_dispatch_stack():
        return nullcontext()
    included = torch._C._dispatch_tls_local_include_set()
    included = included - _MODE_KEYS if is_hidden else included | _MODE_KEYS
    return torch._C._ForceDispatchKeyGuard(included, torch._C._dispatch_tls_local_exclude_set())


def top_dispatch_mode(kind: type = object) -> Any:
    """The innermost of that kind, or None."""
    for depth in reversed(range(torch._C._len_torch_dispatch_stack())):
        if isinstance(mode := torch._C._get_dispatch_stack_at(depth), kind):
            return mode
    return None


class FunctionMode(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """One of our own."""


function_mode_count: Callable[[], int] = torch._C._len_torch_function_stack
dispatch_mode_count: Callable[[], int] = torch._C._len_torch_dispatch_stack
function_modes: Callable[[], list[Any]] = torch.overrides._get_current_function_mode_stack
dispatch_modes: Callable[[], list[Any]] = torch.utils._python_dispatch._get_current_dispatch_mode_stack
subclasses_override: Callable[[], bool] = torch._C._is_torch_function_enabled
is_any_autocast_enabled: Callable[[], bool] = torch._C._is_any_autocast_enabled
uses_onednn: Callable[[], bool] = torch._C._get_mkldnn_enabled
is_wrapped: Callable[[torch.Tensor], bool] = torch._C._functorch.is_functorch_wrapped_tensor
set_grad_enabled: Callable[[bool], None] = torch._C._set_grad_enabled


def top_function_mode(kind: type) -> Any:
    """The innermost of that kind, or None. While a mode handles a call, it is off the stack."""
    if torch._C._is_torch_function_mode_enabled():
        for depth in reversed(range(function_mode_count())):
            if isinstance(mode := torch._C._get_function_stack_at(depth), kind):
                return mode
    return None


def foreign_modes() -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The function modes and the dispatch modes that are on, apart from ours and from the default device's."""
    return (
        tuple(m for m in function_modes() if not (isinstance(m, FunctionMode) or type(m).__name__ == "DeviceContext")),
        tuple(mode for mode in dispatch_modes() if not isinstance(mode, DispatchMode)),
    )


@contextmanager
def function_modes_replaced(modes: tuple[Any, ...]) -> Iterator[None]:
    def replace(wanted: Any) -> None:
        while function_mode_count():
            torch._C._pop_torch_function_stack()
        for mode in wanted:
            torch._C._push_on_torch_function_stack(mode)

    present = function_modes()
    try:
        replace(modes)
        yield
    finally:
        replace(present)


@contextmanager
def dispatch_mode_pushed(mode: Any) -> Iterator[None]:
    """Without its `__enter__`, which may reset what it has gathered."""
    torch._C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)


def leave_our_dispatch_modes(*_: Any) -> None:
    """A pre-hook for a node. The engine restores the stack of modes before the next node."""
    while isinstance(top_dispatch_mode(), DispatchMode) and top_dispatch_mode().only_looks:
        torch._C._pop_torch_dispatch_stack(None)


@contextmanager
def unwatched() -> Iterator[None]:
    """Without those of our dispatch modes that only look."""
    left = []
    try:
        while isinstance(top_dispatch_mode(), DispatchMode) and top_dispatch_mode().only_looks:
            left.append(torch._C._pop_torch_dispatch_stack(None))
        yield
    finally:
        for mode in reversed(left):
            torch._C._push_on_torch_dispatch_stack(mode)


@untraced
def plain_call(module: Any) -> Callable[..., Any]:
    return module._call_impl  # type: ignore[no-any-return]


def pre_hooks_of(module: Any) -> dict[int, Any]:
    return module._forward_pre_hooks  # type: ignore[no-any-return]


def is_compiled_function(kind: type) -> bool:
    return kind.__module__.startswith("torch._functorch._aot_autograd")


def apply_function(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`kind.apply`, past any stand-in."""
    return super(FUNCTION_BASE, kind).apply(*args, **kwargs)


def is_operator(function: Any) -> bool:
    return isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket | torch.library.CustomOpDef)


def overloads_of(operator: Any) -> list[Any]:
    if isinstance(operator, torch._ops.OpOverloadPacket):
        return [getattr(operator, name) for name in operator.overloads()]
    return [operator] if isinstance(operator, torch._ops.OpOverload) else []


def counts_versions_itself(op: Any) -> bool:
    """As the `_foreach` ops do, in their kernels. Inside a dispatch mode that is switched off."""
    return is_dispatched(op) and not torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "ADInplaceOrView")


def is_composite(op: Any) -> bool:
    """Whether it does its work by calling other ops."""
    key = "CompositeImplicitAutograd"
    return is_dispatched(op) and bool(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key))


def is_dispatched(op: Any) -> bool:
    return bool(torch._C._dispatch_has_kernel(op.name()))


def python_kernels_of(op: Any) -> list[Any]:
    """Those of an op that `torch.library.custom_op` has defined."""
    definition = torch._library.custom_ops.OPDEFS.get(op.name())
    wrappers = [] if definition is None else definition._backend_fns.values()
    return [inspect.getclosurevars(inspect.unwrap(each)).nonlocals.get("fn", object()) for each in wrappers]


def overrides_functions(kind: Any) -> bool:
    """Whether a tensor's class has a `__torch_function__` that does something."""
    return kind is not torch.Tensor and kind.__torch_function__ is not torch._C._disabled_torch_function_impl


def storage_tensors(tensor: torch.Tensor) -> int:
    """How many tensors there are over its storage. The storage's own Python object is the one user more."""
    storage = tensor.untyped_storage()  # older versions count that object only while it has a name
    return int(storage_users(storage._cdata)) - 1


def is_being_traced() -> bool:
    """By export, `torch.jit`, `torch.fx` or a transform of `torch.func`, none of which runs a plain step."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._get_tracing_state()
        or torch.fx._symbolic_trace.is_fx_symbolic_tracing()
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    )


def is_transformed() -> bool:
    """Under `vmap`, `torch.func.grad` or forward-mode differentiation, where a tensor is more than its storage."""
    return bool(torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0)


_precision = torch._C._get_fp32_precision_getter


def product_switches() -> tuple[Any, ...]:
    return _precision("cuda", "matmul"), _precision("mkldnn", "matmul")


def _other_switches() -> tuple[Any, ...]:
    state = torch._C
    return (
        *(state._get_cudnn_enabled(), state._get_cudnn_deterministic(), state._get_mkldnn_enabled()),
        *(_precision("cuda", "conv"), _precision("mkldnn", "conv"), state._get_deterministic_algorithms()),
        *(state._get_flash_sdp_enabled(), state._get_mem_efficient_sdp_enabled(), state._get_math_sdp_enabled()),
        state._get_cudnn_sdp_enabled(),
    )


# Quick to read, and enough to notice the contexts that a model enters around its own calls.
ALL_KERNEL_PROBES = (product_switches, _other_switches)
ATTENTION_SWITCHES = (
    *(
        (getattr(torch._C, f"_get_{name}_sdp_enabled"), getattr(torch._C, f"_set_sdp_use_{name}"))
        for name in ("flash", "mem_efficient", "math", "cudnn", "overrideable")
    ),
    (lambda: tuple(torch._C._get_sdp_priority_order()), torch._C._set_sdp_priority_order),
    (torch._C._get_math_sdp_allow_fp16_bf16_reduction, torch._C._set_math_sdp_allow_fp16_bf16_reduction),
)


def backward_id() -> int:
    """Of the backward pass that is running, or -1."""
    return int(torch._C._current_graph_task_id())


def may_hook_saved_tensors() -> bool:
    """Not inside `torch.func.grad` and its kin."""
    return (
        bool(torch._C._autograd._saved_tensors_hooks_is_enabled()) and not torch._C._are_functorch_transforms_active()
    )


def saved_by(node: Any) -> Iterator[Any]:
    """What an autograd node holds, as it was packed: no hook runs."""
    for name in _saved_fields(type(node)):  # type: ignore[arg-type]
        try:
            saved = getattr(node, name)
        except RuntimeError:  # an earlier backward has freed it
            continue
        yield from (_packed(each) for each in (saved if isinstance(saved, tuple) else [saved]) if each is not None)


def _packed(saved: Any) -> Any:
    if hasattr(saved, "data"):
        return saved.data
    # Older versions show it only to a pack hook, and refuse one where somebody else's has taken the tensor.
    seen = []

    def pack(tensor: torch.Tensor) -> Any:
        seen.append(tensor.detach())
        return seen[-1], tensor._version

    with suppress(RuntimeError):
        saved.register_hooks(pack, unchanged)
    return seen.pop() if seen else None


@untraced
def unchanged(packed: tuple[torch.Tensor, int]) -> torch.Tensor:
    """An unpack hook for a tensor and its version. Autograd makes this check only where no hooks are on."""
    tensor, version = packed
    if tensor._version != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation: a tensor "
            f"of shape {list(tensor.shape)} is at version {tensor._version}; expected version {version}."
        )
    return tensor


@functools.lru_cache(maxsize=1024)
def _saved_fields(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def is_sharded_unit(module: Any) -> bool:
    return any(kind.__name__ in ("FSDPModule", "FullyShardedDataParallel") for kind in type(module).__mro__)


def module_inside_unit(unit: Any) -> Any:
    """The one whose forward runs while the unit has its weights. FSDP1 is a wrapper around it."""
    return vars(unit)["_modules"].get("_fsdp_wrapped_module", unit)


def frees_weights_after_forward(unit: Any) -> bool:
    state = unit._get_fsdp_state() if hasattr(unit, "_get_fsdp_state") else None
    groups = getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]
    return any(getattr(group, "_reshard_after_forward", True) for group in groups)


def current_stream(module: Any, device: torch.device) -> int:
    """Its id. Building a Stream object for every call would take far longer."""
    if device.type == "cuda":
        return int(torch._C._cuda_getCurrentRawStream(device.index))
    return int(module.current_stream(device).stream_id)


def suspended(mode: Any) -> Any:
    """A context without this function mode, if it is the innermost."""
    is_innermost = mode is not None and torch.overrides._get_current_function_mode() is mode
    return torch.overrides._pop_mode_temporarily() if is_innermost else nullcontext()


TENSOR_DATA = vars(torch._C.TensorBase)["data"]
set_data: Callable[[torch.Tensor, torch.Tensor], None] = TENSOR_DATA.__set__
_AUTOCAST_KEYS = [key for name, key in torch._C.DispatchKey.__members__.items() if name.startswith("Autocast")]
_AUTOGRAD_KEYS = [
    getattr(torch._C.DispatchKey, f"Autograd{name}") for name in ("Functionality", "Other", "NestedTensor")
]


def versions_shared() -> Any:
    """A context for `__torch_dispatch__`, in which a detached tensor shares its version counter as it would outside."""
    return torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False)


@contextmanager
def as_in_forward() -> Iterator[None]:
    """Grad mode is on, whatever backward has set. Autocast's cache is off, since nobody would clear it."""
    with_grad, has_cache = torch.is_grad_enabled(), torch.is_autocast_cache_enabled()
    with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
        try:
            set_grad_enabled(True)
            torch.set_autocast_cache_enabled(False)
            yield
        finally:
            set_grad_enabled(with_grad)
            torch.set_autocast_cache_enabled(has_cache)


# Of a module. Those that only describe its hooks change with the tables of the hooks themselves.
TABLES_THAT_NO_CALL_READS = frozenset(
    """
    _forward_hooks_always_called _forward_hooks_with_kwargs _forward_pre_hooks_with_kwargs _load_state_dict_post_hooks
    _load_state_dict_pre_hooks _non_persistent_buffers_set _state_dict_hooks _state_dict_pre_hooks
    """.split()  # noqa: SIM905
)


def tensor_tables(module: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    return module._parameters, module._buffers


def hooks_of(module: Any) -> list[Any]:
    tables = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    return [hook for table in tables for hook in table.values()]


def has_global_module_hooks() -> bool:
    return bool(torch.nn.modules.module._has_any_global_hook())


def is_faking() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def function_in_backward() -> Any:
    """The autograd.Function whose backward is running, if any."""
    return getattr(current_node(), "_forward_cls", None)


def is_in_python_backward() -> bool:
    return isinstance(current_node(), torch.autograd.function.BackwardCFunction)


def autograd_on() -> Any:
    """A context for `__torch_dispatch__`, in which ops are recorded by autograd as they would be outside it."""
    return _keys_let_in(*_AUTOGRAD_KEYS, torch._C.DispatchKey.ADInplaceOrView)


def _keys_let_in(*keys: Any) -> Any:
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for key in keys:
        excluded = excluded.remove(key)
    return torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded)


def callers_autocast() -> Any:
    """A context for `__torch_dispatch__`, in which autocast is as it was where the op was called."""
    with torch.overrides.enable_reentrant_dispatch():
        excluded_then = torch._C._dispatch_tls_local_exclude_set()
    return _keys_let_in(*(key for key in _AUTOCAST_KEYS if not excluded_then.has(key)))


def watch_autocast_cache(device: torch.device) -> Callable[[], bool]:
    """Gives a test of whether autocast still has the casts that it has now. A cast keeps its weight alive."""
    with overrides_off(), modes_off(), torch.inference_mode(False), torch.enable_grad():
        weight = torch.empty(0, 0, dtype=torch.float32, device=device, requires_grad=True)
        if may_hook_saved_tensors():
            with torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: weight):  # so no other hook sees it
                torch.mm(weight, weight)
    return lambda: tensor_users(weight) > 1


def inner_tensors(tensor: Any) -> list[Any]:
    """The plain tensors behind a DTensor or a quantized weight."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [inner for part in parts if isinstance(part, torch.Tensor) for inner in inner_tensors(part)]


def is_checkpoint_hook(pack: Any) -> bool:
    """`torch.utils.checkpoint` runs its function again without us, and expects the same tensors to be saved."""
    return getattr(pack, "__module__", "") == "torch.utils.checkpoint"


def run_engine(roots: tuple[torch.Tensor, ...], seeds: tuple[torch.Tensor, ...], keeps_graph: bool = False) -> None:
    """`torch.autograd.backward`, past any stand-in for its entry."""
    torch.autograd.graph._engine_run_backward(
        roots, seeds, keeps_graph, False, (), allow_unreachable=True, accumulate_grad=True
    )


# Recording without weights

is_view: Callable[[Any], bool] = operator.methodcaller("_is_view")
ops_registered_for: Callable[[str], list[str]] = torch._C._dispatch_get_registrations_for_dispatch_key


@contextmanager
def aten_kernels() -> Iterator[Any]:
    """A library whose kernels replace PyTorch's own until the block ends."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        yield library


def cpu_autocast_for_all_tensors() -> Any:
    return torch._C._IncludeDispatchKeyGuard(torch._C.DispatchKey.AutocastCPU)


def cpu_autocast_off() -> Any:
    return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU))


# DTensor


def dtensor_class() -> Any:
    return sys.modules["torch.distributed.tensor"].DTensor


def spec_of(dtensor: Any) -> Any:
    """Its mesh, its placements and its whole shape."""
    return dtensor._spec


def version_token(dtensor: Any) -> torch.Tensor:
    """It shares the DTensor's version counter, which the local tensor does not, and keeps no activation alive."""
    if isinstance(dtensor, torch.nn.Parameter):
        return dtensor
    token = dtensor.detach()
    token._local_tensor = None
    return token


def collective_counter() -> Callable[[], int]:
    """Gives what counts the collectives that this process has begun. A backend that counts none seems always busy."""
    groups, calls = torch.distributed.distributed_c10d._world.pg_map, itertools.count()

    def count() -> int:
        try:
            return sum([group._get_sequence_number_for_group() for group in groups])
        except RuntimeError:
            return -1 - next(calls)

    return count
