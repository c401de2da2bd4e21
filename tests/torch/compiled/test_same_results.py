"""Loss, gradients, buffers and the generator's state equal those of the unplanned graph, bit for bit."""

import pytest

import planner
from tests.torch.training import Cnn, Mlp, assert_identical, gpt2, nn, quick, torch, train, unplanned, wasteful_plan


class Counting(nn.Module):
    """PyTorch's own budget recomputes the sum after the buffer has moved on."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(16))
        self.register_buffer("count", torch.zeros(16))

    def forward(self, x):
        y = (x * self.weight + self.count).sin()
        self.count.add_(1)
        return y.cos().sum()


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 16), nn.Linear(16, 16)
        self.second.weight = self.first.weight

    def forward(self, x):
        left, right = self.second(self.first(x).tanh()).split(8, dim=1)
        return (left * torch.randn_like(right) + torch.zeros_like(right) * torch.tensor([2.0])).sin().sum()


class Nested(Mlp):
    def forward(self, x):
        y = self.features(x)
        return {"all": y, "parts": [y[0], (y.t(), None)], "given": x, "mean": y.mean(0), "sign": y > 0}


def under_autocast(call, batch):
    with torch.autocast("cpu", torch.bfloat16):
        return call(batch)


def of_nested(call, batch):
    result = call(batch)
    return result["parts"][0].sum() + result["parts"][1][0].square().mean() + result["mean"].sum()


CASES = {
    "dropout": (lambda: Mlp(16, 3, dropout=0.3), (32, 16), {}),
    "batch norm": (lambda: Cnn(3), (4, 3, 8, 8), {}),
    "buffer update": (Counting, (8, 16), {}),
    "tied weights": (Tied, (8, 16), {}),
    "autocast": (lambda: Mlp(16, 3, dropout=0.1), (32, 16), {"loss_of": under_autocast}),
    "accumulation": (lambda: Mlp(16, 3, dropout=0.1), (32, 16), {"accumulate": 2}),
    "nested outputs": (lambda: Nested(16, 3), (32, 16), {"loss_of": of_nested}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_lowest_peak_and_random_reruns_change_no_bit(case):
    build, shape, how = CASES[case]
    model, batches = build(), [torch.randn(shape) for _ in range(4)]
    expected = train(model, unplanned, batches, **how)

    lowest = quick("min")
    assert_identical(train(model, lowest, batches, **how), expected)

    wasteful = quick(plan=wasteful_plan(lowest.last_plan.simulations.problem.graph, seed=0))
    assert_identical(train(model, wasteful, batches, **how), expected)
    assert max(wasteful.last_plan.schedule.reruns.values()) > 1


def test_gpt2_with_dropout_changes_no_bit():
    def loss_of(call, ids):
        return call(input_ids=ids, labels=ids).loss

    model, batches, backend = gpt2(), torch.randint(128, (3, 4, 64)), quick("min")
    assert_identical(train(model, backend, batches, loss_of), train(model, None, batches, loss_of))
    assert any("dropout" in name for name in backend.last_plan.recomputed)


def test_a_changing_batch_size_is_planned_anew_without_recompiling():
    model, backend = Mlp(16, 4, dropout=0.2), quick("330KiB")
    batches = [torch.randn(size, 16) for size in (200, 100, 300, 290, 8, 310, 150, 320, 330, 340, 350, 360)]
    peaks = []

    def loss_of(call, batch):
        loss = call(batch)
        peaks.append((backend.last_plan.baseline.peak_bytes, backend.last_plan.peak_bytes))
        return loss

    assert_identical(train(model, backend, batches, loss_of), train(model, unplanned, batches))
    assert len({baseline for baseline, _ in peaks}) == len(batches)
    assert max(peak for _, peak in peaks) <= 330 * 1024 < max(baseline for baseline, _ in peaks)


class WithLogits(Cnn):
    def __init__(self):
        super().__init__(2)
        self.head, self.dropout = nn.Linear(4, 4), nn.Dropout(0.5)

    def forward(self, x):
        y = self.dropout(self.layers(x))
        return y.square().mean(), self.head(y)


def test_an_output_that_gets_its_first_gradient_late_gets_it_right():
    def loss_of(call, batch):
        x, uses_logits = batch
        loss, logits = call(x)
        return loss + logits.sin().sum() if uses_logits else loss

    model, batches = WithLogits(), [(torch.randn(4, 3, 8, 8), used) for used in (False, False, True, True)]
    assert_identical(train(model, quick("min"), batches, loss_of), train(model, None, batches, loss_of))


def test_an_input_changed_before_such_a_gradient_is_an_error_not_a_wrong_gradient():
    x = torch.randn(4, 3, 8, 8)
    model = WithLogits()
    _, logits = torch.compile(model, backend=quick())(x)
    model.head.bias.detach().add_(1)
    with pytest.raises(planner.PlannerError, match="changed in place"):
        logits.sum().backward()


def test_backward_runs_twice_when_the_graph_is_retained():
    def loss_of(call, batch):
        loss = call(batch)
        loss.backward(retain_graph=True)
        return loss

    model, batches = Mlp(16, 3, dropout=0.2), torch.randn(2, 32, 16)
    assert_identical(train(model, quick("min"), batches, loss_of), train(model, None, batches, loss_of))


def test_saved_tensor_hooks_see_what_the_plan_saves():
    packed = []

    def loss_of(call, batch):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: packed.append(t.nbytes) or t.clone(), lambda t: t):
            return call(batch)

    model, batches, backend = Mlp(16, 3, dropout=0.2), torch.randn(2, 32, 16), quick("min")
    assert_identical(train(model, backend, batches, loss_of), train(model, None, batches))
    assert sum(packed) >= 2 * backend.last_plan.saved_bytes > 0


def test_a_model_that_overwrites_its_input_reruns_nothing_on_the_new_contents():
    class Overwriting(Mlp):
        def forward(self, x):
            loss = super().forward((x + 1).sin())
            return loss + x.mul_(2).sum()

    def loss_of(call, batch):
        return call(batch.clone().requires_grad_().clone())

    model, batches = Overwriting(16, 2), torch.randn(2, 32, 16)
    with pytest.warns(planner.torch.BudgetWarning):
        found = train(model, quick("min"), batches, loss_of)
    assert_identical(found, train(model, unplanned, batches, loss_of))


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_a_branch_and_a_size_that_depend_on_the_data_change_no_bit():
    class Choosing(Mlp):
        def forward(self, x):
            y = torch.cond(x.sum() > 0, lambda z: z.sin().cos(), lambda z: z.tanh() * 2, (self.features(x),))
            return y[x[:, 0] > 0].exp().sum()

    model, batches, backend = Choosing(16, 2), [torch.randn(32, 16) + shift for shift in (1, -1)], quick("min")
    assert_identical(train(model, backend, batches, fullgraph=True), train(model, unplanned, batches, fullgraph=True))
    assert backend.last_plan.simulations.problem.workspace_bytes["cond"] == 32 * 16 * 4


@pytest.mark.filterwarnings("ignore:.*cannot be guaranteed")
def test_checkpoints_inside_and_around_the_model_change_no_bit():
    def checkpointed(call, x):
        return torch.utils.checkpoint.checkpoint(call, x, use_reentrant=False)

    class Checkpointing(Mlp):
        def forward(self, x):
            return checkpointed(self.features, x).sin().sum()

    model, batches = Checkpointing(16, 2, dropout=0.2), torch.randn(2, 32, 16)
    assert_identical(train(model, quick("1MiB"), batches, checkpointed), train(model, None, batches))


def test_without_gradients_the_model_runs_and_a_miss_is_told():
    model, x, backend = Mlp(16, 2), torch.randn(4, 16), quick("1B", recompute="gelu_backward", optimizer="adam")
    with torch.no_grad(), pytest.warns(planner.torch.BudgetWarning, match="a pass without gradients takes"):
        assert torch.equal(torch.compile(model, backend=backend)(x), model(x))
    assert backend.last_plan is None


OWN_GENERATOR = torch.Generator()


@torch.library.custom_op("same_results::noise", mutates_args=())
def noise(x: torch.Tensor) -> torch.Tensor:
    return torch.rand(x.shape, generator=OWN_GENERATOR)


noise.register_fake(torch.empty_like)


def test_a_custom_op_with_hidden_state_never_runs_twice_for_a_late_gradient():
    class Noisy(Mlp):
        def forward(self, x):
            y = self.features(x) * noise(x)
            return y.square().mean(), y

    def loss_of(call, batch):
        OWN_GENERATOR.manual_seed(0)
        loss, y = call(batch)
        return loss + y.sum()

    model, batches = Noisy(16, 1), torch.randn(1, 8, 16)
    assert_identical(train(model, quick("1GiB"), batches, loss_of), train(model, None, batches, loss_of))


def test_a_kernel_whose_strides_differ_from_the_traced_ones_trains():
    class Transposing(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.norm = nn.Linear(16, 16), nn.BatchNorm1d(16)

        def forward(self, x):
            return self.norm(self.linear(x).transpose(1, 2)).relu().square().mean()

    model, batches = Transposing(), torch.randn(1, 4, 8, 16)
    assert_identical(train(model, quick("min"), batches), train(model, None, batches))
