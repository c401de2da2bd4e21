import io

import pytest

from tests.torch.eager.steps import Stack, assert_close, assert_identical, backward, nn, planner, torch, train

functional = nn.functional
WIDTH = 2000
CHANCE = torch.Generator().manual_seed(0)
X = torch.randn(3, 67, 32, generator=CHANCE)  # no count divides the rows
LABELS = torch.randint(WIDTH, (3, 67), generator=CHANCE)
IGNORING = LABELS.masked_fill(torch.arange(67) < 9, -100)
WEIGHTS = torch.rand(WIDTH, generator=CHANCE)
LOGITS_BYTES = 3 * 67 * WIDTH * 4
BUDGET = 2 * WIDTH * 33 * 4 + LOGITS_BYTES  # the head, its gradient, and less than eager's three copies of the logits


def headed(**options):
    return Stack(2, head=nn.Linear(32, WIDTH, **options))


def flat_loss(logits, labels=IGNORING, **options):
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def preference(logits):
    scores = logits[:, :-1].log_softmax(-1).gather(2, LABELS[:, 1:, None]).squeeze(-1).sum(1)
    return -functional.logsigmoid(scores[0] - scores[1:]).mean()


def scaled_in_place(logits):
    logits /= 0.7
    return flat_loss(logits)


def sliced_and_scaled(logits):
    logits = logits[:, :-1]
    logits.div_(0.7)
    return flat_loss(logits, LABELS[:, 1:])


def with_banned_columns(logits):
    logits[..., [0, 5]] = -1e4
    logits[:, :, 7] = 0
    return flat_loss(logits)


def mixture(logits):
    sharp, flat = logits.log_softmax(-1), (logits / 3).log_softmax(-1)
    return functional.nll_loss(torch.stack([sharp, flat]).logsumexp(0).flatten(0, 1), LABELS.flatten())


