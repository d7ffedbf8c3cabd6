"""A malicious coordinator with valid keys forges round 2. The contract rejects the forgery, or the audit reports it."""

from unittest.mock import patch

import numpy as np
import pytest
from msgspec.structs import replace

from fedledger import Asserted, FedLedgerError, Policy
from fl_core.client.signer import Client
from fl_core.model import checkpoints, tensors
from fl_core.model.envelope import unpack
from fl_core.screening.v2 import compute_score
from ledger.crypto.keys import SigningKey
from ledger.errors import RuleViolationError
from ledger.records import actions, commands
from ledger.records.encoding import ZERO_DIGEST, sha256
from ledger.records.messages import Task
from ledger.records.parts import Assessment, Attachment, Checkpoint, HistoryRoot, UpdateValidity
from ledger.records.screening_report import ScreeningEntry, SignalDescriptor
from ledger.records.signed import create_signed_message, parse_signed_message
from tests.support import malicious_coordinator
from tests.support.malicious_coordinator import (
    append_unchecked,
    build_checkpoint_mutator,
    get_finding_keys,
    replace_client_item,
    run_round,
    sign_command,
    tamper_with_round,
)
from tests.support.record_builder import forge_record

pytestmark = pytest.mark.slow

OTHER_DIGEST = sha256(b"something else")


def forge_entry(name, **changes):
    return {"entries": lambda entries: replace_client_item(entries, name, **changes)}


def forge_note(name, **changes):
    return {"report": lambda notes: replace(notes, entries=replace_client_item(notes.entries, name, **changes))}


def forge_signal(name, **changes):
    def mutate_notes(notes):
        return replace(
            notes,
            signals=tuple(
                replace(descriptor, **changes) if descriptor.name == name else descriptor
                for descriptor in notes.signals
            ),
        )

    return {"report": mutate_notes}


def remove_norm_signal(notes):
    entries = tuple(replace(n, values={k: v for k, v in n.values.items() if k != "norm_ratio"}) for n in notes.entries)
    return replace(notes, signals=tuple(s for s in notes.signals if s.name != "norm_ratio"), entries=entries)


def forge_exclusion(intake, reason):
    return forge_entry("bob", intake=intake, score=0, share=0, scale=0) | forge_note(
        "bob", values={}, reasons=(reason,)
    )


def forge_attachments(mutate):
    return {
        "commit": lambda commit: build_checkpoint_mutator(attachments=mutate(commit.checkpoint.attachments))(commit)
    }


NAMED = {
    "lowered score": (forge_entry("bob", score=0), "score", "bob"),
    "reduced share": (forge_entry("bob", share=1), "score", "bob"),
    "unjustified clipping": (forge_entry("bob", scale=1000), "score", "bob"),
    "inflated sample count": (forge_entry("bob", samples=100), "update", "bob"),
    "forged threat level": (forge_entry("bob", threat=900), "update", "bob"),
    "update missing from evidence": (forge_entry("bob", update=OTHER_DIGEST), "evidence", "bob"),
    "one client's update under another's name": (
        {"entries": lambda entries: replace_client_item(entries, "bob", update=entries[0].update)},
        "update",
        "bob",
    ),
    "valid update recorded as malformed": (forge_exclusion(UpdateValidity.MALFORMED, "it holds NaN"), "intake", "bob"),
    "active client recorded as banned": (forge_exclusion(UpdateValidity.BARRED, "banned"), "intake", "bob"),
    "forged reasons": (forge_note("bob", reasons=("sends poison",)), "notes", "bob"),
    "forged epsilon": (forge_note("bob", epsilon=5), "notes", "bob"),
    "one client not screened": (forge_note("bob", values={}), "notes", "bob"),
    "signal omitted": ({"report": remove_norm_signal}, "notes", None),
    "signal relabeled as asserted": (forge_signal("norm_ratio", recomputable=False), "notes", None),
    "tolerance widened": (forge_signal("norm_ratio", tolerance=10**9), "notes", None),
    "signal of an unknown version": (forge_signal("norm_ratio", version=99), "notes", None),
    "custom signal marked recomputable": (
        {"report": lambda notes: replace(notes, signals=(*notes.signals, SignalDescriptor("custom.x", 1, True, 0)))},
        "notes",
        None,
    ),
    "unreadable notes": ({"report": lambda notes: b"[" * 5000}, "notes", None),
    "too few notes": ({"report": lambda notes: replace(notes, entries=(ScreeningEntry(),))}, "notes", None),
    "another rule named": ({"commit": build_checkpoint_mutator(rule="median/1")}, "checkpoint", None),
    "attachment dropped": (forge_attachments(lambda attached: attached[:-1]), "checkpoint", None),
    "attachment swapped": (
        forge_attachments(lambda attached: (*attached[:-1], replace(attached[-1], digest=attached[0].digest))),
        "checkpoint",
        None,
    ),
    "optimizer state inserted": (
        forge_attachments(lambda attached: (Attachment("optimiser", attached[0].digest), *attached)),
        "checkpoint",
        None,
    ),
    "model withheld": ({"commit": build_checkpoint_mutator(model=OTHER_DIGEST)}, "evidence", None),
    "false root of updates": ({"commit": lambda commit: replace(commit, updates=OTHER_DIGEST)}, "commit", None),
    "root of another history": (
        {"commit": lambda commit: replace(commit, history=HistoryRoot(commit.history.count, OTHER_DIGEST))},
        "history",
        None,
    ),
}


