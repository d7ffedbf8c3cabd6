"""A released home, with its bundles, site, receipts and signed files, opens, verifies and continues training."""

import json
from pathlib import Path

import numpy as np
import pytest
from securesystemslib.dsse import Envelope
from securesystemslib.signer import Key

import fedledger
from fedledger import Federation, FedLedgerError, Site, Welcome, auditing
from fl_core.client.task_verifier import TaskVerifier
from ledger.records.messages import Task
from ledger.records.signed import parse_signed_message
from tests.compat import scenario
from tests.compat.observations import describe_federation, describe_verdict, run_command
from tests.compat.relocation import restore_address

CLIENTS = ["plain", "int8", "top-k", "private", "rotated", "flipper"]


@pytest.fixture(autouse=True)
def expected(release, working_directory):
    return release.extract_fixture("federation", working_directory)


@pytest.fixture
def federation(expected):
    with Federation.open("home") as opened:
        yield opened


@pytest.mark.parametrize("subject", ["home", "with-updates.zip", "without-updates.zip"])
def test_audit_gives_released_verdict(subject, expected):
    receipts = [path.read_bytes() for path in [*Path("site/receipts").iterdir(), Path("inclusion.json")]]
    verdict = fedledger.verify(subject, trust="south.root", receipts=receipts)
    assert describe_verdict(verdict) == expected["verdicts"][subject]
    assert len(verdict.rests_on.receipts) == len(receipts) == 5
    assert verdict.rests_on.trusted


@pytest.mark.parametrize("has_index", [True, False])
def test_home_reports_released_state(has_index, expected):
    if not has_index:
        Path("home/index.sqlite").unlink()
    with Federation.open("home") as federation:
        assert describe_federation(federation, expected["last_round"]) == expected["federation"]
        assert federation.attachment("scaler") == b"synthetic attachment"
        assert [statement.payload for statement in federation.statements("notice")] == [b"synthetic statement"]


def test_bundle_reports_released_state(expected):
    with fedledger.open_bundle("without-updates.zip") as federation:
        assert describe_federation(federation, expected["last_round"]) == expected["federation"]


def test_next_round_matches_release_and_verifies(federation, expected):
    result = scenario.run_round(federation, CLIENTS, {"flipper": "label-flip"})
    assert result.accepted == expected["next_round"]["accepted"]
    for name, values in expected["next_round"]["model"].items():
        np.testing.assert_allclose(result.model[name], values, atol=1e-5)
    fedledger.attest(federation.as_member("south"))
    assert federation.round(result.number).standing == "final"
    fedledger.export_bundle(federation, "new.zip", with_updates=True)
    verdict = fedledger.verify("new.zip", trust=expected["verdicts"]["home"]["history"])
    assert verdict.ok
    assert verdict.rests_on.recomputed == [*expected["verdicts"]["home"]["recomputed"], result.number]


def test_incremental_audit_starts_from_stored_root(federation, expected):
    result = scenario.run_round(federation, CLIENTS)
    verdict = federation.verify(only_new=True)
    assert verdict.ok
    assert verdict.rests_on.verified_before == expected["verdicts"]["home"]["history"]
    assert verdict.rests_on.recomputed == [result.number]


def test_rollback_and_recovery_of_released_rounds_verify(federation, expected):
    voter = federation.as_member("south").proposals
    assert voter.approve(federation.rollback(to=7, reason="test").id).executed
    assert voter.approve(federation.forensics.recover("removed").proposal.id).executed
    verdict = federation.verify(only_new=True)
    assert verdict.ok
    assert verdict.rests_on.recomputed == [federation.head.round] == [expected["last_round"] + 1]


def test_signed_vote_file_executes_pending_proposal(federation, expected):
    run_command("home", "relay", "west.vote")
    assert federation.proposals.get(expected["pending_proposal"]).executed
    assert federation.client("flipper").status == "banned"


def test_offline_member_follows_newer_bundle_and_attests(federation, working_directory, monkeypatch):
    restore_address(Path("west"), str(working_directory))
    monkeypatch.setenv("FEDLEDGER_PASSPHRASE", scenario.PASSPHRASE)
    run_command("west", "status")
    result = scenario.run_round(federation, CLIENTS)
    fedledger.export_bundle(federation, "new.zip", with_updates=True)
    run_command("west", "join", "new.zip")
    with Federation.open("west") as offline:
        assert offline.head.round == result.number
    run_command("west", "attest", "--out", "west.attestations")
    monkeypatch.delenv("FEDLEDGER_PASSPHRASE")
    run_command("home", "relay", "west.attestations")
    rounds = [federation.round(number) for number in range(result.number + 1)]
    assert rounds[-1].attested_by == ["north", "west"]
    assert not any("west" in round_.disputed_by for round_ in rounds if round_.standing != "repudiated")


def test_site_signs_with_encrypted_key(federation):
    with pytest.raises(FedLedgerError):
        Site("site", "wrong passphrase").client()
    site = Site("site", scenario.PASSPHRASE)
    site.join(Welcome.read(Path("clients.welcome")))
    with federation.open_round() as round_:
        round_.submit(scenario.sign_update(site.client(), round_))
        assert round_.close().accepted == ["site"]


def test_site_still_refuses_replayed_task():
    task = parse_signed_message(max(Path("site/receipts").glob("*.task")).read_bytes(), Task)
    with pytest.raises(FedLedgerError, match="replay"):
        TaskVerifier(Site("site")).accept_task(task, task.body.base, b"")


def test_inclusion_receipt_verifies_offline(expected):
    inclusion = auditing.check_proof(Path("inclusion.json").read_bytes())
    assert inclusion.model == expected["federation"]["rounds"][inclusion.round]["model"]


def test_exported_model_is_found_and_reproduced(federation):
    assert fedledger.audit_model("with-updates.zip", "model.safetensors", client="plain").client.included
    key = json.loads(Path("model.safetensors.key.json").read_text())
    fedledger.export_model(federation, "new.safetensors")
    assert Path("new.safetensors").read_bytes() == Path("model.safetensors").read_bytes()
    for name in ("model", "new"):
        envelope = Envelope.from_dict(json.loads(Path(f"{name}.safetensors.intoto.json").read_text()))
        assert envelope.verify([Key.from_dict(key["keyid"], {k: v for k, v in key.items() if k != "keyid"})], 1)
