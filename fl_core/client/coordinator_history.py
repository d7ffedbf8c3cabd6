"""The records that prove to a site, which has no access to the chain, who the current coordinator is."""

from collections.abc import Sequence
from typing import Literal, Self

import msgspec

from fl_core.client.task_verifier import iter_coordinator_changes
from ledger.crypto.signatures import EvidenceFetcher
from ledger.errors import DecodeError
from ledger.records.signed import Record


class CoordinatorHistory(msgspec.Struct, frozen=True):
    """The `records` up to the last change of the coordinator's key, and the `public_keys` that verify them."""

    version: Literal[1]
    records: list[bytes]
    public_keys: list[bytes]

    @classmethod
    def from_records(cls, records: Sequence[Record], fetch: EvidenceFetcher) -> Self:
        """Select them from the whole history, with `fetch` to read a public key."""
        keys: dict[bytes, bytes] = {}

        def fetch_key(digest: bytes) -> bytes:
            if digest not in keys:
                keys[digest] = fetch(digest)
            return keys[digest]

        *_, last_change = iter_coordinator_changes(records, fetch_key)
        fetch_key(last_change.key)
        return cls(1, [bytes(record) for record in records[: last_change.position + 1]], list(keys.values()))

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Decode `data` without verifying it. Raises `DecodeError` if it is malformed."""
        try:
            return msgspec.msgpack.decode(data, type=cls)
        except (msgspec.DecodeError, TypeError, RecursionError) as error:
            raise DecodeError(f"history must be the result of export_coordinator_history(): {error}.") from error

    def __bytes__(self) -> bytes:
        return msgspec.msgpack.encode(self)
