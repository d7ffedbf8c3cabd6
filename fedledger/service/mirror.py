"""The mirror of the evidence: every blob that a full bundle holds, in the home's directory `evidence`."""

import time
from collections.abc import Sequence
from contextlib import closing, suppress

from fedledger.auditing.evidence_digests import list_direct_digests, list_indirect_digests
from fedledger.governance.pruning import delete_pruned_tensors
from fedledger.governance.retention import RetentionScanner
from fedledger.service.replica import HistoryReplica, ReplicatedHistory
from fl_core.parallel import map_parallel
from ledger.errors import ChainError, EvidenceStoreError
from ledger.ledger import Ledger
from ledger.records.signed import Record
from ledger.remote.evidence import MirroredEvidenceStore
from ledger.storage.evidence import DEFAULT_STORE_URL, FileEvidenceStore

# How often the directory is compared with the history, to fetch what is missing or was deleted.
RESCAN_SECONDS = 15
# Each rescan also hashes this much of the directory, and replaces what is altered.
SCRUB_BYTES = 64 << 20
_SCRUB_BYTES_PER_FILE = 32 << 10
_RECORDS_PER_STEP = 200


class EvidenceMirror:
    """Copies the evidence of new records, fetches what is missing, and deletes what a vote has pruned.

    One thread calls `synchronize`. `missing_count` is the number of blobs that no source could supply.
    """

    def __init__(self, ledger: Ledger, replica: HistoryReplica) -> None:
        self.missing_count = 0
        self._ledger = ledger
        self._replica = replica
        self._origin = ledger.evidence
        self._store = _open_mirror_store(ledger)
        self._local_store = FileEvidenceStore(self._store.directory)
        self._history: ReplicatedHistory | None = None
        self._record_count = 0
        self._rescan_time = 0.0
        self._expected: set[bytes] = set()
        self._incomplete_records: list[Record] = []
        self._unscrubbed: set[bytes] = set()
        self._fetched: set[bytes] = set()
        self._pruned: set[bytes] = set()
        self._pruning_marker: bytes | None = None

    @property
    def store(self) -> MirroredEvidenceStore:
        """Return the mirror's store, which follows the home's switch to another host."""
        if self._origin is not self._ledger.evidence:
            self._origin = self._ledger.evidence
            self._store = _open_mirror_store(self._ledger)
        return self._store

    def synchronize(self) -> None:
        """Bring the directory up to date with the replica's history."""
        history = self._replica.history
        if history is not self._history:
            self._history = history
            self._record_count = 0
            self._expected.clear()
            self._incomplete_records.clear()
        record_count = len(history.record_events)
        is_rescan_due = time.monotonic() >= self._rescan_time
        if record_count == self._record_count and not is_rescan_due:
            return
        self._delete_pruned()
        while self._record_count < record_count:
            numbers = range(self._record_count, min(self._record_count + _RECORDS_PER_STEP, record_count))
            self._copy_evidence(history, [history.get_record(number) for number in numbers])
            self._record_count = numbers.stop
        if is_rescan_due:
            incomplete_records = self._incomplete_records
            self._incomplete_records = []
            self._copy_evidence(history, incomplete_records)
            self.missing_count = len(self._fetch_blobs(self._expected - self._pruned - self.store.list_digests()))
            self._scrub_blobs()
            self._rescan_time = time.monotonic() + RESCAN_SECONDS

    def _scrub_blobs(self) -> None:
        """Reading a blob through the store verifies it, and replaces it if it is altered."""
        self._unscrubbed = self._unscrubbed or self._expected - self._pruned
        scrubbed_bytes = 0
        while self._unscrubbed and scrubbed_bytes < SCRUB_BYTES:
            digest = self._unscrubbed.pop()
            if self.store.get_path(digest).exists():
                with suppress(EvidenceStoreError):
                    scrubbed_bytes += max(len(self.store.read(digest) or b""), _SCRUB_BYTES_PER_FILE)

    def _copy_evidence(self, history: ReplicatedHistory, records: Sequence[Record]) -> None:
        missing = self._add_expected(set(list_direct_digests(records)))
        if missing:  # a missing blob may name others
            self._incomplete_records += [
                record for record in records if not missing.isdisjoint(list_direct_digests([record]))
            ]
        missing |= self._add_expected(set(list_indirect_digests(records, history, self._local_store)))
        self.missing_count += len(missing)

    def _add_expected(self, digests: set[bytes]) -> set[bytes]:
        """Fetch `digests` unless they are pruned, and return those that are still missing."""
        self._expected |= digests
        if not self._pruned.isdisjoint(digests):
            self._pruning_marker = None  # a new record may use the same bytes as a pruned one, so scan again
        return self._fetch_blobs(digests - self._pruned)

    def _fetch_blobs(self, digests: set[bytes]) -> set[bytes]:
        """Fetch those of `digests` that the directory lacks, and return the ones that no source supplied."""
        store = self.store
        absent = [digest for digest in digests if not store.get_path(digest).exists()]

        def fetch_blob(digest: bytes) -> bool:
            with suppress(EvidenceStoreError):
                return store.fetch(digest)
            return False

        outcomes = dict(zip(absent, map_parallel(fetch_blob, absent, is_io_bound=True), strict=True))
        if self._is_federation_store:
            self._fetched.update(digest for digest, is_fetched in outcomes.items() if is_fetched)
        return {digest for digest, is_fetched in outcomes.items() if not is_fetched}

    @property
    def _is_federation_store(self) -> bool:
        return self._ledger.config.evidence == DEFAULT_STORE_URL

    def _delete_pruned(self) -> None:
        """Without its chain the mirror deletes nothing, and still fetches from the other members."""
        if self._replica.is_stale:
            return
        with suppress(ChainError):
            delete_pruned_tensors(self._ledger)
            self._scan_pruned()
            if not self._is_federation_store:
                if self._pruning_marker is not None:
                    for digest in self._pruned & self.store.list_digests():
                        self.store.delete(digest)
                    self.store.flush()
            elif not self._fetched.isdisjoint(self._pruned):
                # A member that had not yet pruned supplied these. In the federation's store, only `pruning` may delete.
                self._fetched -= self._pruned
                self._ledger.home.pruning_marker.unlink(missing_ok=True)
                delete_pruned_tensors(self._ledger)

    def _scan_pruned(self) -> None:
        """Update the pruned digests if the home has completed a prune since the last scan."""
        marker_file = self._ledger.home.pruning_marker
        marker = marker_file.read_bytes() if marker_file.exists() else None
        if marker is None or marker == self._pruning_marker:
            return
        with closing(Ledger(self._ledger.home, evidence=self.store)) as ledger:
            pruned = RetentionScanner(ledger).find_deletable()
        if pruned is not None:
            self._pruned = pruned
            self._pruning_marker = marker


def _open_mirror_store(ledger: Ledger) -> MirroredEvidenceStore:
    if isinstance(ledger.evidence, MirroredEvidenceStore):
        return ledger.evidence
    origin = None if ledger.config.evidence == DEFAULT_STORE_URL else ledger.evidence
    return MirroredEvidenceStore(ledger.home, ledger.federation, origin)
