"""The durable queue of webhook deliveries, in SQLite."""

import logging
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec

from fedledger.formatting import escape_unprintable
from fedledger.service.events import ServiceEvent
from ledger.errors import FedLedgerError
from ledger.records.encoding import sha256

_SCHEMA = """
CREATE TABLE IF NOT EXISTS settings (name TEXT PRIMARY KEY, value INTEGER NOT NULL);
CREATE TABLE IF NOT EXISTS events (id TEXT PRIMARY KEY, body BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS deliveries (endpoint BLOB NOT NULL, event TEXT NOT NULL, PRIMARY KEY (endpoint, event));
"""
_logger = logging.getLogger("fedledger")


class EventOutbox:
    """Stores each event once, with one pending delivery for each of `webhook_urls`. It is thread-safe.

    `first_record` is the history's length when the file was created: earlier records cause no event. The file holds
    only the hash of each URL, which may contain a secret.
    """

    def __init__(self, path: Path, webhook_urls: Sequence[str], record_count: int) -> None:
        self._path = path
        self._endpoints = {_hash_url(url) for url in webhook_urls}
        self._lock = threading.Lock()
        path.touch(0o600)
        with self._begin() as connection:
            connection.executescript(_SCHEMA)
            connection.execute("INSERT OR IGNORE INTO settings VALUES ('first_record', ?)", (record_count,))
            query = "SELECT value FROM settings WHERE name = 'first_record'"
            self.first_record: int = connection.execute(query).fetchone()[0]

    def add_events(self, events: Iterable[ServiceEvent]) -> None:
        """Store and log those of `events` that are new, durably."""
        if not (events := list(events)):
            return
        with self._begin() as connection:
            for event in events:
                row = (event.id, msgspec.json.encode(event))
                if connection.execute("INSERT OR IGNORE INTO events VALUES (?, ?)", row).rowcount:
                    deliveries = [(endpoint, event.id) for endpoint in self._endpoints]
                    connection.executemany("INSERT INTO deliveries VALUES (?, ?)", deliveries)
                    _logger.info("%s", _describe_event(event))

    def lower_first_record(self, record_number: int) -> None:
        """Make `first_record` at most `record_number`, durably. A fork has replaced the records from there on."""
        if record_number < self.first_record:
            with self._begin() as connection:
                connection.execute("UPDATE settings SET value = ? WHERE name = 'first_record'", (record_number,))
            self.first_record = record_number

    def list_pending(self, url: str) -> list[tuple[str, bytes]]:
        """Return the id and body of each event that `url` has not accepted, oldest first."""
        query = "SELECT id, body FROM deliveries JOIN events ON id = event WHERE endpoint = ? ORDER BY events.rowid"
        with self._begin() as connection:
            return connection.execute(query, (_hash_url(url),)).fetchall()

    def count_pending(self) -> int:
        """Return the number of pending deliveries to the current webhooks."""
        with self._begin() as connection:
            counts = connection.execute("SELECT endpoint, COUNT(*) FROM deliveries GROUP BY endpoint").fetchall()
        return sum(count for endpoint, count in counts if endpoint in self._endpoints)

    def mark_delivered(self, url: str, event_id: str) -> None:
        """Record that `url` accepted the event `event_id`."""
        with self._begin() as connection:
            connection.execute("DELETE FROM deliveries WHERE endpoint = ? AND event = ?", (_hash_url(url), event_id))

    @contextmanager
    def _begin(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock, closing(sqlite3.connect(self._path)) as connection, connection:
                yield connection
        except sqlite3.Error as error:
            raise FedLedgerError(
                f"The event queue {self._path} cannot be used ({error}). Deleting it discards undelivered events."
            ) from error


def _hash_url(url: str) -> bytes:
    return sha256(url.encode())


def _describe_event(event: ServiceEvent) -> str:
    fields = [f"{name} {value}" for name in ("proposal", "round", "client") if (value := event.data.get(name))]
    return escape_unprintable(f"{', '.join([event.type, *fields])}: {event.data['detail']}")
