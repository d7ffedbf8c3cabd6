"""Copying of the evidence that a history needs, from any sources that have it."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from fedledger.auditing.evidence_digests import list_indirect_digests
from fedledger.continuity.histories import Source
from fedledger.governance.model_retention import list_required_references
from fl_core.audit import ReplayedHistory
from fl_core.model.pruned_models import find_pruned_blobs
from ledger.chains.bundle import Bundle
from ledger.errors import EvidenceStoreError, MissingEvidenceError
from ledger.index.prune_orders import find_pruned_models
from ledger.index.relocations import is_direct_store
from ledger.ledger import Ledger
from ledger.records.encoding import sha256
from ledger.remote.client import ServiceClient
from ledger.remote.evidence import BlobSource, ServiceBlobSource
from ledger.storage.evidence import DEFAULT_STORE_URL, EvidenceStore, FileEvidenceStore

_logger = logging.getLogger("fedledger")


@dataclass(frozen=True)
class EvidenceTransfer:
    """The numbers of blobs that were `copied` and already `present`, and the hex digests that are still `missing`."""

    copied: int
    present: int
    missing: list[str]


class BlobReader:
    """Reads each blob from the first of `sources` that has it intact. A source is skipped after its first outage."""

    def __init__(self, sources: Iterable[BlobSource]) -> None:
        self._sources = list(sources)

    def read(self, digest: bytes) -> bytes | None:
        """Return the verified blob `digest`, or None."""
        for source in list(self._sources):
            try:
                if (data := source.read(digest)) is not None and sha256(data) == digest:
                    return data
            except EvidenceStoreError as error:
                _logger.warning("A source of evidence is skipped. %s", error)
                self._sources.remove(source)
        return None

    def get(self, digest: bytes) -> bytes:
        """Return the verified blob `digest`, or raise `MissingEvidenceError`."""
        if (data := self.read(digest)) is None:
            raise MissingEvidenceError(f"Neither this home nor another source has the evidence {digest.hex()}.")
        return data


def open_blob_reader(ledger: Ledger, sources: Sequence[Source]) -> BlobReader:
    """Return a reader of the home's mirror, the store that the home accesses directly, and `sources`."""
    mirror = FileEvidenceStore(ledger.home.path / DEFAULT_STORE_URL)
    stores: list[BlobSource] = [mirror] if mirror.directory.is_dir() else []
    if is_direct_store(ledger.config.evidence) and ledger.config.evidence != DEFAULT_STORE_URL:
        stores.append(ledger.evidence)
    stores += [
        Bundle(source).evidence
        if isinstance(source, Path)
        else ServiceBlobSource(ServiceClient(source, ledger.home.keys, ledger.federation))
        for source in sources
    ]
    return BlobReader(stores)


def copy_required_blobs(history: ReplayedHistory, reader: BlobReader, destination: EvidenceStore) -> EvidenceTransfer:
    """Durably store each unpruned blob of `history` that is missing or altered in `destination`."""
    state = history.get_state()
    records = [history.get_record(number) for number in range(history.root.count)]
    pruned_blobs = find_pruned_blobs(state, find_pruned_models(state, history.prune_orders))
    visited = set[bytes]()
    copied = set[bytes]()
    missing = set[bytes]()

    def copy_blobs(digests: set[bytes]) -> None:
        for digest in digests - visited:
            if (stored := destination.read(digest)) is not None and sha256(stored) == digest:
                continue
            if (data := reader.read(digest)) is None:
                missing.add(digest)
            else:
                destination.write(digest, data)
                copied.add(digest)
        visited.update(digests)

    copy_blobs({digest for record in records for digest in list_required_references(state, record, pruned_blobs)})
    # The update headers, which are stored now, name the tensors.
    copy_blobs(set(list_indirect_digests(records, history, destination)))
    destination.flush()
    return EvidenceTransfer(len(copied), len(visited - copied - missing), sorted(map(bytes.hex, missing)))
