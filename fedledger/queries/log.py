"""The log of events, in record order."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime

from fedledger.governance.actor import get_client_number
from fedledger.queries import to_datetime, to_milliseconds
from fl_core.model.checkpoints import validate_round_number
from ledger.errors import FedLedgerError
from ledger.index.reader import EventRow
from ledger.ledger import LedgerView
from ledger.records.parts import MAX_SCORE
from ledger.rules.context import EventKind

LOG_ENTRY_KINDS = sorted({*(kind.value for kind in EventKind), "update"})


@dataclass(frozen=True)
class LogEntry:
    """An event. `record` is the zero-based number of its record, which the member `by` signed at its local `time`."""

    record: int
    time: datetime
    kind: str
    round: int | None
    client: str | None
    by: str
    detail: str
    superseded: bool


def read_log(
    view: LedgerView,
    *,
    round: int | None = None,
    client: str | None = None,
    kinds: Collection[str] = (),
    since: datetime | None = None,
    until: datetime | None = None,
    last: int | None = None,
) -> list[LogEntry]:
    """Return the `last` entries that match all given filters.

    Accepted updates are numerous, so they are included only if `kinds` has "update", or is empty while `round` or
    `client` is given.
    """
    kinds = [kinds] if isinstance(kinds, str) else kinds
    if last is not None and (type(last) is not int or last < 1):
        raise FedLedgerError(f"`last` is a count of entries from 1 up, not {last!r}.")
    if unknown := set(kinds) - set(LOG_ENTRY_KINDS):
        raise FedLedgerError(f"There is no kind {min(unknown)!r}. Choose from: {', '.join(LOG_ENTRY_KINDS)}.")
    round = None if round is None else validate_round_number(view.state, round)
    number = None if client is None else get_client_number(view.state, client)
    start, end = (None if time is None else to_milliseconds(time) for time in (since, until))
    rows = view.audit_log.query_events(round=round, client=number, kinds=kinds, since=start, until=end, last=last)
    if "update" in kinds or (not kinds and (round, client) != (None, None)):
        accepted = [
            row
            for row in _build_update_events(view, round, number)
            if (start or 0) <= row.time and (end is None or row.time <= end)
        ]
        rows = sorted(accepted + rows, key=lambda row: row.record)[-(last or 0) :]
    return build_log_entries(view, rows)


def build_log_entries(view: LedgerView, rows: Collection[EventRow]) -> list[LogEntry]:
    """Convert index `rows` to log entries, resolving member and client numbers to names."""
    state = view.state
    superseded = view.audit_log.get_superseded_rounds()
    state.clients.prefetch({row.client for row in rows if row.client is not None})
    return [
        LogEntry(
            record=row.record,
            time=to_datetime(row.time),
            kind=row.kind,
            round=row.round,
            client=None if row.client is None else state.clients[row.client].name,
            by=state.members[row.actor].name,
            detail=row.detail,
            superseded=row.round in superseded and row.kind in ("open", "update", "commit"),
        )
        for row in rows
    ]


def _build_update_events(view: LedgerView, round: int | None, client: int | None) -> list[EventRow]:
    updates = [row for row in view.audit_log.query_updates(round=round, client=client) if row.decision.weight]
    batch_metadata = view.audit_log.get_batch_metadata([row.record for row in updates]) if updates else {}
    return [
        EventRow(
            row.record,
            *batch_metadata[row.record],
            "update",
            row.round,
            row.entry.client,
            f"{row.entry.samples} samples, score {row.entry.score} of {MAX_SCORE}, hash {row.entry.update.hex()[:16]}",
        )
        for row in updates
    ]
