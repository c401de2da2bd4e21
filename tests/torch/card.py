"""A simulated card, so that the code which only an accelerator runs is run without one.

Its tensors are real CPU tensors. A dispatch mode gives it what a card has besides:

- PyTorch's caching allocator, with statistics and a limit;
- a generator of its own, while a draw of one number stays on the host's;
- backward passes that run on another thread;
- streams, with a list of the reads and writes that no event has ordered;
- capture into a graph, during which nothing can be read back.

The runtime reaches it through `Accelerator`, as it reaches `torch.cuda`.
"""

import threading
import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves

from planner.cost.allocator import CachingAllocator, CardFull
from planner.cost.devices import DEFAULT_DEVICE
from planner.support.attributes import attribute_replaced
from planner.torch import compat
from planner.torch.eager import device

aten = torch.ops.aten
CPU = torch.device("cpu")


class Stream:
    """`seen` is a vector clock: for each stream, how many of its kernels come before this one's next."""

    def __init__(self, stream_id):
        self.stream_id, self.seen = stream_id, Counter()

    def wait_stream(self, other):
        self.seen |= other.seen


class Memory(weakref.ref):
    """Of one storage."""

    block = written_at = None


class Card(compat.DispatchMode):
    only_looks = False

    def __init__(self, capacity_bytes=None, capability=(8, 0), kind="cuda", rates=DEFAULT_DEVICE):
        """`kind` is "cuda", "mps" (no statistics and no streams) or "async" (which counts no totals)."""
        super().__init__()
        self.capability, self.kind, self.rates = capability, kind, rates
        self.allocator, self.totals, self.memories = CachingAllocator(capacity_bytes), Counter(), {}
        self.generator = torch.Generator().manual_seed(0)
        self.default_stream, self.stream_ids = Stream(0), iter(range(1, 2**31))
        self.local, self.node_streams, self.races = threading.local(), [], []
        self.captured, self.threads, self.ops = None, set(), Counter()
        self._unplaced, self._lock = [], threading.RLock()

    @contextmanager
    def installed(self):
        home, name = compat.ENGINE_ENTRY
        accelerator = device.Accelerator(CPU, self.module())
        accelerator.rates = lambda: self.rates
        with (
            attribute_replaced(device, "device_for", lambda _: accelerator),
            attribute_replaced(home, name, self._on_another_thread(getattr(home, name))),
            attribute_replaced(torch, "manual_seed", self._seeding(torch.manual_seed)),
            attribute_replaced(torch.UntypedStorage, "resize_", self._resizing(torch.UntypedStorage.resize_)),
            self,
        ):
            yield self

    def module(self):
        """What `torch.cuda` or `torch.mps` offers."""
        shared = {"get_rng_state": self._get_state, "set_rng_state": lambda state, _: self.generator.set_state(state)}
        capacity_bytes = self.allocator.capacity_bytes or 2**34
        if self.kind == "mps":
            return SimpleNamespace(
                current_allocated_memory=lambda: self.allocated_bytes,
                recommended_max_memory=lambda: capacity_bytes,
                **shared,
            )
        return SimpleNamespace(
            nvtx=None,
            get_device_capability=lambda _: self.capability,
            memory_stats_as_nested_dict=self._statistics,
            mem_get_info=lambda _: (capacity_bytes - self.allocator.reserved_bytes, capacity_bytes),
            memory_reserved=lambda _: self.allocator.reserved_bytes,
            current_stream=lambda _: self.current_stream,
            is_current_stream_capturing=lambda: self.captured is not None,
            **shared,
        )

    @compat.untraced
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if not isinstance(op, compat.OpOverload):
            return op(*args, **kwargs)
        given = self._meet(tree_leaves((args, kwargs)))
        self.threads.add(threading.get_ident())
        self.ops[op] += 1
        if self.captured is not None and torch.Tag.data_dependent_output in op.tags:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        made = self._run(op, args, kwargs)
        results = tree_leaves(made)
        # The engine sums gradients in place, though not under a mode such as this. So the sum is placed afterwards.
        is_sum = op is aten.add.Tensor and compat.backward_id() != -1 and not torch.is_grad_enabled()
        new = [memory for memory in self._meet(results, is_sum) if all(memory is not each for each in given)]
        if not op.is_view and op is not aten.set_.source_Storage_storage_offset:
            arguments = zip(op._schema.arguments, args, strict=False)
            written = [item for about, item in arguments if about.alias_info and about.alias_info.is_write]
            self._order(op, given, new + self._meet(tree_leaves(written), is_sum))
            if self.captured is not None:
                self.captured.append(
                    (op, compat.tree_map_only(torch.Tensor, self._address_of, (args, kwargs, results)))
                )
        return made

    def _run(self, op, args, kwargs):
        if op is aten.mm.dtype:
            if self.capability < (8, 0):
                raise RuntimeError("CUDA error: CUBLAS_STATUS_NOT_SUPPORTED")
            return args[0].to(args[2]) @ args[1].to(args[2])
        if torch.Tag.nondeterministic_seeded not in op.tags:
            return op(*args, **kwargs)
        if not any(isinstance(item, torch.Tensor) for item in args) and [] in args:  # one number
            return op(*args, **kwargs)
        with self._lock:
            host = torch.get_rng_state()
            torch.set_rng_state(self.generator.get_state())
            try:
                return op(*args, **kwargs)
            finally:
                self.generator.set_state(torch.get_rng_state())
                torch.set_rng_state(host)

    # The allocator

    @property
    def allocated_bytes(self):
        self._place()
        return self.allocator.allocated_bytes

    def take_peak(self):
        """As `max_memory_allocated` and then `reset_peak_memory_stats`."""
        now_bytes = self.allocated_bytes
        peak_bytes, self.allocator.peak_allocated_bytes = self.allocator.peak_allocated_bytes, now_bytes
        return peak_bytes

    def hold(self, *tensors):
        """Those that were made before the card was there."""
        self._meet(tensors)

    def _statistics(self, _):
        totals = self.totals if self.kind == "cuda" else Counter()
        figures = {"current": self.allocated_bytes, "peak": self.allocator.peak_allocated_bytes}
        return {
            "allocated_bytes": {"all": figures | {name: totals[name] for name in ("allocated", "freed")}},
            "inactive_split_bytes": {"all": {"current": self.allocator.split_bytes}},
            "num_alloc_retries": self.allocator.cache_flushes,
        }

    def _meet(self, items, is_postponed=False):
        found = []
        with self._lock:
            for tensor in (
                part for item in items if isinstance(item, torch.Tensor) for part in compat.inner_tensors(item)
            ):
                if (
                    type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
                    and tensor.layout is torch.strided
                ):
                    found += [self._memory_of(tensor.untyped_storage())] * tensor.is_cpu
            if not is_postponed:
                self._place()
        return found

    def _memory_of(self, storage):
        if (key := id(storage)) not in self.memories:
            self.memories[key] = Memory(storage, lambda memory: self._free(self.memories.pop(key)))
            self.memories[key].size = None
        if (memory := self.memories[key]).size != storage.nbytes():
            self._free(memory)
            memory.size = storage.nbytes()
            self._unplaced.append(memory)
        return memory

    def _place(self):
        while self._unplaced:
            if (memory := self._unplaced.pop(0))() is not None and memory.size and memory.block is None:
                try:
                    memory.block = self.allocator.allocate(memory.size)
                except CardFull:
                    raise torch.OutOfMemoryError("CUDA out of memory.") from None
                self.totals["allocated"] += memory.block.size

    def _free(self, memory):
        with self._lock:
            if (block := memory.block) is not None:
                memory.block = None
                self.totals["freed"] += block.size
                self.allocator.free(block)

    def _resizing(self, resize):
        def resize_(storage, size):
            resize(storage, size)
            self._memory_of(storage)
            self._place()
            return storage

        return resize_

    # Generators

    def _seeding(self, seed_host):
        def seed(number):
            self.generator.manual_seed(number + 1)
            return seed_host(number)

        return seed

    def _get_state(self, _=None):
        if self.captured is not None:
            raise RuntimeError("Cannot call CUDAGeneratorImpl::get_state during CUDA graph capture")
        return self.generator.get_state()

    # Streams

    @property
    def current_stream(self):
        return getattr(self.local, "stream", self.default_stream)

    def new_stream(self):
        return Stream(next(self.stream_ids))

    @contextmanager
    def on(self, stream):
        outer = self.current_stream
        try:
            self._switch_to(stream)
            yield
        finally:
            self._switch_to(outer)

    def _switch_to(self, stream):
        self.local.stream = stream
        if compat.backward_id() == -1:
            self.node_streams.append((compat.next_sequence_nr(), stream))

    def _order(self, op, read, written):
        stream = self.current_stream
        stream.seen[stream] += 1
        for memory in () if getattr(self.local, "is_engines_own", False) else read:  # which it orders itself
            if memory.written_at and stream.seen[memory.written_at[0]] < memory.written_at[1]:
                self.races.append(f"{op} on stream {stream.stream_id} reads what another may not have written yet")
        for memory in written:
            memory.written_at = stream, stream.seen[stream]

    @contextmanager
    def _nodes_on_their_streams(self, roots):
        """As the engine does: a node runs on the stream of its forward, after those that gave it gradients."""
        caller, waits, used = self.current_stream, {}, set()

        def before(node, stream):
            self.local.stream, self.local.is_engines_own = stream, False
            stream.seen |= waits.get(node, caller.seen)
            used.add(stream)

        def after(node, stream):
            self.local.is_engines_own = True
            for earlier, _ in node.next_functions:
                waits[earlier] = waits.get(earlier, Counter()) | stream.seen

        pending, seen = [root.grad_fn for root in roots] * bool(self.node_streams), {None}
        with ExitStack() as hooks:
            while pending:
                if (node := pending.pop()) not in seen:
                    seen.add(node)
                    earlier = [each for first, each in self.node_streams if first <= node._sequence_nr()]
                    stream = earlier[-1] if earlier else self.default_stream
                    hooks.enter_context(node.register_prehook(lambda _, n=node, s=stream: before(n, s)))
                    hooks.enter_context(node.register_hook(lambda *_, n=node, s=stream: after(n, s)))
                    pending += (each for each, _ in node.next_functions)
            yield
        for stream in used:
            caller.wait_stream(stream)

    # Backward

    def _on_another_thread(self, run_engine):
        def run(roots, *args, **kwargs):
            if compat.backward_id() != -1:
                return run_engine(roots, *args, **kwargs)
            carried, stream, outcome = _thread_state(self), self.current_stream, []

            def work():
                try:
                    with carried, self.on(stream):
                        outcome.append((run_engine(roots, *args, **kwargs), None))
                except BaseException as error:
                    outcome.append((None, error))

            with self._nodes_on_their_streams(roots):
                switches, thread = list(self.node_streams), threading.Thread(target=work)
                thread.start()
                thread.join()
                self.node_streams = switches
            if outcome[0][1] is not None:
                raise outcome.pop()[1]
            return outcome.pop()[0]

        return run

    # Graphs

    def _address_of(self, tensor):
        memory = self._memory_of(tensor.untyped_storage())
        return SimpleNamespace(parts=(memory, tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()))

    @contextmanager
    def capturing(self):
        """Gives what replays the captured kernels, with none of the host's work between them."""
        self.captured = kernels = []

        def replay():
            pool = {}  # for the storages that have been freed since

            def at(address):
                memory, dtype, *layout = address.parts
                if (storage := memory()) is None:
                    storage = pool.setdefault(id(memory), torch.UntypedStorage(memory.size))
                return torch.empty(0, dtype=dtype).set_(storage, *layout)

            with torch.no_grad():
                for op, addresses in kernels:
                    args, kwargs, results = compat.tree_map_only(SimpleNamespace, at, addresses)
                    for result, made in zip(results, tree_leaves(op(*args, **kwargs)), strict=True):
                        if result is not None and not result.is_set_to(made):
                            result.copy_(made)

        try:
            yield replay
        finally:
            self.captured = None


def _thread_state(card):
    """A context with what the engine carries over to its own threads. A card is there whichever thread asks."""
    modes, function_modes, hooks = (
        dict.fromkeys([card, *_get_current_dispatch_mode_stack()]),
        compat.function_modes(),
        compat.saved_tensor_hooks(),
    )
    autocast = torch.autocast("cpu", torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu"))

    @contextmanager
    def carried():
        with ExitStack() as stack:
            for mode in modes:
                stack.enter_context(compat.dispatch_mode_pushed(mode))
            stack.enter_context(compat.function_modes_replaced(tuple(function_modes)))
            if hooks:
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*hooks))
            stack.enter_context(autocast)
            yield

    return carried()
