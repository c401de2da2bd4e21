"""The HTML page, in a real browser."""

import json
import shutil

import pytest

import planner
from planner.support.units import bytes_apart, format_bytes
from tests.builders import document, op
from tests.cli.commands import QUICK, TRANSFORMER, printed_json, run, saved
from tests.cli.odd_names import NAMES, graph_named
from tests.layered import stack

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not CHROMIUM:
        pytest.skip("no Chromium on PATH")
    with playwright.sync_playwright() as driver:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-gpu"]
        launched = driver.chromium.launch(executable_path=CHROMIUM, args=quiet)
        yield launched
        launched.close()


@pytest.fixture
def visit(browser, tmp_path):
    """Plans, if given arguments, and opens the page offline. The page must ask for nothing else and raise nothing."""
    page, path, faults = browser.new_page(offline=True), tmp_path / "page.html", []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: faults.append(message.text))
    page.on("request", lambda request: request.url == path.as_uri() or faults.append(request.url))

    def open_page(*arguments, code=0):
        plan = printed_json("plan", *arguments, "--html", path, *QUICK, code=code) if arguments else None
        page.goto(path.as_uri())
        return page, plan

    yield open_page
    page.close()
    assert faults == []


def rows(page, selector):
    return [row.split("\t") for row in page.locator(f"{selector} tr").all_inner_texts()]


def test_the_page_shows_the_figures_the_frontier_and_the_modules(visit):
    page, plan = visit(TRANSFORMER, "--budget", "50%")
    assert format_bytes(plan["peak_bytes"]) in page.inner_text("#figures")
    assert page.locator("#timelines .limit").count() == 2
    assert rows(page, "#points")[1] == [format_bytes(plan["baseline"]["peak_bytes"]), "0%", "0%"]
    assert page.locator("#frontier .mark.green").count() == len(rows(page, "#points")) - 1
    assert "every layer" in page.inner_text("#legend")
    assert rows(page, "#modules")[1][0] == "layers.* (6 layers)"


def test_pointing_and_keys_show_what_is_live(visit, tmp_path):
    page, _ = visit(saved(tmp_path, stack(4)))
    assert page.inner_text("#live h3") == "Plan: 5.57 KiB live"
    baseline = page.locator("#timelines svg").first
    baseline.hover(position={"x": 80, "y": 100})
    assert page.inner_text("#live p") == "Forward: up0 in layers.0.up"
    assert rows(page, "#live")[-2:] == [["up0", "1000 B"], ["x", "100 B"]]
    baseline.press("ArrowRight")
    assert page.inner_text("#live h3") == "Baseline: 2.05 KiB live"
    baseline.press("p")
    assert page.inner_text("#live h3") == "Baseline: 8.50 KiB live"


def test_keys_act_on_the_chart_that_is_pointed_at_with_no_click(visit, tmp_path):
    page, _ = visit(saved(tmp_path, stack(4)))
    baseline, plan = page.locator("#timelines svg").all()
    baseline.hover(position={"x": 80, "y": 100})
    page.keyboard.press("p")
    assert page.inner_text("#live h3") == "Baseline: 8.50 KiB live"
    plan.hover(position={"x": 80, "y": 100})
    page.keyboard.press("p")
    plan.hover(position={"x": 70, "y": 100})
    page.hover("#live")
    assert page.inner_text("#live h3") == "Plan: 5.57 KiB live"


def test_a_click_pins_a_button_finds_the_peak_and_the_list_opens(visit):
    page, plan = visit(TRANSFORMER, "--budget", "50%")
    chart = page.locator("#timelines svg").last
    chart.click(position={"x": 120, "y": 100})
    pinned = page.inner_text("#live")
    chart.hover(position={"x": 400, "y": 100})
    page.hover("#live")
    assert page.inner_text("#live") == pinned
    page.get_by_role("button", name="Find the peak").last.click()
    assert page.inner_text("#live h3") == f"Plan: {format_bytes(plan['peak_bytes'])} live"
    more = page.locator("#live table").last.get_by_role("button")
    listed = 7 + int(more.inner_text().split()[0])
    more.click()
    assert page.locator("#live table").last.locator("tr").count() == 2 + listed
    assert page.evaluate("() => live.scrollHeight <= live.clientHeight")
    page.get_by_role("button", name="Unpin").click()
    chart.hover(position={"x": 120, "y": 100})
    assert page.inner_text("#live p") in pinned


