"""Receives a round's envelopes: authenticates each, stores it durably and acknowledges it."""

import logging
import threading
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

from fl_core.coordinator.journal import JournalEntry, RoundJournal, derive_sealing_key
from fl_core.coordinator.scoring import ReceivedUpdate
from fl_core.coordinator.update_cache import UpdateCache
from fl_core.model import envelope
from fl_core.model.codecs import UpdateDecoder
from fl_core.model.tensors import Weights
from fl_core.parallel import map_parallel
from fl_core.screening import Baseline, summarize_update
from ledger.crypto.keys import SigningKey
from ledger.crypto.signatures import check_update
from ledger.errors import DecodeError, FedLedgerError, MissingEvidenceError, RuleViolationError, SignatureError
from ledger.records.encoding import sha256
from ledger.records.messages import AcknowledgedUpdate, Acknowledgement, UpdateHeader
from ledger.records.signed import SignedMessage, create_signed_message, parse_signed_message
from ledger.storage.evidence import EvidenceStore

# Signing dominates the cost of a small update, so up to this many updates share one acknowledgement.
_ACKNOWLEDGEMENT_SIZE = 32
_logger = logging.getLogger("fedledger")


class UpdateReceiver:
    """Collect at most one authentic update per client for one round.

    Updates are summarized for screening if `baseline` is given. `coordinator` is the key that signed the task.
    """

    def __init__(
        self,
        journal: RoundJournal,
        coordinator: SigningKey,
        base: UpdateDecoder,
        evidence: EvidenceStore,
        baseline: Baseline | None,
    ) -> None:
        self._journal = journal
        self._task = journal.opening.parse_task()
        self._coordinator_key = coordinator
        self._clients = journal.opening.clients
        self._decoder = base
        self._evidence = evidence
        self._baseline = baseline
        self._sealing_key = derive_sealing_key(coordinator, journal.opening.sealing_salt)
        self._client_index_by_key = {
            client.get_round_key(self._task.body.round): index for index, client in enumerate(self._clients)
        }
        self._received: dict[int, ReceivedUpdate] = {}
        self._acknowledgements: dict[int, bytes] = {}
        self._cache: UpdateCache | None = UpdateCache()
        self._lock = threading.Lock()
        self._closed = False
        self._needs_sync = False
        if journal.entries:
            self._restore_updates(journal.entries)

    def submit(self, data: bytes) -> bytes:
        """Store the envelope `data`, and return the signed acknowledgement."""
        return self._sign_acknowledgements([self._register_update(self._process_envelope(data))])[0]

    def submit_all(self, envelopes: Iterable[bytes]) -> list[bytes | FedLedgerError]:
        """Store `envelopes`, and return for each its acknowledgement or the error that rejected it."""
        # Envelopes are processed in parallel but registered in input order, so a client's first one is deterministic.
        results: list[ReceivedUpdate | FedLedgerError] = []
        for processed in map_parallel(
            self._try_process_envelope, envelopes, item_bytes=self._decoder.layout.byte_count, is_io_bound=True
        ):
            try:
                results.append(processed if isinstance(processed, FedLedgerError) else self._register_update(processed))
            except RuleViolationError as error:
                results.append(error)
        acknowledgements = iter(
            self._sign_acknowledgements([item for item in results if isinstance(item, ReceivedUpdate)])
        )
        return [next(acknowledgements) if isinstance(item, ReceivedUpdate) else item for item in results]

    def list_senders(self) -> list[int]:
        """Return the sorted indices of the clients whose update was received."""
        return sorted(self._received)

    def close(self) -> list[ReceivedUpdate]:
        """Stop accepting envelopes, and return the received updates in enrollment order."""
        with self._lock:
            self._closed = True
            self._sync_updates()
            return [self._received[client] for client in sorted(self._received)]

    def release(self) -> None:
        """Stop accepting envelopes, and free the received updates."""
        with self._lock:
            self._closed = True
            self._received.clear()
            self._cache = None

    def _try_process_envelope(self, data: bytes) -> ReceivedUpdate | FedLedgerError:
        try:
            return self._process_envelope(data)
        except (DecodeError, SignatureError, MissingEvidenceError, RuleViolationError) as error:
            return error.with_traceback(None)

    def _process_envelope(self, data: bytes) -> ReceivedUpdate:
        self._require_open()
        header, tensors = self._unpack_envelope(data)
        client = self._authenticate_update(header, tensors)
        update = header.body
        if first := self._received.get(client):  # a client's second envelope is not stored
            return replace(first, update=update)
        # Store the header first: if the round never records it, pruning uses it to find the tensors.
        digest = self._evidence.put(bytes(header))
        self._evidence.write(update.tensors, tensors)
        return self._decode_update(client, digest, update, tensors)

    def _restore_updates(self, entries: Sequence[JournalEntry]) -> None:
        updates = map_parallel(
            self._restore_update, entries, item_bytes=self._decoder.layout.byte_count, is_io_bound=True
        )
        for entry, restored in zip(entries, updates, strict=True):
            if restored:
                self._received.setdefault(restored.client, restored)
            else:
                _logger.warning("The update %s was stored incompletely, and must be sent again.", entry.digest.hex())
                self._journal.remove_update(entry.digest)
        self._needs_sync = True

    def _restore_update(self, entry: JournalEntry) -> ReceivedUpdate | None:
        """Verify a stored update again. Return None if it is incomplete and was never acknowledged."""
        try:
            header = parse_signed_message(self._evidence.get(entry.digest), UpdateHeader)
            tensors = memoryview(self._evidence.get(header.body.tensors))
        except MissingEvidenceError as error:
            if entry.is_durable:
                raise MissingEvidenceError(
                    f"Round {self._task.body.round} cannot be resumed without an acknowledged update. {error} "
                    "Otherwise, open_round() voids the round."
                ) from error
            return None
        client = self._authenticate_update(header, tensors)
        if not entry.is_durable:  # so that the next flush covers both files
            self._evidence.write(entry.digest, bytes(header))
            self._evidence.write(header.body.tensors, tensors)
        return self._decode_update(client, entry.digest, header.body, tensors)

    def _decode_update(self, client: int, digest: bytes, update: UpdateHeader, tensors: memoryview) -> ReceivedUpdate:
        reload = partial(_load_weights, self._evidence, self._decoder, update)
        # A compressed update reserves its decompressed size in the cache.
        cached = cache.store_update(tensors, self._decoder.layout.byte_count) if (cache := self._cache) else None
        try:
            weights = self._decoder.decode_and_validate(update, tensors if cached is None else cached)
        except DecodeError as error:
            return ReceivedUpdate(client, digest, update, reload, error=str(error))
        summary = summarize_update(self._baseline, weights) if self._baseline else None
        return ReceivedUpdate(client, digest, update, reload if cached is None else weights.copy, summary)

    def _unpack_envelope(self, data: bytes) -> tuple[SignedMessage[UpdateHeader], memoryview]:
        if not isinstance(data, bytes | bytearray | memoryview):
            raise DecodeError(f"envelope must be the bytes that Client.sign() returns, got {type(data).__name__}.")
        max_bytes = (
            envelope.compute_max_envelope_bytes(self._decoder.layout.byte_count) + self._decoder.max_growth_bytes
        )
        if len(data) > max_bytes:
            raise DecodeError(f"The envelope has {len(data)} bytes. For this model the limit is {max_bytes}.")
        data = bytes(data)
        return self._sealing_key.open(data, self._task) if self._sealing_key else envelope.unpack(data)

    def _authenticate_update(self, header: SignedMessage[UpdateHeader], tensors: memoryview) -> int:
        task = self._task
        signer = header.header.signer
        if signer not in self._client_index_by_key:
            raise SignatureError("The update's key is not that of a client enrolled here before this round opened.")
        try:
            public_key = self._evidence.get_public_key(signer)
        except MissingEvidenceError as error:
            name = self._clients[self._client_index_by_key[signer]].name
            raise MissingEvidenceError(f"The public key of client {name} cannot be read. {error}") from error
        check_update(header, task.header.federation, task.body.round, task.body.base, public_key)
        if sha256(tensors) != header.body.tensors:
            raise SignatureError("The tensors are not the ones that the client signed: they are altered or truncated.")
        return self._client_index_by_key[signer]

    def _register_update(self, received: ReceivedUpdate) -> ReceivedUpdate:
        with self._lock:
            self._require_open()
            if received.client not in self._received:
                self._journal.append_update(received.digest)
                self._needs_sync = True
            first = self._received.setdefault(received.client, received)
        if first.update != received.update:
            name = self._clients[received.client].name
            raise RuleViolationError(
                f"{name} has already sent another update in this round. Only the first one counts."
            )
        return first

    def _sync_updates(self) -> None:
        """Make all registered updates durable. The caller holds the lock, so concurrent callers share one sync."""
        if self._needs_sync:
            self._evidence.flush()
            self._journal.sync()
            self._needs_sync = False

    def _sign_acknowledgements(self, updates: Sequence[ReceivedUpdate]) -> list[bytes]:
        with self._lock:
            self._sync_updates()
        round_number = self._task.body.round
        by_client = self._acknowledgements
        unacknowledged = list({item.client: item for item in updates if item.client not in by_client}.values())
        groups = [
            unacknowledged[start : start + _ACKNOWLEDGEMENT_SIZE]
            for start in range(0, len(unacknowledged), _ACKNOWLEDGEMENT_SIZE)
        ]

        def sign_group(group: Sequence[ReceivedUpdate]) -> bytes:
            entries = tuple(
                AcknowledgedUpdate(self._clients[item.client].get_round_key(round_number), item.digest)
                for item in group
            )
            return bytes(
                create_signed_message(
                    Acknowledgement(round_number, entries), self._task.header.federation, self._coordinator_key
                )
            )

        for group, acknowledgement in zip(groups, map_parallel(sign_group, groups), strict=True):
            by_client.update((item.client, acknowledgement) for item in group)
        return [by_client[item.client] for item in updates]

    def _require_open(self) -> None:
        if self._closed:
            raise RuleViolationError(f"Round {self._task.body.round} is closed. Sign for the next round's task.")


def _load_weights(evidence: EvidenceStore, base: UpdateDecoder, update: UpdateHeader) -> Weights:
    return base.decode(update.codec, evidence.get(update.tensors))
