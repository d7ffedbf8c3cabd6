"""The checks of one training round. The docstring of `fl_core.audit.auditor` lists them in order."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from operator import call
from typing import NamedTuple

from fl_core.aggregation import Contribution, check_update_count, compute_next_model, format_rule_name
from fl_core.aggregation.custom import Aggregator, WhitelistedUpdate, load_whitelisted_update
from fl_core.aggregation.sample_caps import compute_aggregation_weight
from fl_core.aggregation.variable_shapes import create_decoder
from fl_core.audit.asserted_signals import AssertedSignalTracker
from fl_core.audit.custom_rounds import CustomRoundChecker, check_custom_rule_name
from fl_core.audit.fork_pool import can_fork, run_checks_forked
from fl_core.audit.history import RecordedEntry, RecordedRound, ReplayStep, decode_policy
from fl_core.audit.scores import SignalValues, check_notes, check_scores, check_signals
from fl_core.audit.updates import UpdateChecker, UpdateUnavailableError
from fl_core.audit.validation_signals import is_round_validation, read_validation_outputs
from fl_core.audit.verdict import FindingCollector
from fl_core.coordinator.scoring import build_contribution
from fl_core.model import checkpoints, tensors
from fl_core.model.codecs import UpdateDecoder
from fl_core.model.model_storage import build_model_delta, read_model_bytes
from fl_core.parallel import WORKER_COUNT
from fl_core.policy import Policy
from fl_core.screening import Baseline, Validation
from ledger.crypto.merkle import compute_merkle_root
from ledger.crypto.signatures import EvidenceFetcher
from ledger.errors import DecodeError, MissingEvidenceError, UnsupportedVersionError
from ledger.index.signal_history import SignalHistory
from ledger.records.commands import Commit
from ledger.records.encoding import ZERO_DIGEST, sha256
from ledger.records.parts import Checkpoint
from ledger.records.references import (
    DELTA_BASE_ATTACHMENT,
    DELTA_TENSORS_ATTACHMENT,
    get_delta_digests,
    list_model_digests,
)
from ledger.rules.state import LedgerState
from ledger.storage.evidence import EvidenceStore, FsspecEvidenceStore

# Rounds are queued for recomputation until they contain this many updates.
_MAX_PENDING_UPDATES = 50_000
# With fewer queued updates, forking costs more than it saves.
_MIN_UPDATES_FOR_WORKERS = 200
# Rounds run in parallel only if their total memory estimate is within this limit.
_MAX_PARALLEL_BYTES = 1 << 30
_MODEL_COPIES_PER_MEAN = 12


class _Job(NamedTuple):
    """Hold a queued round. `previous` is None to skip the signals. `record` is the number for round-level findings."""

    round: RecordedRound
    policy: Policy
    commit: Commit | None
    previous: dict[int, SignalValues] | None
    record: int
    report: FindingCollector


class RoundChecker:
    """Check rounds into `reports`. It must receive every round in order, because signals depend on earlier rounds."""

    def __init__(
        self,
        evidence: EvidenceStore,
        fetch: EvidenceFetcher,
        with_updates: bool,
        aggregators: Sequence[Aggregator] = (),
        validation: Validation | None = None,
    ) -> None:
        self._evidence = evidence
        self._fetch = fetch
        self._with_updates = with_updates
        self._validation = validation
        self._signal_history = SignalHistory(LedgerState(lambda _: {}))
        self._pending_jobs: list[_Job] = []
        self._pending_update_count = 0
        self._custom_checker = CustomRoundChecker(evidence, aggregators)
        self.reports: dict[int, FindingCollector] = {}
        self.asserted_signal_tracker = AssertedSignalTracker()

    def enqueue_round(self, round_: RecordedRound, commit: ReplayStep | None) -> None:
        """Run the checks that depend on earlier rounds, and queue the others for `run_pending_checks`.

        A round with no `commit` may lack batches, so its updates are checked individually and not against each other.
        """
        report = FindingCollector(round_.number)
        self.reports[round_.number] = report
        if not round_.batches:
            return
        record = commit.number if commit else round_.batches[0][0]
        previous = None
        try:
            policy = decode_policy(round_.terms)
        except UnsupportedVersionError as error:
            report.add_unchecked("version", str(error))
            self._check_signatures(round_, report)
            if commit:
                self.record_signal_history(round_)
            return
        except DecodeError as error:
            report.add_finding("policy", str(error), record)
            return
        check_notes(round_, policy, self._evidence, report)
        command = commit.record.body if commit and isinstance(commit.record.body, Commit) else None
        if command:
            _check_commit(round_, policy, command, record, report)
            is_validated = is_round_validation(round_, self._validation)
            if self._validation and not is_validated and round_.notes and round_.notes.validation:
                detail = "It used another validation set, or screening version 1, which stores no logits."
                report.add_unchecked("logits", detail)
            self.asserted_signal_tracker.report_exclusions(round_, policy, report, is_validated and self._with_updates)
            if policy.screening:
                previous = self._read_previous_signals(round_, policy, report)
            self.record_signal_history(round_)
        self._pending_jobs.append(_Job(round_, policy, command, previous, record, report))
        self._pending_update_count += len(round_.rows)
        if self._pending_update_count >= _MAX_PENDING_UPDATES:
            self.run_pending_checks()

    def record_signal_history(self, round_: RecordedRound) -> None:
        """Add a committed round to the signal history, which later rounds read."""
        self._signal_history.add_round(round_.terms, [batch for _, batch, _ in round_.batches])

    def observe_step(self, step: ReplayStep) -> None:
        """Track the repudiations and client status changes in `step`, which affect later rounds."""
        self._signal_history.add_repudiations(step.context)
        self.asserted_signal_tracker.observe_step(step)
        self._custom_checker.observe_step(step)

    def _read_previous_signals(
        self, round_: RecordedRound, policy: Policy, report: FindingCollector
    ) -> dict[int, SignalValues] | None:
        clients = [row.entry.client for row in round_.usable_rows]
        invalidated = self._signal_history.find_invalidated(clients)
        if round_.notes and round_.notes.version >= 2:
            clients = [client for client in clients if client not in invalidated]
        else:
            for row in round_.usable_rows:
                if row.entry.client in invalidated and not row.decision.weight:
                    detail = "It was excluded on signals that derive from a repudiated round."
                    report.add_unchecked("asserted", detail, row.client.name)
        try:
            stored = self._signal_history.read_signals(self._evidence, clients, policy.screening_version)
        except DecodeError, MissingEvidenceError:
            report.add_unchecked("signals", "The signals build on an earlier round's notes, which cannot be read.")
            return None
        return {row.entry.client: stored.get(row.entry.client, {}) for row in round_.usable_rows}

    def _check_signatures(self, round_: RecordedRound, report: FindingCollector) -> None:
        """Run the checks of a round's updates that are independent of the policy version."""
        UpdateChecker(round_, self._evidence, self._fetch, None, None, report).check_remaining_updates()

    def run_pending_checks(self) -> None:
        """Recompute every queued round, and complete its report."""
        jobs = self._pending_jobs
        self._pending_jobs = []
        update_count = self._pending_update_count
        self._pending_update_count = 0
        checks = [partial(self._recompute_round, job) for job in jobs]
        should_fork = len(jobs) > 1 and update_count >= _MIN_UPDATES_FOR_WORKERS and self._can_run_in_parallel(jobs)
        # A last round that would leave all other workers idle runs in this process instead, on threads.
        forked_count = len(jobs) - (len(jobs) % WORKER_COUNT == 1) if should_fork else 0
        reports = [
            *(run_checks_forked(checks[:forked_count]) if forked_count else ()),
            *map(call, checks[forked_count:]),
        ]
        for job, report in zip(jobs, reports, strict=True):
            self.reports[job.round.number] = report

    def _can_run_in_parallel(self, jobs: list[_Job]) -> bool:
        runs_user_code = self._custom_checker.aggregators or self._validation
        if isinstance(self._evidence, FsspecEvidenceStore) or runs_user_code or not can_fork():
            return False
        model_bytes = len(self._evidence.read(list_model_digests(jobs[0].round.parent)[0]) or b"")
        model_count = _MODEL_COPIES_PER_MEAN + max(
            0 if job.policy.rule == "mean" else len(job.round.rows) for job in jobs
        )
        return model_count * model_bytes * WORKER_COUNT <= _MAX_PARALLEL_BYTES

    def _recompute_round(self, job: _Job) -> FindingCollector:
        round_ = job.round
        policy = job.policy
        report = job.report
        base = self._read_base_model(job)
        validation = self._validation if is_round_validation(round_, self._validation) else None
        baseline = None
        if base and job.previous:
            weights = base.weights
            if validation:  # its prediction function may access tensors by position
                weights = checkpoints.restore_tensor_order(self._evidence, round_.parent, weights)
            baseline = Baseline(weights, round_.parent.model)
        updates = UpdateChecker(round_, self._evidence, self._fetch, base, baseline, report)
        if base and job.commit:
            with capture_recompute_errors("aggregate", job.record, report):
                check_model = self._check_custom_aggregate if policy.rule == "custom" else self._check_aggregate
                check_model(job, base, updates, job.commit.checkpoint)
        updates.check_remaining_updates()
        check_scores(round_, policy, updates, report)
        outputs = read_validation_outputs(round_, self._evidence, report) if self._with_updates else None
        if baseline and job.previous:
            with capture_recompute_errors("signal", job.record, report):
                check_signals(round_, policy, baseline, updates, job.previous, outputs, validation, report)
        return report

    def _read_base_model(self, job: _Job) -> UpdateDecoder | None:
        if not self._with_updates:
            job.report.add_unchecked(
                "left-out", "The bundle holds no update tensors, so model and signals are unchecked."
            )
            return None
        with job.report.capture_errors("checkpoint", job.record):
            return create_decoder(job.policy, read_model_bytes(self._evidence, job.round.parent))
        return None

    def _check_custom_aggregate(
        self, job: _Job, base: UpdateDecoder, updates: UpdateChecker, claimed: Checkpoint
    ) -> None:
        weights = checkpoints.restore_tensor_order(self._evidence, job.round.parent, base.weights)

        def load_update(row: RecordedEntry) -> WhitelistedUpdate:
            loaded = updates.load_weights(row)
            assert row.update
            contribution = _build_row_contribution(loaded.copy, row, job.policy)
            return load_whitelisted_update(weights, row.client.name, row.update, contribution)

        whitelist = (load_update(row) for row in job.round.rows if row.decision.weight)
        self._custom_checker.check_model(job.policy, weights, whitelist, claimed, job.record, job.report)

    def _check_aggregate(self, job: _Job, base: UpdateDecoder, updates: UpdateChecker, claimed: Checkpoint) -> None:
        whitelist = [
            _build_row_contribution(partial(updates.load_weights, row), row, job.policy)._replace(streamed=True)
            for row in job.round.rows
            if row.decision.weight
        ]
        check_update_count(job.policy, len(whitelist))
        optimizer_state = checkpoints.load_attachment(
            self._evidence, job.round.parent, checkpoints.OPTIMIZER_ATTACHMENT
        )
        model, optimizer_state = compute_next_model(job.policy, base.weights, whitelist, optimizer_state)
        tensors.check_finite(model, base.weights)
        job.report.recomputed = True
        add_finding = partial(job.report.add_finding, "aggregate", record=job.record)
        if (digest := tensors.compute_model_digest(model)) != claimed.model:
            add_finding(f"The whitelist gives the model {digest.hex()}, not {claimed.model.hex()}.")
        elif delta_digests := get_delta_digests(claimed):
            delta = build_model_delta(self._evidence, job.round.parent, base.weights, model)
            if delta is None or delta_digests != (delta.base, sha256(delta.data)):
                job.report.add_finding("checkpoint", "Its stored delta does not produce its model.", job.record)
        if optimizer_state and sha256(optimizer_state) != claimed.get_attachment_digests().get(
            checkpoints.OPTIMIZER_ATTACHMENT
        ):
            add_finding("The server optimizer's state differs from the one recomputed from the whitelist.")


