"""Attestation: a member audits each round, then co-signs or disputes it.

An empty or outdated evidence store is distinguished from a round with incomplete evidence, and causes no dispute.
"""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from fedledger.auditing.aggregators import to_aggregators
from fedledger.auditing.source import AuditSource, FederationHandle, read_chain
from fedledger.auditing.verification import audit_later_records, finalize_verdict
from fedledger.governance.pruning import resume_pruning
from fl_core.audit import Auditor, Finding, ReplayedHistory, Verdict
from fl_core.audit.verdict import VERSION_TOPIC
from fl_core.model.checkpoints import get_checkpoint
from ledger.errors import ChainError, ChainForkError, EvidenceStoreError, FedLedgerError, RuleViolationError
from ledger.records.commands import Attest, Commit, Publish
from ledger.records.references import list_model_digests, list_record_references
from ledger.records.signed import Record
from ledger.rules.checkpoints import can_attest
from ledger.rules.state import LedgerState, RoundPhase, RoundState
from ledger.storage.evidence import EvidenceStore


def contains_any(evidence: EvidenceStore, digests: Iterable[bytes]) -> bool:
    """Return whether `evidence` has a blob, intact or not, under at least one of `digests`."""
    return any(evidence.read(digest) is not None for digest in digests)


def contains_all(evidence: EvidenceStore, digests: Iterable[bytes]) -> bool:
    """Return whether `evidence` has a blob, intact or not, under each of `digests`."""
    return all(evidence.read(digest) is not None for digest in digests)


def require_evidence_store(evidence: EvidenceStore, founder_keys: Iterable[bytes]) -> None:
    """Raise `EvidenceStoreError` if `evidence` has none of `founder_keys`, which deployment stores."""
    if not contains_any(evidence, founder_keys):
        raise EvidenceStoreError(
            "The evidence store is empty or belongs to another federation: it holds no founder's public key. "
            "Nothing was signed. Check that it is mounted, and the `evidence` location in home.json."
        )


def collect_round_digests(history: ReplayedHistory, number: int) -> set[bytes]:
    """Return the digests that are specific to round `number`: its signed updates, and its model if that is new."""
    state = history.get_state()
    checkpoint = get_checkpoint(state, number)
    digests = {entry.update for entry, _ in history.get_decisions(number)}
    if number == 0 or checkpoint.model != get_checkpoint(state, checkpoint.parent).model:
        digests.add(list_model_digests(checkpoint)[-1])
    return digests


_MAX_REASON_LENGTH = 1000
_UNAVAILABLE_REASON = "The evidence store holds none of this round's evidence. Check that it is mounted and current."
_ASSERTED_MODEL_REASON = "Its model is asserted by the coordinator: this member did not reproduce it exactly."
_UNSUPPORTED_VERSION_REASON = "Its policy has a version that this release cannot check. Upgrade fedledger."
_logger = logging.getLogger("fedledger")


@dataclass(frozen=True)
class Attestation:
    """The outcome of attesting one round.

    It is `skipped` if the round cannot be recomputed, `withheld` if an earlier record has a finding, and `unavailable`
    if the evidence store has none of the round's evidence, which implies nothing about the round.
    """

    round: int
    outcome: Literal["co-signed", "disputed", "skipped", "withheld", "unavailable"]
    reason: str = ""


def attest(federation: FederationHandle, *, aggregators: Any = ()) -> list[Attestation]:
    """Recompute each round that this member has not yet attested, and co-sign or dispute it.

    `aggregators` are as for `verify`. Without any, a round of the rule `custom` is co-signed with its model unchecked.

    Raises `EvidenceStoreError`, and signs nothing, if the evidence store is unreachable or has no blob of this
    federation.
    """
    return list(Attester(federation, aggregators).attest_new_rounds())