def test_an_opened_list_keeps_the_focus_outlives_a_resize_and_closes(visit, tmp_path):
    page, _ = visit(saved(tmp_path, stack(12)))
    values = page.locator("#live table").last
    closed, toggle = values.locator("tr").count(), values.get_by_role("button")
    toggle.press("Enter")
    opened = values.locator("tr").count()
    page.set_viewport_size({"width": 400, "height": 700})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 400")
    assert values.locator("tr").count() == opened > closed
    page.keyboard.press("p")
    assert page.evaluate("() => document.activeElement.ariaExpanded") == "true"
    page.keyboard.press("Enter")
    assert values.locator("tr").count() == closed


def test_on_a_phone_the_list_is_on_the_screen_under_the_chart_that_was_asked(visit, tmp_path):
    page, _ = visit(saved(tmp_path, stack(12)))
    page.set_viewport_size({"width": 360, "height": 640})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 360")
    for number, title in enumerate(("Baseline", "Plan")):
        page.get_by_role("button", name="Find the peak").nth(number).click()
        chart, first_row = page.locator("svg").nth(number).bounding_box(), page.locator("#live td").first.bounding_box()
        assert page.inner_text("#live h3").startswith(title)
        assert 0 < chart["y"] + chart["height"] < first_row["y"] < 600


def test_figures_that_differ_by_little_never_look_the_same(visit, tmp_path):
    graph = document(["y = sin x"], sizes={"x": 2**30, "y": 2**30})
    page, _ = visit(saved(tmp_path, graph), "--budget", str(2**31 - 2**20), code=3)
    assert page.inner_text("#headline").endswith("2.000 GiB. That is over the budget of 1.999 GiB.")
    for sizes in ([2**30, 2**30 + 2**20, 5], [2**30, 2**30 + 1, 2**30]):
        assert page.evaluate("(sizes) => apart(sizes)", sizes) == bytes_apart(*sizes)


def test_the_page_shows_the_line_of_code_that_made_each_value(visit, tmp_path):
    graph = document([op("y = sin x", attrs={"source": "train.py:12"})], sizes={"x": 100, "y": 300})
    page, _ = visit(saved(tmp_path, graph))
    assert page.inner_text("#live p") == "Forward: y, at train.py:12"
    assert page.inner_text("#live small") == "train.py:12"
    assert page.locator("#lines tr").last.inner_text().split() == ["train.py:12", "y", "300", "B", "300", "B", "75%"]


def test_the_page_of_an_estimate_draws_on_a_desk_and_on_a_phone(visit, tmp_path):
    pytest.importorskip("torch")
    from tests.torch.estimate.language_model import LanguageModel, tokens

    found = planner.estimate(LanguageModel(), tokens(), budget="60MiB", html=tmp_path / "page.html")
    page, _ = visit()
    assert page.inner_text("#headline").startswith("It fits with a plan")
    assert page.inner_text("#live h3") == f"Plan: {format_bytes(found.plan.allocated_bytes)} live"
    assert rows(page, "#comparison")[1] == ["Fits", "no", "no", "yes", "yes"]
    assert page.inner_text("#code") == "\n".join(found.code)
    assert page.locator("#assumptions li").all_inner_texts() == list(found.assumptions)
    page.set_viewport_size({"width": 360, "height": 800})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 360")
    assert min(page.evaluate(CONTRASTS)) >= 4.5


def test_the_live_values_sum_to_their_heading_and_round_as_the_terminal_does(visit, tmp_path):
    graph = document([op("y = sin x", workspace_bytes=952)], sizes={"x": 100, "y": 100})
    page, _ = visit(saved(tmp_path, graph))
    assert page.inner_text("#live h3") == f"Plan: {format_bytes(1152)} live" == "Plan: 1.12 KiB live"
    assert rows(page, "#live")[-3:] == [["workspace", "952 B"], ["x", "100 B"], ["y", "100 B"]]
    sizes = [1408, 102_656, 103_168, 5 * 2**17 + 2**20, 1023]
    assert page.evaluate("(sizes) => sizes.map(bytes)", sizes) == list(map(format_bytes, sizes))