def test_honest_coordinator_passes(federation):
    run_round(federation, {"eve": 100, "di": np.nan})
    verdict = federation.verify(strict=True)
    assert verdict.ok and verdict.rests_on.recomputed == [1, 2]


@pytest.mark.parametrize(("forgery", "rule", "client"), NAMED.values(), ids=NAMED)
def test_audit_reports_forgery(federation, forgery, rule, client):
    with tamper_with_round(federation, **forgery):
        run_round(federation)
    verdict = federation.verify()
    assert not verdict.ok and (rule, 2, client) in get_finding_keys(verdict)
    assert all(finding.round == 2 and finding.record in (7, 8) for finding in verdict.findings)


def test_altered_aggregate_is_a_finding(federation):
    malicious_coordinator.run_forged_model_round(federation)
    assert get_finding_keys(federation.verify()) == {("aggregate", 2, None)}


def test_aggregate_with_one_flipped_bit_is_a_finding(federation):
    def flip_model_bit(commit):
        data = bytearray(federation.ledger.evidence.get(commit.checkpoint.model))
        data[-4] ^= 1
        return build_checkpoint_mutator(model=federation.ledger.evidence.put(data))(commit)

    with tamper_with_round(federation, commit=flip_model_bit):
        run_round(federation)
    assert get_finding_keys(federation.verify()) == {("aggregate", 2, None)}


def test_banned_client_in_aggregate_is_a_finding(federation):
    with federation.open_round() as round_:
        updates = [
            malicious_coordinator.build_trained_weights(round_, name)["w"].astype(float)
            for name in malicious_coordinator.CLIENTS
        ]
        for name in malicious_coordinator.CLIENTS:
            round_.submit(malicious_coordinator.build_envelope(federation, round_, name))
        malicious_coordinator.approve_proposal(federation, federation.ban("eve", reason="poison"))
        with_eve = federation.ledger.evidence.put(tensors.encode({"w": np.mean(updates, axis=0).astype(np.float32)}))
        with tamper_with_round(federation, commit=build_checkpoint_mutator(model=with_eve)):
            round_.close()
    assert get_finding_keys(federation.verify()) == {("aggregate", 2, None)}


def test_banned_client_recorded_as_usable_gets_no_weight(federation):
    malicious_coordinator.approve_proposal(federation, federation.ban("eve", reason="poison"))
    with tamper_with_round(federation, **forge_entry("eve", intake=UpdateValidity.USABLE, score=1000, share=1000)):
        assert "eve" not in run_round(federation).accepted
    assert ("intake", 2, "eve") in get_finding_keys(federation.verify())


@pytest.mark.parametrize(
    ("name", "scale", "norm_ratio"), [("bob", 1, 90_000), ("eve", 100, 1000)], ids=["inflated", "understated"]
)
def test_forged_signal_with_consistent_score_is_a_finding(federation, name, scale, norm_ratio):
    forged = {}

    def forge_notes(notes):
        values = notes.entries[malicious_coordinator.CLIENTS.index(name)].values | {"norm_ratio": norm_ratio}
        forged["score"] = compute_score(values, Policy().thresholds)
        return replace(
            notes, entries=replace_client_item(notes.entries, name, values=values, reasons=forged["score"].reasons)
        )

    with tamper_with_round(
        federation,
        report=forge_notes,
        entries=lambda entries: replace_client_item(
            entries, name, score=forged["score"].score, scale=forged["score"].scale
        ),
    ):
        run_round(federation, {name: scale})
    assert get_finding_keys(federation.verify()) == {("signal", 2, name)}


