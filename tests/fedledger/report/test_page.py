"""The report's static HTML, before any script runs."""

import gzip
import html
import json
import re
import shutil
import socket
import sqlite3
from base64 import b64decode
from contextlib import closing

import pytest
from fsspec.implementations.memory import MemoryFileSystem

from fedledger import Asserted, Federation, Policy, Unchecked, attest, export_bundle, verify, write_report
from fedledger.queries.clients import read_screening_reasons
from fedledger.report.summary import group_unchecked
from ledger.records import commands
from tests.support import malicious_coordinator
from tests.support.cli import run_cli, run_cli_json
from tests.support.disputes import send_dispute
from tests.support.incident import CLIENTS, MEMBER
from tests.support.record_builder import forge_record
from tests.support.rounds import create_federation_with_clients, run_round_with_updates, sign_update


def read_sections(report_file):
    """Return the text of each section, by id."""
    matches = re.findall(r'<section id="(\w+)">(.*?)</section>', report_file.read_text("utf-8"), re.DOTALL)
    return {name: " ".join(html.unescape(re.sub("<[^>]*>", "", body)).split()) for name, body in matches}


def read_embedded_data(report_file):
    return json.loads(
        gzip.decompress(b64decode(re.search(r'id="data"[^>]*>([^<]*)', report_file.read_text("utf-8"))[1]))
    )


@pytest.fixture
def report_file(tmp_path):
    return tmp_path / "report.html"


@pytest.fixture
def home(incident, tmp_path):
    return shutil.copytree(incident, tmp_path / "home")


def test_report_has_every_section_in_order(home, report_file):
    assert run_cli_json(home, "report", report_file)["ok"]
    page = read_sections(report_file)
    assert list(page) == ["verdict", "model", "quality", "reputation", "exclusions", "sybils", "votes"]
    assert page["verdict"].startswith("May this model be released? ✓ Yes. The model of round 7 is final")
    assert "✓ The history verifies" in page["verdict"]
    assert "here 2 of 3. A round is final once a quorum has attested it" in page["verdict"]
    assert "kept in this home" in page["verdict"]
    assert (
        f"round 7 is current. final approximate SHA-256 {run_cli_json(home, 'status')['head']['model']}"
        in page["model"]
    )
    assert "Rollback from round 4 to 2" in page["model"]
    assert "Rebuilt from the updates of rounds 1-2, 5, excluding ann" in page["model"]
    assert "accuracy 1, loss 0.3133" in page["quality"]
    assert f"{CLIENTS[2]} banned since round 5 3-5 Banned" in page["exclusions"]
    assert "bob copy-1, copy-2" in page["sybils"]
    assert f"ban bob undecided pending {MEMBER} Needs 1 of north, south" in page["votes"]
    assert "executed north, south" in page["votes"]
    assert "This is a rehearsal" in page["verdict"]
    assert "A rollback is pending" not in page["verdict"]
    assert not re.search(r"`|\(s\)|[a-z]/[0-9]\b", " ".join(page.values()))
    assert report_file.stat().st_mode & 0o077 == 0


def test_embedded_data_matches_round_query(home, report_file):
    with Federation.open(home) as federation:
        write_report(federation, report_file)
        updates = federation.round(4).updates
        data = read_embedded_data(report_file)
    columns = data["updates"][4]
    assert [data["clients"][index]["name"] for index in columns["client"]] == [update.client for update in updates]
    assert columns["reputation"] == [update.reputation for update in updates]
    assert [data["outcomes"][index]["counted"] for index in columns["outcome"]] == [
        update.accepted for update in updates
    ]
    assert sum(columns["share"]) == pytest.approx(100, abs=0.3)
    assert data["rollbacks"] == [{"from": 4, "to": 2}]


def test_bundle_report_matches_home_report_and_lists_unchecked_items(home, report_file, tmp_path):
    write_report(home, report_file)
    from_home = read_sections(report_file)
    export_bundle(home, tmp_path / "history.zip")
    run_cli(tmp_path / "nowhere", "report", report_file, "--bundle", tmp_path / "history.zip")
    page = read_sections(report_file)
    assert "Models not recomputed: 6" in page["verdict"]
    assert re.search("not recomputed: round 7 .* The bundle omits evidence: rounds 1-5", page["verdict"])
    assert "No trusted root confirms this history" in page["verdict"]
    assert "nor a quorum attested (rounds 1-2, 5)" in page["verdict"]
    for name in ("model", "quality", "reputation", "exclusions", "sybils"):
        assert page[name].replace(", not releasable", "") == from_home[name]


def test_report_ignores_edited_index(home, report_file):
    with closing(sqlite3.connect(home / "index.sqlite")) as index, index:
        assert index.execute("UPDATE events SET detail = ? WHERE kind = 'ban'", [b"edited"]).rowcount
    assert "edited" in run_cli(home, "audit", "log").stdout
    write_report(home, report_file)
    assert "edited" not in read_sections(report_file)["exclusions"]


