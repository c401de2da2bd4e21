"""Offloading, on the simulated card."""

import contextlib
import gc
import logging
import pickle
import random
import sys

import pytest

from tests.torch.eager.steps import Stack, backward, nn, planner, torch

pytest.importorskip("torch")
from planner.support.errors import InvalidSchedule
from planner.torch.eager.attaching import runtime_of
from planner.torch.eager.offloading import orders
from planner.torch.eager.offloading.link import Link
from planner.torch.eager.offloading.offloader import Offloader
from planner.torch.eager.offloading.pinned import PinnedMemory
from tests.torch.card import Stream
from tests.torch.eager.test_on_a_card import MIB, plain_step, rows, train
from tests.torch.linked_card import SLOW, LinkedCard


def linked(copies="late", **options):
    return LinkedCard(copies, rates=SLOW, **options)


def deep(card):
    return Stack(12, lambda: nn.Sequential(nn.Linear(32, 48), nn.GELU(), nn.Dropout(0.3), nn.Linear(48, 32)))


@pytest.fixture(scope="module")
def eager():
    results, peaks, _ = train(deep, card=linked())
    return results, max(peaks)


def reruns_of_products(card):
    return card.ops[torch.ops.aten.addmm.default] - 4 * 24


@pytest.mark.parametrize("copies", ["early", "late"])
def test_it_takes_the_place_of_the_dear_recomputing_and_changes_no_result(eager, copies):
    expected, budget, cards = eager[0], int(0.4 * eager[1]), (linked(copies), linked(copies))
    train(deep, budget, card=cards[0], split=False)
    found, peaks, report = train(deep, budget, card=cards[1], split=False, offload="64MiB")
    assert found == expected and not cards[1].races
    assert max(peaks) <= budget
    assert 0 < report.host_bytes <= 64 * MIB
    assert reruns_of_products(cards[1]) <= 12 < reruns_of_products(cards[0])  # only the first step has any
    assert cards[1].carried_bytes["to card"] <= 1.2 * cards[1].carried_bytes["to host"]
    assert report.plan.peak_bytes <= 1.05 * budget


def test_the_first_step_fits_when_the_layers_inputs_alone_would_not():
    def very_deep(card):
        return Stack(64)

    expected = train(very_deep, card=linked(), steps=2)[0]
    budget = 20 * rows().nbytes
    found, peaks, _ = train(very_deep, budget, card=(card := linked()), steps=2, split=False, offload="32MiB")
    assert found == expected and max(peaks) <= budget
    assert card.ops[torch.ops.aten.addmm.default] <= 2 * 64 * 3  # no layer ran a third time


def test_the_hosts_limit_holds_and_its_memory_is_pinned_once(eager):
    def step(model, number, card):
        loss = plain_step(model, number, card)
        pinned.append(sum(slab.nbytes for slab in card.pinned.values()))
        return loss

    pinned = []
    found, _, report = train(deep, int(0.4 * eager[1]), step, card=linked(), split=False, offload="1.5MiB")
    assert found == eager[0]
    assert MIB <= report.host_bytes <= pinned[1] == pinned[-1] <= 1.5 * MIB


@pytest.mark.parametrize("share", [1.5, 0.95])
def test_nothing_is_sent_where_that_gains_nothing(eager, share):
    train(deep, int(share * eager[1]), card=(card := linked()), offload="64MiB")
    assert not card.pinned


@pytest.mark.parametrize(
    ("caller", "copies"),
    [("send", "early"), ("fetch", "early"), ("clear_card", "late"), ("take", "late"), ("__del__", "late")],
)
def test_each_wait_is_needed(eager, monkeypatch, caller, copies):
    def unless_called_by_it(wait):
        def maybe(*args):
            frames = (sys._getframe(depth).f_code.co_name for depth in range(2, 5))
            return None if caller in frames else wait(*args)

        return maybe

    def step(model, number, card):
        if number == 2 and caller == "__del__":  # it is given up while copies are in flight
            with torch.random.fork_rng(), contextlib.suppress(ZeroDivisionError):
                state = card.generator.get_state()
                with model.layers[5][3].weight.register_hook(lambda *_: 1 / 0):
                    plain_step(model, number, card)
            card.generator.set_state(state)
            model.zero_grad()
            gc.collect()
            card.finish_copies()
        return plain_step(model, number, card)

    def is_right():
        found = train(deep, int(0.4 * eager[1]), step, card=(card := linked(copies)), split=False, offload="64MiB")[0]
        return found == eager[0] and not card.races

    monkeypatch.setattr("planner.torch.eager.offloading.parcel.checksum", lambda _: None)
    assert caller != "__del__" or is_right()
    owner, name = (Stream, "wait_stream") if copies == "early" else (Link, "wait")
    monkeypatch.setattr(owner, name, unless_called_by_it(getattr(owner, name)))
    assert not is_right()


def test_the_first_planned_step_checks_what_comes_back(eager, monkeypatch):
    monkeypatch.setattr(Link, "wait", lambda *_: None)
    with pytest.raises(planner.PlannerError, match="came back from the host with other contents"):
        train(deep, int(0.4 * eager[1]), card=linked(), offload="64MiB")


