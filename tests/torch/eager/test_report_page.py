"""The printed report of a run, its JSON and its page, against each other."""

import re

import pytest

pytest.importorskip("torch")

import torch

import planner
from tests.cli.pages import cells, names_shown, page_data
from tests.torch.estimate.language_model import LanguageModel, tokens


def reported(seq, budget, steps=3):
    model = planner.torch.apply(LanguageModel(vocabulary=4000, width=32), budget)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    for _ in range(steps):
        model(tokens(1, seq)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return planner.torch.report(model)


@pytest.mark.parametrize(("seq", "budget", "steps"), [(1024, "25%", 3), (8, "1GiB", 3), (1024, "min", 1)])
def test_the_page_says_what_the_report_says(tmp_path, seq, budget, steps):
    report = reported(seq, budget, steps)
    report.save_html(tmp_path / "page.html")
    data, printed = page_data(tmp_path / "page.html"), " ".join(str(report).split())
    assert {key: data[key] for key in report.to_json()} == report.to_json()
    assert (data["name"], data["device"], data["optimizer"]) == ("LanguageModel", "cpu", "AdamW")
    assert [max(run["live"]) for run in data["runs"]] == [report.eager_peak_bytes, report.peak_bytes]
    figures = [f"{label} {figure}" for label, figure, _ in data["figures"]]
    assert [text for text in (data["headline"][0], *figures) if text not in printed] == []
    assert [row[0] for row in cells(data, "choices") if row[2] != "-"] == list(report.split) == ["head"] * (seq > 8)
    assert [text for text in names_shown(data) if re.search(r"_\d|stage|background|parameters", text)] == []
    assert ("optimizer's update" in " ".join(data["notes"])) == (budget != "25%")


def test_the_optimizers_state_is_not_counted_as_weights(tmp_path):
    reported(8, "1GiB").save_html(tmp_path / "page.html")
    held = {holder: size for holder, _, size in cells(page_data(tmp_path / "page.html"), "modules")}
    # 281,056 weights of 4 bytes, their gradients, AdamW's two moments, and the one copy that its update makes.
    assert held["weights"] == held["gradients"] == held["optimizer temporaries"] == "1.07 MiB"
    assert held["optimizer state"] == "2.14 MiB"


def test_a_step_over_the_budget_is_not_shown_in_green(tmp_path):
    with pytest.warns(planner.torch.BudgetWarning):
        report = reported(8, "4MiB", steps=1)
    report.save_html(tmp_path / "page.html")
    assert not report.fits
    assert page_data(tmp_path / "page.html")["headline"] == ["The latest step went over the budget.", "red"]
