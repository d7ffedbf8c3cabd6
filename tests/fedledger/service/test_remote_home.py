"""A home that reaches the chain and the evidence only through another member's service."""

import shutil

import pytest

import fedledger
from fedledger import ChainError, EvidenceStoreError, Federation, FedLedgerError, HistoryRegressionError, Site
from fedledger.service import member_api, record_pages
from fedledger.service.errors import RequestError
from ledger.errors import MissingEvidenceError, RuleViolationError
from ledger.records.commands import OpenRound, Publish
from ledger.records.encoding import sha256
from ledger.records.signed import Record
from ledger.storage.trusted_roots import TrustedRoots
from tests.support.cli import run_cli, run_cli_json
from tests.support.rounds import get_constant_value, run_round_with_updates
from tests.support.service import ServedFederation, run_http_stub

pytestmark = pytest.mark.slow


def test_commands_work_from_remote_home(served, tmp_path):
    served.add_member("south")
    home = tmp_path / "south"
    assert served.write_welcome().read_text().count(f"service:{served.nodes['north'].url}") == 2
    run_round_with_updates(served.north, {"a": 1, "b": 3})
    assert "Round 1: co-signed" in run_cli(home, "attest").output
    assert served.north.round(1).attested_by == ["north", "south"]

    proposal = served.north.ban("c", reason="compromised")
    run_cli(home, "proposal", "approve", proposal.id)
    assert served.north.client("c").status == "banned"

    (tmp_path / "plant.request").write_bytes(Site(tmp_path / "plant").request("plant"))
    run_cli(home, "client", "enroll", tmp_path / "plant.request")
    assert served.north.client("plant").sponsor == "south"

    assert run_cli_json(home, "status")["chain"] == "service"
    run_cli(home, "audit", "verify", "--strict")
    run_cli(home, "audit", "export", tmp_path / "bundle.zip", "--with-updates")
    assert fedledger.verify(tmp_path / "bundle.zip", strict=True).ok
    run_cli(home, "model", "export", tmp_path / "model.safetensors")
    run_cli(home, "member", "rotate")
    run_cli(home, "audit", "log")


def test_remote_coordinator_uploads_rounds_that_host_can_audit(served):
    south = served.add_member("south")
    served.approve(served.north.council.set_coordinator("south", reason="rotation"))
    south.enroll_many({"d": 100, "e": 100})
    run_round_with_updates(south, {"d": 2, "e": 4})
    assert get_constant_value(served.north.model) == 3
    assert [result.outcome for result in fedledger.attest(served.north)][-1] == "co-signed"
    assert served.north.verify(strict=True).ok


def test_history_is_read_in_pages(served, monkeypatch):
    monkeypatch.setattr(record_pages, "MAX_PAGE_BYTES", 1)
    south = served.add_member("south")
    assert [len(page.records) for page in south.ledger.chain.read()] == [1, 1, 1, 1]
    assert south.status().history == served.north.status().history


def test_host_checks_submitted_records(served):
    south = served.add_member("south")
    ledger = south.ledger
    key = south.actor.get_signing_key()
    with pytest.raises(RuleViolationError, match="Only the coordinator"):
        ledger.chain.append(Record.create(OpenRound(1), ledger.federation, key), ledger.evidence.get)
    statement = Record.create(Publish("notes", sha256(b"text")), ledger.federation, key)
    with pytest.raises(MissingEvidenceError):
        ledger.chain.append(statement, ledger.evidence.get)
    ledger.evidence.put(b"text")
    for _ in range(2):
        ledger.chain.append(statement, ledger.evidence.get)
    assert [item.payload for item in served.north.statements("notes")] == [b"text"]


def test_join_with_url_requires_admission(served, tmp_path):
    url = served.nodes["north"].url
    request = fedledger.request_seat(tmp_path / "south", "south")
    assert "must be admitted first" in run_cli(tmp_path / "south", "join", url, status=2).output
    assert not (tmp_path / "south" / "home.json").exists()
    served.north.council.admit(request, reason="joins")
    assert run_cli_json(tmp_path / "south", "join", f"{url}/")["federation"] == served.north.id


def test_join_with_passphrase(served):
    home = served.admit_member("south", passphrase="correct horse")
    with pytest.raises(FedLedgerError, match="FEDLEDGER_PASSPHRASE"):
        fedledger.join(home, served.write_welcome())
    assert fedledger.join(home, served.write_welcome(), passphrase="correct horse") == served.north.id


