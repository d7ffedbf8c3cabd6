"""The report's first screen: whether the model may be released, what qualifies that, and what was not checked."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from fedledger.formatting import format_count, format_ranges
from fedledger.report.contents import ReportContents
from fl_core.audit import Unchecked, Verdict
from fl_core.model.releasability import ReleasabilityReason
from ledger.storage.trusted_roots import FILE_NAME


@dataclass(frozen=True)
class ReleaseAnswer:
    """Whether the head is `releasable`, with the main `reason`. `other_reasons` are the rest of those against it."""

    releasable: bool
    reason: str
    other_reasons: list[str]

    def __str__(self) -> str:
        return f"{'Yes' if self.releasable else 'No'}. {self.reason}"


def build_release_answer(verdict: Verdict, contents: ReportContents) -> ReleaseAnswer:
    """Answer "may this model be released?". A failed audit is the main reason, and a missing attestation the last."""
    if contents.status is None:
        return ReleaseAnswer(False, "The history cannot be read.", [])
    if contents.status.head is None or contents.releasability is None:
        return ReleaseAnswer(False, "The federation has no model yet.", [])
    if contents.releasability.releasable:
        head = contents.status.head.round
        return ReleaseAnswer(True, f"The model of round {head} is final, undisputed and audited.", [])
    reasons = sorted(
        contents.releasability.reasons, key=lambda reason: (reason.code != "audit-failed", reason.code == "pending")
    )
    main_reason, *other_reasons = (_describe_reason(reason, verdict, contents) for reason in reasons)
    return ReleaseAnswer(False, main_reason, other_reasons)


def _describe_reason(reason: ReleasabilityReason, verdict: Verdict, contents: ReportContents) -> str:
    assert contents.status is not None
    rounds = f"round{'s' * (len(reason.rounds) > 1)} {format_ranges(reason.rounds)}"
    match reason.code:
        case "audit-failed":
            suffix = f", in {rounds}" if reason.rounds else ""
            return f"The audit has {format_count(len(verdict.findings), 'finding')}{suffix}."
        case "pending":
            number = reason.rounds[0]
            attesters = {member.name for member in contents.status.members} & {*contents.rounds[number].attested_by}
            valid_count = len(attesters - {*verdict.rests_on.forged_attestations.get(number, ())})
            quorum = contents.status.quorum
            return (
                f"Round {number} is not final: it has {valid_count} of {format_count(quorum, 'required attestation')}."
            )
    return f"{reason.detail.removesuffix('.')} ({rounds})." if reason.rounds else reason.detail


def has_only_local_roots(verdict: Verdict, contents: ReportContents) -> bool:
    """Return whether there are trusted roots, and the audited home stored or signed each of them itself."""
    members = contents.status.members if contents.status else []
    local_origins = (f"(kept in this home's {FILE_NAME})", *(f", signed by {m.name})" for m in members if m.held_here))
    roots = verdict.rests_on.trusted
    return bool(roots) and all(root.endswith(local_origins) for root in roots)


# By decreasing importance: first what leaves a model unverified, then what leaves a decision unverified.
_UNCHECKED_TITLES = {
    "stopped": "The audit stopped at a rejected record",
    "version": "A policy version is unknown to this release",
    "adopted": "A model was adopted from outside",
    "aggregator": "Custom aggregation code was not available",
    "recovery": "A recovered model was not recomputed",
    "left-out": "The bundle omits evidence",
    "pruned": "Update tensors were deleted by a vote",
    "signals": "Screening signals could not be recomputed",
    "logits": "Validation outputs were not recomputed",
    "asserted": "A client lost weight on signals that only the coordinator can measure",
    "receipt": "A receipt is for a round that was not committed",
    "open": "A round is still open",
}


@dataclass(frozen=True)
class UncheckedGroup:
    """The unchecked `items` of one topic, and the `rounds` and `clients` that they concern."""

    title: str
    rounds: list[int]
    clients: list[str]
    items: list[Unchecked]


def group_unchecked(unchecked: Iterable[Unchecked]) -> list[UncheckedGroup]:
    """Group `unchecked` by topic, most important first. A topic without a title precedes the others."""
    items_by_topic = defaultdict(list)
    for item in unchecked:
        items_by_topic[item.topic].append(item)
    ranks = {topic: rank for rank, topic in enumerate(_UNCHECKED_TITLES)}
    return [
        UncheckedGroup(
            _UNCHECKED_TITLES.get(topic, topic.capitalize()),
            sorted({item.round for item in items if item.round is not None}),
            sorted({item.client for item in items if item.client is not None}),
            items,
        )
        for topic, items in sorted(items_by_topic.items(), key=lambda pair: ranks.get(pair[0], -1))
    ]
