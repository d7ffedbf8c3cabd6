"""Relocation of the evidence store by a vote. The copy precedes the vote, and every step is idempotent."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from fedledger.auditing.source import read_trusted_source
from fedledger.continuity.blob_transfer import BlobReader, EvidenceTransfer, copy_required_blobs, open_blob_reader
from fedledger.continuity.histories import resolve_sources
from fedledger.federation import Federation
from fedledger.governance.proposal_info import ProposalInfo
from fedledger.governance.upgrade_codes import append_reason_code
from fl_core.audit import ReplayedHistory
from fl_core.coordinator.journal import has_journal
from fl_core.coordinator.opening import acquire_round_lock
from ledger.errors import EvidenceStoreError, FedLedgerError, MissingEvidenceError
from ledger.index.relocations import get_approved_store, is_direct_store
from ledger.ledger import Ledger
from ledger.records.continuity_codes import format_relocation_code, parse_relocation_code
from ledger.storage.evidence import EvidenceStore, build_store_url, is_store_exclusive, open_evidence_store
from ledger.storage.home import StrPath
from ledger.storage.urls import strip_credentials


@dataclass(frozen=True)
class RelocationResult:
    """The result of `relocate_evidence`. Until `done`, `proposal` awaits approvals.

    `location` has no credentials. `evidence` is None if this home has nothing to copy.
    """

    done: bool
    location: str
    evidence: EvidenceTransfer | None = None
    proposal: ProposalInfo | None = None


def relocate_evidence(
    federation: Federation, to: StrPath, *, reason: str | None = None, allow_missing: bool = False
) -> RelocationResult:
    """Advance the relocation of the store to the directory or fsspec URL `to`. Call it again once it is approved.

    Every home that accesses the store directly calls it to follow. Nothing is deleted from the previous store. Unless
    `allow_missing` is set, it raises `MissingEvidenceError` if no source has a blob that the history needs.
    """
    ledger = federation.ledger
    url = _resolve_store_url(str(to), ledger.federation)
    location = strip_credentials(url)
    with ledger.open_view() as view:
        is_approved = get_approved_store(view.state, view.records.relocations) == location
    is_copy_needed = is_direct_store(ledger.config.evidence) and ledger.config.evidence != url
    if not is_approved:
        if strip_credentials(ledger.config.evidence) == location:
            raise FedLedgerError(f"The evidence store is already at {location}.")
        federation.actor.get_signing_key()  # fail before copying if this home cannot sign
    transfer = _copy_store(federation, url, allow_missing) if is_copy_needed else None
    if not is_approved and not (proposal := _propose_relocation(federation, location, reason)).executed:
        return RelocationResult(False, location, transfer, proposal)
    if is_copy_needed:
        if not is_approved:  # records may have been appended between the copy and the vote
            _copy_store(federation, url, allow_missing)
        _switch_store(ledger, url)
    return RelocationResult(True, location, transfer)


def _resolve_store_url(text: str, federation: bytes) -> str:
    if not text.strip() or not is_direct_store(text):
        raise FedLedgerError("The new evidence store must be a directory or an fsspec URL, such as s3://BUCKET/PREFIX.")
    url = text.removeprefix("file://")
    url = url.removesuffix("/") if "://" in url else str(Path(url).expanduser().resolve())
    return url if is_store_exclusive(url, federation) else build_store_url(url, federation)


def _copy_store(federation: Federation, url: str, allow_missing: bool) -> EvidenceTransfer:
    ledger = federation.ledger
    destination = open_evidence_store(url, ledger.home.path, create=True)
    history = ReplayedHistory.from_records(read_trusted_source(federation).records)
    transfer = copy_required_blobs(history, open_blob_reader(ledger, resolve_sources(ledger)), destination)
    if transfer.missing and not allow_missing:
        raise MissingEvidenceError(
            f"No source has {len(transfer.missing)} of the history's blobs, such as {transfer.missing[0]}. Restore "
            "them with `fedledger evidence import`, or add --allow-missing."
        )
    return transfer


def _propose_relocation(federation: Federation, location: str, reason: str | None) -> ProposalInfo:
    for proposal in federation.proposals.all():
        if proposal.status == "pending" and parse_relocation_code(proposal.reason) == location:
            return proposal
    text = append_reason_code(reason or "Relocate the evidence store.", format_relocation_code(location))
    return federation.proposals.propose([], text)


def _switch_store(ledger: Ledger, url: str) -> None:
    """A running round would keep writing to the previous store, so this excludes one."""
    if ledger.home.create_lock("round").is_locked:
        raise FedLedgerError("This process has a round open. Call its suspend(), relocate, and then resume_round().")
    round_lock = acquire_round_lock(ledger.home)
    try:
        with ledger.open_view() as view:
            if has_journal(ledger.home, view.state.progress.latest):
                _copy_unrecorded_blobs(ledger, open_evidence_store(url, ledger.home.path))
            ledger.home.write_config(replace(ledger.config, evidence=url))
    finally:
        round_lock.release()
    with ledger.hold_lock():  # reloads the configuration
        pass


def _copy_unrecorded_blobs(ledger: Ledger, destination: EvidenceStore) -> None:
    """Copy the updates that the open round has acknowledged, which no record references yet."""
    reader = BlobReader([ledger.evidence])
    # If the previous store is lost or may not be listed, the round cannot be resumed, and the next one voids it.
    with suppress(EvidenceStoreError):
        for digest in ledger.evidence.list_digests() - destination.list_digests():
            if (data := reader.read(digest)) is not None:
                destination.write(digest, data)
    destination.flush()
