import copy
import gc
import io
import logging
import re
import weakref

import pytest

from tests.torch.eager.steps import Stack, backward, nn, planner, torch, train

# isort: split
from planner.torch.eager.attaching import runtime_of
from planner.torch.eager.blocks import find_blocks

X = torch.randn(512, 32, generator=torch.Generator().manual_seed(0))
pytestmark = pytest.mark.filterwarnings("error::planner.torch.BudgetWarning")


def step(model, _=0):
    return backward(model(X).square().mean())


def test_a_budget_that_eager_meets_recomputes_nothing_and_ends_with_no_mode():
    modes, eager = [], train(Stack(), step, given_bytes=X.nbytes)
    model = Stack()
    model.layers[1].register_forward_hook(lambda *_: modes.append(torch._C._len_torch_dispatch_stack()))
    ours = train(model, step, int(1.01 * eager.peak))
    assert modes == [1, 0, 0, 0]
    assert planner.torch.report(ours.model).recomputed == {}


def test_the_report_has_the_measured_peak_and_a_verified_plan_with_its_bound(caplog):
    eager = train(Stack(), step, given_bytes=X.nbytes)
    with caplog.at_level(logging.INFO, "recompute"):
        ours = train(Stack(), step, "60%", given_bytes=X.nbytes)
        report = planner.torch.report(ours.model)
    assert report.eager_peak_bytes == pytest.approx(eager.peak, rel=0.02)
    assert report.budget_bytes == int(0.6 * report.eager_peak_bytes)
    assert report.peak_bytes == pytest.approx(ours.peaks[-1], rel=0.02)
    assert report.plan.lower_bound_us <= report.plan.time_us < 1.05 * report.plan.lower_bound_us
    assert "layers.*.2" in str(report)
    assert len(caplog.records) == 1


def test_an_activation_that_the_program_still_holds_is_not_made_a_second_time():
    model, held = planner.torch.apply(Stack(), "min"), []
    for layer in model.layers:
        layer[1].register_forward_hook(lambda _, __, result: held.append(result))
    for _ in range(2):
        step(model)
    assert planner.torch.report(model).recomputed.keys() & {"layers.*.1", "layers.*.2"} == {"layers.*.2"}


def test_the_report_tells_of_the_whole_job():
    report = planner.torch.report(train(Stack(), step, "60%", steps=5).model)
    assert report.steps == {"recorded": 1, "planned": 4, "eager": 0, "careful": 0}
    assert report.step_time_us > 0 and report.planning_time_us > 0
    assert not report.is_peak_measured and "latest step (modelled)" in str(report)


def test_a_model_that_is_trained_but_never_called_says_so():
    model = planner.torch.apply(nn.Linear(32, 32), "1MiB")
    with pytest.warns(planner.torch.BudgetWarning, match="not enforced"):
        model.forward(X).sum().backward()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_model_with_a_budget_can_be_scripted():
    model = planner.torch.apply(nn.Sequential(nn.Linear(32, 32), nn.Tanh()), "1MiB")
    assert torch.equal(torch.jit.script(model)(X), model(X))


def test_weights_that_are_too_large_are_refused_at_once():
    with pytest.raises(planner.BudgetError, match="the weights alone take"):
        planner.torch.apply(Stack(), "10KiB")


def test_a_budget_below_the_lowest_peak_warns_and_then_names_a_peak_that_is_met():
    model = planner.torch.apply(Stack(), "300KiB", split=False)
    with pytest.warns(planner.torch.BudgetWarning, match="over the budget of 300.0 KiB"):
        step(model)
    model.zero_grad()
    with pytest.raises(planner.BudgetError, match=r"It holds .* of weights") as refusal:
        step(model)
    lowest = int(re.search(r"([\d,]+) bytes", str(refusal.value))[1].replace(",", ""))
    assert lowest < 0.4 * train(Stack(), step).peak


def test_a_miss_is_told_once_with_its_cause():
    model = planner.torch.apply(Stack(), "1MiB", split=False)
    with pytest.warns(planner.torch.BudgetWarning, match="without gradients") as said, torch.no_grad():
        model(X.repeat(8, 1))
        model(X.repeat(9, 1))
    assert len(said) == 1