def test_extreme_stored_values_give_findings_only_in_their_round(federation):
    def forge_notes(notes):
        return replace(notes, entries=tuple(replace(n, values=dict.fromkeys(n.values, 1 << 62)) for n in notes.entries))

    with tamper_with_round(federation, report=forge_notes):
        run_round(federation)
    run_round(federation)
    assert {finding.round for finding in federation.verify().findings} == {2}


def test_malformed_update_recorded_as_usable_is_a_finding(federation):
    def forge_usable_note(notes):
        return replace(
            notes, entries=replace_client_item(notes.entries, "bob", values=notes.entries[0].values, reasons=())
        )

    with tamper_with_round(federation, report=forge_usable_note, **forge_entry("bob", intake=UpdateValidity.USABLE)):
        run_round(federation, {"bob": np.nan})
    assert ("intake", 2, "bob") in get_finding_keys(federation.verify())


@pytest.mark.parametrize("kind", ["forged", "replayed", "other base", "other federation"])
def test_update_not_signed_for_this_round_is_a_finding(federation, kind):
    bob = federation.signer("bob")
    base = federation.model
    signer = Client(
        "bob",
        SigningKey() if kind == "forged" else bob.key,
        OTHER_DIGEST if kind == "other federation" else bob.federation,
    )
    task = create_signed_message(
        Task(1 if kind == "replayed" else 2, OTHER_DIGEST, OTHER_DIGEST, b""), bob.federation, bob.key
    )
    origin = {"w": base["w"] + 1} if kind == "other base" else base
    header, data = unpack(signer.sign(bytes(task), base=origin, weights=base, samples=50, validate=False))
    federation.ledger.evidence.put(data)
    with tamper_with_round(federation, **forge_entry("bob", update=federation.ledger.evidence.put(bytes(header)))):
        run_round(federation)
    assert get_finding_keys(federation.verify()) == {("update", 2, "bob")}


def test_dropped_update_is_proved_by_its_acknowledgement(federation):
    with federation.open_round() as round_:
        acknowledgements = [
            round_.submit(malicious_coordinator.build_envelope(federation, round_, name))
            for name in malicious_coordinator.CLIENTS
        ]
        with patch.object(round_._receiver, "close", return_value=round_._receiver.close()[:-1]):
            round_.close()
    assert federation.verify(receipts=[*acknowledgements[:-1], round_.task]).ok
    assert get_finding_keys(federation.verify(receipts=acknowledgements)) == {("dropped-update", 2, "eve")}


@pytest.mark.parametrize("change", [{"base": OTHER_DIGEST}, {"config": OTHER_DIGEST}])
def test_conflicting_tasks_are_a_finding(federation, change):
    with federation.open_round() as round_:
        other = create_signed_message(
            replace(parse_signed_message(round_.task, Task).body, **change),
            federation.ledger.federation,
            federation.actor.get_signing_key(),
        )
        round_.submit(malicious_coordinator.build_envelope(federation, round_, "ann"))
        round_.close()
    assert get_finding_keys(federation.verify(receipts=[round_.task, bytes(other)])) == {("task", 2, None)}


def test_task_for_unrecorded_round_is_a_finding(federation):
    task = create_signed_message(
        Task(9, OTHER_DIGEST, OTHER_DIGEST, b""), federation.ledger.federation, federation.actor.get_signing_key()
    )
    assert get_finding_keys(federation.verify(receipts=[bytes(task)])) == {("receipt", 9, None)}


def test_receipt_signed_by_non_member_is_rejected(federation):
    task = create_signed_message(Task(1, OTHER_DIGEST, OTHER_DIGEST, b""), federation.ledger.federation, SigningKey())
    with pytest.raises(FedLedgerError, match="not signed by a member"):
        federation.verify(receipts=[bytes(task)])


def test_exclusion_and_quarantine_from_asserted_signal_are_unchecked(federation):
    while federation.client("bob").status != "quarantined":
        run_round(federation, signals=[Asserted("unverifiable", {1: 1000})])
    last = run_round(federation)
    verdict = federation.verify()
    assert "bob" in last.rejected and verdict.ok and not federation.verify(strict=True).ok
    unchecked_keys = [(item.topic, item.round, item.client) for item in verdict.unchecked]
    assert unchecked_keys == [("asserted", number, "bob") for number in range(2, last.number + 1)]


