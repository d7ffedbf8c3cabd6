"""Enumeration of the evidence that a history needs. A bundle and a service's mirror hold exactly these blobs."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from typing import TypeGuard

from fl_core.audit import ReplayedHistory
from ledger.crypto.signatures import list_signed_blobs
from ledger.crypto.signed_note import COSIGNATURE_TOPIC
from ledger.errors import DecodeError, MissingEvidenceError
from ledger.index.prune_orders import find_withdrawn_clients
from ledger.records.commands import Batch, Command, Publish
from ledger.records.messages import UpdateHeader
from ledger.records.references import list_record_references
from ledger.records.screening_report import decode_screening_report
from ledger.records.signed import Record, parse_signed_message
from ledger.storage.evidence import EvidenceStore


def has_private_payload(command: Command) -> TypeGuard[Publish]:
    """Return whether `command` is a statement other than a cosignature, which discloses no more than the records."""
    return isinstance(command, Publish) and command.topic != COSIGNATURE_TOPIC


def list_direct_digests(records: Iterable[Record], *, with_statements: bool = True) -> Iterator[bytes]:
    """Yield the digests that `records` contain. Private payloads are omitted unless `with_statements` is set."""
    for record in records:
        is_omitted = has_private_payload(record.body) and not with_statements
        yield from list_signed_blobs(record) if is_omitted else list_record_references(record)


def list_indirect_digests(
    records: Iterable[Record], history: ReplayedHistory, evidence: EvidenceStore
) -> Iterator[bytes]:
    """Yield the digests of the update tensors and validation logits of `records`, except those that are pruned.

    `records` may be any part of `history`. A blob that is missing or malformed is skipped: the audit reports it.
    """
    state = history.get_state()
    withdrawn = find_withdrawn_clients(state, history.prune_orders)

    @cache
    def has_withdrawn_update(number: int) -> bool:
        return number in withdrawn and any(
            entry.client in withdrawn[number] for entry, _ in history.get_decisions(number)
        )

    for record in records:
        if not isinstance(batch := record.body, Batch) or state.rounds[batch.round].pruned:
            continue
        for entry in batch.entries:
            if entry.client not in withdrawn.get(batch.round, ()):
                with suppress(MissingEvidenceError, DecodeError):
                    yield parse_signed_message(evidence.get(entry.update), UpdateHeader).body.tensors
        # A round's logits derive from each of its updates, so they are kept only with all of them.
        if not has_withdrawn_update(batch.round):
            with suppress(MissingEvidenceError, DecodeError):
                if logits := decode_screening_report(evidence.get(batch.notes), len(batch.entries)).logits:
                    yield bytes.fromhex(logits)
