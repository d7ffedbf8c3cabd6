"""The console in headless Chromium, served on loopback."""

import socket
import threading

import pytest
import uvicorn

from tests.support import malicious_coordinator
from tests.support.browser import launch_chromium_or_skip, open_url
from tests.support.incident import MEMBER, REASON

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def browser():
    with launch_chromium_or_skip() as browser:
        yield browser


@pytest.fixture
def url(app):
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/console/"
        server.should_exit = True
        thread.join()


def log_in(page, token):
    page.fill("[name=token]", token)
    page.click("button:text('Log in')")
    page.wait_for_selector("body[data-ready] #lineage-chart svg")


@pytest.mark.parametrize("width", [1100, 390])
def test_member_sees_new_proposal_and_votes_with_one_click(browser, url, token, south, width):
    with open_url(browser, url, width) as page:
        log_in(page, token)
        assert "No proposal is pending" in page.inner_text("#pending")
        south.enroll(MEMBER)
        south.as_member("north").rollback(to=0, ban=MEMBER, reason=REASON)
        page.wait_for_selector("#verdict :text('A rollback is pending')")
        assert sorted(page.locator("#pending li").all_inner_texts()) == [f"ban {MEMBER}", "roll back to round 0"]
        assert r"<!--<script>alert(1)</script>\x1b[2J\u202egpj.exe" in page.inner_text("#pending")
        assert page.locator("img, section script").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == width

        page.click("button:text('Approve')")
        page.wait_for_selector("#proposal .executed")
        assert (south.head.round, south.client(MEMBER).status) == (0, "banned")
        own = south.ban("bob", reason="mistake")
        page.click("a:text('Back to the console')")
        page.click("button:text('Withdraw')")
        page.wait_for_selector("#proposal .withdrawn")
        assert south.proposals.get(own.id).status == "withdrawn"


def test_update_keeps_search_and_scroll_position_and_outage_is_shown(browser, url, token, south):
    south.enroll_many({f"site-{number}": 1 for number in range(25)})
    with open_url(browser, url, expected_errors=["ERR_INTERNET_DISCONNECTED", "401"]) as page:
        log_in(page, token)
        page.fill("#reputation input[type=search]", "eve")
        page.evaluate("scrollTo(0, 300)")
        malicious_coordinator.run_round(south.as_member("north"))
        page.wait_for_selector("#rounds a:text-is('2')")
        assert page.locator("#reputation-chart .ytick text").all_text_contents() == ["eve"]
        assert page.evaluate("document.activeElement.value") == "eve"
        assert page.evaluate("scrollY") == 300
        page.click("#rounds a:text-is('2')")
        page.wait_for_selector("dialog h2:text('Round 2')")
        page.keyboard.press("Escape")

        page.context.set_offline(True)
        page.wait_for_selector("#connection", state="visible")
        page.context.clear_cookies()
        page.context.set_offline(False)
        page.wait_for_selector("#login")
