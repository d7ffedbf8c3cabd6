"""The report in headless Chromium. `open_page` fails a test on any error, CSP violation or network request."""

import pytest
from msgspec.structs import replace

from benchmarks.report import measure_rendering, open_synthetic_history
from fedledger import Federation, export_bundle, write_report
from tests.support import malicious_coordinator
from tests.support.browser import launch_chromium_or_skip, open_page
from tests.support.incident import CLIENTS, MEMBER

pytestmark = pytest.mark.browser

VISIBLE_ROWS = "tbody tr:not([hidden])"


@pytest.fixture(scope="module")
def browser():
    with launch_chromium_or_skip() as browser:
        yield browser


@pytest.fixture(scope="module")
def report_file(incident):
    write_report(incident, incident.parent / "report.html")
    return incident.parent / "report.html"


def hover_point(page, chart, x, y):
    """Move the mouse to the axis coordinates (`x`, `y`) of `chart`."""
    page.locator(chart).scroll_into_view_if_needed()
    area = page.locator(f"{chart} .nsewdrag").bounding_box()
    (left, right), (bottom, top) = page.eval_on_selector(chart, "c => [c.layout.xaxis.range, c.layout.yaxis.range]")
    page.mouse.move(
        area["x"] + area["width"] * (x - left) / (right - left), area["y"] + area["height"] * (y - top) / (bottom - top)
    )


def click_point(page, chart, x, y):
    hover_point(page, chart, x, y)
    page.wait_for_function("chart => document.querySelector(chart)._hoverdata?.length", arg=chart)
    page.mouse.down()
    page.mouse.up()


def test_names_and_reasons_are_not_parsed_as_html(browser, report_file):
    with open_page(browser, report_file) as page:
        assert sorted(page.locator("#reputation-chart .ytick text").all_text_contents()) == sorted(CLIENTS)
        hover_point(page, "#reputation-chart", 3, 0)
        page.wait_for_selector("#cell:has-text('round 3')")
        assert page.inner_text("#cell").startswith(f"{CLIENTS[2]}, round 3: reputation 750, score 0; ")
        assert MEMBER in page.inner_text("#votes")
        page.click("#excluded a")
        assert page.inner_text("dialog h2") == f"Client {CLIENTS[2]}"
        for selector in ("#excluded", "#lineage", "#proposals", "dialog"):
            assert r"<!--<script>alert(1)</script>\x1b[2J\u202egpj.exe" in page.inner_text(selector)
        assert page.locator("img, svg a, section script, dialog script").count() == 0


def test_charts_and_links_open_details(browser, report_file):
    with open_page(browser, report_file) as page:
        click_point(page, "#lineage-chart", 4, 1)
        page.wait_for_selector("dialog[open] h2:text('Round 4')")
        assert "superseded" in page.inner_text("dialog dl")
        page.click("dialog a:text('ann')")
        page.wait_for_selector("dialog h2:text('Client ann')")
        assert "5 of 5 counted" in page.inner_text("dialog dl")
        page.go_back()
        page.wait_for_selector("dialog h2:text('Round 4')")
        page.keyboard.press("Escape")
        page.wait_for_url("**#closed")
        click_point(page, "#reputation-chart", 3, 0)
        page.wait_for_selector("dialog[open]")
        assert page.inner_text("dialog h2") == f"Client {CLIENTS[2]}"


def test_content_security_policy_blocks_other_scripts(browser, report_file):
    with pytest.raises(AssertionError, match="Content Security Policy"), open_page(browser, report_file) as page:
        page.evaluate("document.body.append(Object.assign(document.createElement('script'), {text: 'ran = 1'}))")
        assert page.evaluate("window.ran") is None


def test_narrow_viewport_stacks_rows_and_scrolls_over_charts(browser, report_file):
    with open_page(browser, report_file, width=390, has_touch=True, is_mobile=True) as page:
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        assert page.evaluate("[...document.querySelectorAll('.scroller')].every(e => e.scrollWidth <= e.clientWidth)")
        assert page.locator("#proposals td.long").first.bounding_box()["width"] > 300
        terms = page.locator("#terms").bounding_box()
        assert terms["y"] + terms["height"] < page.viewport_size["height"]

        chart = page.locator("#reputation-chart .nsewdrag")
        chart.evaluate("chart => chart.scrollIntoView({block: 'center'})")
        area = chart.bounding_box()
        start_position = page.evaluate("scrollY")
        session = page.context.new_cdp_session(page)
        for step, event in enumerate(["touchStart", *["touchMove"] * 8]):
            point = {"x": area["x"] + area["width"] / 2, "y": area["y"] + area["height"] / 2 - 25 * step}
            session.send("Input.dispatchTouchEvent", {"type": event, "touchPoints": [point]})
        session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        page.wait_for_function("start => scrollY > start + 100", arg=start_position, timeout=20_000)