def test_chain_option_overrides_welcome_of_embedded_chain(tmp_path):
    with ServedFederation(tmp_path) as served:
        home = served.admit_member("south")
        welcome_file = served.write_welcome()
        url = served.start_service("north").url
        run_cli(home, "join", welcome_file, "--chain", url)
        with Federation.open(home) as south:
            assert (south.ledger.config.chain, south.ledger.config.evidence) == (f"service:{url}",) * 2


def test_join_bundle_connects_to_chain_option(served, tmp_path):
    home = served.admit_member("south")
    bundle = tmp_path / "bundle.zip"
    fedledger.export_bundle(served.north, bundle)
    assert (
        "must be the URL of a member's service" in run_cli(home, "join", bundle, "--chain", "fabric:a", status=2).output
    )
    run_cli(home, "join", bundle, "--chain", served.nodes["north"].url)
    proposal = served.north.ban("a", reason="compromised")
    run_cli(home, "proposal", "approve", proposal.id)
    assert served.north.client("a").status == "banned"


def test_truncated_history_is_refused(served, tmp_path):
    south = served.add_member("south")
    west_home = served.admit_member("west")
    served.stop_service("north")
    served.north.close()
    shutil.copytree(tmp_path / "north", tmp_path / "backup")
    served.restart_service("north")
    south.publish("notes", b"text")
    fedledger.export_bundle(south, tmp_path / "bundle.zip")
    url = served.start_service("backup").url
    with pytest.raises(HistoryRegressionError):
        fedledger.join(tmp_path / "south", url)
    with pytest.raises(ChainError, match="does not extend the bundle"):
        fedledger.join(west_home, tmp_path / "bundle.zip", chain=url)
    assert len(south.statements("notes")) == 1


@pytest.mark.parametrize("index", [1, -1], ids=["read before", "new"])
def test_altered_record_from_host_is_refused(served, monkeypatch, index):
    south = served.add_member("south")
    history = south.status().history
    served.north.publish("notes", b"text")

    def read_altered_page(replica, cursor):
        page = record_pages.read_record_page(replica, "")
        if cursor:
            raise RequestError(409, "fork", "")
        record, decisions = page.records[index]
        page.records[index] = (record[:-100] + bytes([record[-100] ^ 1]) + record[-99:], decisions)
        return page

    with monkeypatch.context() as patch:
        patch.setattr(member_api, "read_record_page", read_altered_page)
        with pytest.raises(ChainError, match="the chain was altered"):
            south.status()
        assert not south.verify().ok
    assert str(TrustedRoots(south.ledger.home).get_newest_root()) == history
    assert south.status().history == served.north.status().history


def test_service_of_another_federation_is_refused(served, tmp_path):
    served.add_member("south")
    with ServedFederation(tmp_path / "other") as other, pytest.raises(ChainError, match="another federation"):
        fedledger.join(tmp_path / "south", served.write_welcome(), chain=other.start_service("north").url)


def test_open_handle_follows_switch_to_another_service(served, tmp_path):
    south = served.add_member("south")
    served.add_member("west")
    url = served.start_service("west").url
    fedledger.join(tmp_path / "south", url)
    south.publish("notes", b"text")
    assert south.ledger.config.evidence == f"service:{url}"
    assert served.north.statements("notes")[0].payload == b"text"


def test_outage_is_an_error_and_not_a_dispute(served):
    south = served.add_member("south")
    run_round_with_updates(served.north, {"a": 1})
    served.stop_service("north")
    with pytest.raises(ChainError, match="cannot be reached"):
        fedledger.attest(south)
    with pytest.raises(EvidenceStoreError, match="cannot be reached"):
        south.ledger.evidence.read(sha256(b"absent"))
    served.restart_service("north")
    assert {result.outcome for result in fedledger.attest(south)} == {"co-signed"}


def test_altered_blob_from_host_is_reported_and_not_stored(served):
    south = served.add_member("south")
    digest = served.north.ledger.evidence.put(b"original")
    served.north.ledger.evidence.get_path(digest).write_bytes(b"altered")
    with pytest.raises(MissingEvidenceError, match="altered"):
        south.ledger.evidence.get(digest)
    assert digest not in south.ledger.evidence.list_digests()


@pytest.mark.parametrize(("status", "content"), [(200, b"<html>"), (404, b"Not Found"), (302, b""), (200, b"[" * 9999)])
def test_other_http_server_gives_clear_error(tmp_path, status, content):
    with run_http_stub(lambda *_: (status, content)) as url:
        assert "does not answer as a fedledger service" in run_cli(tmp_path, "join", url, status=2).output
