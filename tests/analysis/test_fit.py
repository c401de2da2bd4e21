from threading import Event

import pytest

import planner
from planner.analysis.fit import _largest, fit
from planner.passes.settings import Settings
from planner.solvers.task import Control
from tests.builders import document
from tests.layered import growing

QUICK = Control(effort=0)


def fitted(source, budget, over="batch", **keys):
    return fit(planner.load(source), budget, over, control=QUICK, **keys)


def test_the_largest_sizes_are_exact():
    found = fitted(growing(), 6000)
    assert (found.largest_without_plan, found.largest) == (1000, 1200)
    assert (found.plan.peak_bytes, found.plan.time_us, found.plan.dims) == (6000, 7, {"batch": 1200})
    assert found.is_proved


@pytest.mark.parametrize(("slowdown", "largest"), [("0%", 1000), ("16%", 1000), ("17%", 1200)])
def test_a_largest_slowdown_limits_the_size(slowdown, largest):
    assert fitted(growing(), 6000, max_slowdown=slowdown).largest == largest


@pytest.mark.parametrize(("budget", "plain", "planned"), [(4, 0, 0), (5, 0, 1), (6, 1, 1)])
def test_the_smallest_budgets(budget, plain, planned):
    found = fitted(growing(), budget)
    assert (found.largest_without_plan, found.largest, found.plan is None) == (plain, planned, not planned)


def test_an_override_that_raises_the_peak_lowers_the_size():
    sizes = {name: {"shape": ["batch"], "dtype": "int8"} for name in ("x", "a", "dy", "dx", "g")}
    source = document(["a = sin x", "y = sum a"], ["g = mul a dy", "dx = neg g"], {**sizes, "y": 0})
    source["forward"][0]["workspace_bytes"] = "4 * batch"  # which then coincides with dy
    found = fitted(source, 4200, settings=Settings(recompute=["a"]))
    assert (found.largest_without_plan, found.largest, found.plan.fits) == (700, 600, True)


def test_a_share_is_of_the_peak_at_the_bound_size():
    assert fitted(growing(dims={"batch": 10}), "50%", settings=Settings({"batch": 100})).budget_bytes == 300
    with pytest.raises(planner.InputError, match="--dim batch=N"):
        fitted(growing(), "50%")


def test_sizes_that_make_a_dimension_negative_are_passed_over():
    source = document(
        ["y = conv x"], sizes={"x": {"shape": ["w"], "dtype": "int8"}, "y": {"shape": ["w - 7"], "dtype": "int8"}}
    )
    assert fitted(source, 13, "w").largest == 10
    assert fitted(source, 3, "w").largest == 0


def test_an_unknown_dimension_gets_a_suggestion():
    with pytest.raises(planner.InputError, match='Did you mean "batch"'):
        fitted(growing(), 100, "bacth")


def test_an_unbound_dimension_that_hides_all_growth_is_named():
    source = document(["y = sin x"], sizes={name: {"shape": ["batch", "seq"], "dtype": "int8"} for name in "xy"})
    with pytest.raises(planner.InputError, match=r"does not grow.*--dim seq=N"):
        fitted(source, 100)


def test_a_size_beyond_what_the_model_is_made_for_is_noted():
    found = fitted(growing(meta={"trained_dims": {"batch": 512}}), 6000)
    assert found.largest == 1200
    assert "at most 512" in " ".join(found.notes)


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize(("limit", "plain"), [(1, 1), (512, 512), (1100, 1000), (1200, 1000)])
def test_the_search_stops_at_the_models_own_limit(limit, plain, split):
    found = fitted(growing(meta={"largest_dims": {"batch": limit}}), 6000, split=split)
    assert (found.largest_without_plan, found.largest, found.plan.dims) == (plain, limit, {"batch": limit})
    assert found.to_json()["next"] == {"size": limit + 1, "peak_bytes": None}
    assert f"at most {limit:,}" in " ".join(found.notes)


@pytest.mark.parametrize("limit", [1201, 0, "512", True])
def test_a_limit_that_is_not_reached_or_is_no_size_changes_nothing(limit):
    found = fitted(growing(meta={"largest_dims": {"batch": limit}}), 6000)
    assert (found.largest, found.notes) == (1200, fitted(growing(), 6000).notes)


def test_a_stopped_search_still_answers_with_a_plan_that_fits():
    control = Control(stop=Event())
    control.stop.set()
    found = fit(planner.load(growing()), 6000, "batch", control=control)
    assert 1000 <= found.largest <= 1200
    assert found.plan.fits


@pytest.mark.parametrize(
    ("peak_at", "most_tries"),
    [
        (lambda size: 5_000_000 + 700 * size, 6),
        (lambda size: 1000 + 50 * size + size * size, 14),
        (lambda size: max(9_000_000, 800 * size), 14),
        (lambda size: 300_000 * (size // 512), 30),
    ],
)
def test_the_search_takes_few_tries(peak_at, most_tries):
    tries = []
    size = _largest(lambda size: tries.append(size) or peak_at(size), 10**7, 0, 64, lambda: False)
    assert peak_at(size) <= 10**7 < peak_at(size + 1)
    assert len(tries) <= most_tries