def _build_row_contribution(load: Callable[[], tensors.Weights], row: RecordedEntry, policy: Policy) -> Contribution:
    weight = compute_aggregation_weight(policy, row.client, row.entry, row.decision)
    return build_contribution(load, row.entry, weight, policy)


def _check_commit(round_: RecordedRound, policy: Policy, commit: Commit, record: int, report: FindingCollector) -> None:
    if commit.updates != compute_merkle_root(
        checkpoints.encode_update_leaf(row.entry, row.decision) for row in round_.rows
    ):
        report.add_finding("commit", "The commit's Merkle root does not match the recorded updates.", record)
    if commit.history.count <= round_.batches[-1][0]:
        report.add_finding(
            "commit", "The history root that the commit signs does not cover the round's batches.", record
        )
    claimed = commit.checkpoint
    attached = commit.checkpoint.get_attachment_digests()
    optional_names = [checkpoints.QUALITY_ATTACHMENT]
    if policy.rule_version >= 3 and get_delta_digests(claimed):
        optional_names += [DELTA_BASE_ATTACHMENT, DELTA_TENSORS_ATTACHMENT]
    if policy.variable_shapes:
        optional_names.append(checkpoints.ORDER_ATTACHMENT)
    if policy.rule == "custom":
        optional_names.append(checkpoints.AGGREGATOR_ATTACHMENT)
        check_custom_rule_name(policy, claimed, record, report)
    elif claimed.rule != format_rule_name(policy):
        report.add_finding(
            "checkpoint", f"It names the rule {claimed.rule!r}. The policy's is {format_rule_name(policy)!r}.", record
        )
    own_attachments = {name: digest for name, digest in attached.items() if name in optional_names}
    if policy.optimiser != "none":
        own_attachments[checkpoints.OPTIMIZER_ATTACHMENT] = attached.get(checkpoints.OPTIMIZER_ATTACHMENT, ZERO_DIGEST)
    check_attachments(round_.parent, claimed, own_attachments, record, report)


def check_attachments(
    parent: Checkpoint, child: Checkpoint, own_attachments: dict[str, bytes], record: int, report: FindingCollector
) -> None:
    """Add a finding unless `child` has exactly the attachments it inherits from `parent`, plus `own_attachments`."""
    expected = checkpoints.build_child_checkpoint(child.parent, parent, child.rule, child.model, own_attachments)
    if child != expected:
        names = sorted({attachment.name for attachment in set(child.attachments) ^ set(expected.attachments)})
        report.add_finding(
            "checkpoint", f"Its attachments differ from its parent's: {', '.join(names) or 'in order'}.", record
        )


@contextmanager
def capture_recompute_errors(rule: str, record: int, report: FindingCollector) -> Iterator[None]:
    """Convert the errors of a recomputation from untrusted evidence into findings under `rule`."""
    # Crafted stored state, such as an optimizer's, can raise errors in the arithmetic that reads it.
    try:
        with report.capture_errors(rule, record), suppress(UpdateUnavailableError):
            yield
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        report.add_finding(rule, f"It cannot be computed from the stored evidence ({error}).", record)