def test_the_page_says_what_is_kept_recomputed_and_split_and_for_what(visit):
    page, plan = visit(TRANSFORMER, "--budget", "17%", "--split", "--optimizer", "sgd", "--device", "h100")
    mlp = " ".join(page.locator("#choices tr", has_text="layers.*.mlp").inner_text().split())
    assert "layers 0-" in mlp
    assert f"{plan['splits'][0]['chunks']} chunks" in mlp
    assert "Split: layers." in page.inner_text("#verdicts")
    assert all(fact in page.inner_text("#about") for fact in ("h100", "batch=32", "sgd"))


@pytest.mark.parametrize("method", [(), ("--modules",)])
def test_a_missed_budget_leads_with_its_peak_which_is_on_the_frontier(method, visit):
    page, plan = visit(TRANSFORMER, "--budget", "1MiB", *method, code=3)
    peak = format_bytes(plan["peak_bytes"])
    assert page.inner_text("#headline").startswith(
        f"{'Peak with whole modules' if method else 'Lowest peak found'}: {peak}"
    )
    assert ("lowest peak found" in page.inner_text("#verdicts")) != bool(method)
    assert page.inner_text("#points .own td") == f"{peak} (this plan)"
    heights = page.locator("#frontier .mark.green").evaluate_all(
        "(marks) => marks.map((mark) => mark.cy.baseVal.value)"
    )
    added = [float(row[1].rstrip("%")) for row in rows(page, "#points")[1:]]
    assert [added[index] for index in sorted(range(len(added)), key=heights.__getitem__)] == sorted(added, reverse=True)
    assert len(set(heights)) == len(set(added))


def test_a_frontier_that_was_cut_short_says_so(visit):
    page, _ = visit(TRANSFORMER, "--budget", "100%", "--time-limit", "0")
    assert "The search for the frontier was stopped early" in page.inner_text("#verdicts")


CONTRASTS = """() => {
    const luminance = (colour) => colour.match(/[\\d.]+/g).slice(0, 3).map((part) => part / 255)
        .map((part) => (part <= 0.04045 ? part / 12.92 : ((part + 0.055) / 1.055) ** 2.4))
        .reduce((sum, part, index) => sum + part * [0.2126, 0.7152, 0.0722][index], 0.05);
    const ground = (node) => {
        const colour = getComputedStyle(node).backgroundColor;
        return colour === "rgba(0, 0, 0, 0)" ? ground(node.parentElement) : colour;
    };
    return [...document.querySelectorAll("main :is(p, h3, td, dt, small, span, text)")].map((node) => {
        const ink = getComputedStyle(node)[node.tagName === "text" ? "fill" : "color"];
        const ratio = luminance(ink) / luminance(ground(node));
        return Math.max(ratio, 1 / ratio);
    });
}"""


def test_a_phone_needs_no_sideways_scrolling_and_all_text_has_contrast(visit):
    page, _ = visit(TRANSFORMER, "--budget", "1MiB", "--modules", code=3)
    page.set_viewport_size({"width": 360, "height": 800})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 360")
    assert page.locator("#checkpoints li").first.is_visible()
    assert page.locator("#modules td").first.bounding_box()["height"] < 30
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        assert min(page.evaluate(CONTRASTS)) >= 4.5


def test_an_empty_graph_draws(visit, tmp_path):
    page, _ = visit(saved(tmp_path, {"values": {}, "backward": []}))
    assert page.inner_text("#live h3") == "Plan: 0 B live"


def test_names_stay_text(visit, tmp_path):
    page, _ = visit(saved(tmp_path, graph_named("".join(NAMES))))
    shown = "".join(NAMES.values())
    assert page.inner_text("h1") == shown
    assert shown in page.inner_text("#live")
    assert f"{shown}.* (2 layers)" in page.inner_text("#modules")
    assert page.locator("b").count() == 0


def test_the_data_cannot_close_its_script(tmp_path):
    text = run("plan", saved(tmp_path, graph_named("</script>")), "--html", "-", *QUICK).stdout
    assert text.count("</script>") == 2
    assert json.loads(text.partition('id="data">')[2].partition("</script>")[0])["name"] == "</script>"