@pytest.mark.parametrize("is_announced", [False, True])
def test_the_optimizers_state_counts(is_announced):
    model, x = Stack(), X[:256]
    optimizer = torch.optim.Adam(model.parameters())
    state_bytes = 2 * sum(weight.nbytes for weight in model.parameters())
    budget = train(model, lambda model, _: backward(model(x).sum())).peak
    planner.torch.apply(model, budget, optimizer=optimizer if is_announced else None)
    for _ in range(3):
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    report = planner.torch.report(model)
    assert report.recomputed
    assert report.eager_peak_bytes >= budget + state_bytes
    assert report.highest_peak_bytes <= budget


def test_keep_and_recompute_name_modules_and_ops():
    ours = train(Stack(), step, "1GiB", recompute="gelu")
    assert planner.torch.report(ours.model).recomputed == {"layers.*.2": 6 * 512 * 48 * 4}
    ours = train(Stack(), step, "85%", keep="gelu")
    assert set(planner.torch.report(ours.model).recomputed) & {"layers.*.0", "layers.*.2"} == {"layers.*.0"}


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_leaves_nothing_behind(error):
    def fail(*_):
        raise error

    model = planner.torch.apply(Stack(), "60%")
    with model.layers[3].register_forward_hook(fail), pytest.raises(error):
        model(X)
    assert torch._C._len_torch_dispatch_stack() == torch._C._len_torch_function_stack() == 0
    assert torch.func.grad(torch.sin)(torch.zeros(())) == 1  # which refuses to run under saved-tensor hooks
    step(model)


def test_a_skipped_backward_frees_every_activation_without_the_collector():
    model, storages = planner.torch.apply(Stack(), "60%"), []
    for module in model.modules():
        module.register_forward_hook(lambda _, __, result: storages.append(weakref.ref(result.untyped_storage())))
    gc.disable()
    try:
        for _ in range(3):
            step(model)
            model.zero_grad()
            model(X).sum()
            assert [storage for storage in storages if storage() is not None] == []
    finally:
        gc.enable()


def test_remove_leaves_the_model_and_pytorch_as_they_were():
    gc.collect()
    model = Stack()
    before = [set(vars(module)) for module in model.modules()], list(model.state_dict()), type(model)
    assert planner.torch.apply(model) is model
    step(model)
    assert planner.torch.report(model).budget_bytes > 2**20  # what the machine has
    planner.torch.remove(model)
    assert ([set(vars(module)) for module in model.modules()], list(model.state_dict()), type(model)) == before
    assert not model._forward_pre_hooks
    with pytest.raises(planner.InputError, match="has no budget"):
        planner.torch.report(model)


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_has_the_budget_and_weights_of_its_own(duplicate):
    model = planner.torch.apply(Stack(), "60%")
    step(model)
    expected = [weight.grad for weight in model.parameters()]
    model.zero_grad()
    twin = duplicate(model)
    for _ in range(3):
        twin.zero_grad()
        step(twin)
    assert all(weight.grad is None for weight in model.parameters())
    assert all(map(torch.equal, expected, (weight.grad for weight in twin.parameters())))
    assert planner.torch.report(twin).recomputed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"budget": "lots"}, "cannot read the size"),
        ({"optimizer": "adamm"}, "unknown optimizer"),
        ({"optimizer": torch.optim.Adam}, "torch.optim object"),
        ({"reserve": "5%"}, "reserve is a size"),
    ],
)
def test_a_bad_argument_is_named_and_changes_nothing(arguments, message):
    with pytest.raises(planner.InputError, match=message):
        planner.torch.apply(model := nn.Linear(2, 2), **arguments)
    assert not model._forward_pre_hooks


def test_new_lengths_reuse_the_plan_and_come_to_trust_it(caplog):
    model, watched = planner.torch.apply(Stack(), "1500KiB"), []
    with caplog.at_level(logging.INFO, "recompute"):
        for rows in (512, 480, 400, 470, 350):
            loss = model(X[:rows]).square().mean()
            loss.register_hook(lambda _: watched.append(torch._C._len_torch_dispatch_stack()))
            loss.backward()
            model.zero_grad()
    assert (len(caplog.records), watched) == (1, [1, 0, 0, 0, 0])
    assert planner.torch.report(model).recomputed


