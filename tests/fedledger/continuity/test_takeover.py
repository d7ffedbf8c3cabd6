"""Takeover of the embedded chain by members in separate directories, who communicate over loopback HTTP."""

import shutil
from contextlib import closing

import pytest

import fedledger
from fedledger import (
    ChainError,
    ChainForkError,
    Federation,
    FedLedgerError,
    MissingEvidenceError,
    approve_takeover,
    cancel_takeover,
    follow_takeover,
    propose_takeover,
)
from fedledger.continuity.candidate_chain import CandidateChain, sign_command
from ledger.crypto.keys import SIGNATURE_BYTES
from ledger.records.commands import Publish, Vote
from ledger.remote.client import ServiceClient, ServiceError
from tests.support.cli import run_cli, run_cli_json
from tests.support.rounds import get_constant_value, run_round_with_updates, sign_update
from tests.support.service import wait_for_mirrors, wait_until

pytestmark = pytest.mark.slow


def delete_founder(consortium):
    consortium.stop_service("north")
    consortium.members.pop("north").close()
    shutil.rmtree(consortium.directory / "north")


def take_over(consortium, **options):
    propose_takeover(consortium.members["south"], reason="north is lost", **options)
    assert approve_takeover(consortium.members["west"], consortium.nodes["south"].url).done


def test_two_members_continue_after_founder_is_deleted_mid_round(consortium, tmp_path):
    north, south, west = consortium.members.values()
    for name in consortium.members:
        consortium.restart_service(name, attest=True)
    south.enroll_many({"d": 100, "e": 100})
    run_round_with_updates(north, {"a": 1, "b": 3})
    wait_until(lambda: len(north.round(1).attested_by) == 3)
    round_ = north.open_round()
    wait_for_mirrors(consortium, "south", "west")
    round_.submit(sign_update(north.signer("a"), round_, 9))
    round_.suspend()
    delete_founder(consortium)

    proposed = run_cli_json(tmp_path / "south", "takeover", "propose", "--reason", "north is lost")
    assert (proposed["done"], proposed["missing"]) == (False, [])
    with pytest.raises(ChainError):
        south.status()
    output = run_cli(tmp_path / "west", "takeover", "approve", consortium.nodes["south"].url).stdout
    assert "is executed" in output
    consortium.approve(west.council.set_coordinator("south", reason="north is lost"))
    consortium.approve(south.council.remove("north", reason="north is lost"))
    assert get_constant_value(west.model) == 2
    run_round_with_updates(south, {"d": 4, "e": 6})

    wait_until(lambda: sorted(west.round(3).attested_by) == ["south", "west"])
    assert get_constant_value(west.model) == 5
    for name in ("south", "west"):
        run_cli(tmp_path / name, "audit", "verify", "--strict", "--trust", proposed["base"])
    fedledger.export_bundle(west, tmp_path / "all.zip", with_updates=True, with_statements=True)
    assert fedledger.verify(tmp_path / "all.zip", strict=True).ok


def test_takeover_includes_records_and_blobs_that_only_a_voter_has_read(consortium):
    _, south, west = consortium.members.values()
    wait_for_mirrors(consortium, "south", "west")
    for name in ("south", "west"):
        consortium.stop_service(name)
    west.publish("topic", b"only in west's index")
    delete_founder(consortium)
    consortium.restart_service("south")
    propose_takeover(south, reason="north is lost")
    with pytest.raises(ChainForkError, match="does not extend this home's"):
        approve_takeover(west, consortium.nodes["south"].url)
    cancel_takeover(south)
    consortium.restart_service("west")
    take_over(consortium)
    assert south.statements("topic")[0].payload == b"only in west's index"


