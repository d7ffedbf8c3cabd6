"""Deletion of the update tensors and models that a quorum has voted to prune.

No lock spans homes, so the coordinator can store pruned bytes again while another home deletes them. That home
therefore backs each blob up, deletes it, scans again, and restores what has come into use. Whatever is stored after
the second scan begins is also stored after the deletion. The backups are durable, so a crash only delays the restore.
"""

import logging
import os
import shutil
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from fedledger.governance.retention import RetentionScanner, SharedStoreError
from ledger.errors import EvidenceStoreError, FedLedgerError, MissingEvidenceError
from ledger.index.prune_orders import find_withdrawn_clients
from ledger.ledger import Ledger, LedgerView
from ledger.rules.checkpoints import can_prune
from ledger.rules.rounds import get_open_round
from ledger.storage.evidence import EvidenceStore, FileEvidenceStore
from ledger.storage.files import create_private_directory, sync_files, write_private_file

# Backups that are copies, not hard links, are restored or removed each time they reach this size.
MAX_BACKUP_BYTES = 1 << 30

_logger = logging.getLogger("fedledger")


def delete_pruned_tensors(ledger: Ledger) -> None:
    """Complete any pending deletion. It is idempotent, and fast if there is none.

    A store error is logged and retried by the next command, because it must block neither votes nor rounds.
    """
    if ledger.config.chain.startswith("bundle:"):
        return
    marker = ledger.home.pruning_marker
    with ledger.open_view() as view:
        expected = _format_marker(view)
        is_due = expected != b"0" and not (marker.exists() and marker.read_bytes() == expected)
        if not is_due and not _get_backup_directory(ledger).exists():
            return
        try:
            if _delete_tensors(ledger, RetentionScanner(ledger), _excludes_writers(ledger)) is None:
                _logger.warning("The pruned tensors stay until the open round ends.")
                return
        except SharedStoreError as error:
            _logger.warning(
                "The pruned tensors are not deleted. Another federation may keep the same files in the evidence "
                "store: %s. Run `fedledger delete-pruned`, with --shared-with HOME for each other federation.",
                error,
            )
        except (EvidenceStoreError, OSError) as error:
            _logger.warning("The pruned tensors are not deleted yet, and the next command tries again. %s", error)
            return
        write_private_file(marker, expected)


def resume_pruning(ledger: Ledger) -> None:
    """Run `delete_pruned_tensors` and ignore its errors: the calling command reports an unreadable chain or index."""
    with suppress(FedLedgerError, OSError):
        delete_pruned_tensors(ledger)


def delete_pruned_in_shared_store(ledger: Ledger, others: Sequence[Ledger]) -> int:
    """Delete the pruned tensors that none of `others` uses, and return how many there were.

    `others` must be all other federations that keep their evidence in the same directory or under the same prefix.
    """
    ledgers = [ledger, *others]
    if any(each_ledger.config.chain.startswith("bundle:") for each_ledger in ledgers):
        raise FedLedgerError("A home that reads a bundle may lack recent records. Name homes that reach their chain.")
    with ExitStack() as locks:
        for each_ledger in sorted(ledgers, key=lambda each_ledger: each_ledger.home.path.resolve()):
            locks.enter_context(each_ledger.hold_lock())
        try:
            deleted_count = _delete_tensors(ledger, RetentionScanner(ledger, others), excludes_writers=False)
        except SharedStoreError as error:
            raise FedLedgerError(f"The evidence store is shared: {error}. Name its home with --shared-with.") from error
    if deleted_count is None:
        raise FedLedgerError("An open round may use the pruned tensors. Run the command again when it has ended.")
    return deleted_count


def _format_marker(view: LedgerView) -> bytes:
    """Return a value that changes whenever more evidence may be deleted."""
    counts = [view.records.prune_count]
    if orders := view.records.prune_orders:
        withdrawn = find_withdrawn_clients(view.state, orders)
        rounds = view.state.rounds
        counts += [len(orders), sum(len(clients) for number, clients in withdrawn.items() if can_prune(rounds[number]))]
    return " ".join(map(str, counts)).encode()


def _excludes_writers(ledger: Ledger) -> bool:
    """Return whether this home's lock excludes the coordinator, the only writer of tensors and models."""
    with ledger.open_view() as view:
        state = view.state
        return not get_open_round(state) and state.members[state.council.coordinator].key in ledger.home.keys


def _delete_tensors(ledger: Ledger, scanner: RetentionScanner, excludes_writers: bool) -> int | None:
    """Return how many blobs were deleted, or None if an open round defers the rest. The home must be locked."""
    store = ledger.evidence
    backups = FileEvidenceStore(_get_backup_directory(ledger))
    deletable = _resolve_backups(store, backups, scanner)
    pending = scanner.select_stored(deletable or set())
    deleted = set[bytes]()
    while deletable and (pending := pending & deletable):
        batch = set(pending) if excludes_writers else _back_up_blobs(store, backups, pending)
        for digest in batch:
            store.delete(digest)
        store.flush()
        deleted |= batch
        pending -= batch
        if not excludes_writers:
            deletable = _resolve_backups(store, backups, scanner)
    return None if deletable is None else len(deleted & deletable)


def _back_up_blobs(store: EvidenceStore, backups: FileEvidenceStore, pending: set[bytes]) -> set[bytes]:
    """Back up some or all of `pending` durably, and return those. Blobs that `store` lacks leave `pending`."""
    create_private_directory(backups.directory)
    batch = set[bytes]()
    copied_bytes = 0
    for digest in sorted(pending):
        if copied_bytes >= MAX_BACKUP_BYTES:
            break
        if _link_blob(store, backups, digest):
            batch.add(digest)
        elif (data := store.read(digest)) is None:
            pending.remove(digest)
        else:
            backups.write(digest, data)
            batch.add(digest)
            copied_bytes += len(data)
    sync_files([backups.get_path(digest) for digest in batch])
    return batch


def _link_blob(store: EvidenceStore, backups: FileEvidenceStore, digest: bytes) -> bool:
    """Return whether a hard link was possible."""
    if isinstance(store, FileEvidenceStore):
        with suppress(OSError):
            os.link(store.get_path(digest), backups.get_path(digest))
            return True
    return False


def _resolve_backups(store: EvidenceStore, backups: FileEvidenceStore, scanner: RetentionScanner) -> set[bytes] | None:
    """Scan, restore each backup that is not deletable now, and remove all backups. Returns the scan's result."""
    if not backups.directory.exists():
        return scanner.find_deletable()
    try:
        deletable = scanner.find_deletable()
    except SharedStoreError:
        _restore_backups(store, backups, set())
        raise
    _restore_backups(store, backups, deletable or set())
    return deletable


def _restore_backups(store: EvidenceStore, backups: FileEvidenceStore, deletable: set[bytes]) -> None:
    for digest in backups.list_digests() - deletable:
        # A backup is incomplete only after a crash that came before any deletion.
        with suppress(MissingEvidenceError):
            store.write(digest, backups.get(digest))
    store.flush()
    shutil.rmtree(backups.directory)


def _get_backup_directory(ledger: Ledger) -> Path:
    return ledger.home.path / "pruning"
