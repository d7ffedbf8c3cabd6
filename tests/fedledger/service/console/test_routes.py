"""The console's routes, called in process."""

import re
import threading
import time
from unittest.mock import patch

import pytest
import requests
from fastapi.testclient import TestClient

from fedledger import ChainError
from fedledger.service.console import create_console, live_views, sessions
from fl_core.audit import Auditor
from ledger.records.actions import BanClient
from tests.support import malicious_coordinator
from tests.support.service import ServedFederation


@pytest.fixture(autouse=True)
def wait_for_audits(monkeypatch):
    monkeypatch.setattr("fedledger.service.console.app.AUDIT_WAIT_SECONDS", 120)


@pytest.fixture
def anonymous(app):
    return TestClient(app, "http://127.0.0.1:8000/console/")


@pytest.fixture
def client(app, token):
    logged_in = TestClient(app, "http://127.0.0.1:8000/console/")
    assert logged_in.post("login", data={"token": f"{token}\n"}, follow_redirects=False).status_code == 303
    return logged_in


@pytest.fixture
def proposal(south):
    return south.as_member("north").ban("eve", reason="poisoning")


def read_form(client, proposal):
    return {"csrf_token": re.search('name="csrf_token" value="(.+?)"', client.get(f"proposals/{proposal.id}").text)[1]}


def test_nothing_is_disclosed_or_changed_without_login(anonymous, client, south, proposal):
    responses = [
        anonymous.get(""),
        anonymous.get("live"),
        anonymous.get(f"proposals/{proposal.id}"),
        anonymous.post(f"proposals/{proposal.id}/approve", data=read_form(client, proposal)),
        anonymous.post("login", data={"token": "wrong é"}),
        anonymous.post("login", content=b"\xff"),
    ]
    assert [response.status_code for response in responses] == [200, 401, 401, 401, 401, 401]
    for response in responses:
        assert "Log in" in response.text
        assert not re.search(f"poisoning|south|{south.id[:16]}", response.text)
        assert "frame-ancestors 'none'" in response.headers["content-security-policy"]
    assert anonymous.post("login", data={"token": "x" * 5000}).status_code == 413
    assert not anonymous.cookies
    assert south.proposals.get(proposal.id).status == "pending"


def test_vote_needs_csrf_token_and_same_origin(client, anonymous, token, south, proposal):
    url = f"proposals/{proposal.id}/approve"
    form = read_form(client, proposal)
    anonymous.post("login", data={"token": token}, follow_redirects=False)
    for data in ({}, {"csrf_token": "é"}, read_form(anonymous, proposal)):
        assert client.post(url, data=data).status_code == 403
    for headers in ({"Origin": "http://127.0.0.1:8001"}, {"Origin": "null"}, {"Sec-Fetch-Site": "same-site"}):
        assert client.post(url, data=form, headers=headers).status_code == 403
        assert client.post("login", data={"token": token}, headers=headers).status_code == 403
    assert client.get(url, params=form).status_code == 405
    assert south.proposals.get(proposal.id).status == "pending"

    assert "executed" in client.post(url, data=form, headers={"Origin": "http://127.0.0.1:8000"}).text
    assert south.proposals.get(proposal.id).approved_by == ["north", "south"]
    assert south.client("eve").status == "banned"
    assert client.post(url, data=form).status_code == 409


def test_rebound_host_is_refused_without_tls(anonymous, token):
    for host in ("attacker.example:8000", "127.0.0.1.attacker.example", "[", ""):
        assert anonymous.post("login", data={"token": token}, headers={"Host": host}).status_code == 421
    for host in ("localhost:8000", "[::1]:8000", "127.0.0.2"):
        assert anonymous.get("", headers={"Host": host}).status_code == 200


def test_cookie_attributes_over_tls(south, token):
    client = TestClient(create_console(south, token=token, is_secure=True), "https://south.example")
    cookie = client.post("login", data={"token": token}, follow_redirects=False).headers["set-cookie"]
    assert {"HttpOnly", "SameSite=strict", "Secure"} <= set(cookie.split("; "))
    assert token not in cookie