def test_each_member_approves_one_takeover_with_a_valid_vote(consortium):
    _, south, west = consortium.members.values()
    with pytest.raises(FedLedgerError, match="still responds"):
        propose_takeover(south, reason="too early")
    wait_for_mirrors(consortium, "south", "west")
    delete_founder(consortium)
    south_url = consortium.nodes["south"].url
    for member in (south, west):
        assert not propose_takeover(member, reason="north is lost").done
    with pytest.raises(FedLedgerError, match="one at a time"):
        approve_takeover(west, south_url)
    with pytest.raises(FedLedgerError, match="no takeover that a quorum"):
        follow_takeover(west, south_url)

    history, takeover = CandidateChain(south.actor).read_proposal()
    proposal = history.get_state().proposals[takeover.id]
    forged_vote = bytearray(
        bytes(sign_command(west.actor, history, Vote(takeover.id, proposal.epoch, proposal.actions)))
    )
    forged_vote[-SIGNATURE_BYTES // 2] ^= 1
    statement = bytes(sign_command(west.actor, history, Publish("topic", bytes(32))))
    with closing(ServiceClient(south_url, west.ledger.home.keys)) as client:
        for record, message in ((forged_vote, "ML-DSA"), (statement, "Only a vote")):
            with pytest.raises(ServiceError, match=message):
                client.request("POST", "/v1/takeover/votes", record)

    cancel_takeover(west)
    assert approve_takeover(west, south_url).done
    assert west.status().history == south.status().history


def test_voter_is_blocked_on_previous_chain_until_takeover_is_canceled(consortium):
    _, south, west = consortium.members.values()
    consortium.approve(south.council.set_quorum(3, reason="unanimity"))
    url = consortium.nodes["south"].url
    propose_takeover(south, reason="north refuses records", force=True)
    assert approve_takeover(west, url, force=True).proposal.approvals_needed == 1
    with pytest.raises(ChainError, match="has approved a takeover"):
        west.publish("topic", b"payload")
    with pytest.raises(FedLedgerError, match="may count this member's vote"):
        cancel_takeover(west)
    for member in (south, west):
        cancel_takeover(member)
        member.publish("topic", b"payload")
    assert len(consortium.north.statements("topic")) == 2


@pytest.mark.parametrize("has_fork", [False, True])
def test_returning_host_is_blocked_and_follows(consortium, tmp_path, has_fork):
    north, south, _ = consortium.members.values()
    wait_for_mirrors(consortium, "south", "west")
    consortium.stop_service("north")
    take_over(consortium)
    if has_fork:
        north.publish("topic", b"fork")
    with pytest.raises(ChainError, match="has taken over"):
        consortium.restart_service("north")
    with pytest.raises(ChainError, match="has taken over"):
        north.open_round()
    url = consortium.nodes["south"].url
    if has_fork:
        assert (
            "lacks 1 of its records (Publish)"
            in run_cli(tmp_path / "north", "takeover", "follow", url, status=2).stderr
        )
    run_cli(tmp_path / "north", "takeover", "follow", url, *["--discard-fork"] * has_fork)
    consortium.restart_service("north")
    run_round_with_updates(north, {"a": 3})
    assert get_constant_value(south.model) == 3 and north.statements("topic") == []
    assert north.verify(strict=True).ok


def test_round_whose_evidence_was_lost_with_host_is_repudiated(consortium):
    north, south, west = consortium.members.values()
    wait_for_mirrors(consortium, "south", "west")
    for name in ("south", "west"):
        consortium.stop_service(name)
    run_round_with_updates(north, {"a": 3})
    south.log()
    delete_founder(consortium)
    consortium.restart_service("south")
    with pytest.raises(MissingEvidenceError, match="--allow-missing"):
        propose_takeover(south, reason="north is lost")
    take_over(consortium, allow_missing=True)
    assert not south.verify().ok
    consortium.approve(south.council.repudiate(round=1, reason="its evidence is lost"))
    assert get_constant_value(west.model) == 0 and west.verify().ok


def test_interrupted_activation_is_completed(consortium, tmp_path, monkeypatch):
    _, south, west = consortium.members.values()
    wait_for_mirrors(consortium, "south", "west")
    delete_founder(consortium)
    url = consortium.nodes["south"].url
    propose_takeover(south, reason="north is lost")

    def fail_to_write(*_):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("ledger.storage.home.Home.write_config", fail_to_write)
        with pytest.raises(ChainError, match="503"):
            approve_takeover(west, url)
    with pytest.raises(FedLedgerError, match="quorum has approved"):
        cancel_takeover(south)
    assert propose_takeover(south, reason="north is lost").done
    assert approve_takeover(west, url).done
    west.publish("topic", b"payload")
    with Federation.open(tmp_path / "south") as reopened:
        assert reopened.verify(strict=True).ok
