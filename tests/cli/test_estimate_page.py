"""The terminal, the JSON and the page of one estimate, against each other."""

import re

import pytest

pytest.importorskip("torch")

import planner
from cli.render.estimate import present
from tests.cli.pages import cells, names_shown, page_data
from tests.torch.estimate.language_model import LanguageModel, tokens

CASES = {
    "eager fits": (2048, "1GiB", True),
    "a plan splits the loss": (2048, "90MiB", True),
    "the peak is in the update": (64, "1GiB", True),
    "the update does not fit": (64, "60MiB", True),
    "the step does not fit": (1024, "100MiB", False),
}


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    (seq, budget, split), path = CASES[request.param], tmp_path_factory.mktemp("pages") / "page.html"
    question = {"device": "rtx4090", "budget": budget, "optimizer": "adamw", "split": split}
    found = planner.estimate(LanguageModel(), tokens(1, seq), html=path, **question)
    return request.param, found, page_data(path), path


def test_the_page_has_the_figures_of_the_json(case):
    _, found, data, path = case
    assert {key: data[key] for key in found.to_json()} == found.to_json()
    assert (data["peak_bytes"], data["time_us"]) == (found.plan.allocated_bytes, found.plan.time_us)
    assert data["baseline"] == {"peak_bytes": found.eager.allocated_bytes, "time_us": found.eager.time_us}
    assert "a100" not in path.read_text(encoding="utf-8")


def test_each_chart_has_the_peak_and_the_time_of_its_column(case):
    _, found, data, _ = case
    for run, curve in zip(found.runs.values(), data["runs"], strict=True):
        assert max(curve["live"]) == run.allocated_bytes
        if "first step" not in curve["title"]:
            assert sum(data["ops"][op][2] for op in curve["steps"]) == pytest.approx(run.time_us, rel=1e-4)


def test_the_page_says_what_the_terminal_says(case, capsys):
    name, found, data, _ = case
    present(found, as_json=False)
    terminal = " ".join(capsys.readouterr().out.split())
    rows = [" ".join(row) for table in ("comparison", "changes") for row in cells(data, table)]
    facts = [text for label, text in data["about"] if label != "Figures"]
    sentences = [data["headline"][0], *(sentence for sentence, _ in data["verdicts"]), *data["assumptions"]]
    assert [text for text in (*rows, *facts, *sentences, *data["code"]) if text not in terminal] == []
    assert data["headline"][1] == ("red" if "not fit" in name else "green")
    assert ("The plan runs head in" in terminal) == ("splits" in name)


def test_the_page_has_plain_names_and_keeps_the_optimizers_state_apart(case):
    name, _, data, _ = case
    assert [text for text in names_shown(data) if re.search(r"_\d|stage|background", text)] == []
    eager = {holder: size for holder, size, *_ in cells(data, "modules")}
    # 2,443,136 weights of 4 bytes, and AdamW's two moments.
    assert (eager["weights"], eager["optimizer state"]) == ("9.32 MiB", "18.64 MiB")
    assert ("optimizer's update" in " ".join(data["notes"])) == ("update" in name)
    assert any(text.startswith("language_model.py:") for text in names_shown(data))
    assert [bool(run["reruns"]) for run in data["runs"][:3]] == [False, True, True]


def test_asking_for_a_page_changes_no_figure(tmp_path):
    example, question = (LanguageModel(), tokens()), {"budget": "60MiB"}
    found = planner.estimate(*example, html=tmp_path / "page.html", **question)
    assert found.recomputed and page_data(tmp_path / "page.html")["runs"][-1]["reruns"]
    assert found == planner.estimate(*example, **question)
