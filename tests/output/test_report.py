"""Reports, one of them in a real browser."""

import shutil
from pathlib import Path

import pytest
import tiny
from helpers import blobs, config, small_net
from playwright.sync_api import sync_playwright
from typer.testing import CliRunner

import sealfed
from sealfed.cli import app

BROWSER = next(
    filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
)
NAMES = ["<script>alert(1)</script>", "$x^$ & co", "_東京"]


@pytest.mark.skipif(not BROWSER, reason="Chromium is not installed")
def test_a_report_works_offline_and_names_stay_text(tmp_path):
    result = sealfed.run(config("ditto"), model=small_net, sites=blobs(NAMES), out=tmp_path)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=BROWSER)
        page, fetched, faults = browser.new_page(offline=True), [], []
        page.on("request", lambda request: fetched.append(request.url))
        page.on("console", faults.append)
        page.goto(address := (tmp_path / "report.html").as_uri())
        assert (fetched, faults, page.locator("script").count()) == ([address], [], 0)
        assert f"{result.summary['personal']['auc']:.3f}" in page.inner_text(".tiles")
        sizes = [chart.bounding_box() for chart in page.locator("figure svg").all()]
        assert [size["width"] > 600 and size["height"] > 150 for size in sizes] == [True] * 4
        assert "$x^$ & co" in page.locator("figure svg").nth(1).text_content()
        page.get_by_text("As a table").click()
        assert all(name in page.inner_text("details table") for name in NAMES)
        page.set_viewport_size({"width": 380, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") == 380


def test_a_selective_runs_report_has_its_map_and_says_what_was_readable(llama, tmp_path):
    sealfed.run(tiny.settings(llama, "cka-lora", rounds=1), sites=tiny.colour_sites(), out=tmp_path)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    for words in ("CKA between blocks", "Quota of hidden columns", "give away training data"):
        assert words in page


def test_a_run_of_the_first_format_gets_a_report(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/v1/run", tmp_path / "run")
    assert CliRunner().invoke(app, ["report", str(tmp_path / "run")]).exit_code == 0
    assert "What the server could read" in (tmp_path / "run/report.html").read_text("utf-8")
    assert "holds no finished run" in CliRunner().invoke(app, ["report", str(tmp_path)]).stderr