def test_missing_evidence_is_reported_in_verdict(home, report_file):
    shutil.rmtree(home / "evidence")
    (home / "evidence").mkdir()
    assert "does NOT verify" in run_cli(home, "report", report_file, status=1).stdout
    page = read_sections(report_file)
    assert page["verdict"].startswith("May this model be released? ✕ No. The audit has")
    assert "✕ The history does not verify" in page["verdict"]
    assert "Evidence is missing or altered" in page["verdict"]
    assert "round 7 is current" in page["model"]


def test_forgeries_are_listed_as_findings(tmp_path, report_file):
    with malicious_coordinator.create_federation(tmp_path / "home") as federation:
        malicious_coordinator.run_forged_model_round(federation)
        malicious_coordinator.append_unchecked(
            federation,
            forge_record(
                malicious_coordinator.sign_command(federation, commands.Suspend(0, True, "x")),
                federation.actor.get_signing_key(),
            ),
        )
        assert not write_report(federation, report_file).ok
    verdict = read_sections(report_file)["verdict"]
    assert "2 aggregate" in verdict
    assert "signature The record's ML-DSA signature" in verdict


def test_mismatched_trusted_root_fails_verdict(home, report_file):
    run_cli(home, "report", report_file, "--trust", f"3:{'0' * 64}", status=1)
    assert "trusted-root Against the root" in read_sections(report_file)["verdict"]


def test_truncated_bundle_produces_verdict_only(home, report_file, tmp_path):
    bundle = tmp_path / "history.zip"
    export_bundle(home, bundle)
    bundle.write_bytes(bundle.read_bytes()[:5000])
    run_cli(home, "report", report_file, "--bundle", bundle, status=1)
    assert list(read_sections(report_file)) == ["verdict"]
    assert "The history cannot be read" in read_sections(report_file)["verdict"]


def test_skipped_sybil_search_is_reported_as_skipped(tmp_path, report_file):
    federation, _ = create_federation_with_clients(tmp_path / "home")
    with federation:
        run_round_with_updates(federation, {"a": 1, "b": 2})
        export_bundle(federation, tmp_path / "history.zip")
    assert write_report(tmp_path / "history.zip", report_file).ok
    assert "Sybil detection did not run" in read_sections(report_file)["sybils"]
    assert "Sybil detection did not run" in read_sections(report_file)["verdict"]


def test_unreachable_chain_writes_no_report(home, report_file):
    config = json.loads((home / "home.json").read_text())
    with socket.socket() as unlistening_socket:  # reserves the port without listening
        unlistening_socket.bind(("127.0.0.1", 0))
        chain = f"http://127.0.0.1:{unlistening_socket.getsockname()[1]}#1/0x{'0' * 40}/0"
        (home / "home.json").write_text(json.dumps(config | {"chain": chain}))
        assert "cannot be reached" in run_cli(home, "report", report_file, status=2).stderr
    assert not report_file.exists()


@pytest.mark.parametrize("fails_after_audit", [False, True])
def test_unreachable_store_writes_no_report(tmp_path, report_file, monkeypatch, fails_after_audit):
    def raise_connection_error(*_):
        raise ConnectionError("no answer")

    federation, _ = create_federation_with_clients(tmp_path / "home", evidence=f"memory://{tmp_path.name}")
    with federation:
        run_round_with_updates(federation, {"a": 1, "b": 2})
    if fails_after_audit:
        verdict = verify(tmp_path / "home")
        monkeypatch.setattr("fedledger.report.verify", lambda *_, **__: verdict)
    monkeypatch.setattr(MemoryFileSystem, "cat_file", raise_connection_error)
    assert "failed: no answer" in run_cli(tmp_path / "home", "report", report_file, status=2).stderr
    assert not report_file.exists()


def test_empty_federation_reports_no_model(tmp_path, report_file):
    run_cli(tmp_path / "home", "deploy")
    run_cli(tmp_path / "home", "report", report_file)
    assert "no model yet" in read_sections(report_file)["model"]


def test_invalid_arguments_write_no_file(home, report_file, tmp_path):
    other = tmp_path / "history.zip"
    other.write_text("original")
    assert ".html" in run_cli(home, "report", other, status=2).stderr
    assert "no directory" in run_cli(home, "report", tmp_path / "absent" / "report.html", status=2).stderr
    assert "not a bundle" in run_cli(home, "report", report_file, "--bundle", other, status=2).stderr
    run_cli(home, "report", report_file, "--trust", "nonsense", status=2)
    assert (other.read_text(), report_file.exists()) == ("original", False)


def test_reason_that_contains_a_semicolon_is_counted_once(tmp_path, report_file):
    federation, _ = create_federation_with_clients(tmp_path / "home", policy=Policy())
    with federation:
        run_round_with_updates(federation, {"a": 1, "b": 1.5}, signals=[Asserted("late; noisy", {1: 1000})])
        write_report(federation, report_file)
        assert any("late; noisy" in line for line in federation.explain("b").explanation)
        with federation.ledger.open_view() as view:
            assert any("late; noisy" in reason for reason in read_screening_reasons(view, "b")[1])
    assert "late; noisy" in read_sections(report_file)["exclusions"]