def follow(
    federation: FederationHandle,
    *,
    interval: float = 2.0,
    on_outage: Callable[[str], None] = _logger.warning,
    aggregators: Any = (),
) -> Iterator[Attestation]:
    """Run `attest` indefinitely, polling for new rounds every `interval` seconds.

    After startup, a chain or store error is retried, and `on_outage` is called once per outage.
    """
    attester = Attester(federation, aggregators)
    is_failing = False
    while True:
        try:
            yield from attester.attest_new_rounds()
            is_failing = False
        except (ChainError, EvidenceStoreError, OSError) as error:
            if not is_failing:
                on_outage(f"{error} Trying again every {interval:g} s.")
            is_failing = True
        time.sleep(interval)


class Attester:
    """Audits a history incrementally, and attests its rounds. `findings` are those of the latest audit."""

    def __init__(self, federation: FederationHandle, aggregators: Any = ()) -> None:
        self.findings: list[Finding] = []
        self._federation = federation
        self._aggregators = to_aggregators(aggregators)
        federation.actor.get_signing_key()
        with federation.ledger.open_view() as view:
            self._member = federation.actor.get_member_number(view.state)
        self._reported: set[Attestation] = set()
        self._cursor = ""
        self._unavailable_digests: dict[int, set[bytes]] = {}

    def attest_new_rounds(self) -> Iterator[Attestation]:
        """Audit the records appended since the previous call, and yield each outcome once."""
        evidence = self._federation.ledger.evidence
        if any(contains_all(evidence, digests) for digests in self._unavailable_digests.values()):
            self._cursor = ""  # the evidence of an unavailable round has arrived, so its findings are obsolete
        source = self._read_new_records()
        if source.records:
            self._cursor = ""  # an error leaves the auditor in a partial state, so the next call must restart
            source = self._audit_records(source)
            yield from self._attest_rounds(source)
            self._cursor = source.cursor
            # A round that has become final no longer defers the deletion of a withdrawn client's tensors.
            resume_pruning(self._federation.ledger)

    def _read_new_records(self) -> AuditSource:
        if self._cursor:
            with suppress(ChainForkError):
                source = read_chain(self._federation.ledger, self._cursor)
                self._skip_attested_rounds(source)
                return source
            self._reported.clear()  # the fork may have dropped attestations that were already signed
        self._cursor = ""
        with self._federation.ledger.open_view() as view:
            rounds = enumerate(_list_rounds(view.state))
            self._completed_rounds = {
                number
                for number, round_ in rounds
                if round_.phase != RoundPhase.OPEN and not self._needs_attestation(view.state, round_)
            }
        source = read_chain(self._federation.ledger)
        self._unavailable_digests = {}
        self._founder_keys = list_record_references(Record.parse(source.records[0].record))
        # The outcome of a round depends only on this member's checks, never on another member's dispute.
        self._auditor = Auditor(
            source.evidence,
            with_updates=source.with_updates,
            is_round_selected=self._needs_audit,
            dependencies=(),
            aggregators=self._aggregators,
        )
        return source

    def _skip_attested_rounds(self, source: AuditSource) -> None:
        """Exclude from the audit the new rounds that this member has signed already, as their coordinator has."""
        commands = (Record.parse(committed.record).body for committed in source.records)
        if numbers := [command.round for command in commands if isinstance(command, Commit)]:
            with self._federation.ledger.open_view() as view:
                self._completed_rounds.update(
                    number for number in numbers if not self._needs_attestation(view.state, view.state.rounds[number])
                )

    def _audit_records(self, source: AuditSource) -> AuditSource:
        require_evidence_store(source.evidence, self._founder_keys)
        self._auditor.ingest_records(source.records)
        return audit_later_records(self._federation, source, self._auditor)

    def _attest_rounds(self, source: AuditSource) -> Iterator[Attestation]:
        history = self._auditor.history
        verdict = finalize_verdict(source, self._auditor)
        require_evidence_store(source.evidence, self._founder_keys)  # it may have been unmounted during the audit
        self.findings = verdict.findings
        history_findings = [
            finding for finding in verdict.findings if finding.record is None or finding.rule == "rules"
        ]
        if history_findings:
            raise FedLedgerError(f"Nothing was attested. {history_findings[0].detail} Run `fedledger audit verify`.")
        state = history.get_state()
        pending_rounds = [
            (number, round_)
            for number, round_ in enumerate(_list_rounds(state))
            if self._needs_audit(number) and self._needs_attestation(state, round_)
        ]
        source.store_root(history.root, verified=False)
        for number, round_ in pending_rounds:
            result = _decide_outcome(number, history.record_numbers[round_.commit], verdict, history)
            if result.outcome == "disputed" and self._is_unavailable(number, source.evidence):
                result = Attestation(number, "unavailable", _UNAVAILABLE_REASON)
            if (
                result not in self._reported
                and (result := self._sign_attestation(result, round_)) not in self._reported
            ):
                self._reported.add(result)
                yield result

    def _is_unavailable(self, number: int, evidence: EvidenceStore) -> bool:
        if number not in self._unavailable_digests:
            digests = collect_round_digests(self._auditor.history, number)
            if digests and not contains_any(evidence, digests):
                self._unavailable_digests[number] = digests
        return number in self._unavailable_digests

    def _needs_audit(self, number: int) -> bool:
        return number not in self._completed_rounds

    def _needs_attestation(self, state: LedgerState, round_: RoundState) -> bool:
        return round_.phase == RoundPhase.COMMITTED and can_attest(state, round_, self._member)

    def _sign_attestation(self, result: Attestation, round_: RoundState) -> Attestation:
        if result.outcome in ("co-signed", "disputed"):
            agrees = result.outcome == "co-signed"
            reason = result.reason[:_MAX_REASON_LENGTH]
            try:
                self._federation.actor.send(
                    Attest(result.round, round_.commit, agrees, self._auditor.history.root, reason)
                )
            except RuleViolationError as error:
                with self._federation.ledger.open_view() as view:
                    if self._needs_attestation(view.state, view.state.rounds[result.round]):
                        raise
                # The round was repudiated, or attested by another process, after the audit.
                return Attestation(result.round, "skipped", str(error))
        return result


