"""Definitions that programs share. This file is read as text: a program's source gets those that it names.

A statement that defines nothing, such as an op's registration, belongs to the definition above it.
"""

import collections
import contextlib
import ctypes
import dataclasses
import random
import types

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

S = types.SimpleNamespace(seen=[])  # all of the program's own state


def restart(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    S.step, S.scale, S.own = 0, 1.0, torch.Generator().manual_seed(seed)
    S.counts, S.kept = collections.Counter(), collections.defaultdict(list)


def see(name, value):
    if isinstance(value, dict):
        for key, item in value.items():
            see(f"{name}: {key}", item)
    else:
        value = value.get_state() if isinstance(value, torch.Generator) else value
        S.seen.append((S.step, name, value.detach().clone() if torch.is_tensor(value) else value))


def see_state(model):
    see("weights", dict(model.named_parameters()))
    see("buffers", dict(model.named_buffers()))
    see("generators", {"torch": torch.default_generator, "own": S.own})
    see("generators", {"python": hash(random.getstate()[1]), "numpy": np.random.get_state()[2]})
    see("counts", S.counts)


def count(name):
    S.counts[name] += 1
    return S.counts[name]


def watcher(name):
    """A hook that shows its gradient. It is numbered now, since the order in which hooks run is not promised."""
    name = f"{name} {count(name)}"
    return lambda gradient: see(name, gradient)


def linear(layer, x):
    return F.linear(x, layer.weight, layer.bias)


def linears(model):
    return [module for module in model.modules() if type(module) is nn.Linear]


def trainable(model):
    return [weight for weight in model.parameters() if weight.requires_grad]


def biases(model):
    return [layer.bias for layer in linears(model) if layer.bias is not None]


def matrices(model):
    return [weight for weight in model.parameters() if weight.dim() == 2]


def array_of(tensor):
    """The tensor's own memory. NumPy has no bfloat16."""
    tensor = tensor.detach()
    return (tensor.view(torch.int16) if tensor.dtype is torch.bfloat16 else tensor).numpy()


def numpy_copy(tensor):
    """Aligned as PyTorch aligns, since a kernel's rounding may depend on the address."""
    values = (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).detach().numpy()
    raw = np.empty(values.nbytes + 64, np.uint8)
    array = raw[-raw.ctypes.data % 64 :][: values.nbytes].view(values.dtype).reshape(values.shape)
    array[...] = values
    return array


def zero_first_row(tensor):
    ctypes.memset(tensor.data_ptr(), 0, tensor.shape[-1] * tensor.element_size())


def fused_update(weights):
    """A fused optimizer's write leaves the version counters as they were."""
    held = [weight.grad for weight in weights]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    torch.optim.SGD(weights, lr=0.02, fused=True).step()
    for weight, gradient in zip(weights, held, strict=True):
        weight.grad = gradient


def update_data(weight):
    if weight.grad is not None:
        weight.data.sub_(weight.grad, alpha=0.02)
        weight.grad = None


def optimizer_step(weight, **options):
    optimizer = torch.optim.SGD([weight], lr=0.02, **options)
    return lambda _: optimizer.step() or optimizer.zero_grad()


def tie(layer, weight):
    if layer.weight is not weight:
        layer.weight.data = torch.empty(0)  # or the optimizer would keep it, outside the model
        layer.weight = weight


def tie_embedding(model):
    [embedding] = (module for module in model.modules() if isinstance(module, nn.Embedding))
    tie(embedding, model.head.weight)


def tie_alike(model):
    first = {}
    for layer in linears(model):
        if isinstance(layer.weight, nn.Parameter):
            tie(layer, first.setdefault(layer.weight.shape, layer.weight))


def pack_rounded(tensor):
    return tensor.detach().to(torch.bfloat16 if tensor.is_floating_point() else tensor.dtype), tensor.dtype


@contextlib.contextmanager
def setting(change, value, usual):
    change(value)
    try:
        yield
    finally:
        change(usual)


@dataclasses.dataclass
class Batch:
    values: torch.Tensor


class Interrupt(BaseException):
    pass


def interrupt(*_):
    raise Interrupt


def scale_output(module, inputs, output):
    count("forward hook")
    return output * 0.9


def write_output(module, inputs, output):
    output.mul_(0.9)


def shift_input(module, inputs):
    count("forward pre-hook")
    return inputs[0] + 0.1


def scale_input_gradient(module, of_inputs, of_outputs):
    count("backward hook")
    return tuple(None if gradient is None else gradient * 0.5 for gradient in of_inputs)


def count_call(*_):
    count("hook")


class Adapted(nn.Linear):
    def __init__(self, depth, width):
        super().__init__(depth, width)
        self.first, self.second = nn.Linear(depth, 2, bias=False), nn.Linear(2, width, bias=False)

    def forward(self, x):
        result = super().forward(x)
        result += self.second(self.first(x)) * 0.5
        return result


class AdaptedMLP(nn.Module):
    def __init__(self, width, wide, oddity=None):
        super().__init__()
        self.gate, self.up, self.down = Adapted(width, wide), Adapted(width, wide), Adapted(wide, width)
        self.oddity = oddity

    def forward(self, x):
        h = F.silu(self.gate(x)) * self.up(x)
        if self.oddity == "keeps":
            S.kept["hidden"] = [h]
        elif self.oddity == "mixes rows":
            h = h - h.mean(1, keepdim=True)
        return self.down(h)


class OwnNorm(nn.Module):
    def __init__(self, width, writes=False):
        super().__init__()
        self.weight, self.writes = nn.Parameter(torch.rand(width) + 0.5), writes

    def forward(self, x):
        wide = x.mul_(0.9).float() if self.writes else x.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-3)).type_as(x)


