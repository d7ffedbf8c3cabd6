"""The check of a round's model under the policy rule `custom`: asserted, or recomputed with the auditor's code."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from fl_core.aggregation.custom import (
    Aggregator,
    WhitelistedUpdate,
    copy_in_base_order,
    is_close,
    parse_custom_rule_name,
    validate_result,
)
from fl_core.audit.history import ReplayStep
from fl_core.audit.verdict import FindingCollector
from fl_core.model import checkpoints, tensors
from fl_core.model.model_storage import read_model_bytes
from fl_core.model.tensors import Weights
from fl_core.policy import Policy
from ledger.errors import DecodeError
from ledger.records.commands import Commit
from ledger.records.parts import Checkpoint
from ledger.storage.evidence import EvidenceStore

# Relative to a tensor's greatest magnitude: 8 units in the last place of a float32.
_ROUNDING_TOLERANCE = 2.0**-20


def check_custom_rule_name(policy: Policy, claimed: Checkpoint, record: int, report: FindingCollector) -> None:
    """Add a finding unless `claimed` names an aggregator that `policy` permits."""
    identifier = parse_custom_rule_name(policy, claimed.rule)
    if identifier is None or policy.aggregator not in (None, identifier):
        expected = policy.aggregator or "an aggregator's NAME@DIGEST"
        report.add_finding("checkpoint", f"It names the rule {claimed.rule!r}. The policy requires {expected}.", record)


class CustomRoundChecker:
    """Recompute custom rounds with `aggregators`. An aggregator may keep state, so rounds must be checked in order."""

    def __init__(self, evidence: EvidenceStore, aggregators: Sequence[Aggregator]) -> None:
        self._evidence = evidence
        self.aggregators = {aggregator.identifier: aggregator for aggregator in aggregators}
        self._unreplayed_rounds: dict[str, set[int]] = defaultdict(set)

    def observe_step(self, step: ReplayStep) -> None:
        """Track the committed rounds of each rule, including those that the audit skips."""
        if self.aggregators and isinstance(commit := step.record.body, Commit):
            self._unreplayed_rounds[commit.checkpoint.rule].add(commit.round)

    def check_model(
        self,
        policy: Policy,
        base: Weights,
        whitelist: Iterable[WhitelistedUpdate],
        claimed: Checkpoint,
        record: int,
        report: FindingCollector,
    ) -> None:
        """Check that the model of `claimed` is valid and, if its aggregator is known, that the whitelist gives it."""
        committed = tensors.decode(read_model_bytes(self._evidence, claimed))
        if tensors.compute_model_digest(validate_result(policy, base, committed)) != claimed.model:
            raise DecodeError("The model has other dtypes than its parent, or is not in the canonical encoding.")
        identifier = parse_custom_rule_name(policy, claimed.rule)
        if identifier is None:
            return
        if not self.aggregators:
            detail = f"The model is asserted to be the result of {identifier}. Pass that code as --aggregator."
            report.add_unchecked("asserted", detail)
        elif identifier not in self.aggregators:
            detail = f"The round names {identifier}, and the audit was given {', '.join(self.aggregators)}."
            report.add_unchecked("aggregator", detail)
        else:
            aggregator = self.aggregators[identifier]
            updates = list(whitelist)
            context = checkpoints.load_attachment(self._evidence, claimed, checkpoints.AGGREGATOR_ATTACHMENT) or b""
            unreplayed = self._unreplayed_rounds[claimed.rule]
            unreplayed.discard(report.round or 0)
            has_gap = aggregator.is_stateful and any(number < (report.round or 0) for number in unreplayed)
            try:
                result = aggregator.recompute(copy_in_base_order(base, base), updates, context)
                model = validate_result(policy, base, result, updates)
            except Exception as error:  # the aggregator's code may raise anything
                _report_difference(f"{aggregator.name} fails on the whitelist: {error!r}.", has_gap, record, report)
                return
            if (digest := tensors.compute_model_digest(model)) == claimed.model:
                report.recomputed = True
            elif _is_equal_within_rounding(model, committed):
                report.add_unchecked("asserted", f"{aggregator.name} gives the model only within float32 rounding.")
            else:
                detail = f"{aggregator.name} gives the model {digest.hex()}, not {claimed.model.hex()}."
                _report_difference(detail, has_gap, record, report)


def _report_difference(detail: str, has_gap: bool, record: int, report: FindingCollector) -> None:
    if has_gap:
        cause = "It may depend on state from earlier rounds, which this audit did not recompute. Audit all rounds."
        report.add_unchecked("aggregator", f"{detail} {cause}")
    else:
        report.recomputed = True
        report.add_finding("aggregate", detail, record)


def _is_equal_within_rounding(model: Weights, committed: Weights) -> bool:
    """Arbitrary code may call BLAS, whose rounding differs between machines."""
    if model.keys() != committed.keys():
        return False
    for name, expected in model.items():
        actual = committed[name]
        if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
            return False
        if actual.tobytes() == expected.tobytes():
            continue
        if expected.dtype.kind != "f" or not is_close(actual, expected, _ROUNDING_TOLERANCE):
            return False
    return True
