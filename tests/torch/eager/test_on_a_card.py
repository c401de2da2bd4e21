"""What only shows on an accelerator, on the simulated one."""

import copy
import threading
import warnings

import pytest

from tests.torch.eager.steps import Stack, backward, nn, planner, torch

pytest.importorskip("torch")
from planner.torch.eager.full_card import FullCard
from tests.torch.card import Card

MIB = 2**20


def rows(count=2048, seed=0):
    return torch.randn(count, 32, generator=torch.Generator().manual_seed(seed))


def plain_step(model, number, card):
    return backward(model(rows()).square().mean())


def train(make, budget=None, step=plain_step, steps=4, card=None, **options):
    """Gives each step's loss and gradients, each step's peak by the card's allocator, and the model."""
    card, results, peaks = card or Card(), [], []
    with card.installed(), warnings.catch_warnings():
        warnings.simplefilter("error", planner.torch.BudgetWarning)
        torch.manual_seed(0)
        model = make(card)
        if budget is not None:
            planner.torch.apply(model, budget, **options)
        try:
            for number in range(steps):
                model.zero_grad()
                card.take_peak()
                loss = step(model, number, card)
                peaks.append(card.take_peak())
                results.append([loss.tolist(), *(each.grad.tolist() for each in model.parameters())])
            report = budget and planner.torch.report(model)
        finally:
            planner.torch.remove(model)
    return results, peaks, report


def with_dropout(card):
    return Stack(6, lambda: nn.Sequential(nn.Linear(32, 48), nn.GELU(), nn.Dropout(0.3), nn.Linear(48, 32)))


@pytest.mark.parametrize("kind", ["cuda", "mps", "async"])
def test_a_budget_is_met_by_the_allocators_own_count(kind):
    expected, eager_peaks, _ = train(with_dropout)
    budget, card = max(eager_peaks) // 2, Card(kind=kind)
    found, peaks, report = train(with_dropout, budget, card=card)
    assert found == expected
    assert 0.8 * budget < peaks[-1] <= max(peaks) <= budget
    assert report.steps["planned"] == 3
    assert len(card.threads - {threading.get_ident()}) > 0


def test_the_report_has_each_steps_own_peak_from_the_allocator():
    def step(model, number, card):
        loss = backward(model(rows([2048, 2048, 256, 1500][number])).square().mean())
        reports.append(planner.torch.report(model))
        return loss

    reports = []
    _, peaks, _ = train(with_dropout, 6 * MIB, step)
    assert [(each.peak_bytes, each.is_peak_measured) for each in reports] == [(peak, True) for peak in peaks]
    assert len(set(peaks)) == 4


def test_the_default_budget_fits_a_card_that_eager_overflows():
    def step(model, number, card):
        return backward(model(rows(2**15)).square().mean())

    def make(card):
        return Stack(12)

    with pytest.raises(torch.OutOfMemoryError):
        train(make, step=step, steps=1, card=Card(200 * MIB))
    found, _, report = train(make, "device", step, steps=3, card=Card(200 * MIB))
    assert found == train(make, step=step, steps=3)[0]
    assert report.recomputed


