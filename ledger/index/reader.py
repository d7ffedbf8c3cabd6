"""Display queries on the index. Their results are not verified, so no decision may depend on them."""

from collections.abc import Collection
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import Connection, Select, select

from ledger.index import schema
from ledger.index.database import build_index_error
from ledger.records.parts import BatchEntry, Decision
from ledger.records.reasons import StoredReason

_decision_decoder = msgspec.msgpack.Decoder(tuple[BatchEntry, Decision, tuple[StoredReason, ...], int, int])
_signals_decoder = msgspec.msgpack.Decoder(dict[str, int])
_records = schema.records.c
_events = schema.events.c
_updates = schema.updates.c


class EventRow(NamedTuple):
    """An audit log event. `time` is in Unix milliseconds; `actor` and `client` are member and client numbers."""

    record: int
    id: bytes
    time: int
    actor: int
    kind: str
    round: int | None
    client: int | None
    detail: str


class UpdateRow(NamedTuple):
    """A recorded update and the contract's decision on it.

    `previous_reputation` and `previous_status` are the client's before the batch. A void round restores them.
    """

    round: int
    record: int
    entry: BatchEntry
    decision: Decision
    reasons: tuple[StoredReason, ...]
    previous_reputation: int
    previous_status: int
    signals: dict[str, int]


class IndexReader:
    """Query the audit log and the recorded updates for display."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def query_events(
        self,
        *,
        round: int | None = None,
        client: int | None = None,
        kinds: Collection[str] = (),
        since: int | None = None,
        until: int | None = None,
        last: int | None = None,
    ) -> list[EventRow]:
        """Return the matching events, oldest first. `last` limits the result to that many of the newest."""
        query = select(
            _events.record, _records.id, _records.time, _records.actor, *_events["kind", "round", "client", "detail"]
        ).join(schema.records, _records.number == _events.record)
        query = _filter_query(query, schema.events, round, client)
        if kinds:
            query = query.where(_events.kind.in_(kinds))
        if since is not None:
            query = query.where(_records.time >= since)
        if until is not None:
            query = query.where(_records.time <= until)
        rows = self._connection.execute(query.order_by(_events.record.desc(), _events.place.desc()).limit(last)).all()
        return [EventRow._make((*row[:-1], row[-1].decode(errors="replace"))) for row in reversed(rows)]

    def query_updates(
        self, *, round: int | None = None, client: int | None = None, last: int | None = None
    ) -> list[UpdateRow]:
        """Return the matching updates, including those of void rounds, ordered by round and client number."""
        query = _filter_query(select(*_updates["round", "record", "judged", "note"]), schema.updates, round, client)
        rows = self._connection.execute(query.order_by(_updates.round.desc(), _updates.client.desc()).limit(last)).all()
        try:
            return [
                UpdateRow._make(
                    (
                        number,
                        record,
                        *_decision_decoder.decode(encoded_decision),
                        _signals_decoder.decode(signals) if signals else {},
                    )
                )
                for number, record, encoded_decision, signals in reversed(rows)
            ]
        except (msgspec.DecodeError, UnicodeError, TypeError) as error:
            raise build_index_error(error) from error

    def get_cumulative_epsilon(self, client: int) -> float | None:
        """Return a client's cumulative epsilon over its recorded updates, or None if they state none."""
        privacy = schema.privacy.c
        total: float | None = self._connection.scalar(select(privacy.epsilon).where(privacy.client == client))
        return total

    def get_superseded_rounds(self) -> set[int]:
        """Return the committed rounds that are not ancestors of the head."""
        return set(self._connection.scalars(select(schema.superseded.c.round)))

    def get_batch_metadata(self, numbers: Collection[int]) -> dict[int, tuple[bytes, int, int]]:
        """Return the id, time and actor of each batch record from `min(numbers)` to `max(numbers)`, by number."""
        query = select(*_records["number", "id", "time", "actor"]).where(_records.kind == "Batch")
        rows = self._connection.execute(query.where(_records.number.between(min(numbers), max(numbers))))
        return {number: (record_id, time, actor) for number, record_id, time, actor in rows}


def _filter_query(
    query: Select[*tuple[Any, ...]], table: Any, round: int | None, client: int | None
) -> Select[*tuple[Any, ...]]:
    if round is not None:
        query = query.where(table.c.round == round)
    return query if client is None else query.where(table.c.client == client)
