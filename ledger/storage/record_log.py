"""A home's copy of the history: an append-only file in the format of a bundle's `records` member."""

import os
from collections.abc import Sequence
from contextlib import suppress

from ledger.chains.base import CommittedRecord
from ledger.crypto.keys import SIGNATURE_BYTES
from ledger.errors import DecodeError
from ledger.records.encoding import ByteReader, encode
from ledger.storage.files import create_private_directory, sync_files, write_private_file
from ledger.storage.home import Home


class RecordLog:
    """The file `mirror/records` of `home`. Only the home's service writes it, and any process may read it."""

    def __init__(self, home: Home) -> None:
        self.path = home.path / "mirror" / "records"

    def read_records(self) -> list[CommittedRecord]:
        """Return the records, unverified. An incomplete last record, as a crash leaves, is ignored."""
        return decode_records(self._read_bytes())

    def replace_records(self, records: Sequence[CommittedRecord]) -> None:
        """Make `records` the whole content. A file with records that they lack is kept as `records.N`."""
        create_private_directory(self.path.parent)
        data = encode_records(records)
        if data == self._read_bytes():
            return
        if not data.startswith(previous := encode_records(self.read_records())):
            backup_number = len(list(self.path.parent.glob("records.*"))) + 1
            while (backup_path := self.path.with_suffix(f".{backup_number}")).exists():
                backup_number += 1
            write_private_file(backup_path, previous)
        write_private_file(self.path, data)

    def append_records(self, records: Sequence[CommittedRecord]) -> None:
        """Append `records` durably. Call `replace_records` first, and again after an error."""
        with self.path.open("r+b") as file:
            file.seek(0, os.SEEK_END)
            file.write(encode_records(records))
        sync_files([self.path])

    def _read_bytes(self) -> bytes:
        return self.path.read_bytes() if self.path.exists() else b""


def encode_records(records: Sequence[CommittedRecord]) -> bytes:
    """Return `records` in the format of the file."""
    return b"".join(encode(part, bytes) for committed in records for part in committed)


def decode_records(data: bytes) -> list[CommittedRecord]:
    """Return the complete records at the start of `data`."""
    records = []
    reader = ByteReader(data)
    with suppress(DecodeError):
        while reader.remaining:
            committed = CommittedRecord(reader.read(bytes), reader.read(bytes))
            if len(committed.record) < SIGNATURE_BYTES:  # a crash can leave a tail of zeros
                break
            records.append(committed)
    return records
