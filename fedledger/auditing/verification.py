"""The audit of a whole history."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedledger.auditing.aggregators import to_aggregators
from fedledger.auditing.source import AuditSource, AuditSubject, read_source
from fl_core.aggregation.custom import Aggregator
from fl_core.audit import Auditor, AuditScope, Finding, Verdict
from fl_core.audit.acknowledgements import SignedReceipt, SignedReceiptChecker, parse_signed_receipt
from fl_core.audit.trusted_roots import TrustedRoot, check_trusted_root, read_trusted_root
from fl_core.audit.verdict import DISPUTE_RULE, VERSION_TOPIC, FindingCollector
from fl_core.screening import Validation
from ledger.chains.bundle import CorruptBundleError
from ledger.errors import ChainForkError
from ledger.records.parts import HistoryRoot
from ledger.storage.trusted_roots import FILE_NAME, TrustedRoots

RootReference = str | Path


def verify(
    subject: AuditSubject,
    *,
    trust: RootReference | Sequence[RootReference] = (),
    since: RootReference | None = None,
    only_new: bool = False,
    receipts: Sequence[bytes] = (),
    strict: bool = False,
    aggregators: Any = (),
    validation: Validation | None = None,
) -> Verdict:
    """Audit a federation, a home directory or a bundle file.

    The history must extend each root in `trust`, and the last root that the home has seen. `since` is a previously
    verified root: only later records are checked. `only_new` uses the root of the home's last audit as `since`.
    `receipts` are tasks, acknowledgments and inclusion receipts. With `strict`, anything unchecked fails the audit.
    `aggregators` are the functions or Flower strategies that recompute the rounds of the rule `custom`.
    `validation` is the coordinator's validation set, with which the stored logits are checked against the updates.
    """
    trusted_roots = read_trusted_roots(trust)
    signed_receipts = [parse_signed_receipt(receipt) for receipt in receipts]
    try:
        source = read_source(subject)
    except CorruptBundleError as error:
        return build_damaged_bundle_verdict(error)
    if since is None and only_new and source.home:
        since = TrustedRoots(source.home).get_verified_root()
    start = None if since is None else read_trusted_root(since, "verified before")
    auditor = _run_auditor(source, start.root if start else None, to_aggregators(aggregators), validation)
    source = audit_later_records(subject, source, auditor)
    collector = FindingCollector()
    is_fully_audited = not (start or auditor.is_stopped)
    if (
        source.bundle
        and is_fully_audited
        and (unexpected := source.bundle.evidence.find_unexpected_members(auditor.collect_referenced_digests()))
    ):
        collector.add_finding(
            "bundle", f"No readable record refers to {len(unexpected)} of its members, such as {min(unexpected)!r}."
        )
    verdict = finalize_verdict(
        source, auditor, trusted_roots + ([start] if start else []), signed_receipts, collector, strict=strict
    )
    if not verdict.findings:
        # `only_new` never rechecks a verified round, so one that needs an upgrade must stay unverified.
        is_complete = source.with_updates and all(item.topic != VERSION_TOPIC for item in verdict.unchecked)
        # A `since` root from the caller was not verified by this home, so it cannot advance the verified root.
        source.store_root(auditor.history.root, verified=is_complete and (only_new or not start))
    return verdict


def build_damaged_bundle_verdict(error: CorruptBundleError) -> Verdict:
    """Return the failed verdict on a bundle whose records cannot be read."""
    return Verdict(False, AuditScope(), [Finding("bundle", str(error))], [], [])


def _run_auditor(
    source: AuditSource, since: HistoryRoot | None, aggregators: Sequence[Aggregator], validation: Validation | None
) -> Auditor:
    """Audit `source`. Rounds before `since` are recomputed only if that can refute a dispute."""
    auditor = Auditor(
        source.evidence, with_updates=source.with_updates, since=since, aggregators=aggregators, validation=validation
    )
    auditor.ingest_records(source.records)
    if since and source.with_updates:
        findings = auditor.build_verdict().findings
        disputed = {finding.round for finding in findings if finding.rule == DISPUTE_RULE and finding.round is not None}
        if disputed:
            auditor = Auditor(
                source.evidence, since=since, recheck=disputed, aggregators=aggregators, validation=validation
            )
            auditor.ingest_records(source.records)
    return auditor


def audit_later_records(subject: AuditSubject, source: AuditSource, auditor: Auditor) -> AuditSource:
    """If `auditor` has findings, pass it the records appended after `source`, and return the combined source.

    A prune's record is committed before its tensors are deleted, so only the later records explain a deletion during
    the audit.
    """
    if source.bundle or not auditor.build_verdict().findings:
        return source
    try:
        new_source = read_source(subject, source.cursor)
    except ChainForkError:
        return source
    if new_source.records:
        auditor.ingest_records(new_source.records)
    return replace(new_source, records=source.records + new_source.records)


def read_trusted_roots(trust: RootReference | Sequence[RootReference]) -> list[TrustedRoot]:
    """Parse each root in `trust`, given as text or as a file."""
    return [read_trusted_root(root) for root in ([trust] if isinstance(trust, str | Path) else trust)]


def finalize_verdict(
    source: AuditSource,
    auditor: Auditor,
    trusted_roots: Sequence[TrustedRoot] = (),
    signed_receipts: Sequence[SignedReceipt] = (),
    collector: FindingCollector | None = None,
    *,
    strict: bool = False,
) -> Verdict:
    """Return the auditor's verdict, extended by the checks of the federation id, trusted roots and receipts."""
    history = auditor.history
    collector = collector or FindingCollector()
    for error in source.bundle.integrity_errors if source.bundle else ():
        collector.add_finding("bundle", error)
    if next(iter(history.record_numbers), b"").hex() != source.federation:
        collector.add_finding(
            "federation", f"The history does not start with the genesis of federation {source.federation}."
        )
    if source.home_root:
        trusted_roots = [*trusted_roots, TrustedRoot(source.home_root, f"kept in this home's {FILE_NAME}")]
    trusted = [check_trusted_root(root, history, source.evidence, collector) for root in trusted_roots]
    checker = SignedReceiptChecker(history, source.evidence)
    for receipt in signed_receipts:
        checker.check_receipt(receipt)
    verdict = auditor.build_verdict(collector, *checker.reports, strict=strict)
    return replace(
        verdict,
        rests_on=replace(verdict.rests_on, trusted=list(filter(None, trusted)), receipts=checker.confirmed_receipts),
    )
