"""The data of the report, collected in one pass over a replay of the records.

The home's index is a cache that no audit verifies, so the report does not read it.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from tempfile import TemporaryDirectory
from typing import cast

from fedledger.auditing.source import AuditSource
from fedledger.federation import Federation
from fedledger.forensics import SybilGroup
from fedledger.governance.proposal_info import ProposalInfo
from fedledger.queries import to_datetime
from fedledger.queries.clients import ClientInfo
from fedledger.queries.log import LOG_ENTRY_KINDS, LogEntry
from fedledger.queries.rounds import RoundInfo, UpdateInfo, read_round_with_reasons
from fedledger.queries.status import FederationStatus
from fl_core.audit import Verdict
from fl_core.model.lineage import RecoveryRecipe, find_dependents, list_ancestors, load_round_recipe
from fl_core.model.releasability import Releasability, assess_releasability
from ledger.chains.base import Chain, CommittedRecord, RecordPage
from ledger.errors import DecodeError, EvidenceStoreError, FedLedgerError, MissingEvidenceError
from ledger.ledger import Ledger
from ledger.records.actions import AdoptCheckpoint, RepudiateRound, Rollback
from ledger.records.commands import Propose
from ledger.records.references import decode_proposed_actions
from ledger.storage.home import Home, HomeConfig

_RECORDS_PER_PAGE = 500


@dataclass(frozen=True)
class _ReplayChain:
    """The read-only part of `Chain`, over `records`. A cursor is a record count."""

    records: list[CommittedRecord]
    code_version: None = None

    def read(self, cursor: str = "") -> Iterator[RecordPage]:
        for start in range(int(cursor or 0), len(self.records), _RECORDS_PER_PAGE):
            page = self.records[start : start + _RECORDS_PER_PAGE]
            yield RecordPage(page, str(start + len(page)))

    def close(self) -> None:
        pass


@contextmanager
def open_replayed_federation(source: AuditSource) -> Iterator[Federation]:
    """Replay `source` in a temporary home, so that the real home stays unlocked and its rounds can continue."""
    with TemporaryDirectory(prefix="fedledger-") as directory:
        config = HomeConfig(federation=source.federation, chain="replay")
        chain = cast(Chain, _ReplayChain(source.records))
        with Federation(Ledger(Home(directory), config, chain=chain, evidence=source.evidence)) as federation:
            yield federation


# "update" and "reject" events are as numerous as the updates, and `UpdateColumns` has the same data.
_EVENT_KINDS = set(LOG_ENTRY_KINDS) - {"update", "reject"}


@dataclass
class UpdateColumns:
    """One round's updates, by column. `share` is a percentage.

    `outcome` indexes `ReportContents.outcomes`, and `claims` indexes `ReportContents.claims`.
    """

    client: list[int] = field(default_factory=list)
    outcome: list[int] = field(default_factory=list)
    samples: list[int] = field(default_factory=list)
    score: list[int] = field(default_factory=list)
    reputation: list[int] = field(default_factory=list)
    share: list[float | None] = field(default_factory=list)
    claims: list[int] = field(default_factory=list)


@dataclass
class ClientStatistics:
    """One client's totals over all rounds.

    `excluded_rounds` are those in which the contract or the aggregation rule excluded its update, for `reasons`.
    `unknown_count` is the number of updates whose inclusion cannot be recomputed.
    """

    number: int
    info: ClientInfo
    update_count: int = 0
    counted_count: int = 0
    unknown_count: int = 0
    score_sum: int = 0
    excluded_rounds: list[int] = field(default_factory=list)
    reasons: Counter[str] = field(default_factory=Counter)

    @property
    def mean_score(self) -> int | None:
        """Return the mean score, or None if the client has no updates."""
        return round(self.score_sum / self.update_count) if self.update_count else None


@dataclass
class ReportContents:
    """The page's data. `status` is None if the history is unreadable. `omissions` explain what the page lacks.

    `releasability` is the head's. `unreleasable` are the checkpoints that are superseded, or depend on a round that is
    disputed, repudiated or has a finding. `approximate` are the approximate recoveries in the head's ancestry.
    `pending_rollbacks` are the pending proposals that would roll back, repudiate or replace a model.
    """

    status: FederationStatus | None = None
    clients: dict[str, ClientStatistics] = field(default_factory=dict)
    rounds: list[RoundInfo] = field(default_factory=list)
    updates: list[UpdateColumns] = field(default_factory=list)
    outcomes: dict[tuple[bool | None, str, str], int] = field(default_factory=dict)
    claims: dict[str, int] = field(default_factory=dict)
    events: list[LogEntry] = field(default_factory=list)
    proposals: list[ProposalInfo] = field(default_factory=list)
    proposal_times: dict[str, datetime] = field(default_factory=dict)
    recipes: dict[int, RecoveryRecipe | None] = field(default_factory=dict)
    sybils: list[SybilGroup] | None = None
    omissions: list[str] = field(default_factory=list)
    releasability: Releasability | None = None
    unreleasable: set[int] = field(default_factory=set)
    approximate: list[RoundInfo] = field(default_factory=list)
    pending_rollbacks: list[ProposalInfo] = field(default_factory=list)

    def add_round(self, round_: RoundInfo, reasons: Sequence[Sequence[str]]) -> None:
        """Add `round_` and its updates. `reasons` has one list per update."""
        columns = UpdateColumns()
        for update, update_reasons in zip(round_.updates, reasons, strict=True):
            client = self.clients[update.client]
            outcome = (update.counted, update.status, update.reason)
            columns.client.append(client.number)
            columns.outcome.append(self.outcomes.setdefault(outcome, len(self.outcomes)))
            columns.samples.append(update.samples)
            columns.score.append(update.score)
            columns.reputation.append(update.reputation)
            columns.share.append(None if update.share is None else float(f"{100 * update.share:.3g}"))
            columns.claims.append(self.claims.setdefault(_format_claims(update), len(self.claims)))
            client.update_count += 1
            client.counted_count += update.counted is True
            client.unknown_count += update.counted is None
            client.score_sum += update.score
            if not update.weight or (update.accepted and update.counted is False):
                client.excluded_rounds.append(round_.round)
                client.reasons.update(map(str, update_reasons))
        self.rounds.append(replace(round_, updates=[]))
        self.updates.append(columns)


def _format_claims(update: UpdateInfo) -> str:
    """Return the metrics and the abbreviated digests that the client signed with `update`."""
    claims = [f"{name} {value:.4g}" for name, value in update.metrics.items()]
    claims += [f"data {digest[:12]}" for digest in update.datasets]
    return ", ".join([*claims, f"code {update.code[:12]}"] if update.code else claims)


def read_report_contents(source: AuditSource, verdict: Verdict) -> ReportContents:
    """Replay `source` and collect what the page shows. `verdict` is that of the audit of the same history."""
    with open_replayed_federation(source) as federation:
        try:
            contents = _read_history(federation, source.home)
            _add_releasability(contents, federation, verdict)
        except EvidenceStoreError:  # an outage is not a defect of the history
            raise
        except FedLedgerError as error:
            return ReportContents(omissions=[str(error)])
        try:
            contents.sybils = federation.forensics.sybils()
        except EvidenceStoreError:
            raise
        except FedLedgerError as error:
            contents.omissions.append(
                f"Sybil detection did not run: it needs the updates of unscreened rounds. {error}"
            )
    return contents


def _add_releasability(contents: ReportContents, federation: Federation, verdict: Verdict) -> None:
    if not contents.rounds:
        return
    evidence = federation.ledger.evidence
    failed_rounds = {round_.round for round_ in contents.rounds if round_.standing in ("disputed", "repudiated")}
    failed_rounds.update(finding.round for finding in verdict.findings if finding.round is not None)
    with federation.ledger.open_view() as view:
        head = view.state.progress.head
        contents.releasability = assess_releasability(view.state, evidence, head, verdict)
        contents.unreleasable = find_dependents(view.state, evidence, failed_rounds)
        ancestors = [contents.rounds[number] for number in list_ancestors(view.state, head)]
    contents.unreleasable.update(verdict.rests_on.forged_attestations)
    contents.unreleasable.update(round_.round for round_ in contents.rounds if round_.superseded)
    if not contents.releasability.releasable:
        contents.unreleasable.add(head)
    contents.approximate = [round_ for round_ in ancestors if round_.recovery and not round_.recovery.exact]


def _read_status(federation: Federation, home: Home | None) -> FederationStatus:
    """Return the status with the keys of the real `home`, because the temporary home of `federation` has none."""
    status = federation.status()
    if home is None:
        return status
    members = [replace(member, held_here=bytes.fromhex(member.key) in home.keys) for member in status.members]
    return replace(status, members=members, rehearsal=sum(member.held_here for member in members) > 1)


def _read_history(federation: Federation, home: Home | None) -> ReportContents:
    status = _read_status(federation, home)
    contents = ReportContents(
        status=status,
        clients={client.name: ClientStatistics(number, client) for number, client in enumerate(federation.clients())},
        events=federation.log(kinds=_EVENT_KINDS),
        proposals=federation.proposals.all(),
    )
    with federation.ledger.open_view() as view:
        for _, _, record in view.records.get_by_command(Propose):
            contents.proposal_times[record.id.hex()] = to_datetime(record.header.time)
        for proposal in status.pending:
            actions = decode_proposed_actions(view.state.proposals[bytes.fromhex(proposal.id)].actions)
            if any(isinstance(action, Rollback | RepudiateRound | AdoptCheckpoint) for action in actions):
                contents.pending_rollbacks.append(proposal)
    for number in range(status.rounds + 1 if status.head else 0):
        with federation.ledger.open_view() as view:
            contents.add_round(*read_round_with_reasons(view, federation.ledger.evidence, number))
    for number in (round_.round for round_ in contents.rounds if round_.kind == "recovery"):
        with federation.ledger.open_view() as view, suppress(MissingEvidenceError, DecodeError):  # the audit reports it
            contents.recipes[number] = load_round_recipe(view.state, federation.ledger.evidence, number)
    return contents
