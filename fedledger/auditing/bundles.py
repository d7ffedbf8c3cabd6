"""Export of a federation to a bundle, and the description of what the bundle discloses."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from fedledger.auditing.evidence_digests import has_private_payload, list_direct_digests, list_indirect_digests
from fedledger.auditing.source import AuditSource, AuditSubject, read_trusted_source
from fl_core.audit import ReplayedHistory
from fl_core.model.pruned_models import find_pruned_blobs
from ledger.chains.bundle import write_bundle
from ledger.errors import FedLedgerError
from ledger.index.prune_orders import find_pruned_models
from ledger.records.encoding import sha256
from ledger.rules.state import LedgerState
from ledger.storage.home import StrPath

_ALWAYS_DISCLOSED = (
    "every model; the model of a round with one accepted update reveals that update",
    "the name and public key of each member and client",
    "each update's sample count, metrics, screening signals and score, and each client's reputation",
    "each round's config, and the digests of data sets and code that clients declare",
    "the time of each record, and every policy, proposal, vote and reason, telemetry findings included",
)
_MAX_LISTED_NAMES = 20


def describe_disclosure(
    state: LedgerState, topic_counts: Mapping[str, int], with_updates: bool, with_statements: bool
) -> tuple[list[str], list[str]]:
    """Return what a bundle discloses and what it omits. `topic_counts` is the number of statements per topic."""
    discloses: list[str] = list(_ALWAYS_DISCLOSED)
    omits = []
    rounds = state.rounds.get_many(range(state.progress.latest + 1)) if state.is_initialized else []
    if names := sorted(
        {name for round_ in rounds if round_.checkpoint for name in round_.checkpoint.get_attachment_digests()}
    ):
        discloses.append(
            f"each model's attachments ({_join_names(names)}), which can describe the training data, "
            "such as a column's extremes and common text values"
        )
    if with_updates:
        discloses.append("the clients' update tensors, which can leak training data")
        discloses.append("any stored validation outputs: the rows' labels, and each update's logits on those rows")
    else:
        omits.append("update tensors, so an auditor cannot recompute the models; --with-updates adds them")
    if topic_counts:
        topics = _join_names([f"{topic}: {count}" for topic, count in sorted(topic_counts.items())])
        discloses.append(f"each statement's topic, author and payload hash ({topics})")
        payloads = "statement payloads, such as each alert's device, time, score and file name"
        if with_statements:
            discloses.append(payloads)
        else:
            omits.append(f"{payloads}; --with-statements adds them")
    return discloses, omits


def _join_names(names: list[str]) -> str:
    return ", ".join(names[:_MAX_LISTED_NAMES]) + (", ..." if len(names) > _MAX_LISTED_NAMES else "")


@dataclass(frozen=True)
class BundleExportResult:
    """The result of `export_bundle`.

    `damaged` is the number of blobs that are missing or altered in the store; the bundle's audit names each.
    `discloses` lists what any holder of the file can read, and `omits` what is excluded.
    """

    federation: str
    history: str
    with_updates: bool
    bytes: int
    damaged: int
    with_statements: bool
    discloses: list[str]
    omits: list[str]


def export_bundle(
    subject: AuditSubject, file: StrPath, *, with_updates: bool = False, with_statements: bool = False
) -> BundleExportResult:
    """Write the history of `subject` and its evidence to `file`.

    Update tensors can leak training data, and statement payloads contain every alert, so both are omitted unless
    `with_updates` or `with_statements` is set.
    """
    source = read_trusted_source(subject)
    path = validate_output_path(file)
    exported = _export_source(source, path, with_updates, with_statements)
    if exported.damaged and with_updates and not source.bundle:
        # A prune may have deleted tensors during the export, and only a later record shows that.
        updated_source = read_trusted_source(subject)
        if len(updated_source.records) > len(source.records):
            return _export_source(updated_source, path, with_updates, with_statements)
    return exported


def _export_source(source: AuditSource, path: Path, with_updates: bool, with_statements: bool) -> BundleExportResult:
    if with_updates and not source.with_updates:
        raise FedLedgerError("This history comes from a bundle with no update tensors. Omit --with-updates.")
    if with_statements and not source.evidence.with_statements:
        raise FedLedgerError("This history comes from a bundle with no statement payloads. Omit --with-statements.")
    history = ReplayedHistory()
    records = [history.add_record(committed).record for committed in source.records]
    topic_counts = Counter(record.body.topic for record in records if has_private_payload(record.body))
    digests = chain(
        list_direct_digests(records, with_statements=with_statements),
        list_indirect_digests(records, history, source.evidence) if with_updates else (),
    )
    damaged = set[bytes]()
    state = history.get_state()
    pruned_blobs = find_pruned_blobs(state, find_pruned_models(state, history.prune_orders))

    def read_blobs() -> Iterator[tuple[bytes, bytes]]:
        for digest in dict.fromkeys(digests):
            data = source.evidence.read(digest)
            is_intact = digest in pruned_blobs if data is None else sha256(data) == digest
            if not is_intact:
                damaged.add(digest)
            if data is not None:
                yield digest, data

    manifest = write_bundle(path, source.records, read_blobs(), with_updates, with_statements or not topic_counts)
    discloses, omits = describe_disclosure(state, topic_counts, with_updates, with_statements)
    size = path.stat().st_size
    return BundleExportResult(
        manifest.federation, manifest.history, with_updates, size, len(damaged), with_statements, discloses, omits
    )


def validate_output_path(file: StrPath) -> Path:
    """Return `file` as a path. Raise `FedLedgerError` if its parent directory does not exist."""
    path = Path(file)
    if not path.parent.is_dir():
        raise FedLedgerError(f"There is no directory {path.parent}. Create it, or use another output path.")
    return path
