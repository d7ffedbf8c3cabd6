"""The members' signed approvals of a model, which its in-toto statement carries for verification without a history."""

from collections.abc import Iterable

import msgspec

from fl_core.audit import ReplayedHistory
from ledger.records.actions import AdoptCheckpoint
from ledger.records.commands import Attest, Commit, Initialize, Propose, Vote
from ledger.records.references import decode_proposed_actions
from ledger.records.signed import Record
from ledger.storage.evidence import EvidenceStore


class SignedApproval(msgspec.Struct, frozen=True):
    """The `record` by which `member` approved a model. `key` is the SHA-256 of `public_key`, in hex."""

    member: str
    key: str
    public_key: bytes
    record: bytes


class ModelAttestations(msgspec.Struct, frozen=True):
    """The `approvals` of a model. `commit` is the record that created its checkpoint, and contains its digest."""

    quorum: int
    commit: bytes
    approvals: list[SignedApproval]


def collect_attestations(history: ReplayedHistory, evidence: EvidenceStore, round_number: int) -> ModelAttestations:
    """Return one validly signed record for each member whose approval counts in round `round_number`."""
    state = history.get_state()
    round_ = state.rounds[round_number]
    commit_number = history.record_numbers[round_.commit]
    commit = history.get_record(commit_number)
    # The voters of a recovery approve it before the last vote commits it.
    proposal = commit.body.proposal if isinstance(commit.body, Vote) else commit.id
    approvals = {}
    for record in map(history.get_record, range(history.record_numbers[proposal], history.root.count)):
        match record.body:
            case Attest(round=number, agrees=agrees):
                is_approval = agrees and number == round_number
            case Vote(proposal=voted_proposal):
                is_approval = voted_proposal == proposal
            case _:
                is_approval = record.id == proposal
        if not is_approval or (member := state.key_owners[record.header.signer].number) not in round_.approvals:
            continue
        public_key = evidence.get(record.header.signer)
        # An EVM chain counts an approval without verifying its ML-DSA signature.
        if state.record_validity[record.id] and record.is_signed_by(public_key):
            name = state.members[member].name
            approvals[member] = SignedApproval(name, record.header.signer.hex(), public_key, bytes(record))
    return ModelAttestations(state.council.quorum, bytes(commit), list(approvals.values()))


def list_approving_keys(attestations: ModelAttestations, model: bytes) -> set[str]:
    """Return the fingerprints of the keys that validly approve the digest `model`. `attestations` is untrusted.

    Raises:
        DecodeError: A record is malformed.
    """
    commit = Record.parse(attestations.commit)
    # An `Attest` names the record and not the model, so it is ambiguous if that record adopts several models.
    attested_id = commit.id if set(_list_approved_models(commit)) == {model} else None
    keys = set()
    for approval in attestations.approvals:
        record = Record.parse(approval.record)
        body = record.body
        is_attested = isinstance(body, Attest) and body.agrees and body.commit == attested_id
        if (
            (is_attested or model in _list_approved_models(record))
            and record.header.federation == commit.header.federation
            and record.is_signed_by(approval.public_key)
        ):
            keys.add(record.header.signer.hex())
    return keys


def _list_approved_models(record: Record) -> Iterable[bytes]:
    match record.body:
        case Initialize(checkpoint=checkpoint) | Commit(checkpoint=checkpoint):
            return [checkpoint.model]
        case Propose(actions=encoded) | Vote(actions=encoded):
            actions = decode_proposed_actions(encoded)
            return [action.checkpoint.model for action in actions if isinstance(action, AdoptCheckpoint)]
    return []
