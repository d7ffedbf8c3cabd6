"""Selection of the blobs that a prune may delete.

Equal bytes are stored once, so a pruned update's tensors may also be a model, an attachment or a later update. In a
store that 0.1.0 deployed, they may also be those of another federation.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from fedledger.governance.model_retention import find_deletable_models, list_required_references
from fedledger.governance.prune_approvals import PruneApprovals
from fl_core.model.pruned_models import find_pruned_blobs
from ledger.crypto.keys import PUBLIC_KEY_BYTES
from ledger.errors import DecodeError, EvidenceStoreError, FedLedgerError, MissingEvidenceError
from ledger.index.prune_orders import PruneOrder, find_withdrawn_clients
from ledger.ledger import Ledger, LedgerView
from ledger.records.commands import Batch
from ledger.records.encoding import sha256
from ledger.records.messages import UpdateHeader
from ledger.records.screening_report import decode_screening_report
from ledger.records.signed import Record, parse_signed_message
from ledger.rules.checkpoints import can_prune
from ledger.rules.rounds import get_open_round
from ledger.storage.evidence import (
    DEFAULT_STORE_URL,
    PROBE_BLOB,
    FileEvidenceStore,
    ListingDeniedError,
    is_store_exclusive,
)
from ledger.storage.home import Home

_logger = logging.getLogger("fedledger")


class SharedStoreError(FedLedgerError):
    """A federation whose records are unknown may keep its evidence in the same files."""


class _UpdateHeader(NamedTuple):
    federation: bytes
    round: int
    signer: bytes
    tensors: bytes


@dataclass
class _References:
    """`pruned_rounds` holds pairs of a federation's id and a round number, and `pruned_signers` adds a client's key.

    `pruned` holds the blobs other than update tensors that a vote has pruned. They may also be `required`.
    """

    required: set[bytes] = field(default_factory=lambda: {sha256(PROBE_BLOB)})
    update_digests: set[bytes] = field(default_factory=set)
    pruned_rounds: set[tuple[bytes, int]] = field(default_factory=set)
    pruned_signers: set[tuple[bytes, int, bytes]] = field(default_factory=set)
    pruned: set[bytes] = field(default_factory=set)
    has_open_round: bool = False
    has_closing_round: bool = False


class RetentionScanner:
    """Compares the records with the store. Repeated scans read each blob once.

    `others` are all other federations in the store, or None if the user has not named them.
    """

    def __init__(self, ledger: Ledger, others: Sequence[Ledger] | None = None) -> None:
        self._ledger = ledger
        self._ledgers = [ledger, *(others or ())]
        self._is_exclusive = is_store_exclusive(ledger.config.evidence, ledger.federation)
        self._knows_all_federations = self._is_exclusive or others is not None
        fetch_key = cache(ledger.evidence.get)
        self._prune_approvals = {each_ledger.federation: PruneApprovals(fetch_key) for each_ledger in self._ledgers}
        self._headers: dict[bytes, _UpdateHeader | None] = {}
        self._logits_digests: dict[bytes, set[bytes]] = {}
        self._public_key_digests: set[bytes] = set()
        self._stored: set[bytes] | None = None
        self._warnings: set[str] = set()

    def find_deletable(self) -> set[bytes] | None:
        """Return the blobs that have no use but a pruned one, or None if an open round may use any of them.

        Raises:
            SharedStoreError: Another federation may use the store.
            EvidenceStoreError: The store is unreachable, or is not this federation's.
        """
        references = self._read_references()
        # A closing round stores its model before a record names it.
        if references.has_closing_round:
            return None
        headers = [header for digest in references.update_digests if (header := self._read_header(digest))]
        referenced = references.required | references.pruned | {header.tensors for header in headers}
        stored = self._list_store()
        self._stored = stored
        unrecorded, is_complete = self._read_unrecorded((stored or set()) - referenced)
        # The updates of an open round are known only from their headers, which are stored before their tensors.
        if references.has_open_round and (stored is None or not is_complete):
            return None
        headers += unrecorded
        self._check_ownership(headers, referenced)
        pruned = set(references.pruned)
        required = set(references.required)
        for header in headers:
            is_pruned = (header.federation, header.round) in references.pruned_rounds or (
                (header.federation, header.round, header.signer) in references.pruned_signers
            )
            (pruned if is_pruned else required).add(header.tensors)
        return pruned - required

    def select_stored(self, digests: set[bytes]) -> set[bytes]:
        """Return those of `digests` that the last scan listed, or all of them if the store may not be listed."""
        return set(digests) if self._stored is None else digests & self._stored

    def _read_references(self) -> _References:
        references = _References()
        for ledger in self._ledgers:
            with ledger.open_view() as view:
                self._add_references(references, ledger, view)
        return references

    def _add_references(self, references: _References, ledger: Ledger, view: LedgerView) -> None:
        state = view.state
        if self._ledger.evidence.read(state.members[0].key) is None:
            raise EvidenceStoreError(
                f"The evidence store lacks the founder's key of federation {ledger.federation.hex()}."
            )
        open_round = state.progress.latest if get_open_round(state) else None
        rounds = state.rounds.get_many(range(state.progress.latest + 1)) if state.is_initialized else []
        records = [row.record for row in view.records.get_all()]
        pruned_rounds = self._select_approved(ledger, records, {n for n, round_ in enumerate(rounds) if round_.pruned})
        orders = self._select_approved_orders(ledger, records, view.records.prune_orders)
        withdrawn = {n: clients for n, clients in find_withdrawn_clients(state, orders).items() if can_prune(rounds[n])}
        model_blobs = set(find_pruned_blobs(state, find_deletable_models(view, self._ledger.evidence, orders)))
        references.pruned |= model_blobs
        references.pruned_rounds.update((ledger.federation, number) for number in pruned_rounds)
        # The current key identifies an update that no batch records.
        references.pruned_signers.update(
            (ledger.federation, number, state.clients[client].key)
            for number, clients in withdrawn.items()
            for client in clients
        )
        references.has_open_round |= open_round is not None
        for record in records:
            references.required |= list_required_references(state, record, model_blobs)
        batches = [record.body for record in records if isinstance(record.body, Batch)]
        incomplete_rounds = set(pruned_rounds)
        for batch in batches:
            references.update_digests.update(entry.update for entry in batch.entries)
            references.has_closing_round |= batch.round == open_round
            for entry in batch.entries:
                if entry.client in withdrawn.get(batch.round, ()) and (header := self._read_header(entry.update)):
                    references.pruned_signers.add((ledger.federation, batch.round, header.signer))
                    incomplete_rounds.add(batch.round)
        # A round's validation logits derive from each of its updates, so they are pruned with any of them.
        for batch in batches:
            (references.pruned if batch.round in incomplete_rounds else references.required).update(
                self._read_logits(batch)
            )

    def _read_logits(self, batch: Batch) -> set[bytes]:
        """Return the digest of the validation logits that the screening report of `batch` names, if any."""
        if batch.notes not in self._logits_digests:
            try:
                logits = decode_screening_report(self._ledger.evidence.get(batch.notes), len(batch.entries)).logits
            except DecodeError, MissingEvidenceError:  # the audit reports it
                return set()
            self._logits_digests[batch.notes] = {bytes.fromhex(logits)} if logits else set()
        return self._logits_digests[batch.notes]

    def _select_approved_orders(
        self, ledger: Ledger, records: Sequence[Record], orders: list[PruneOrder]
    ) -> list[PruneOrder]:
        approved = self._prune_approvals[ledger.federation].find_approved_orders(records) if orders else []
        for order in orders:
            if order not in approved:
                self._warn_once(
                    f"Proposal {order.proposal.hex()[:16]} deletes nothing: it is repudiated, or an approval of it "
                    "fails verification. Run `fedledger audit verify`."
                )
        return approved

    def _select_approved(self, ledger: Ledger, records: Sequence[Record], pruned: set[int]) -> set[int]:
        approved = self._prune_approvals[ledger.federation].find_approved_rounds(records) if pruned else set()
        if unapproved := pruned - approved:
            self._warn_once(
                f"The tensors of {len(unapproved)} pruned round(s), first round {min(unapproved)}, are not deleted: an "
                "approval of their prune fails verification. Run `fedledger audit verify`. If it reports a missing "
                "public key, restore the file and run `fedledger delete-pruned`, with --shared-with HOME for each "
                "other federation in the store."
            )
        return approved

    def _list_store(self) -> set[bytes] | None:
        try:
            return self._ledger.evidence.list_digests()
        except (ListingDeniedError, PermissionError) as error:
            if not self._knows_all_federations:
                raise SharedStoreError("it may not be listed") from error
            self._warn_once("Updates that no record names are not pruned: the evidence store may not be listed.")
            return None

    def _read_unrecorded(self, digests: set[bytes]) -> tuple[list[_UpdateHeader], bool]:
        """Return the update headers among `digests`, and whether every one of `digests` could be read."""
        headers = []
        is_complete = True
        for digest in sorted(digests):
            try:
                if header := self._read_header(digest):
                    self._check_federation(header)
                    headers.append(header)
            except (EvidenceStoreError, OSError) as error:
                self._warn_once(f"Pruning skips an unreadable file that no record names: {error}")
                is_complete = False
        return headers, is_complete

    def _read_header(self, digest: bytes) -> _UpdateHeader | None:
        if digest not in self._headers:
            try:
                data = self._ledger.evidence.get(digest)
            except MissingEvidenceError:  # not cached: another process may still be writing it
                return None
            if len(data) == PUBLIC_KEY_BYTES:
                self._public_key_digests.add(digest)
            try:
                update = parse_signed_message(data, UpdateHeader)
                self._headers[digest] = _UpdateHeader(
                    update.header.federation, update.body.round, update.header.signer, update.body.tensors
                )
            except DecodeError:
                self._headers[digest] = None
        return self._headers[digest]

    def _check_federation(self, header: _UpdateHeader) -> None:
        if not self._is_exclusive and all(header.federation != ledger.federation for ledger in self._ledgers):
            raise SharedStoreError(f"it holds updates of federation {header.federation.hex()}")

    def _check_ownership(self, headers: Sequence[_UpdateHeader], referenced: set[bytes]) -> None:
        """A federation that has run no round shows only in its public keys, and already has a model to lose."""
        if self._knows_all_federations or self._is_in_home():
            return
        if unknown_keys := self._public_key_digests - referenced - {header.tensors for header in headers}:
            raise SharedStoreError(f"it holds the public key {min(unknown_keys).hex()}, which no record names")

    def _is_in_home(self) -> bool:
        """In a home's own store, a public key that no record names is the remainder of a failed deployment."""
        if not isinstance(evidence := self._ledger.evidence, FileEvidenceStore):
            return False
        directory = evidence.directory.resolve()
        return directory.name == DEFAULT_STORE_URL and Home(directory.parent).is_deployed

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            _logger.warning("%s", message)