@pytest.mark.parametrize("width", [1100, 390])
def test_link_in_detail_opens_at_top_with_close_in_view(browser, report_file, width):
    with open_page(browser, report_file, width=width) as page:
        page.set_viewport_size({"width": width, "height": 500})
        page.click("nav a:text('Quality')")
        assert 0 < page.locator("#quality h2").bounding_box()["y"] < 100
        page.click("#rounds a:text-is('3')")
        page.wait_for_selector("dialog h2:text('Round 3')")
        assert "weighted mean, version" in page.inner_text("dialog dl")
        assert page.evaluate(
            "document.querySelector('dialog').scrollTop = 9999, document.querySelector('dialog').scrollTop"
        )
        assert 0 < page.locator("dialog form button").bounding_box()["y"] < 100
        page.locator("dialog a:text('ann')").first.click()
        page.wait_for_selector("dialog h2:text('Client ann')")
        assert page.evaluate("document.querySelector('dialog').scrollTop") == 0
        page.click("dialog button:text('Close')")
        page.wait_for_url("**#closed")


def test_finding_links_to_marked_round_and_client_and_prints_with_context(browser, tmp_path):
    with malicious_coordinator.create_federation(tmp_path / "home") as federation:
        with malicious_coordinator.tamper_with_round(
            federation, entries=lambda entries: [replace(entries[0], samples=99), *entries[1:]]
        ):
            malicious_coordinator.run_round(federation)
        write_report(federation, tmp_path / "report.html")
    with open_page(browser, tmp_path / "report.html") as page:
        assert "finding" in page.inner_text("#rounds tbody tr")
        page.click("#findings a[href='#client-0']")
        page.wait_for_selector("dialog h2:text('Client ann')")
        page.click("dialog .banner a:text('2')")
        page.wait_for_selector("dialog h2:text('Round 2')")
        assert "ann: The recorded sample count" in page.inner_text("dialog .banner")
        assert federation.id not in page.inner_text("dialog")
        page.emulate_media(media="print")
        context = page.inner_text("dialog .print-only")
        assert context.startswith(f"Federation {federation.id}, audited 20")
        assert "The history does not verify. May the current model be released? No." in context
        page.goto(f"{(tmp_path / 'report.html').as_uri()}#round-1")
        page.wait_for_selector("dialog h2:text('Round 1')")
        assert page.locator("dialog .banner").count() == 0


def test_reports_of_empty_federation_and_truncated_bundle_load(browser, incident, tmp_path):
    with Federation.create(tmp_path / "empty") as federation:
        federation.enroll("ann")
        write_report(federation, tmp_path / "empty.html")
    export_bundle(incident, tmp_path / "history.zip")
    (tmp_path / "cut.zip").write_bytes((tmp_path / "history.zip").read_bytes()[:5000])
    write_report(tmp_path / "cut.zip", tmp_path / "cut.html")
    for name, expected_text in (("empty", "no model yet"), ("cut", "does not verify")):
        with open_page(browser, tmp_path / f"{name}.html") as page:
            assert expected_text in page.inner_text("main")


def test_client_table_is_paginated_searchable_and_printable(browser, tmp_path):
    with open_synthetic_history(tmp_path / "home", clients=300, rounds=12) as source:
        measure_rendering(source, tmp_path / "report.html")
    with open_page(browser, tmp_path / "report.html") as page:
        labels = page.locator("#reputation-chart .ytick text")
        names = page.locator(f"#clients {VISIBLE_ROWS} a")
        assert (names.count(), names.first.inner_text()) == (25, "site-0003")
        page.click("#reputation button:text('Next')")
        assert page.inner_text("#reputation .pager output") == "26 to 50 of 300"
        assert sorted(labels.all_text_contents()) == sorted(names.all_text_contents())

        page.emulate_media(media="print")
        page.evaluate("dispatchEvent(new Event('beforeprint'))")
        assert page.inner_text("#reputation .pager output") == "1 to 250 of 300"
        assert page.locator(f"#rounds {VISIBLE_ROWS}").count() == 13
        assert page.locator("#reputation-chart svg").first.bounding_box()["width"] == 700
        page.emulate_media(media="screen")
        page.evaluate("dispatchEvent(new Event('afterprint'))")

        page.fill("#reputation input[type=search]", "SITE-0123")
        assert labels.all_text_contents() == names.all_text_contents() == ["site-0123"]
        page.fill("#reputation input[type=search]", "no such client")
        assert page.inner_text("#reputation .pager output") == "No row matches"
