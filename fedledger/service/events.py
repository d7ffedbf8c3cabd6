"""The events that a service reports. An event's id is derived from its cause, so a restart derives the same one."""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import Any

import msgspec

from fedledger.queries import to_datetime
from fedledger.service.replica import RecordEvents
from fl_core.audit import Finding
from ledger.records.encoding import sha256
from ledger.records.parts import ClientStatus
from ledger.rules.context import Event, EventKind
from ledger.rules.state import LedgerState, ProposalOutcome

_EVENT_TYPES = {
    EventKind.DISPUTE: "round.disputed",
    EventKind.KEY: "key.changed",
    EventKind.ROLLBACK: "model.rolled_back",
}
# The rules are frozen, so the text of a status change is stable.
_QUARANTINE_TEXT = f"-> {ClientStatus.QUARANTINED.name.lower()} "


class ServiceEvent(msgspec.Struct, frozen=True):
    """The body of a webhook, in the form that Standard Webhooks recommends."""

    id: str
    type: str
    timestamp: datetime
    data: dict[str, Any]


class EventBuilder:
    """Builds the events for the member with the number `member`, with the names in `state`."""

    def __init__(self, state: LedgerState, member: int) -> None:
        self._state = state
        self._member = member

    def build_record_events(self, number: int, record: RecordEvents) -> Iterator[ServiceEvent]:
        """Yield the events of the record at index `number`."""
        state = self._state
        for index, event in enumerate(record.events):
            if event_type := _get_event_type(event):
                yield self._build_event(
                    event_type,
                    (record.id, index),
                    to_datetime(record.time),
                    record=number,
                    by=state.members[record.actor].name,
                    round=event.round,
                    client=None if event.client is None else state.clients[event.client].name,
                    detail=event.detail,
                )

    def build_proposal_events(self, number: int, record: RecordEvents) -> Iterator[ServiceEvent]:
        """Yield an event if the record at index `number` is a proposal that waits for this member's vote."""
        state = self._state
        proposal = state.proposals.get(record.id)
        if (
            proposal
            and proposal.outcome == ProposalOutcome.PENDING
            and proposal.epoch == state.council.epoch
            and self._member not in proposal.votes
        ):
            yield self._build_event(
                "proposal.waiting",
                record.id,
                to_datetime(record.time),
                record=number,
                by=state.members[record.actor].name,
                proposal=record.id.hex(),
                detail=proposal.reason,
            )

    def build_audit_events(self, findings: Iterable[Finding]) -> Iterator[ServiceEvent]:
        """Yield one event for each round with `findings`, and one for each other record that has any."""
        groups: dict[tuple[int | None, int | None], list[Finding]] = {}
        for finding in findings:
            groups.setdefault((finding.round, finding.record if finding.round is None else None), []).append(finding)
        for location, (first, *others) in groups.items():
            yield self._build_event(
                "audit.failed",
                (location, first.rule, first.record),
                datetime.now(UTC),
                record=first.record,
                round=first.round,
                client=first.client,
                rule=first.rule,
                finding_count=1 + len(others),
                detail=first.detail,
            )

    def build_history_event(self, detail: str) -> ServiceEvent:
        """Return the event for a chain whose history does not extend the one that this home has read."""
        return self._build_event("audit.failed", detail, datetime.now(UTC), rule="history", detail=detail)

    def build_overdue_event(self, last_commit: RecordEvents, timeout: float) -> ServiceEvent:
        """Return the event for `timeout` seconds without a checkpoint after the record `last_commit`."""
        since = to_datetime(last_commit.time)
        detail = f"No round was committed within {timeout:g} s of the last one."
        return self._build_event("round.overdue", last_commit.id, datetime.now(UTC), since=since, detail=detail)

    def _build_event(self, event_type: str, cause: object, timestamp: datetime, **fields: object) -> ServiceEvent:
        federation = self._state.council.federation
        event_id = sha256(msgspec.msgpack.encode((federation, self._member, event_type, cause))).hex()[:32]
        data = {"federation": federation.hex(), "member": self._state.members[self._member].name, **fields}
        return ServiceEvent(f"evt_{event_id}", event_type, timestamp, data)


def _get_event_type(event: Event) -> str | None:
    if event.kind == EventKind.STATUS and _QUARANTINE_TEXT in event.detail:
        return "client.quarantined"
    return _EVENT_TYPES.get(event.kind)
