"""A single pass over a round's updates, shared by the signature, screening and aggregation checks."""

from functools import partial

from fl_core.audit.history import RecordedEntry, RecordedRound
from fl_core.audit.verdict import Finding, FindingCollector
from fl_core.model.codecs import UpdateDecoder
from fl_core.model.tensors import Weights
from fl_core.parallel import map_parallel
from fl_core.screening import Baseline, UpdateSummary, summarize_update
from ledger.crypto.signatures import EvidenceFetcher, check_entry
from ledger.errors import DecodeError
from ledger.records.encoding import sha256
from ledger.records.messages import UpdateHeader
from ledger.records.parts import UpdateValidity
from ledger.storage.evidence import EvidenceStore, FsspecEvidenceStore

_MIN_BYTES_FOR_THREADS = 1 << 18


class UpdateUnavailableError(Exception):
    """Signal that an update cannot be used. The report already contains the reason."""


class UpdateChecker:
    """Check each update of a round. If `base` is None, read no tensors. If `baseline` is None, compute no summaries."""

    def __init__(
        self,
        round_: RecordedRound,
        evidence: EvidenceStore,
        fetch: EvidenceFetcher,
        base: UpdateDecoder | None,
        baseline: Baseline | None,
        report: FindingCollector,
    ) -> None:
        self._round_number = round_.number
        self._evidence = evidence
        self._fetch = fetch
        self._base = base
        self._baseline = baseline
        self._report = report
        self.summaries: dict[int, UpdateSummary] = {}
        self._usable_clients: set[int] = set()
        # Dispatching a small update to a thread costs more than checking it, unless the read blocks on the network.
        is_remote = isinstance(evidence, FsspecEvidenceStore)
        model_bytes = base.layout.byte_count if base else 0
        self._stream = (
            map_parallel(self._check_update, round_.rows, item_bytes=model_bytes, is_io_bound=is_remote)
            if is_remote or model_bytes >= _MIN_BYTES_FOR_THREADS
            else map(self._check_update, round_.rows)
        )
        self._last_client = -1

    def load_weights(self, row: RecordedEntry) -> Weights:
        """Return the weights of `row`, or raise `UpdateUnavailableError`.

        Calls in enrollment order share the single pass. Any other call reads the update again.
        """
        while self._last_client < row.entry.client:
            checked_row, weights = next(self._stream)
            self._last_client = checked_row.entry.client
            if checked_row is row and weights is not None:
                return weights
        if row.entry.client not in self._usable_clients:
            raise UpdateUnavailableError
        assert self._base and row.update
        return self._base.decode(row.update.codec, self._evidence.get(row.update.tensors))

    def check_remaining_updates(self) -> None:
        """Check the updates that `load_weights` has not reached."""
        for row, _ in self._stream:
            self._last_client = row.entry.client

    def _check_update(self, row: RecordedEntry) -> tuple[RecordedEntry, Weights | None]:
        with self._report.capture_errors("update", row.record, row.client.name):
            row.update = check_entry(row.state, self._round_number, row.entry, self._fetch).body
            data = self._read_tensors(row, row.update) if self._base else None
            if data is not None and row.entry.intake != UpdateValidity.BARRED:
                return row, self._decode_weights(row, row.update, data)
        return row, None

    def _read_tensors(self, row: RecordedEntry, update: UpdateHeader) -> bytes | None:
        self._report.tensor_digests.append(update.tensors)
        data = self._evidence.read(update.tensors)
        if data is None:
            detail = f"The update's tensors {update.tensors.hex()} are missing, and no vote pruned them."
            self._report.missing_tensors.append(
                Finding("evidence", detail, self._round_number, row.record, row.client.name)
            )
            return None
        if sha256(data) != update.tensors:
            # A prune permits deletion only, so this is a finding in a pruned round too.
            detail = (
                f"The update's tensors {update.tensors.hex()} are altered. "
                "Restore the file, or delete it if the round is pruned."
            )
            self._report.add_finding("evidence", detail, row.record, row.client.name)
            return None
        return data

    def _decode_weights(self, row: RecordedEntry, update: UpdateHeader, data: bytes) -> Weights | None:
        assert self._base
        add_finding = partial(self._report.add_finding, "intake", record=row.record, client=row.client.name)
        try:
            weights = self._base.decode_and_validate(update, data)
        except DecodeError as error:
            if row.entry.intake == UpdateValidity.USABLE:
                add_finding(f"The update is recorded as usable, but {error}.")
            return None
        if row.entry.intake == UpdateValidity.MALFORMED:
            add_finding("The update is recorded as malformed, but it is well formed.")
        if self._baseline:
            self.summaries[row.entry.client] = summarize_update(self._baseline, weights)
        self._usable_clients.add(row.entry.client)
        return weights
