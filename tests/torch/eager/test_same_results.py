import random

import pytest

from tests.torch.eager.steps import Stack, assert_fits_the_same, assert_identical, backward, nn, planner, torch, train

functional = nn.functional
X = torch.randn(512, 32, generator=torch.Generator().manual_seed(0))


def plain_step(model, _):
    return backward(model(X).square().mean())


@torch.library.custom_op("recompute_tests::untagged_dropout", mutates_args=())
def untagged_dropout(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    mask = (torch.rand_like(x) > 0.5).to(x.dtype)
    return x * mask, mask


untagged_dropout.register_autograd(
    lambda context, gradient, _: gradient * context.saved_tensors[0],
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output[1]),
)


class WritesUnseen(torch.autograd.Function):
    """As a Triton kernel may: over its input in forward, and over what it saved in backward."""

    @staticmethod
    def forward(context, x):
        x.detach().numpy()[...] *= 0.5
        result = torch.empty_like(x)
        result.numpy()[...] = x.detach().numpy() ** 2
        context.save_for_backward(x)
        return result

    @staticmethod
    def backward(context, gradient):
        [x] = context.saved_tensors
        x.detach().numpy()[...] *= gradient.numpy()
        return x


def write_through_a_view(x):
    y = x * 2
    y[:, :8].mul_(0.5)
    y[::2] = x[1::2].sin()
    return y


def write_through_numpy(x):
    noise = torch.zeros_like(x)
    noise.numpy()[::3] = 1
    return x * noise.exp()


def fill_by_halves(x):
    y = torch.empty_like(x)
    y[:, :16], y[:, 16:] = x[:, 16:].cos(), x[:, :16].tanh()
    return y


def route_some_rows(x):
    rows = (x[:, 0] > 0).nonzero()[:, 0]
    return x.index_add(0, rows, x[rows].sin())


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.ones(32))

    def forward(self, x):
        y = (x + self.level).sin()
        self.level.mul_(0.9).add_(x.detach().mean(0))
        return y


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


PARTS = [
    lambda: nn.Linear(32, 32),
    lambda: nn.Sequential(nn.Linear(32, 32), nn.ReLU(inplace=True)),
    lambda: nn.BatchNorm1d(32),
    lambda: nn.LayerNorm(32),
    lambda: nn.Dropout(0.3),
    lambda: nn.RReLU(),
    lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(32, 32)),
    lambda: nn.utils.spectral_norm(nn.Linear(32, 32)),
    Counter,
    *(
        lambda function=function: Apply(function)
        for function in (
            write_through_a_view,
            write_through_numpy,
            fill_by_halves,
            lambda x: untagged_dropout(x)[0],
            lambda x: WritesUnseen.apply(x * 1.0).tanh(),
            lambda x: x + torch.randn_like(x) * x.detach().std(),
            lambda x: x * torch.rand(32, generator=torch.Generator().manual_seed(3)),
            lambda x: x.t().softmax(0).t() * x.sigmoid().cumprod(1),
            route_some_rows,
            lambda x: torch.fft.ifft(torch.fft.fft(x).conj()).real.tanh(),
            lambda x: functional.glu(torch.cat([x.sort(1).values, x], 1)),
        )
    ),
]


@pytest.mark.parametrize("seed", range(16))
def test_a_random_module_changes_no_bit(seed):
    chance = random.Random(seed)
    picks = iter(PARTS[seed::16] + [chance.choice(PARTS) for _ in range(12)])
    model = Stack(3, lambda: nn.Sequential(nn.Linear(32, 32), *(next(picks)() for _ in range(4))))
    if any(hasattr(module, "weight_orig") for module in model.modules()):
        with torch.no_grad():
            model(X)  # or its weight cannot be copied
    assert_identical(train(model, plain_step, "min", split=False), train(model, plain_step))


def two_calls(model, _):
    return backward((model(X) * model(X.flip(0))).mean())


def teacher_between(model, _):
    student = model(X)
    with torch.no_grad():
        target = model(X.flip(0))
    return backward(functional.mse_loss(student, target))


def two_backwards(model, _):
    y = model(X)
    y.square().mean().backward(retain_graph=True)
    return backward(y.abs().mean())


def gradient_penalty(model, _):
    point = X.clone().requires_grad_()
    score = model(point).square().mean()
    [slope] = torch.autograd.grad(score, point, create_graph=True)
    return backward(score + slope.square().sum())