def test_descendant_of_a_disputed_round_is_not_shown_as_final(tmp_path, report_file):
    with malicious_coordinator.create_federation(tmp_path / "home", rounds=3) as federation:
        attest(federation.as_member("south"))
        write_report(federation, report_file)
        assert "✓ Yes." in read_sections(report_file)["verdict"]
        send_dispute(federation, "west", 2)
        write_report(federation, report_file)
    page = read_sections(report_file)
    assert "✕ No. The model depends on a disputed round (round 2)." in page["verdict"]
    assert "2 west refuted" in page["verdict"]
    assert "round 3 is current. final, not releasable" in page["model"]
    assert re.search(r"\(weighted mean, version \d\) final, not releasable", page["model"])
    assert read_embedded_data(report_file)["unreleasable"] == [2, 3]


def test_approximate_recovery_is_named_in_verdict(home, report_file):
    write_report(home, report_file)
    page = read_sections(report_file)
    assert "Round 7 is an approximate recovery: ann may still influence the model" in page["verdict"]
    assert "an approximate recovery that removes ann" in page["votes"]


def test_update_dropped_by_krum_has_no_share(tmp_path, report_file):
    federation, _ = create_federation_with_clients(
        tmp_path / "home", "abcde", policy=Policy(screening=False, rule="multi-krum")
    )
    with federation:
        run_round_with_updates(federation, {"a": 1, "b": 2, "c": 3, "d": 2, "e": 1000})
        write_report(federation, report_file)
    data = read_embedded_data(report_file)
    assert data["updates"][1]["share"] == [25, 25, 25, 25, 0]
    assert [data["outcomes"][index]["counted"] for index in data["updates"][1]["outcome"]] == [True] * 4 + [False]
    assert "dropped by Multi-Krum" in read_sections(report_file)["exclusions"]


def test_first_screen_counts_attestations_and_names_pending_rollback(tmp_path, report_file):
    with malicious_coordinator.create_federation(tmp_path / "home") as federation:
        federation.as_member("west").rollback(to=0, reason="suspect")
        write_report(federation, report_file)
    verdict = read_sections(report_file)["verdict"]
    assert "✕ No. Round 1 is not final: it has 1 of 2 required attestations." in verdict
    assert "A rollback is pending. west proposes to roll back to round 0. It needs 1 more vote:" in verdict


@pytest.mark.slow
def test_root_that_the_home_stored_or_signed_is_not_independent(home, report_file, tmp_path):
    root = run_cli_json(home, "audit", "root", tmp_path / "own.root")["history"]
    for trust, is_local in (((), True), (tmp_path / "own.root", True), (root, False)):
        write_report(home, report_file, trust=trust)
        assert ("comes from this same home" in read_sections(report_file)["verdict"]) == is_local


def test_unchecked_items_are_grouped_by_topic_most_important_first():
    items = [Unchecked("asserted", "text", number, f"site-{number % 2}") for number in range(1, 6)]
    items += [Unchecked("open", "text", 9), Unchecked("adopted", "text", 6), Unchecked("future", "text")]
    groups = group_unchecked(items)
    assert [group.items[0].topic for group in groups] == ["future", "adopted", "asserted", "open"]
    assert (groups[2].rounds, groups[2].clients) == ([1, 2, 3, 4, 5], ["site-0", "site-1"])


@pytest.mark.slow
def test_exclusions_state_their_first_round(tmp_path, report_file):
    with malicious_coordinator.create_federation(tmp_path / "home") as federation:
        while federation.client("eve").status != "quarantined":
            malicious_coordinator.run_round(federation, {"eve": 500})
            assert federation.head.round < 10
        quarantine_round = federation.head.round
        malicious_coordinator.run_round(federation, {"eve": 500})
        malicious_coordinator.approve_proposal(federation, federation.ban("ann", reason="left"))
        write_report(federation, report_file)
    exclusions = read_sections(report_file)["exclusions"]
    assert f"eve quarantined since round {quarantine_round} " in exclusions
    assert f"ann banned since round {quarantine_round + 2} (not yet opened)" in exclusions


def test_details_have_the_round_config_and_the_declared_digests(tmp_path, report_file):
    federation, clients = create_federation_with_clients(tmp_path / "home")
    with federation, federation.open_round(config=b'{"epochs": 2}') as round_:
        round_.submit(sign_update(clients["a"], round_, 1, metrics={"loss": 0.5}, dataset="ab" * 32, code="cd" * 32))
        round_.submit(sign_update(clients["b"], round_, 2))
        round_.close()
        write_report(federation, report_file)
    data = read_embedded_data(report_file)
    assert data["rounds"][1]["config"] == '{"epochs": 2}'
    claims = [data["claims"][index] for index in data["updates"][1]["claims"]]
    assert claims == [f"loss 0.5, data {'ab' * 6}, code {'cd' * 6}", ""]
