"""The HTML report, in a real browser."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

import graphrun
from graphrun.validation.report import NodeResult, Report
from tests.validation.graphs import double_quantization, model

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
MARKUP = "</script><img src=x onerror=alert(1)>"

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not installed")


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture(scope="module")
def report():
    proto = double_quantization()
    proto.graph.node[2].name = MARKUP
    return graphrun.validate(proto, samples=1)


@pytest.fixture
def page(browser):
    """The test fails if the page raises an error or asks for any other file."""
    page = browser.new_page()
    problems = []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("request", lambda request: problems.append(request.url))
    yield page
    page.close()
    assert not problems


def test_a_finding_shows_its_neighbourhood_and_worst_elements(page, report):
    page.set_content(report.to_html())
    expect(page.locator(".verdict")).to_have_text("differ")
    expect(page.locator(".finding h2")).to_contain_text("DoubleQDQPairsRemover")
    expect(page.locator(".box")).to_have_count(6)
    expect(page.locator(".box.at-fault")).to_have_count(4)
    expect(page.locator(".elements tr")).to_have_count(9)
    page.locator(".box").last.click()
    expect(page.locator("#nodes .chosen")).to_contain_text("Sin")
    page.select_option("#status", "finding")
    expect(page.locator("#nodes tbody tr")).to_have_count(4)


def test_the_first_screen_has_the_output_error_the_chart_and_what_to_do(page, report):
    page.set_content(report.to_html())
    expect(page.locator("#outputs")).to_contain_text("Relative error")
    expect(page.locator(".remedy")).to_contain_text("disabled_optimizers")
    for part in (".verdict", "#outputs", "#chart", ".remedy"):
        expect(page.locator(part)).to_be_in_viewport(ratio=1)


def test_a_finding_and_its_remedy_are_each_shown_once(page, report):
    page.set_content(report.to_html())
    [finding], shown = report.findings, page.locator("body").inner_text()
    assert (shown.count(finding.message), shown.count(finding.remedy)) == (1, 1)


def test_the_chart_shows_the_run_that_differs(page, report):
    errors = {row.name: row.accumulated_error for row in report.table}
    assert errors["b"] < 1e-5 < 0.01 < errors["d2"]
    assert errors["y"] == pytest.approx(report.outputs[0].relative_error, rel=0.01)
    page.set_content(report.to_html())
    expect(page.locator(".legend")).to_contain_text("onnxruntime, optimized")
    one_percent = page.locator("#plot text", has_text=re.compile("^1%$")).bounding_box()
    assert page.locator("#plot .blamed").bounding_box()["y"] < one_percent["y"]


def test_constants_are_hidden_until_asked_for_and_a_row_opens_its_details(page):
    nodes = "half = Constant<value_float = 0.5>() a = Mul(x, half) y = Elu<alpha = 0.25>(a)"
    proto = model(f"g (float[3] x) => (float[3] y) {{ {nodes} }}")
    page.set_content(graphrun.validate(proto, against=proto).to_html())
    rows = page.locator("#nodes tbody tr:not(.details)")
    expect(rows).to_have_count(2)
    rows.last.click()
    expect(page.locator(".details")).to_contain_text("alpha: 0.25")
    page.click(".details button")
    expect(page.locator(".details")).to_contain_text("half: float32[]")
    page.check("#constants")
    expect(rows).to_have_count(3)


def test_names_stay_text(page, report):
    page.set_content(report.to_html())
    expect(page.locator("#nodes")).to_contain_text(MARKUP)
    expect(page.locator("img")).to_have_count(0)


def test_a_notebook_gets_the_page_in_a_frame(page, report):
    page.set_content(report._repr_html_())
    expect(page.frame_locator("iframe").locator("#nodes tbody tr")).to_have_count(10)


def test_thousands_of_nodes_can_be_searched_sorted_and_picked_from_the_plot(page):
    table = [
        NodeResult(f"layer_{at}", "Add", [], None, "agree", "", "float32[4]", 1e-7, at * 1e-9)
        for at in range(6000)
    ]
    table[4321].own_error = 0.01
    page.set_content(Report("big.onnx", "onnxruntime 1", [], [], [], table, [{}]).to_html())
    rows = page.locator("#nodes tbody tr")
    assert page.locator("*").count() < 1000
    page.click("#next")
    expect(page.locator("#count")).to_have_text("51 to 100 of 6,000")
    page.fill("#search", "LAYER_599 add")
    expect(rows).to_have_count(11)
    page.fill("#search", "")
    page.click("button[data-key=own]")
    expect(rows.first).to_contain_text("layer_4321")
    plot = page.locator("#plot svg")
    plot.click(position={"x": plot.bounding_box()["width"] * 0.72, "y": 10})
    expect(page.locator("#nodes .chosen")).to_contain_text("layer_4321")


def test_a_report_on_outputs_alone_shows_the_worst_samples_and_what_is_unchecked(page):
    proto = model("g (float[3] x) => (float[3] y, float[3] z) { y = Relu(x) z = Neg(x) }")
    samples = [{"x": [1, 2, 3]}, {"x": [1, 2, -3]}]
    report = graphrun.validate(proto, samples, expect=lambda x: {"y": x}, outputs_only=True)
    page.set_content(report.to_html())
    expect(page.locator("#samples td").first).to_have_text("sample 2")
    expect(page.locator("#unchecked")).to_contain_text("'z'")
    for part in ("#chart", "#nodes"):
        expect(page.locator(part)).to_be_hidden()