def test_a_step_that_ran_as_eager_turns_careful_when_the_data_selects_more_rows():
    class Selecting(Stack):
        def forward(self, x):
            return super().forward(x[x[:, 0] > 0])

    def selecting_step(model, number):
        return backward(model(X.abs() if number == 4 else X).square().mean())

    eager = train(Selecting(12), selecting_step, steps=5, given_bytes=2 * X.nbytes)
    ours = train(Selecting(12), selecting_step, budget := int(1.05 * eager.peaks[0]), steps=5, given_bytes=2 * X.nbytes)
    assert ours.peak <= budget < 0.7 * eager.peak


class Bottleneck(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch = nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32)) for _ in range(3)))

    def forward(self, x):
        return x + self.branch(x)


def test_a_residual_block_is_one_block_though_its_branch_is_a_list_of_like_layers():
    model = Stack(4, Bottleneck)
    assert find_blocks(model) == [[layer] for layer in model.layers]


class Adapter(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.first, self.second = nn.Linear(32, 32), nn.Linear(32, 2), nn.Linear(2, 32)


class AdaptedLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.mlp = (nn.ModuleDict({name: Adapter() for name in names}) for names in ("qkvo", "gud"))


def test_a_layer_is_one_block_though_each_of_its_products_has_an_adapter():
    model = Stack(4, AdaptedLayer)
    assert find_blocks(model) == [[layer] for layer in model.layers]


def test_of_two_inputs_that_could_go_the_one_that_is_cheaper_to_make_again_goes():
    depths = iter([4, 1, 2])
    model = Stack(3, lambda: nn.Sequential(*(nn.Linear(32, 32) for _ in range(next(depths))), nn.Tanh()))
    planner.torch.apply(model, "1GiB", split=False)
    loss = model(X).sum()
    room = runtime_of(model).shared.room
    room.to_floor()
    assert [maker.path for maker, _, _ in room.deep_candidates(is_last_resort=True)] == ["layers.1", "layers.0"]
    loss.backward()


def test_the_unplanned_peak_of_a_split_head_does_not_multiply_a_kernels_copy_of_the_weight():
    def step(model, _):
        with torch.autocast("cpu", torch.bfloat16):
            loss = nn.functional.cross_entropy(model(X), torch.arange(len(X)))
        return backward(loss)

    model = Stack(1, head=nn.Sequential(nn.Linear(32, 128), nn.Tanh(), nn.Linear(128, 8192)))
    ours = planner.torch.report(train(model, step, "60%").model)
    assert ours.split
    assert ours.eager_peak_bytes < 1.2 * train(model, step).peak


def test_an_optimizers_state_counts_once():
    model = planner.torch.apply(
        Stack(block=lambda: torch.nn.Sequential(torch.nn.Linear(32, 4096), torch.nn.Linear(4096, 32))), "1GiB"
    )
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for _ in range(3):
        model(torch.ones(2, 32)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    weight_bytes = sum(weight.nbytes for weight in model.parameters())
    assert planner.torch.report(model).eager_peak_bytes == pytest.approx(4 * weight_bytes, rel=0.03)


def test_sources_that_a_recorded_pass_lets_go_of_late_hide_none_of_its_rise():
    class Scored(Stack):
        def __init__(self):
            super().__init__(0, head=torch.nn.Linear(32, 16))

        def forward(self, x, labels):
            return torch.nn.functional.cross_entropy(self.head(x), labels)

    def step(model, _):
        return backward(model(x, labels))

    x, labels = torch.ones(256, 32), torch.arange(256) % 16
    eager = train(Scored(), step, given_bytes=x.nbytes + labels.nbytes)
    ours = train(Scored(), step, eager.peak + 100, steps=1, split=False)
    assert planner.torch.report(ours.model).eager_peak_bytes == pytest.approx(eager.peak, rel=0.02)