def test_forged_optimizer_state_is_a_finding(tmp_path):
    with malicious_coordinator.create_federation(tmp_path, Policy(optimiser="adam")) as federation:
        invalid_state = federation.ledger.evidence.put(tensors.encode({"first/w": np.zeros(3)}))

        def replace_optimizer_state(attached):
            return tuple(
                replace(a, digest=invalid_state) if a.name == checkpoints.OPTIMIZER_ATTACHMENT else a for a in attached
            )

        with tamper_with_round(federation, **forge_attachments(replace_optimizer_state)):
            run_round(federation)
        assert get_finding_keys(federation.verify()) == {("aggregate", 2, None)}
        # A later round that builds on the invalid state is also a finding, and raises no exception.
        with patch("fl_core.coordinator.aggregate.compute_next_model", return_value=(federation.model, b"state")):
            run_round(federation)
        assert get_finding_keys(federation.verify()) == {("aggregate", 2, None), ("aggregate", 3, None)}


def test_vote_with_invalid_post_quantum_signature_is_a_finding(federation):
    proposal = federation.ban("bob", reason="unjustified")
    south = federation.as_member("south")
    vote = commands.Vote(bytes.fromhex(proposal.id), 0, actions.encode_actions([actions.BanClient(1)]))
    append_unchecked(federation, forge_record(sign_command(federation, vote, "south"), south.actor.get_signing_key()))
    assert federation.client("bob").status == "banned"
    assert [(finding.rule, finding.record) for finding in federation.verify().findings] == [("signature", 7)]


def test_proposal_with_invalid_signature_gives_quorum_finding(federation):
    command = commands.Propose(0, "unjustified", actions.encode_actions([actions.BanClient(1)]))
    record = forge_record(sign_command(federation, command), federation.actor.get_signing_key())
    append_unchecked(federation, record)
    federation.as_member("south").proposals.approve(record.id.hex())
    assert [(finding.rule, finding.record) for finding in federation.verify().findings] == [
        ("signature", 6),
        ("quorum", 7),
    ]


def test_assessment_without_signed_readings_is_a_finding(federation):
    readings = federation.ledger.evidence.put(b"made up")
    append_unchecked(federation, sign_command(federation, commands.Assess("ill", (Assessment(1, 0, 8, readings),))))
    assert get_finding_keys(federation.verify()) == {("signature", None, None)}


def test_key_rotation_without_client_request_is_a_finding(federation):
    sponsor_key = SigningKey()
    evidence = federation.ledger.evidence
    append_unchecked(
        federation,
        sign_command(
            federation, commands.RotateClientKey(1, evidence.put(sponsor_key.public_key), evidence.put(b"no request"))
        ),
    )
    assert get_finding_keys(federation.verify()) == {("signature", None, None)}


def test_rollback_and_ban_without_a_quorum_do_nothing(federation):
    proposal = federation.rollback(0, ban="bob", reason="alone")
    duplicate_vote = commands.Vote(
        bytes.fromhex(proposal.id), 0, actions.encode_actions([actions.BanClient(1), actions.Rollback(0)])
    )
    with pytest.raises(RuleViolationError):
        append_unchecked(federation, sign_command(federation, duplicate_vote))
    assert (federation.head.round, federation.client("bob").status) == (1, "active")


REJECTED_FORGERIES = {
    "another whitelist": {"commit": lambda commit: replace(commit, whitelist=ZERO_DIGEST)},
    "another parent": {"commit": build_checkpoint_mutator(parent=0)},
    "commit to an old round": {"commit": lambda commit: replace(commit, round=1)},
    "client counted twice": {"entries": lambda entries: (entries[0], *entries[:-1])},
    "client never enrolled": forge_entry("eve", client=77),
    "score out of range": forge_entry("bob", score=5000),
}


@pytest.mark.parametrize("forgery", REJECTED_FORGERIES.values(), ids=REJECTED_FORGERIES)
def test_contract_rejects_forgery(federation, forgery):
    def send_unchecked(command, key, blobs=()):
        for blob in blobs:
            federation.ledger.evidence.put(blob)
        append_unchecked(federation, sign_command(federation, command))

    with (
        patch.object(federation.ledger, "send", send_unchecked),
        tamper_with_round(federation, **forgery),
        pytest.raises(RuleViolationError),
    ):
        run_round(federation)
    assert federation.head.round == 1


def test_contract_rejects_commands_in_wrong_state(federation):
    with federation.ledger.open_view() as view:
        own_attestation = commands.Attest(1, view.state.rounds[1].commit, True, view.history, "")
    for command in (
        commands.OpenRound(1),
        commands.Initialize(Checkpoint(0, "initial/1", OTHER_DIGEST)),
        own_attestation,
    ):
        with pytest.raises(RuleViolationError):
            append_unchecked(federation, sign_command(federation, command))
