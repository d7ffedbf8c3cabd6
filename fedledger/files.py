"""Read and write the files that members, clients and auditors exchange.

Signed files are read with a size limit, and are written atomically with owner-only permissions.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from fedledger.auditing.bundles import validate_output_path
from fedledger.auditing.proofs import check_proof, compute_history_root, sign_history_root
from fedledger.auditing.source import AuditSubject
from fedledger.federation import Federation
from fedledger.interoperability.cosigning import HistoryCheckpoint, read_history_checkpoint
from fl_core.audit.receipts import MAX_RECEIPT_BYTES
from fl_core.model import tensors
from ledger.errors import DecodeError, FedLedgerError
from ledger.records.relay_file import MAX_RECORD_FILE_BYTES, encode_record_file
from ledger.records.signed import MAX_SIGNED_BYTES
from ledger.storage.files import read_file_limited, write_private_file


def read_request(path: Path) -> bytes:
    """Read a signed request or key change of at most `MAX_SIGNED_BYTES`."""
    return read_file_limited(path, MAX_SIGNED_BYTES)


def read_receipt(path: Path) -> bytes:
    """Read a task, acknowledgement or inclusion receipt of at most `MAX_RECEIPT_BYTES`."""
    return read_file_limited(path, MAX_RECEIPT_BYTES)


def read_model(path: Path) -> tensors.Weights:
    """Read a safetensors model. Raise a `DecodeError` that names `path` if the file has another format."""
    try:
        weights = tensors.decode(path.read_bytes())
    except DecodeError as error:
        raise DecodeError(f"In {path}, {error}. Save the model with safetensors.") from error
    # safetensors keeps no order, and sorting a list's names as text would put "10" before "2".
    indices = [str(index) for index in range(len(weights))]
    return {name: weights[name] for name in indices} if weights.keys() == set(indices) else weights


def write_receipt(receipt: bytes, path: Path | None) -> Path:
    """Write an inclusion receipt to `path`, by default receipt-ROUND-KEY.json, and return the path."""
    if path is None:
        inclusion = check_proof(receipt)
        path = Path(f"receipt-{inclusion.round}-{inclusion.client_key[:8]}.json")
    write_private_file(path, receipt)
    return path


def write_signed_root(federation: Federation, path: Path) -> str:
    """Sign the current history root into `path`, and return the root as COUNT:HEX."""
    root = compute_history_root(federation)
    write_private_file(path, sign_history_root(federation, root))
    return str(root)


def write_history_checkpoint(subject: AuditSubject, path: Path) -> tuple[HistoryCheckpoint, Path]:
    """Write the newest cosigned checkpoint to `path`, and return it with the path of its verifier keys."""
    validate_output_path(path)
    checkpoint = read_history_checkpoint(subject)
    if checkpoint is None:
        raise FedLedgerError("No quorum has cosigned a history root. Each member runs `fedledger audit cosign`.")
    keys_path = Path(f"{path}.vkeys")
    write_private_file(path, checkpoint.note.encode())
    write_private_file(keys_path, "".join(f"{key}\n" for key in checkpoint.verifier_keys.values()).encode())
    return checkpoint, keys_path


def write_member_welcome(federation: Federation, path: Path) -> None:
    """Write the welcome file for members. It is owner-only because its addresses may contain credentials."""
    write_private_file(path, bytes(federation.council.welcome()))


@contextmanager
def redirect_records(federation: Federation, path: Path) -> Iterator[None]:
    """Write the records that the block signs to `path`, for `relay_files`, instead of appending them to the chain."""
    with federation.ledger.collect_records() as records:
        yield
    write_private_file(path, encode_record_file(records))


def relay_files(federation: Federation, paths: Sequence[Path]) -> tuple[int, int]:
    """Append the records in `paths` to the chain. Return the counts of appended and of already present records.

    Raises:
        FedLedgerError: Some files failed. It names each of them, and is raised after all files have been tried.
    """
    counts = []
    errors = []
    for path in paths:
        try:
            counts.append(federation.proposals.relay(read_file_limited(path, MAX_RECORD_FILE_BYTES)))
        except FedLedgerError as error:
            errors.append(f"{path}: {error}")
    if errors:
        if counts:
            errors.append("The other files were relayed.")
        raise FedLedgerError("\n".join(errors))
    return sum(appended for appended, _ in counts), sum(present for _, present in counts)