def test_session_ends_on_logout_and_on_expiry(client, token, proposal):
    cookies = dict(client.cookies)
    with patch.object(sessions.time, "time", return_value=time.time() + sessions.SESSION_SECONDS):
        assert client.get("live").status_code == 401
    client.post("logout", data=read_form(client, proposal))
    assert dict(client.cookies) == cookies
    assert client.get("live").status_code == 401


def test_only_author_withdraws(client, south, proposal):
    form = read_form(client, proposal)
    assert "Withdraw</button>" not in client.get(f"proposals/{proposal.id}").text
    assert client.post(f"proposals/{proposal.id}/withdraw", data=form).status_code == 409
    own = south.ban("bob", reason="mistake")
    assert "Approve</button>" not in client.get(f"proposals/{own.id}").text
    assert "withdrawn" in client.post(f"proposals/{own.id}/withdraw", data=form).text
    assert [item.id for item in south.status().pending] == [proposal.id]
    assert "exactly one proposal" in client.get("proposals/unknown").text


@pytest.mark.slow
def test_abridged_proposal_is_approved_only_from_its_full_page(client, south):
    proposal = south.as_member("north").proposals.propose([BanClient(0)], "x" * 1500)
    pending = client.get("live").json()["pending"]
    assert "This is abridged" in pending
    assert "Approve</button>" not in pending
    page = client.get(f"proposals/{proposal.id}").text
    assert "x" * 1500 in page
    assert "Approve</button>" in page


@pytest.mark.slow
def test_views_follow_history_and_audit_each_record_once(client, south):
    with patch.object(live_views, "Auditor", wraps=Auditor) as create_auditor:
        first = client.get("live").json()["views"]
        assert "Round 1 is not final" in first["html"]
        assert client.get("live", params={"views_id": first["id"]}).json()["views"] is None
        malicious_coordinator.run_forged_model_round(south.as_member("north"))
        second = client.get("live", params={"views_id": first["id"]}).json()
    assert "No. The audit has 1 finding, in round 2." in second["views"]["html"]
    assert not second["freshness"].strip()
    assert create_auditor.call_count == 1


@pytest.mark.slow
def test_outdated_views_are_marked_and_do_not_block_a_vote(client, south, proposal, monkeypatch):
    client.get("live")
    is_released = threading.Event()
    read_contents = live_views.read_report_contents
    monkeypatch.setattr(live_views, "read_report_contents", lambda *args: is_released.wait(60) and read_contents(*args))
    south.publish("note", b"text")
    with patch("fedledger.service.console.app.AUDIT_WAIT_SECONDS", 0):
        assert "The views below are out of date" in client.get("live").json()["freshness"]
    assert "executed" in client.post(f"proposals/{proposal.id}/approve", data=read_form(client, proposal)).text
    is_released.set()
    client.get("live")
    assert not client.get("live").json()["freshness"].strip()


@pytest.mark.slow
def test_outage_is_shown_and_recovered_from(client, south, proposal):
    form = read_form(client, proposal)
    client.get("live")
    with patch.object(south.ledger, "open_view", side_effect=ChainError("The host is down.")):
        page = client.get("").text
        assert "The host is down." in page
        assert "The views below may be out of date" in page
        assert client.post(f"proposals/{proposal.id}/approve", data=form).status_code == 503
    assert not client.get("live").json()["freshness"].strip()


@pytest.mark.slow
def test_member_votes_through_the_console_of_its_own_service(tmp_path):
    with ServedFederation(tmp_path) as served, requests.Session() as browser:
        served.start_service("north")
        served.add_member("south")
        url = served.start_service("south").url
        proposal = served.north.ban("a", reason="poisoning")
        assert browser.get(url).url == f"{url}/console/"
        token = (tmp_path / "south" / "service" / "console.token").read_text()
        page = browser.post(f"{url}/console/login", {"token": token}).text
        assert "voting as <b><bdi>south" in page
        assert "The history verifies" in page
        action, csrf_token = re.search(r'action="(.+/approve)">\s+.+ value="(.+)"', page).groups()
        assert browser.post(url + action, {"csrf_token": csrf_token}).ok
        assert served.north.proposals.get(proposal.id).executed