LOSSES = {
    "ignored labels": flat_loss,
    "smoothing and class weights": lambda logits: flat_loss(logits, weight=WEIGHTS, label_smoothing=0.1),
    "a count of items": lambda logits: flat_loss(logits.float(), reduction="sum") / torch.tensor(150),
    "soft-capping": lambda logits: flat_loss(30 * torch.tanh(logits / 30)),
    "shifted": lambda logits: functional.cross_entropy(
        logits[..., :-1, :].contiguous().view(-1, WIDTH), LABELS[:, 1:].flatten()
    ),
    "classes second": lambda logits: functional.cross_entropy(logits.transpose(1, 2), IGNORING),
    "masked rows": lambda logits: functional.cross_entropy(logits[IGNORING >= 0], LABELS[IGNORING >= 0]),
    "weighted tokens": lambda logits: (flat_loss(logits, reduction="none") * WEIGHTS[:201]).sum(),
    "z-loss": lambda logits: flat_loss(logits) + 1e-2 * logits.logsumexp(-1).square().mean(),
    "picked less normaliser": lambda logits: (
        (logits.gather(-1, LABELS[..., None])[..., 0] - logits.logsumexp(-1)).sum(1).max()
    ),
    "with accuracy": lambda logits: (
        flat_loss(logits) + (logits.argmax(-1) == LABELS).float().mean() + logits.max(-1).values.mean()
    ),
    "preference": preference,
    "picked by index": lambda logits: -logits.log_softmax(-1)[torch.arange(3)[:, None], range(67), IGNORING].mean(),
    "a distribution": lambda logits: -torch.distributions.Categorical(logits=logits).log_prob(LABELS).mean(),
    "in place": scaled_in_place,
    "in place on a slice": sliced_and_scaled,
    "assigned columns": with_banned_columns,
    "a stack": mixture,
    "beside a detached copy": lambda logits: flat_loss(logits - logits.detach().tanh()),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_in_the_users_loop_is_split(name):
    def step(model, _):
        return backward(LOSSES[name](model(X)))

    model = headed()
    ours = train(model, step, BUDGET)
    assert_close(ours, train(model, step))
    assert ours.peak <= 1.01 * BUDGET


def test_logits_may_be_scored_after_the_update_if_there_is_room_for_a_copy_of_the_head():
    def step(model, _):
        backward(flat_loss(logits := model(X)))
        torch.optim.SGD(model.parameters(), 0.5).step()
        return logits.detach().logsumexp(-1)

    model = headed()
    assert_close(train(model, step, BUDGET), train(model, step))


def test_distillation_splits_the_teacher_too():
    def step(model, _):
        with torch.no_grad():
            wanted = (model(X.flip(1)) / 2).softmax(-1)
        return backward(functional.kl_div((model(X) / 2).log_softmax(-1), wanted, reduction="batchmean"))

    model = headed()
    ours = train(model, step, BUDGET)
    assert_close(ours, train(model, step))
    assert ours.peak <= 1.01 * BUDGET


def test_the_heads_product_runs_once_for_a_summed_loss():
    class Flops(torch.utils._python_dispatch.TorchDispatchMode):
        total = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if "mm" in op.__name__:
                self.total += 2 * args[-2].numel() * args[-1].shape[1]
            return op(*args, **(kwargs or {}))

    model = planner.torch.apply(nn.Sequential(nn.Linear(32, WIDTH)), BUDGET)
    for _ in range(4):
        model.zero_grad()
        with Flops() as flops:
            flat_loss(model(X)).backward()
    assert planner.torch.report(model).split
    assert flops.total == 2 * (2 * 201 * 32 * WIDTH)  # the product, and its weight's gradient


class Gated(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.up, self.drop, self.down = nn.Linear(32, 2 * WIDTH), nn.Dropout(dropout), nn.Linear(WIDTH, 32)

    def forward(self, x):
        gate, value = self.up(x).chunk(2, -1)
        return self.down(self.drop(functional.silu(gate) * value))


@pytest.mark.parametrize("dropout", [0.0, 0.2])
def test_a_wide_mlp_is_split_unless_it_draws_masks(dropout):
    def step(model, number):
        return backward(model(X[:, : 67 - 3 * number]).square().mean())

    model = Stack(2, lambda: Gated(dropout))
    ours, eager = train(model, step, "min"), train(model, step)
    assert_close(ours, eager)
    assert bool(planner.torch.report(ours.model).split) == (ours.peak < 0.4 * eager.peak) == (not dropout)


def test_a_gradient_of_the_gradient_passes_through_a_split():
    def step(model, _):
        point = X.clone().requires_grad_()
        loss = flat_loss(model(point))
        [slope] = torch.autograd.grad(loss, point, create_graph=True)
        return backward(loss + 100 * slope.square().sum())

    model = headed()
    assert_close(train(model, step, "min", steps=2), train(model, step, steps=2))


def test_bfloat16_is_no_further_from_float64_than_eager_is():
    def step(model, _):
        return backward(
            flat_loss(
                model(X.bfloat16().to(model.head.weight.dtype)).to(
                    torch.promote_types(model.head.weight.dtype, torch.float32)
                )
            )
        )

    def error(run):
        return (run.results[0][-3].double() - exact.results[0][-3]).norm()

    model = nn.Module.bfloat16(Stack(0, head=nn.Linear(32, WIDTH)))
    ours, eager = train(model, step, BUDGET // 2, steps=1), train(model, step, steps=1)
    exact = train(model.double(), step, steps=1)
    assert ours.peak < eager.peak / 2
    assert error(ours) <= 1.001 * error(eager)


def test_an_ample_budget_splits_nothing():
    def step(model, _):
        logits = model(X)
        assert type(logits) is torch.Tensor
        return backward(flat_loss(logits))

    model = headed()
    assert_identical(train(model, step, "1GiB"), train(model, step))


def test_logits_that_are_read_are_right_and_the_miss_is_told():
    model = headed()
    expected = model(X)
    logits = planner.torch.apply(model, BUDGET)(X)
    flat_loss(logits).backward()
    assert (logits.shape, logits.dtype, logits.requires_grad) == (expected.shape, torch.float32, True)
    with pytest.warns(planner.torch.BudgetWarning, match="head .* was read whole"):
        torch.save(logits, file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue())), expected)
    assert repr(logits) == repr(expected)
    assert logits.detach().numpy()[1, 2, 3] == expected[1, 2, 3].item()


@pytest.mark.parametrize("change", [lambda weight: weight.detach().add_(1), lambda weight: weight.data.add_(1)])
def test_logits_read_after_the_weights_changed_are_an_error(change):
    model = planner.torch.apply(headed(), BUDGET)
    logits = model(X)
    flat_loss(logits).backward()
    change(model.head.weight)
    with pytest.raises(planner.PlannerError, match="have been changed"):
        logits.argmax(-1)


def test_with_every_label_ignored_the_loss_is_nan_and_the_gradients_are_zero():
    model = planner.torch.apply(headed(), BUDGET)
    assert backward(flat_loss(model(X), torch.full_like(LABELS, -100))).isnan()
    assert not model.head.weight.grad.any()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_is_split_too(mode):
    model = headed()
    with mode():
        expected = flat_loss(model(X)), model(X).argmax(-1)
        logits = planner.torch.apply(model, BUDGET)(X)
        torch.testing.assert_close((flat_loss(logits), logits.argmax(-1)), expected)
    assert planner.torch.report(model).highest_peak_bytes < LOGITS_BYTES


def test_logits_read_after_a_learnt_scale_changed_are_an_error():
    model, scale = planner.torch.apply(headed(), BUDGET), torch.ones((), requires_grad=True)
    logits = model(X) * scale
    flat_loss(logits).backward()
    assert scale.grad != 0
    scale.detach().add_(1)
    with pytest.raises(planner.PlannerError, match="have been changed"):
        logits.tolist()


class Cubed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(context, gradient):
        return 3 * gradient * context.saved_tensors[0] ** 2


@pytest.mark.filterwarnings("ignore::planner.torch.BudgetWarning")
@pytest.mark.parametrize("cubed", [Cubed.apply, lambda x: Cubed.apply(x)], ids=["bound beforehand", "looked up"])
def test_a_function_of_the_users_passes_gradients_to_the_head(cubed):
    def step(model, _):
        return backward(flat_loss(cubed(model(X))))

    model = headed()
    assert_close(train(model, step, 4 * BUDGET), train(model, step))


def embedded(rows, is_tied=True, keeps_logits=False):
    embedding, head = nn.Embedding(8000, 64), nn.Linear(64, 8000, bias=False)
    head.weight, tokens = embedding.weight if is_tied else head.weight, torch.arange(rows)

    def step(model, _):
        logits = model(tokens)
        loss = functional.cross_entropy(logits, tokens)
        logits = logits if keeps_logits else None
        return backward(loss)

    return nn.Sequential(embedding, nn.Linear(64, 64), head), step


@pytest.mark.parametrize("rows", [8, 32])
@pytest.mark.parametrize("wants_lowest", [False, True])
def test_a_tied_heads_gradients_are_summed_in_place(rows, wants_lowest):
    model, step = embedded(rows)
    budget = int(3.3 * model[0].weight.nbytes)
    ours = train(model, step, "min" if wants_lowest else budget, steps=5)
    assert_close(ours, train(model, step, steps=5))
    assert ours.peak <= budget


@pytest.mark.parametrize(
    ("rows", "is_tied", "keeps_logits"), [(32, True, False), (256, True, True), (256, False, False)]
)
def test_a_share_is_of_the_unsplit_peak_though_only_a_split_step_was_seen(rows, is_tied, keeps_logits):
    model, step = embedded(rows, is_tied, keeps_logits)
    report = planner.torch.report(train(model, step, "85%").model)
    assert report.split and report.eager_peak_bytes == pytest.approx(train(model, step).peak, rel=0.02)


def test_the_unsplit_peak_of_wide_layers_holds_for_two_backward_passes():
    model = Stack(6, lambda: nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 32)))
    x = torch.randn(1024, 32)

    def step(model, _):
        y = model(x)
        y.square().mean().backward(retain_graph=True)
        return backward(y.abs().mean())

    report = planner.torch.report(train(model, step, "80%", steps=1).model)
    assert report.eager_peak_bytes == pytest.approx(train(model, step, steps=1, given_bytes=x.nbytes).peak, rel=0.03)