def test_values_are_fetched_while_the_next_layers_backward_runs(eager, monkeypatch):
    def noting(self, own, spare_bytes, fetch=Offloader.fetch_ahead):
        late_bytes.append(own.away_bytes(is_on_card=False))
        early_bytes.append(own.away_bytes(is_on_card=True))
        fetch(self, own, spare_bytes)

    late_bytes, early_bytes = [], []
    monkeypatch.setattr(Offloader, "fetch_ahead", noting)
    train(deep, int(0.4 * eager[1]), card=linked(), offload="64MiB")
    assert sum(early_bytes) > 10 * sum(late_bytes)


@pytest.mark.parametrize("ending", ["no backward", "an exception"])
def test_a_step_that_is_given_up_leaks_nothing(eager, ending):
    def step(model, number, card):
        if number == 2:
            before_bytes, memory = card.allocated_bytes, runtime_of(model).shared.offloader.memory
            with contextlib.suppress(ZeroDivisionError):
                hook = lambda *_: None if ending == "no backward" else 1 / 0  # noqa: E731
                with model.layers[-1].register_forward_hook(hook):
                    model(rows())
            left.append((memory.most_used_bytes > 0, memory.used_bytes, card.allocated_bytes - before_bytes))
        return plain_step(model, number, card)

    left = []
    train(deep, int(0.4 * eager[1]), step, card=linked(), offload="64MiB")
    assert left == [(True, 0, 0)]


def test_a_graph_that_is_kept_fetches_again():
    def step(model, number, card):
        loss = model(rows()).square().mean()
        loss.backward(retain_graph=True)
        return backward(2 * loss)

    expected, peaks, _ = train(deep, step=step, card=linked())
    found, _, report = train(deep, int(0.4 * max(peaks)), step, card=(card := linked()), split=False, offload="64MiB")
    assert found == expected and report.host_bytes and not card.races


def test_memory_that_cannot_be_pinned_is_told_of_and_done_without(eager):
    with pytest.raises(planner.torch.BudgetWarning, match="only 0 B of host memory could be pinned"):
        train(deep, int(0.4 * eager[1]), card=linked(pinnable_bytes=0), offload="64MiB")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("planner.torch.eager.runtime.warn", (said := []).append)
        found, peaks, _ = train(deep, int(0.4 * eager[1]), card=linked(pinnable_bytes=0), split=False, offload="64MiB")
    assert found == eager[0] and max(peaks) <= 0.4 * eager[1] and len(said) == 1


def test_on_a_cpu_the_log_says_that_there_is_nowhere_to_move_them(caplog):
    model = pickle.loads(pickle.dumps(planner.torch.apply(nn.Sequential(*Stack().layers), "50%", offload="1GiB")))
    with caplog.at_level(logging.INFO, "recompute"):
        model(rows()).sum().backward()
    assert "nothing is offloaded" in caplog.text
    assert planner.torch.report(model).host_bytes == 0


@pytest.mark.parametrize("offload", [True, -1, "50%", "lots", None])
def test_offload_is_a_size(offload):
    with pytest.raises(planner.InputError):
        planner.torch.apply(Stack(), "50%", offload=offload)


def test_pinned_stretches_never_overlap():
    chance, held = random.Random(0), {}
    memory = PinnedMemory(100_000, lambda size: torch.zeros(size, dtype=torch.uint8), print)
    for number in range(1, 250):
        room_bytes, size = memory.room_bytes, chance.randrange(1, 30_000)
        if (extents := memory.take(size)) is None:
            assert size > room_bytes - 512
            memory.give_back(held.pop(chance.choice(list(held)))[0])
        else:
            held[number] = extents, size
            assert sum(len(piece.fill_(number)) for piece in memory.pieces(extents, size)) == size
        assert all((torch.cat(memory.pieces(*each)) == key).all() for key, each in held.items())
    assert memory.pinned_bytes <= 100_000


def stops(room_bytes, forward_us=100.0):
    levels = [orders.Level(0, (40, 30, 20, 10)), orders.Level(0.1, (30, 20, 10)), orders.Level(9, (10,))]
    return [orders.Stop(levels, forward_us, room_bytes)] * 10


@pytest.mark.parametrize(
    ("room_bytes", "host_bytes", "forward_us", "kept_bytes", "waits"),
    [(300, 1000, 100, 100, False), (300, 300, 100, 60, False), (100, 1000, 10, 60, True), (50, 60, 100, 10, True)],
)
def test_orders_recompute_only_what_the_link_and_the_host_cannot_take(
    room_bytes, host_bytes, forward_us, kept_bytes, waits
):
    found = orders.make_orders(stops(room_bytes, forward_us), orders.Means(host_bytes, 1.0, 1e9, 0.0))
    assert found.is_enough and found.waits == waits
    assert found.by_stop[0].kept_bytes == kept_bytes


@pytest.mark.parametrize(
    ("order", "fault"),
    [((100, 100), "limit of the host"), ((60, 30), "copies in flight"), ((10, 20), "more than it keeps")],
)
def test_the_verifier_refuses_orders_that_do_not_hold(order, fault):
    with pytest.raises(InvalidSchedule, match=fault):
        orders.verify(stops(300), orders.Means(500, 1, 1e9, 0), orders.Orders([orders.Order(*order)] * 10, False, True))
