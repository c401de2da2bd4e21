import re

import pytest

from planner.formats.plan_file import parse_plan, read_plan
from planner.ir.schedule import Schedule
from planner.support import limits
from planner.support.errors import InputError


def test_only_the_schedule_is_required_and_other_keys_are_free():
    plan = parse_plan({"schedule": {"forward": ["a", ["b"]]}, "made_by": "another tool", "budget_bytes": None})
    assert (plan.schedule, plan.sha256, plan.budget_bytes, plan.settings) == (Schedule(("a", "b"), ()), None, None, {})


def test_digits_in_quotes_are_read():
    plan = parse_plan({"schedule": {}, "version": "1", "budget_bytes": "64", "dims": {"batch": "8"}})
    assert (plan.budget_bytes, plan.settings) == (64, {"dims": {"batch": 8}})


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ([], "a plan must be an object"),
        ({"values": {}}, "this is a graph file, but a plan is expected here"),
        ({"shedule": {}}, 'Is it spelled "shedule"?'),
        ({"schedule": ["a"]}, '"schedule" must be an object'),
        ({"schedule": {"backwards": []}}, 'Did you mean "backward"?'),
        ({"schedule": {"forward": [1.5]}}, '"schedule.forward" must be text'),
        ({"schedule": {}, "version": 2}, "this release reads version 1"),
        ({"schedule": {}, "budget_bytes": -1}, '"budget_bytes" must be a number'),
    ],
)
def test_a_bad_plan_is_refused_with_its_cause(plan, message):
    with pytest.raises(InputError, match=rf"^p\.json: .*{re.escape(message)}"):
        parse_plan(plan, "p.json")


def test_the_steps_of_both_phases_count_towards_the_limit(monkeypatch):
    monkeypatch.setattr(limits, "STEPS", 4)
    assert len(parse_plan({"schedule": {"forward": ["a"] * 2, "backward": ["b"] * 2}}).schedule.steps) == 4
    with pytest.raises(InputError, match="more than the limit of 4 steps"):
        parse_plan({"schedule": {"forward": ["a"] * 2, "backward": [["b"] * 3]}})


def test_far_too_many_steps_are_refused_before_the_file_is_parsed(tmp_path):
    (tmp_path / "p.json").write_text('{"schedule": {"forward": [' + '"a",' * 2 * limits.STEPS + "broken")
    with pytest.raises(InputError, match=r"p\.json: more than the limit of 2,000,000 steps"):
        read_plan(tmp_path / "p.json")
