"""Audit of a model file against a history: `audit_model` for auditors, and `verify_model` for release pipelines."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from fedledger.auditing.dataset_usage import DatasetUsage, find_dataset_usage
from fedledger.auditing.provenance import Provenance, build_provenance
from fedledger.auditing.source import AuditSubject, read_source
from fedledger.auditing.verification import (
    RootReference,
    audit_later_records,
    build_damaged_bundle_verdict,
    finalize_verdict,
    read_trusted_roots,
)
from fedledger.extras import require_extra
from fedledger.governance.actor import get_client_name, get_client_number
from fedledger.queries import to_datetime
from fl_core.audit import Auditor, ReplayedHistory, Verdict
from fl_core.audit.trusted_roots import TrustedRoot
from fl_core.model import tensors
from fl_core.model.lineage import find_dependencies, list_ancestors, load_round_recipe
from fl_core.model.releasability import Releasability, ReleasabilityReason, assess_releasability
from ledger.chains.bundle import CorruptBundleError
from ledger.errors import DecodeError, FedLedgerError
from ledger.records.declarations import parse_digest
from ledger.rules.state import LedgerState, RoundPhase
from ledger.storage.evidence import EvidenceStore
from ledger.storage.home import StrPath

_TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")
_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model")
# A signature dated further in the future is ignored: a stale history would otherwise pass `max_age` until that date.
MAX_CLOCK_SKEW = timedelta(minutes=5)


@dataclass(frozen=True)
class ClientContribution:
    """Whether, and in which `rounds`, a client's updates are aggregated into a model.

    `included` is None if none is aggregated but the client may have influenced the model: if it descends from an
    adopted model, or from an `approximate` recovery that removed the client.
    """

    name: str
    included: bool | None
    rounds: list[int]
    approximate: bool = False


@dataclass(frozen=True)
class ModelAudit:
    """The result of `audit_model`.

    `ok` means that the model is a checkpoint with no finding, dispute or repudiation in its ancestry. It may still be
    pending or superseded: see `releasability`. `same_model` lists other rounds with identical weights. `verdict` covers
    only the rounds in the ancestry.
    """

    ok: bool
    model: str
    checkpoint: Provenance | None
    same_model: list[int]
    client: ClientContribution | None
    verdict: Verdict
    releasability: Releasability
    dataset: DatasetUsage | None = None


@dataclass(frozen=True)
class ModelDigestAudit:
    """`matches` are the rounds with the model's digest, best first. `verdict` covers the first one's dependencies."""

    history: ReplayedHistory
    evidence: EvidenceStore
    matches: list[int]
    verdict: Verdict

    @property
    def round(self) -> int | None:
        """Return the audited round, or None if the model is not a checkpoint."""
        return self.matches[0] if self.matches else None


def audit_model(
    subject: AuditSubject,
    file: StrPath,
    *,
    client: str | None = None,
    dataset: str | None = None,
    trust: RootReference | Sequence[RootReference] = (),
) -> ModelAudit:
    """Find the model in `file` in the history of `subject`, and audit its ancestry.

    Only the weights are compared: the file's metadata and tensor order are ignored. The result also says whether the
    updates of `client`, and the data set with the hex digest `dataset`, are in the model.
    """
    dataset = None if dataset is None else parse_digest(dataset, "dataset").hex()
    digest = compute_model_file_digest(file)
    audit = audit_model_digest(subject, digest, read_trusted_roots(trust), client)
    state = audit.history.get_state()
    if audit.round is None:
        releasability = assess_releasability(state, audit.evidence, None, audit.verdict)
        return ModelAudit(False, digest.hex(), None, [], None, audit.verdict, releasability)
    provenance = build_provenance(audit.history, audit.evidence, audit.round, audit.verdict)
    contribution = (
        None
        if client is None
        else _find_client_contribution(state, audit.evidence, get_client_name(state, client), provenance)
    )
    is_ok = audit.verdict.ok and not provenance.doubtful
    usage = None if dataset is None else find_dataset_usage(audit.history, audit.evidence, audit.round, dataset)
    same_model = sorted(audit.matches[1:])
    return ModelAudit(
        is_ok, digest.hex(), provenance, same_model, contribution, audit.verdict, provenance.releasability, usage
    )


def audit_model_digest(
    subject: AuditSubject, digest: bytes, trusted_roots: Sequence[TrustedRoot], client: str | None = None
) -> ModelDigestAudit:
    """Find `digest` in the history and audit the rounds that it depends on. An unknown `client` raises first."""
    source = read_source(subject)
    history = ReplayedHistory()
    with suppress(FedLedgerError):  # the auditor stops at the same record, with a finding
        for committed in source.records:
            history.add_record(committed)
    state = history.get_state()
    if client is not None:
        get_client_number(state, client)
    matches = _find_matching_rounds(state, digest)
    dependencies = find_dependencies(state, source.evidence, matches[0]) if matches else set()
    auditor = Auditor(
        source.evidence,
        with_updates=source.with_updates,
        is_round_selected=dependencies.__contains__,
        dependencies=dependencies,
    )
    auditor.ingest_records(source.records)
    source = audit_later_records(subject, source, auditor)
    return ModelDigestAudit(auditor.history, source.evidence, matches, finalize_verdict(source, auditor, trusted_roots))


def compute_model_file_digest(file: StrPath) -> bytes:
    """Return the digest of the weights in `file`, as a checkpoint records it."""
    return tensors.compute_model_digest(read_model_file(Path(file)))


def read_model_file(path: Path) -> tensors.Weights:
    """Read the weights from a safetensors file or a torch state_dict, according to the suffix of `path`."""
    if path.suffix.lower() in _TORCH_SUFFIXES:
        return tensors.to_weights(_read_torch_file(path))
    try:
        return tensors.decode(path.read_bytes())
    except DecodeError as error:
        raise DecodeError(f"In {path}, {error}. Give a safetensors file, or a torch state_dict named .pt.") from error


def _read_torch_file(path: Path) -> Mapping[str, Any]:
    with require_extra("torch"):
        import torch

    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # the unpickler can raise any exception type
        raise DecodeError(
            f"{path} does not load as weights alone, and no code in it is run. "
            "Save it with torch.save(model.state_dict(), FILE)."
        ) from error
    nested = [saved.get(key) for key in _STATE_DICT_KEYS] if isinstance(saved, Mapping) else []
    weights: Mapping[str, Any] = next((value for value in nested if isinstance(value, Mapping)), saved)
    return weights


def _find_matching_rounds(state: LedgerState, digest: bytes) -> list[int]:
    """Sort by preference: ancestors of the head, then not repudiated, then the latest, which has most ancestors."""
    if not state.is_initialized:
        return []
    rounds = state.rounds.get_many(range(state.progress.latest + 1))
    head_ancestors = set(list_ancestors(state, state.progress.head))
    matches = [
        number for number, round_ in enumerate(rounds) if round_.checkpoint and round_.checkpoint.model == digest
    ]
    return sorted(
        matches,
        key=lambda number: (number in head_ancestors, rounds[number].phase == RoundPhase.COMMITTED, number),
        reverse=True,
    )


def _find_client_contribution(
    state: LedgerState, evidence: EvidenceStore, name: str, provenance: Provenance
) -> ClientContribution:
    rounds = next((contributor.rounds for contributor in provenance.contributors if contributor.name == name), [])
    approximate = [
        ancestor.recovery for ancestor in provenance.lineage if ancestor.recovery and not ancestor.recovery.exact
    ]
    is_approximate = any(name in recovery.removed for recovery in approximate)
    # The updates that an approximate recovery keeps were trained from models outside its own ancestry.
    tips = {provenance.round, *(max(recovery.replayed_rounds) for recovery in approximate if recovery.replayed_rounds)}
    influences = {ancestor for tip in tips for ancestor in list_ancestors(state, tip)}
    is_adopted = any(
        state.rounds[number].kind == "recovery" and not load_round_recipe(state, evidence, number)
        for number in influences
    )
    is_unknown = (is_adopted or is_approximate) and not rounds
    return ClientContribution(name, None if is_unknown else bool(rounds), rounds, is_approximate)


@dataclass(frozen=True)
class ModelVerification:
    """The result of `verify_model`.

    `ok` is true if `reasons` is empty. `round` is None if the model is not a checkpoint. `last_signed` is the time of
    the newest signed evidence, which `max_age` bounds.
    """

    ok: bool
    model: str
    round: int | None
    reasons: list[ReleasabilityReason]
    last_signed: datetime | None
    verdict: Verdict


def verify_model(
    subject: AuditSubject,
    file: StrPath,
    *,
    trust: RootReference | Sequence[RootReference] = (),
    max_age: timedelta | None = None,
) -> ModelVerification:
    """Check that the model in `file` is final, in the head's ancestry, undisputed and audited.

    Args:
        subject: A federation, a home directory or a bundle file.
        file: A safetensors file, or a torch state_dict.
        trust: Roots that the history must extend.
        max_age: The maximum age of the newest signed evidence: a record, or a member's signed root in `trust`.

    Raises:
        FedLedgerError: If the check could not run, as with an unreadable `file` or an unreachable store.
    """
    if max_age is not None and not (isinstance(max_age, timedelta) and max_age > timedelta(0)):
        raise FedLedgerError(f"max_age must be a positive datetime.timedelta, got {max_age!r}.")
    trusted_roots = read_trusted_roots(trust)
    digest = compute_model_file_digest(file)
    try:
        audit = audit_model_digest(subject, digest, trusted_roots)
    except CorruptBundleError as error:
        reason = ReleasabilityReason("audit-failed", str(error), [])
        return ModelVerification(False, digest.hex(), None, [reason], None, build_damaged_bundle_verdict(error))
    reasons = assess_releasability(audit.history.get_state(), audit.evidence, audit.round, audit.verdict).reasons
    now = to_datetime(time.time_ns() // 1_000_000)
    signing_times = _collect_signing_times(audit.history, trusted_roots, audit.verdict)
    last_signed = max((signed for signed in signing_times if signed <= now + MAX_CLOCK_SKEW), default=None)
    if max_age is not None and (last_signed is None or now - last_signed > max_age):
        newest = f"is from {last_signed:%Y-%m-%d %H:%M:%S} UTC" if last_signed else "has no valid date"
        detail = f"The newest signed evidence {newest}, and the maximum age is {max_age}. Use a newer history."
        reasons.append(ReleasabilityReason("stale", detail, []))
    return ModelVerification(not reasons, digest.hex(), audit.round, reasons, last_signed, audit.verdict)


def _collect_signing_times(
    history: ReplayedHistory, trusted_roots: Sequence[TrustedRoot], verdict: Verdict
) -> list[datetime]:
    """Return the times of the records with no finding, and of the trusted roots that a current member signed."""
    failed_records = {finding.record for finding in (*verdict.findings, *verdict.resolved)}
    headers = [
        history.get_record(number).header
        for number in range(len(history.committed_records))
        if number not in failed_records
    ]
    # The audit has verified a member's signature on a root, and any failure there is a "trusted-root" finding.
    if not any(finding.record is None for finding in verdict.findings):
        scope = verdict.rests_on
        headers += [
            root.signed.header
            for root in trusted_roots
            if root.signed
            and root.signed.header.signer.hex() in scope.members.values()
            and root.signed.header.federation.hex() == scope.federation
        ]
    return [to_datetime(header.time) for header in headers]