class EinsumHead(nn.Linear):
    def __init__(self, equation):
        super().__init__(32, 2000, bias=False)
        self.equation = equation

    def forward(self, x):
        return torch.einsum(self.equation, x, self.weight if "vd" in self.equation else self.weight.T)


@pytest.mark.parametrize("equation", ["btd,vd->btv", "...d, dv -> ...v"])
def test_a_head_written_as_an_einsum_is_split(equation):
    model, x, labels = Stack(2, head=EinsumHead(equation)), torch.randn(4, 128, 32), torch.arange(512)

    def step(model, _):
        return backward(functional.cross_entropy(model(x).flatten(0, 1), labels))

    ours = train(model, step, budget := 3 * 2**20)
    assert_close(ours, train(model, step))
    assert ours.peak <= budget


def test_the_gradient_of_logits_that_were_read_past_python_is_refused():
    model = planner.torch.apply(Stack(0, head=torch.nn.Linear(32, 2048)), "min")
    logits = model(torch.ones(4, 64, 32))
    with torch._C.DisableTorchFunctionSubclass():
        loss = logits.sin().sum()
    with pytest.raises(planner.PlannerError, match="read by code that bypasses Python, so its gradient never exists"):
        torch.autograd.grad(loss + logits.sum(), logits)


def test_logits_that_are_written_and_then_read_past_python_are_refused():
    model = planner.torch.apply(Stack(0, head=torch.nn.Linear(32, 2048)), "min")
    logits = model(torch.ones(4, 64, 32))
    logits.transpose(0, 1)[:16].zero_()
    with torch._C.DisableTorchFunctionSubclass():
        loss = logits.sin().sum()
    with pytest.raises(planner.PlannerError, match="changed in place and then read by code that bypasses Python"):
        loss.backward()
