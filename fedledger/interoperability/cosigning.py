"""Cosigning of history roots. Members publish cosignatures as statements, and anyone assembles a C2SP checkpoint."""

import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from fedledger.auditing.source import AuditSubject, FederationHandle, read_trusted_source
from fl_core.audit import ReplayedHistory
from fl_core.audit.cosignatures import (
    MAX_ROOTS_PER_STATEMENT,
    CosignatureStatement,
    RootCosignature,
    is_cosignature_statement,
    iterate_records_backward,
    read_cosignature_statement,
)
from ledger.chains.bundle import compute_records_root
from ledger.crypto.signed_note import COSIGNATURE_TOPIC, Cosigner, derive_cosigner_key, format_checkpoint_note
from ledger.records.commands import Publish
from ledger.records.encoding import sha256
from ledger.records.parts import HistoryRoot
from ledger.records.signed import Record
from ledger.storage.evidence import EvidenceStore


class _MemberCosignature(NamedTuple):
    cosigner: Cosigner
    cosignature: bytes


# By root, then by member number.
type _Cosignatures = dict[HistoryRoot, dict[int, _MemberCosignature]]


@dataclass(frozen=True)
class HistoryCheckpoint:
    """The root `history`, as COUNT:HEX, that at least `quorum` current members have cosigned.

    `note` is the C2SP checkpoint, and `verifier_keys` has the vkey of each cosigner, by member name.
    """

    history: str
    quorum: int
    note: str
    verifier_keys: dict[str, str]


def cosign_history(federation: FederationHandle) -> list[str]:
    """Publish this member's cosignatures, and return the newly cosigned roots as COUNT:HEX, oldest first.

    The member cosigns the current root, without trailing cosignature statements, and the newest root that each other
    member has cosigned. A root thus reaches a quorum even while the history grows. If no root is new, nothing is sent.

    Raises:
        HistoryRegressionError: The chain does not extend the newest root that this home has seen.
    """
    member_key = federation.actor.get_signing_key()
    source = read_trusted_source(federation)
    history = ReplayedHistory.from_records(source.records)
    member = federation.actor.get_member_number(history.get_state())
    cosignatures = _collect_cosignatures(history, source.evidence)
    newest_roots = {signer: root for root in sorted(cosignatures, key=_get_size) for signer in cosignatures[root]}
    quorum_root = _find_quorum_root(cosignatures, history.get_state().council.quorum)
    roots = [
        root
        for root in sorted({*newest_roots.values(), _get_current_root(history)}, key=_get_size)
        if member not in cosignatures.get(root, ()) and (quorum_root is None or root.count >= quorum_root.count)
    ][-MAX_ROOTS_PER_STATEMENT:]
    if not roots:
        return []
    private_key = derive_cosigner_key(member_key)
    cosigner = Cosigner(federation.ledger.federation, member_key.digest, private_key.public_key().public_bytes_raw())
    entries = []
    for root in roots:
        timestamp = int(time.time()) if root == history.root else 0
        entries.append(RootCosignature(root.count, root.root, cosigner.sign_root(private_key, root, timestamp)))
    payload = msgspec.json.encode(CosignatureStatement(1, cosigner.public_key, entries))
    federation.actor.send(Publish(COSIGNATURE_TOPIC, sha256(payload)), blobs=[payload])
    return [str(root) for root in roots]


def read_history_checkpoint(subject: AuditSubject) -> HistoryCheckpoint | None:
    """Return the newest root of `subject` that a quorum of current members has cosigned, or None if there is none."""
    source = read_trusted_source(subject)
    history = ReplayedHistory.from_records(source.records)
    state = history.get_state()
    cosignatures = _collect_cosignatures(history, source.evidence)
    quorum = state.council.quorum
    root = _find_quorum_root(cosignatures, quorum)
    if root is None:
        return None
    signers = dict(sorted(cosignatures[root].items()))
    return HistoryCheckpoint(
        history=str(root),
        quorum=quorum,
        note=format_checkpoint_note(state.council.federation, root, signers.values()),
        verifier_keys={
            state.members[number].name: item.cosigner.format_verifier_key() for number, item in signers.items()
        },
    )


def _get_size(root: HistoryRoot) -> int:
    return root.count


def _find_quorum_root(cosignatures: _Cosignatures, quorum: int) -> HistoryRoot | None:
    return max((root for root, signers in cosignatures.items() if len(signers) >= quorum), key=_get_size, default=None)


def _get_current_root(history: ReplayedHistory) -> HistoryRoot:
    """Exclude trailing cosignature statements, or each one would create a new root to cosign."""
    records = iterate_records_backward(history)
    last_number = next(number for number, record in records if not is_cosignature_statement(record))
    return compute_records_root(history.committed_records[: last_number + 1])


def _collect_cosignatures(history: ReplayedHistory, evidence: EvidenceStore) -> _Cosignatures:
    """Return the valid cosignatures of current member keys, back to the newest root that has a quorum."""
    state = history.get_state()
    members = {state.members[number].key: number for number in state.council.members}
    cosignatures: _Cosignatures = defaultdict(dict)
    quorum_size = 0
    for number, record in iterate_records_backward(history):
        if number < quorum_size:  # a statement can only cosign the records before it
            break
        member = members.get(record.header.signer)
        if member is None or not is_cosignature_statement(record) or not state.record_validity[record.id]:
            continue
        for root, cosignature in _read_cosignatures(record, history, evidence):
            cosignatures[root].setdefault(member, cosignature)
            if len(cosignatures[root]) >= state.council.quorum:
                quorum_size = max(quorum_size, root.count)
    return dict(cosignatures)


def _read_cosignatures(
    record: Record, history: ReplayedHistory, evidence: EvidenceStore
) -> Iterator[tuple[HistoryRoot, _MemberCosignature]]:
    """Skip whatever is invalid, so that one member's statement cannot block the checkpoint of the others."""
    if (statement := read_cosignature_statement(record, evidence)) is None:
        return
    cosigner = Cosigner(record.header.federation, record.header.signer, statement.public_key)
    for entry in statement.roots:
        root = HistoryRoot(entry.size, entry.root)
        if history.has_prefix_root(root) and cosigner.is_valid_cosignature(entry.cosignature, root):
            yield root, _MemberCosignature(cosigner, entry.cosignature)
