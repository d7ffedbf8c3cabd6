"""Pagination of the history. A cursor is a history root, so it is valid at every member's service."""

from fedledger.service.errors import RequestError
from fedledger.service.replica import HistoryReplica
from ledger.records.encoding import ZERO_DIGEST
from ledger.remote.protocol import MAX_PAGE_BYTES, ChainDescription, RecordsResponse

# For a service that started without its chain. It accepts no record, so these limits are never used.
_UNKNOWN_CHAIN = ChainDescription(ZERO_DIGEST, 1, 1, None)


def read_record_page(replica: HistoryReplica, cursor: str) -> RecordsResponse:
    """Return the records after `cursor`, which is COUNT:HEX or empty, up to about `MAX_PAGE_BYTES`."""
    history = replica.history
    record_count = len(history.record_events)
    start = int(cursor.partition(":")[0] or 0)
    if cursor and (start > record_count or str(history.get_prefix_root(start)) != cursor):
        raise RequestError(409, "fork", f"This service's history does not extend {cursor}.")
    records: list[tuple[bytes, bytes]] = []
    page_bytes = 0
    while start + len(records) < record_count and page_bytes < MAX_PAGE_BYTES:
        committed = history.committed_records[start + len(records)]
        records.append(committed)
        page_bytes += len(committed.record) + len(committed.decisions)
    stop = start + len(records)
    description = replica.description or _UNKNOWN_CHAIN
    return RecordsResponse(description, records, str(history.get_prefix_root(stop)), stop < record_count)