class Straight(torch.autograd.Function):
    @staticmethod
    def backward(ctx, gradient):
        return gradient


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, gradient):
        [x] = ctx.saved_tensors
        return gradient * x.sigmoid() * (1 + x * (1 - x.sigmoid()))


class SineAndCosine(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.sin(), x.cos()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.mark_non_differentiable(output[1])
        ctx.save_for_backward(output[1])

    @staticmethod
    def backward(ctx, gradient, _):
        return gradient * ctx.saved_tensors[0]


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        count("Reverse.backward")
        return -gradient


class Counted(Straight):
    @staticmethod
    def forward(ctx, x):
        return x + 0.1 * (count("Counted") % 5)


class Noise(Straight):
    @staticmethod
    def forward(ctx, x):
        return x + 0.1 * torch.randn_like(x)


class LateNoise(Straight):
    @staticmethod
    def forward(ctx, x):
        return x + 0.3 * (S.step >= 3) * torch.randn(x.shape, generator=S.own, dtype=x.dtype)


class NumpyNoise(Straight):
    @staticmethod
    def forward(ctx, x):
        return x + torch.from_numpy(np.random.rand(x.shape[-1])).to(x.dtype)


class DropGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(torch.rand(x.shape, generator=S.own) < 0.5)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


class Dirty(Straight):
    """Like LoRA before its first update, it adds zero at first."""

    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.add_(0.2 * max(S.step - 2, 0))


class DirtyUnseen(Straight):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        array_of(x)[..., : 2 * S.step] = 0
        return x


class WritesInput(Straight):
    @staticmethod
    def forward(ctx, x):
        result = x * 1
        array_of(x)[..., :8] = 0
        return result


class FillsOutput(Straight):
    """As a kernel from outside PyTorch does."""

    @staticmethod
    def forward(ctx, x):
        result = torch.empty_like(x)
        array_of(result)[...] = array_of(x)[..., ::-1]
        return result


class WritesSaved(torch.autograd.Function):
    """Its backward uses what it saved as scratch memory."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        [x] = ctx.saved_tensors
        result = gradient * x.cos()
        array_of(x)[..., :8] = 0
        return result


class KernelWritesSaved(WritesSaved):
    """Likewise, as a kernel of its own would."""

    @staticmethod
    def backward(ctx, gradient):
        [x] = ctx.saved_tensors
        result = gradient * x.cos()
        zero_first_row(x)
        return result


class Stashes(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x, ctx.slope = x.detach(), x.cos()
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (ctx.slope + 0.1 * ctx.x)


class InnerGraph(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.tanh()

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            x = ctx.saved_tensors[0].detach().requires_grad_()
            return torch.autograd.grad(x.tanh(), x, gradient)


@torch.library.custom_op("differential::sine", mutates_args=())
def sine_op(x: torch.Tensor) -> torch.Tensor:
    return x.sin()


sine_op.register_fake(torch.empty_like)
sine_op.register_autograd(
    lambda ctx, gradient: gradient * ctx.saved_tensors[0].cos(),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@torch.library.custom_op("differential::counted", mutates_args=())
def counted_op(x: torch.Tensor) -> torch.Tensor:
    count("counted_op")
    return x.clone()


counted_op.register_autograd(lambda ctx, gradient: gradient)


@torch.library.custom_op("differential::noisy", mutates_args=())
def noisy_op(x: torch.Tensor) -> torch.Tensor:
    return x + 0.1 * torch.randn_like(x) + 0.1 * random.random()


noisy_op.register_autograd(lambda ctx, gradient: gradient)


@torch.library.custom_op("differential::halve_", mutates_args=("x",))
def halve_op(x: torch.Tensor) -> None:
    x.mul_(0.5)


@torch.jit.script
def scripted(x):
    return x * torch.sigmoid(1.7 * x) + 0.1 * x


@torch.jit.script
def scripted_dropout(x):
    return torch.dropout(x, 0.2, True).mul_(0.9)
