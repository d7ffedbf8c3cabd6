"""Conversion of applied records to the index's rows."""

from collections.abc import Sequence
from typing import Any

import msgspec
from sqlalchemy import Connection, delete

from ledger.chains.base import CommittedRecord
from ledger.errors import DecodeError, MissingEvidenceError
from ledger.index import schema
from ledger.index.database import insert_rows
from ledger.index.privacy import update_epsilon_totals
from ledger.records.commands import Batch
from ledger.records.parts import BatchEntry, ClientStatus, Decision, UpdateValidity
from ledger.records.reasons import StoredReason, join_reasons
from ledger.records.screening_report import ScreeningEntry, decode_screening_report
from ledger.records.signed import MAX_TIMESTAMP_MS, Record
from ledger.rules.context import Event, EventKind, RuleContext
from ledger.rules.state import ClientState, LedgerState
from ledger.storage.evidence import EvidenceStore


class IndexWriter:
    """Buffer the rows of applied records until `flush`."""

    def __init__(self, connection: Connection, evidence: EvidenceStore) -> None:
        self._connection = connection
        self._evidence = evidence
        self._pending_rows: dict[Any, list[dict[str, Any]]] = {
            schema.records: [],
            schema.events: [],
            schema.updates: [],
        }

    def add_record(self, number: int, committed: CommittedRecord, record: Record, context: RuleContext) -> None:
        """Buffer the rows for the record `number`, which the rules have applied with the result `context`."""
        command = record.body
        events = context.events
        kind = type(command).__name__
        time = min(record.header.time, MAX_TIMESTAMP_MS)
        self._pending_rows[schema.records].append(
            {
                "number": number,
                "id": context.record,
                "kind": kind,
                "time": time,
                "actor": context.actor,
                "raw": committed.record,
                "decisions": committed.decisions,
            }
        )
        if isinstance(command, Batch):
            events = self._add_updates(number, command, context) + events
        elif any(event.kind in ("rollback", "recovery") for event in events):
            self._mark_superseded(context.state, events)
        self._pending_rows[schema.events] += [
            msgspec.structs.asdict(event) | {"record": number, "place": index, "detail": event.detail.encode()}
            for index, event in enumerate(events)
        ]

    def flush(self) -> None:
        """Insert the buffered rows, without committing."""
        for table, rows in self._pending_rows.items():
            insert_rows(self._connection, table, rows)
            rows.clear()

    def _add_updates(self, number: int, batch: Batch, context: RuleContext) -> list[Event]:
        rejections = []
        previous_clients = context.state.get_previous_state().clients
        screening_entries = self._read_screening_entries(batch)
        update_epsilon_totals(self._connection, self._evidence, batch.entries, screening_entries)
        for entry, decision, screening in zip(batch.entries, context.decisions, screening_entries, strict=True):
            previous = previous_clients[entry.client]
            self._pending_rows[schema.updates].append(
                {
                    "round": batch.round,
                    "client": entry.client,
                    "record": number,
                    "weight": decision.weight,
                    "judged": msgspec.msgpack.encode(
                        (entry, decision, screening.reasons, previous.reputation, previous.status)
                    ),
                    "note": msgspec.msgpack.encode(screening.values) if screening.values else None,
                }
            )
            if not decision.weight:
                reason = describe_rejection(entry, decision, screening.reasons, context.state.clients[entry.client])
                rejections.append(Event(EventKind.REJECT, reason, batch.round, entry.client))
        return rejections

    def _read_screening_entries(self, batch: Batch) -> Sequence[ScreeningEntry]:
        try:
            return decode_screening_report(self._evidence.get(batch.notes), len(batch.entries)).entries
        except MissingEvidenceError, DecodeError:  # the audit reports this; the audit log stays readable
            return [ScreeningEntry()] * len(batch.entries)

    def _mark_superseded(self, state: LedgerState, events: Sequence[Event]) -> None:
        # Follow both heads to their common ancestor. A parent's number is always less than its child's.
        old_ancestor = state.get_previous_state().progress.head
        new_ancestor = state.progress.head
        superseded = {event.round for event in events if event.kind == "commit"}
        restored = set()
        while old_ancestor != new_ancestor:
            if old_ancestor > new_ancestor:
                superseded.add(old_ancestor)
                old_ancestor = state.rounds[old_ancestor].parent
            else:
                restored.add(new_ancestor)
                new_ancestor = state.rounds[new_ancestor].parent
        for number in restored:
            self._connection.execute(delete(schema.superseded).where(schema.superseded.c.round == number))
        insert_rows(self._connection, schema.superseded, [{"round": number} for number in superseded - restored])


def describe_rejection(
    entry: BatchEntry, decision: Decision, reasons: Sequence[StoredReason], client: ClientState
) -> str:
    """Return the audit log's reason for an update whose weight is 0."""
    if client.is_blocked:
        return client.effective_status
    if entry.intake == UpdateValidity.USABLE and decision.status == ClientStatus.QUARANTINED:
        reasons = ["quarantined", *reasons]
    return join_reasons(reasons) or f"score {entry.score}, share {entry.share}"