def test_a_card_that_is_full_before_the_budget_is_reached_has_more_dropped():
    def step(model, number, card):
        return backward(model(rows(2**14)).square().mean())

    def make(card):
        return Stack(12)

    expected, eager_peaks, _ = train(make, step=step, steps=5)
    card = Card(max(eager_peaks) * 6 // 10)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("planner.torch.eager.runtime.warn", (said := []).append)
        found, peaks, report = train(make, int(0.9 * max(eager_peaks)), step, steps=5, card=card, split=False)
    assert found == expected and report.steps["planned"] == 4
    assert card.allocator.cache_flushes and peaks[-1] > 0.6 * card.allocator.capacity_bytes
    assert all("expandable_segments:True" in message for message in said)


def test_a_card_that_is_full_of_pieces_names_the_setting_that_helps():
    def step(model, number, card):
        pieces = [torch.empty(MIB // 4 + 128) for _ in range(57)]
        del pieces[::2]
        return backward(model(rows(2**16)).square().mean())

    with pytest.raises(torch.OutOfMemoryError) as raised:
        train(with_dropout, "64MiB", step, card=Card(90 * MIB))
    assert "expandable_segments:True" in raised.value.__notes__[0]


def test_emptying_the_cache_lowers_the_aim_only_so_far_and_then_steps_calm_down():
    card, wary = FullCard(), []
    for flushes in range(1, 11):
        wary.append(card.is_wary(100))
        card.note_step(True, flushes, 1000, None)
    assert card.margin_bytes == 100 and wary == [True] * 7 + [False] * 3
    assert card.is_wary(101) and not card.is_wary(101)
    card.note_step(True, 10, 1000, 700)
    assert card.margin_bytes == 300 and card.is_wary(1)


def test_memory_that_others_take_on_the_card_counts():
    def step(model, number, card):
        held.extend([torch.zeros(MIB // 4)] * (number == 2))
        return plain_step(model, number, card)

    held = []
    _, peaks, _ = train(with_dropout, 6 * MIB, step)
    assert max(peaks) <= 6 * MIB


def test_a_step_that_fitted_as_it_was_is_caught_when_it_grows():
    class Growing(Stack):
        repeats = 1

        def forward(self, x):
            return super().forward(x.repeat(self.repeats, 1))

    def step(model, number, card):
        model.repeats = 4 if number == 3 else 1
        return backward(model(rows(512)).square().mean())

    def make(card):
        return Growing(12)

    expected, eager_peaks, _ = train(make, step=step)
    found, peaks, report = train(make, budget := 2 * eager_peaks[0], step)
    assert found == expected
    assert max(peaks) <= budget < eager_peaks[3]
    assert (report.steps["eager"], report.steps["careful"]) == (2, 1)


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.base, self.delta, self.out, self.function = (
            nn.Linear(32, 32),
            nn.Linear(32, 32),
            nn.Linear(32, 32),
            function,
        )

    def forward(self, x):
        return self.out(self.function(self.base(x), self.delta(x)).sin())


class AddsUnseen(torch.autograd.Function):
    """As a Triton kernel does, it writes through an address."""

    @staticmethod
    def forward(context, x, delta):
        x.detach().numpy()[...] += delta.detach().numpy()
        context.mark_dirty(x)
        return x

    @staticmethod
    def backward(context, gradient):
        return gradient, gradient


def test_a_write_in_place_counts_though_it_added_zero_while_it_was_watched():
    def step(model, number, card):
        for weight in (each for layer in model.layers for each in layer.delta.parameters()):
            nn.init.constant_(weight, 0.1 * (number >= 3))
        return plain_step(model, number, card)

    def make(card):
        return Stack(4, lambda: Applying(AddsUnseen.apply))

    found, _, report = train(make, "min", step, steps=5)
    assert found == train(make, step=step, steps=5)[0]
    assert report.recomputed


class DrawsOnBoth(torch.autograd.Function):
    @staticmethod
    def forward(context, x, delta):
        context.save_for_backward(mask := (torch.rand_like(x) + torch.randint(2**10, ()) / 2**10).frac())
        return x * mask + delta

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0], gradient


def test_a_function_that_runs_again_draws_again_from_the_host_and_the_card():
    def make(card):
        return Stack(4, lambda: Applying(DrawsOnBoth.apply))

    card, eager_card = Card(), Card()
    assert train(make, "min", card=card)[0] == train(make, card=eager_card)[0]
    assert card.ops[torch.ops.aten.randint.default] > eager_card.ops[torch.ops.aten.randint.default]
    assert torch.equal(card.generator.get_state(), eager_card.generator.get_state())


class Branching(nn.Module):
    def __init__(self, card, waits=True):
        super().__init__()
        self.card, self.stream, self.waits = card, card.new_stream(), waits
        self.first, self.main, self.side = (nn.Linear(32, 32) for _ in range(3))

    def forward(self, x):
        shared, card = nn.functional.gelu(self.first(x)), self.card
        main = self.main(shared)
        self.stream.wait_stream(card.current_stream)
        with card.on(self.stream):
            side = self.side(shared).tanh().sin()
        if self.waits:
            card.current_stream.wait_stream(self.stream)
        return main + side


def test_nothing_made_again_on_one_stream_is_read_too_soon_on_another():
    def make(card, waits=True):
        kinds = iter([Branching(card, waits), nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32))] * 2)
        return Stack(4, lambda: copy.copy(next(kinds)))

    train(lambda card: make(card, waits=False), steps=1, card=(faulty := Card()))
    found, _, report = train(make, "min", card=(card := Card()))
    assert found == train(make)[0]
    assert report.recomputed
    assert faulty.races
    assert card.races == []


@pytest.mark.parametrize(("capability", "widens"), [((7, 5), False), ((8, 0), True)])
def test_a_split_head_in_bfloat16_runs_on_an_older_card(capability, widens):
    def make(card):
        return Stack(2, head=nn.Linear(32, 4096, bias=False)).bfloat16()

    def step(model, number, card):
        return backward(nn.functional.cross_entropy(model(rows(512).bfloat16()).float(), torch.arange(512)))

    found, _, report = train(make, "min", step, steps=2, card=(card := Card(capability=capability)))
    expected = torch.tensor(train(make, step=step, steps=2)[0][-1][-1])
    torch.testing.assert_close(torch.tensor(found[-1][-1]), expected, rtol=0, atol=0.02 * float(expected.abs().max()))
    assert report.split
    assert bool(card.ops[torch.ops.aten.mm.dtype]) == widens


@pytest.mark.parametrize("warm_up_steps", [0, 3])
def test_a_captured_step_replays_with_eagers_gradients(warm_up_steps):
    def step(model, number, card):
        if number < warm_up_steps:
            return plain_step(model, number, card)
        x = rows()
        with card.capturing() as replay:
            loss = backward(model(x).square().mean())
        x.copy_(rows(seed=1))
        torch.manual_seed(5)
        replay()
        return loss

    with warnings.catch_warnings(action="ignore"):
        found, _, report = train(with_dropout, "min", step, warm_up_steps + 1)
    assert found == train(with_dropout, None, step, warm_up_steps + 1)[0]
    assert report.recomputed