def _list_rounds(state: LedgerState) -> list[RoundState]:
    return state.rounds.get_many(range(state.progress.latest + 1)) if state.is_initialized else []


def _decide_outcome(number: int, commit_record: int, verdict: Verdict, history: ReplayedHistory) -> Attestation:
    if any(item.round == number and item.topic == VERSION_TOPIC for item in verdict.unchecked):
        return Attestation(number, "skipped", _UNSUPPORTED_VERSION_REASON)
    if round_findings := [finding for finding in verdict.findings if finding.round == number]:
        suffix = f" (and {len(round_findings) - 1} more)" if len(round_findings) > 1 else ""
        return Attestation(number, "disputed", f"{round_findings[0]}{suffix}")
    if any(finding.round == number for finding in verdict.resolved):
        return Attestation(number, "skipped", "A quorum repudiated this checkpoint.")
    for finding in verdict.findings:
        record = finding.record or 0
        # No round depends on a statement or an attestation, so a finding on one blocks no round.
        if (
            finding.round is None
            and record <= commit_record
            and not isinstance(history.get_record(record).body, Attest | Publish)
        ):
            return Attestation(number, "withheld", str(finding))
    # No member can recompute an asserted signal, so it does not prevent co-signing.
    if unchecked := next(
        (item for item in verdict.unchecked if item.round == number and item.topic != "asserted"), None
    ):
        return Attestation(number, "skipped", unchecked.detail)
    if number in verdict.rests_on.attested_only and any(item.round == number for item in verdict.unchecked):
        return Attestation(number, "co-signed", _ASSERTED_MODEL_REASON)
    return Attestation(number, "co-signed")