def accumulation(model, _):
    return plain_step(model, 0) + backward(model(X.flip(0)).sum())


def changing_length(model, number):
    return backward(model(X[: (200, 512, 100, 500, 512, 37)[number]]).square().mean())


def changing_depth(model, number):
    return backward(model(X, depth=(2, 2, 2, 6, 3, 6)[number]).square().mean())


def skipped_backward(model, number):
    loss = model(X).square().mean()
    return loss.detach() if number == 2 else backward(loss)


def parts_called_directly(model, _):
    x = X
    for layer in model.layers:
        x = layer(x).tanh()
    return backward(x.sum())


@pytest.mark.parametrize(
    ("step", "share"),
    [
        (two_calls, 0.5),
        (teacher_between, 0.6),
        (two_backwards, 0.6),
        (gradient_penalty, 0.85),
        (accumulation, 0.6),
        (changing_length, 0.6),
        (changing_depth, 0.6),
        (skipped_backward, 0.6),
        (parts_called_directly, 0.7),
    ],
)
def test_the_whole_step_fits_and_changes_no_bit(step, share):
    assert_fits_the_same(Stack(), step, share, steps=6)


def stack_around(function):
    return Stack(block=lambda: nn.Sequential(nn.Linear(32, 48), Apply(function), nn.Tanh(), nn.Linear(48, 32)))


@pytest.mark.parametrize(
    "function", [WritesUnseen.apply, lambda x: WritesUnseen.apply(x)], ids=["bound beforehand", "looked up"]
)
def test_a_kernel_that_writes_unseen_is_run_again_whole(function):
    assert_fits_the_same(stack_around(function), plain_step, 0.55)
    assert WritesUnseen.forward.__name__ == "forward"


def test_changing_a_saved_tensor_is_still_an_error():
    model = planner.torch.apply(Stack(head=nn.Sigmoid()), "min")
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        model(X).mul_(2).sum().backward()


def test_a_bias_may_be_changed_before_backward():
    def step(model, _):
        loss = model(X).sum()
        with torch.no_grad():
            model.layers[2][1].bias.add_(1)
        return backward(loss)

    model = Stack()
    assert_identical(train(model, step, "min"), train(model, step))


def test_a_function_with_a_state_of_its_own_does_not_run_again():
    class Drifting(torch.autograd.Function):
        calls = 0

        @staticmethod
        def forward(context, x):
            Drifting.calls += 1
            return x + Drifting.calls

        @staticmethod
        def backward(context, gradient):
            return gradient

    def step(model, _):
        Drifting.calls = 0
        return plain_step(model, 0)

    model = Stack(2, lambda: nn.Sequential(nn.Linear(32, 32), Apply(Drifting.apply), nn.GELU()))
    for keep in ([], ["Drifting"]):
        assert_identical(train(model, step, "min", keep=keep), train(model, step))


class Looped(nn.Module):
    def __init__(self, is_listed):
        super().__init__()
        block = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 32))
        self.layers = nn.ModuleList([block]) if is_listed else block

    def forward(self, x):
        for _ in range(12):
            x = x + (self.layers[0] if isinstance(self.layers, nn.ModuleList) else self.layers)(x)
        return x


@pytest.mark.parametrize("is_listed", [False, True])
def test_one_layer_called_again_and_again_is_low_from_the_first_step(is_listed):
    model = Looped(is_listed)
    ours, eager = train(model, plain_step, "min", split=False), train(model, plain_step)
    assert_identical(ours, eager)
    assert ours.peak < 0.3 * eager.peak


def test_autocast_reaches_inside_a_composite_op_under_inference_mode():
    def evaluated(model):
        with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
            return model(X)

    model = Stack(2, head=Apply(lambda x: torch.inner(x, x)))
    expected = evaluated(model)
    torch.testing.assert_close(evaluated(planner.torch.apply(model, "min", split=False)), expected, rtol=0, atol=0)


def test_autocasts_stale_casts_outlive_a_step_that_ends_inside_its_block():
    def step(model, _):
        with torch.autocast("cpu", torch.bfloat16):
            plain_step(model, 0)
            for weight in model.parameters():
                weight.data.mul_(0.9)
            loss = model(X).square().mean()
        return backward(loss)

    model = Stack(2)
    assert_identical(train(model, step, "min", split=False), train(model, step))
