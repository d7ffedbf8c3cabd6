"""Repair of the evidence store from a bundle."""

from pathlib import Path

from fedledger.auditing.source import read_trusted_source
from fedledger.continuity.blob_transfer import BlobReader, EvidenceTransfer, copy_required_blobs
from fedledger.federation import Federation
from fl_core.audit import ReplayedHistory
from ledger.chains.bundle import Bundle
from ledger.errors import FedLedgerError
from ledger.storage.evidence import DEFAULT_STORE_URL
from ledger.storage.files import create_private_directory
from ledger.storage.home import StrPath


def import_evidence(federation: Federation, bundle: StrPath) -> EvidenceTransfer:
    """Copy each blob that the history needs, and that is missing or altered in the store, from the file `bundle`.

    Each blob is checked against its digest, so the bundle need not be trusted, recent or undamaged. Pruned and
    unreferenced blobs are not copied.
    """
    ledger = federation.ledger
    if ledger.config.evidence.startswith("bundle:"):
        raise FedLedgerError("This home reads a bundle, and has no store. Run `fedledger join` on the other bundle.")
    source = Bundle(Path(bundle))
    if source.manifest.federation != federation.id:
        raise FedLedgerError(f"{bundle} belongs to another federation than this home's, {federation.id}.")
    if ledger.config.evidence == DEFAULT_STORE_URL:
        create_private_directory(ledger.home.path / DEFAULT_STORE_URL)
    history = ReplayedHistory.from_records(read_trusted_source(federation).records)
    return copy_required_blobs(history, BlobReader([source.evidence]), ledger.evidence)
