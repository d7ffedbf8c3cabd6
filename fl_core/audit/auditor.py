"""The auditor, which replays a history record by record and builds a verdict.

The checks, in the order in which they run. Parentheses hold the rule of the finding. Missing or altered evidence is an
`evidence` finding at any step.

`Auditor.ingest_records`, for each record:

1. The ledger's rules accept the record (`rules`). If they do not, no later record is checked.
2. Its signatures are valid (`signature`).
3. A proposal that it executes has no forged approval (`quorum`).
4. A commit or an attestation signs a root of this history (`history`).
5. The evidence that it references is present and unaltered (`evidence`).
6. If it ends a round, `RoundChecker.enqueue_round` checks that
   - the round's policy decodes (`policy`);
   - the screening reports are well formed and list the required signals (`notes`);
   - the commit covers the recorded updates and batches (`commit`), and has the expected rule and attachments
     (`checkpoint`);
   - no exclusion depends only on asserted signals (reported as unchecked).
7. If it commits an initial, adopted or recovered model, `check_adoption` checks the model (`checkpoint`) and replays a
   recovery (`recovery`).

`RoundChecker.run_pending_checks`, for each queued round, after the last record or when the queue is full:

8. The base model decodes (`checkpoint`).
9. Each update is authentic (`update`), and is recorded as malformed only if it is (`intake`).
10. The whitelist aggregates to the committed model (`aggregate`). It shares one pass over the updates with step 9.
    Under the rule `custom` that needs the aggregator's code, without which the model is reported as asserted.
11. Each entry matches its client's status (`intake`) and its stored signals (`score`, `notes`).
12. The signals match the updates and the stored validation logits (`signal`). If the caller has the validation set,
    those logits match the updates (`logits`).

`Auditor.build_verdict`:

13. Update tensors and models are missing only if a vote pruned them (`evidence`).
14. A finding that a quorum has repudiated and reversed moves to `Verdict.resolved`.
15. The model depends on no disputed or repudiated round that the audit could not recompute (`dispute`).

The caller checks trusted roots (`trusted_roots`) and receipts (`acknowledgements`), and passes in the results.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import lru_cache

from fl_core.aggregation.custom import Aggregator
from fl_core.audit.adoptions import check_adoption
from fl_core.audit.disputes import DisputeTracker
from fl_core.audit.history import RecordedRound, ReplayedHistory, ReplayStep
from fl_core.audit.pruned_evidence import MissingEvidenceClassifier
from fl_core.audit.resolutions import find_resolved_findings, get_step_actions, get_step_proposal_id
from fl_core.audit.rounds import RoundChecker
from fl_core.audit.verdict import AuditScope, Dispute, Finding, FindingCollector, Verdict
from fl_core.model.checkpoints import get_checkpoint
from fl_core.model.lineage import find_dependencies
from fl_core.screening import Validation
from ledger.chains.base import CommittedRecord
from ledger.crypto.signatures import check_author, check_record
from ledger.errors import FedLedgerError
from ledger.records.commands import Attest, Batch, Commit, OpenRound, Publish, VoidRound
from ledger.records.parts import HistoryRoot
from ledger.records.references import list_record_references
from ledger.rules.context import EventKind
from ledger.storage.evidence import EvidenceStore


class Auditor:
    """Audit a history incrementally.

    Records up to the root `since` are replayed and not checked. A later round is recomputed if `is_round_selected`
    returns true for its number. The rounds in `recheck` are recomputed even before `since`. A dispute that the audit
    cannot refute is a finding if its round is in `dependencies`, which defaults to those of the head.
    `aggregators` recompute the rounds of the rule `custom`, and `validation` their stored logits.
    """

    def __init__(
        self,
        evidence: EvidenceStore,
        *,
        with_updates: bool = True,
        since: HistoryRoot | None = None,
        is_round_selected: Callable[[int], bool] = lambda _: True,
        recheck: Collection[int] = (),
        dependencies: Collection[int] | None = None,
        aggregators: Sequence[Aggregator] = (),
        validation: Validation | None = None,
    ) -> None:
        self.history = ReplayedHistory()
        self.is_stopped = False
        self._evidence = evidence
        self._with_updates = with_updates
        self._since = since
        self._is_round_selected = is_round_selected
        self._recheck = recheck
        self._dependencies = dependencies
        self._dispute_tracker = DisputeTracker()
        # Every round fetches the same public keys.
        self._fetch = lru_cache(maxsize=4096)(evidence.get)
        self._checker = RoundChecker(evidence, self._fetch, with_updates, aggregators, validation)
        self._open_round: RecordedRound | None = None
        self._record_reports: list[FindingCollector] = []
        self._adoption_reports: dict[int, FindingCollector] = {}
        self._verified_digests: set[bytes] = set()
        self._forged_approvals: dict[bytes, int] = {}
        self._forged_attestations: set[tuple[int, int]] = set()

    def ingest_records(self, records: Iterable[CommittedRecord]) -> None:
        """Replay and check `records`, which continue the history ingested so far."""
        for committed in records:
            if not self.is_stopped and (step := self._apply_record(committed)):
                is_new = self._since is None or step.number >= self._since.count
                if is_new:
                    self._check_record(step)
                self._dispute_tracker.observe_step(step)
                self._track_rounds(step, is_new)
        if self._open_round and self._open_round.batches and self._is_round_selected(self._open_round.number):
            self._checker.enqueue_round(self._open_round, None)
            self._checker.reports[self._open_round.number].add_unchecked(
                "open", "It is open, so its signals are unchecked."
            )
        self._checker.run_pending_checks()

    def build_verdict(self, *other_reports: FindingCollector, strict: bool = False) -> Verdict:
        """Build the verdict on all ingested records.

        `other_reports` hold the caller's own checks, such as of receipts. With `strict`, an unchecked item fails the
        audit.
        """
        classify_report = MissingEvidenceClassifier(self.history).classify_report
        reports = [*other_reports, *map(classify_report, [*self._record_reports, *self._round_reports.values()])]
        all_findings = sorted(
            dict.fromkeys(finding for report in reports for finding in report.findings), key=_get_sort_key
        )
        resolved = find_resolved_findings(all_findings, self.history, self._evidence) if all_findings else set()
        findings = [finding for finding in all_findings if finding not in resolved]
        disputes, dispute_findings = self._evaluate_disputes(findings, resolved)
        findings = sorted(findings + dispute_findings, key=_get_sort_key)
        unchecked = list(dict.fromkeys(item for report in reports for item in report.unchecked))
        ok = not findings and not (strict and unchecked)
        resolved_findings = [finding for finding in all_findings if finding in resolved]
        return Verdict(ok, self._build_scope(), findings, resolved_findings, unchecked, disputes)

    def collect_referenced_digests(self) -> set[bytes]:
        """Return the digests of all evidence that the records and the checked updates reference."""
        records = map(self.history.get_record, range(len(self.history.committed_records)))
        digests = {digest for record in records for digest in list_record_references(record)}
        return digests.union(*(report.tensor_digests for report in self._round_reports.values()))

    @property
    def _round_reports(self) -> dict[int, FindingCollector]:
        return dict(sorted((self._checker.reports | self._adoption_reports).items()))

    def _evaluate_disputes(
        self, findings: list[Finding], resolved: set[Finding]
    ) -> tuple[list[Dispute], list[Finding]]:
        if self._dispute_tracker.is_empty:
            return [], []
        state = self.history.get_state()
        dependencies = self._dependencies
        if dependencies is None:
            dependencies = find_dependencies(state, self._evidence, state.progress.head)
        return self._dispute_tracker.evaluate_disputes(state, self._round_reports, findings, resolved, dependencies)

    def _apply_record(self, committed: CommittedRecord) -> ReplayStep | None:
        try:
            return self.history.add_record(committed)
        except FedLedgerError as error:
            report = FindingCollector()
            number = len(self.history.committed_records)
            report.add_finding("rules", str(error), number)
            report.add_unchecked("stopped", f"Nothing after record {number} was checked: the rules reject that record.")
            self._record_reports.append(report)
            self.is_stopped = True
            return None

    def _check_record(self, step: ReplayStep) -> None:
        command = step.record.body
        report = FindingCollector(
            command.round if isinstance(command, OpenRound | Batch | Commit | VoidRound) else None
        )
        # A batch's entries and notes are checked with its round, where a finding can name the client.
        is_batch = isinstance(command, Batch)
        with report.capture_errors("signature", step.number):
            (check_author if is_batch else check_record)(step.before, step.record, self._fetch)
        if proposal := get_step_proposal_id(step):
            self._check_quorum(step, proposal, report)
        if isinstance(command, Commit | Attest):
            self._check_signed_root(step, command, report)
        if report.findings and isinstance(command, Attest):
            self._forged_attestations.add((command.round, step.context.actor))
        if not is_batch and (report.round is None or self._is_round_selected(report.round)):
            self._check_evidence(step, report)
        if report.findings or report.unchecked:
            self._record_reports.append(report)

    def _check_quorum(self, step: ReplayStep, proposal: bytes, report: FindingCollector) -> None:
        if report.findings:
            self._forged_approvals[proposal] = step.number
        elif proposal in self._forged_approvals and get_step_actions(step):
            approval_number = self._forged_approvals[proposal]
            detail = f"The proposal reached its quorum with the unverified approval in record {approval_number}."
            report.add_finding("quorum", detail, step.number)

    def _check_signed_root(self, step: ReplayStep, command: Commit | Attest, report: FindingCollector) -> None:
        if not self.history.has_prefix_root(command.history):
            report.add_finding(
                "history", f"The record signs the root {command.history} of a different history.", step.number
            )
        elif isinstance(command, Attest) and command.history.count <= self.history.record_numbers[command.commit]:
            report.add_finding("history", "The attestation signs a root from before the round's commit.", step.number)

    def _check_evidence(self, step: ReplayStep, report: FindingCollector) -> None:
        command = step.record.body
        is_optional = isinstance(command, Publish) and not self._evidence.with_statements
        for digest in list_record_references(step.record):
            if is_optional and self._evidence.read(digest) is None:
                report.add_unchecked(
                    "left-out", "The bundle holds no statement payloads, so their hashes are unchecked."
                )
                continue
            if digest not in self._verified_digests:
                with report.capture_errors("evidence", step.number):
                    self._evidence.get(digest)
                    self._verified_digests.add(digest)

    def _track_rounds(self, step: ReplayStep, is_new: bool) -> None:
        command = step.record.body
        state = step.context.state
        if self._open_round and (isinstance(command, Commit) or step.find_event_rounds(EventKind.VOID)):
            self._close_round(self._open_round, step if isinstance(command, Commit) else None, is_new)
        elif self._open_round:
            self._open_round.observe_step(step)
        self._checker.observe_step(step)
        if isinstance(command, OpenRound):
            round_ = state.rounds[command.round]
            self._open_round = RecordedRound(
                command.round, round_.terms, round_.parent, get_checkpoint(state, round_.parent)
            )
        elif not isinstance(command, Commit):
            for number in [
                round_number
                for round_number in step.find_event_rounds(EventKind.COMMIT)
                if self._should_recompute(round_number, is_new)
            ]:
                report = check_adoption(self.history, self._evidence, number, step.number, self._with_updates)
                self._adoption_reports[number] = report

    def _close_round(self, round_: RecordedRound, commit: ReplayStep | None, is_new: bool) -> None:
        self._open_round = None
        if self._should_recompute(round_.number, is_new):
            self._checker.enqueue_round(round_, commit)
        elif commit:
            self._checker.record_signal_history(round_)

    def _should_recompute(self, number: int, is_new: bool) -> bool:
        return (is_new or number in self._recheck) and self._is_round_selected(number)

    def _build_scope(self) -> AuditScope:
        state = self.history.get_state()
        if not state.has_genesis:
            return AuditScope()
        checkpoint_reports = {
            number: report
            for number, report in self._round_reports.items()
            if number and state.rounds[number].checkpoint
        }
        forged: dict[int, list[str]] = {}
        for number, member in sorted(self._forged_attestations):
            if member in state.rounds[number].approvals:
                forged.setdefault(number, []).append(state.members[member].name)
        return AuditScope(
            federation=state.council.federation.hex(),
            history=str(self.history.root),
            recomputed=[number for number, report in checkpoint_reports.items() if report.recomputed],
            attested_only={
                number: [
                    state.members[member].name
                    for member in state.rounds[number].approvals
                    if (number, member) not in self._forged_attestations
                ]
                for number, report in checkpoint_reports.items()
                if not report.recomputed
            },
            verified_before=str(self._since) if self._since else None,
            members={member.name: member.key.hex() for member in state.members.get_many(state.council.members)},
            forged_attestations=forged,
        )


def _get_sort_key(finding: Finding) -> tuple[int, str]:
    return -1 if finding.record is None else finding.record, finding.client or ""
