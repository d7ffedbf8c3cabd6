"""The result types of an audit. docs/audit.md lists the rules and topics."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

from ledger.errors import DecodeError, MissingEvidenceError, SignatureError

DISPUTE_RULE = "dispute"
VERSION_TOPIC = "version"

DisputeOutcome = Literal["confirmed", "unrefuted", "refuted", "overruled", "repudiated"]


@dataclass(frozen=True)
class Finding:
    """Describe a rule violation. `record` is the record's index in the history."""

    rule: str
    detail: str
    round: int | None = None
    record: int | None = None
    client: str | None = None

    def __str__(self) -> str:
        return (
            f"[{self.rule}] {_format_location(round=self.round, record=self.record, client=self.client)}{self.detail}"
        )


@dataclass(frozen=True)
class Unchecked:
    """Describe something that the audit could neither confirm nor refute."""

    topic: str
    detail: str
    round: int | None = None
    client: str | None = None

    def __str__(self) -> str:
        return f"[{self.topic}] {_format_location(round=self.round, client=self.client)}{self.detail}"


@dataclass(frozen=True)
class Dispute:
    """Describe a member's signed objection to a round.

    `outcome` is confirmed if the audit has a finding in that round, refuted if it recomputed the round and has none,
    and unrefuted if it did not recompute the round. Overruled and repudiated are the decisions of a quorum.
    """

    round: int
    record: int
    member: str
    outcome: DisputeOutcome
    reason: str

    def __str__(self) -> str:
        location = _format_location(round=self.round, record=self.record, member=self.member)
        return f"[{self.outcome}] {location}{self.reason}"


@dataclass(frozen=True)
class AuditScope:
    """Describe what an audit covered, and what it trusted."""

    federation: str = ""
    history: str = ""
    """The root of all records that were read, as COUNT:HEX."""
    recomputed: list[int] = field(default_factory=list)
    """The rounds whose model was recomputed from the updates."""
    attested_only: dict[int, list[str]] = field(default_factory=dict)
    """The rounds whose model could not be recomputed, with the members that attested each."""
    verified_before: str | None = None
    """The root up to which the caller asked to skip the checks."""
    members: dict[str, str] = field(default_factory=dict)
    """Each current member's key fingerprint."""
    trusted: list[str] = field(default_factory=list)
    """The trusted roots that the history extends, each with its origin."""
    receipts: list[str] = field(default_factory=list)
    """The receipts that the history confirms."""
    forged_attestations: dict[int, list[str]] = field(default_factory=dict)
    """By round, the members whose approval counts on the chain although its record fails the audit."""


@dataclass(frozen=True)
class Verdict:
    """Hold an audit's result. `resolved` lists findings that a quorum has reversed, which do not affect `ok`."""

    ok: bool
    rests_on: AuditScope
    findings: list[Finding]
    resolved: list[Finding]
    unchecked: list[Unchecked]
    disputes: list[Dispute] = field(default_factory=list)


@dataclass
class FindingCollector:
    """Collect the results of the checks of one round or record."""

    round: int | None = None
    findings: list[Finding] = field(default_factory=list)
    unchecked: list[Unchecked] = field(default_factory=list)
    missing_tensors: list[Finding] = field(default_factory=list)
    """Findings for missing update tensors. They count unless the later history shows that the round was pruned."""
    missing_digests: dict[Finding, bytes] = field(default_factory=dict)
    """The absent blob of each `evidence` finding. The finding is dropped if a later vote pruned that blob."""
    source_rounds: list[int] = field(default_factory=list)
    """For a recovery: the rounds whose update tensors it needs."""
    tensor_digests: list[bytes] = field(default_factory=list)
    """The digests of the update tensors that were requested from the store."""
    recomputed: bool = False

    @property
    def is_complete(self) -> bool:
        """Return whether every reproducible check ran. The initial model has nothing to recompute."""
        has_gap = self.missing_tensors or any(item.topic != "asserted" for item in self.unchecked)
        return (self.recomputed or self.round == 0) and not has_gap

    def add_finding(self, rule: str, detail: str, record: int | None = None, client: str | None = None) -> None:
        """Record a violation of `rule` in this round."""
        self.findings.append(Finding(rule, detail, self.round, record, client))

    def add_unchecked(self, topic: str, detail: str, client: str | None = None) -> None:
        """Record a check on `topic` that could not run in this round."""
        self.unchecked.append(Unchecked(topic, detail, self.round, client))

    @contextmanager
    def capture_errors(self, rule: str, record: int | None = None, client: str | None = None) -> Iterator[None]:
        """Convert missing evidence, invalid signatures and decoding errors into findings.

        An unreachable store proves nothing, so its error propagates.
        """
        try:
            yield
        except MissingEvidenceError as error:
            self.add_finding("evidence", str(error), record, client)
            if error.absent_digest:
                self.missing_digests[self.findings[-1]] = error.absent_digest
        except (SignatureError, DecodeError) as error:
            self.add_finding(rule, str(error), record, client)


def _format_location(**parts: object) -> str:
    labels = [f"{name} {value}" for name, value in parts.items() if value is not None]
    return f"{', '.join(labels)}: " if labels else ""
