"""Queries about clients: their status, and its explanation."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from fedledger.governance.actor import get_client_number
from fedledger.queries.log import LogEntry, build_log_entries
from fedledger.queries.rounds import UpdateInfo, compute_shares, describe_update, list_update_reasons
from fedledger.queries.training import ConfigInfo, read_config
from fl_core.policy import Policy
from ledger.errors import FedLedgerError
from ledger.index.privacy import read_update_metrics
from ledger.index.reader import UpdateRow
from ledger.ledger import LedgerView
from ledger.records.parts import MAX_SCORE, ClientStatus, OnChainPolicy, UpdateValidity
from ledger.records.privacy import resolve_epsilon
from ledger.records.reasons import Reason, StoredReason
from ledger.rules.reputation import compute_status, update_reputation
from ledger.rules.state import ClientState, RoundPhase
from ledger.storage.evidence import EvidenceStore

DEFAULT_HISTORY_LENGTH = 20
_STATUS_EVENT_KINDS = ("enroll", "status", "ban", "reinstate", "suspend", "resume", "restore", "assess", "key")
_MAX_REASON_GROUPS = 5
# Screening version 1 stores each reason as a sentence with no code, so reasons are grouped by text, ignoring values.
_MEASURED_VALUE = re.compile(r" (over )?\d[\d.]*")


@dataclass(frozen=True)
class ClientInfo:
    """`status` is active, suspicious, quarantined, suspended or banned. `key` is the SHA-256 of the public key.

    While the policy only observes, `would_be` is the status that the recorded scores would have led to.
    """

    name: str
    status: str
    reputation: int
    sponsor: str
    max_samples: int
    key: str
    would_be: str | None = None


@dataclass(frozen=True)
class ClientHistory(ClientInfo):
    """A client with an explanation of its status, and its recent updates and events.

    `epsilon` is the client's cumulative privacy cost by its own signed statements, as of its latest recorded update.

    No rollback or void round refunds any. `epsilon_is_lower_bound` is true unless that update signs this total: a sum
    of increments omits the updates that were never recorded. `metrics` are the signed metrics of that update.
    """

    explanation: Sequence[str] = ()
    epsilon: float | None = None
    events: Sequence[LogEntry] = ()
    updates: Sequence[UpdateInfo] = ()
    epsilon_is_lower_bound: bool = False
    metrics: Mapping[str, float] = field(default_factory=dict)
    configs: Mapping[int, ConfigInfo] = field(default_factory=dict)
    """The configuration of each round in `updates` that records one."""


def read_client(view: LedgerView, number: int) -> ClientInfo:
    """Describe client `number`."""
    state = view.state
    client = state.clients[number]
    return ClientInfo(
        name=client.name,
        status=client.effective_status,
        reputation=client.reputation,
        sponsor=state.members[client.sponsor].name,
        max_samples=_read_sample_caps(state.council.terms).get(client.name, client.max_samples),
        key=client.key.hex(),
        would_be=_compute_would_be_status(view, number, client) if _is_observe_only(state.council.terms) else None,
    )


@lru_cache(maxsize=1)
def _read_sample_caps(terms: OnChainPolicy) -> dict[str, int]:
    try:
        return Policy.from_on_chain(terms).sample_caps
    except FedLedgerError:  # the clients stay readable under an unreadable policy
        return {}


def read_clients(view: LedgerView) -> list[ClientInfo]:
    """Describe all clients, in enrollment order."""
    view.state.clients.prefetch(range(view.state.client_count))
    return [read_client(view, number) for number in range(view.state.client_count)]


def read_client_history(view: LedgerView, number: int, last: int | None, evidence: EvidenceStore) -> ClientHistory:
    """Describe client `number` with its `last` updates and events, or with all of them if `last` is None."""
    state = view.state
    index = view.audit_log
    info = read_client(view, number)
    rows = index.query_updates(client=number, last=last)
    rejections = {event.round: event.detail for event in index.query_events(client=number, kinds=["reject"], last=last)}
    rounds = state.rounds.get_many([row.round for row in rows])
    shares = {row.round: compute_shares(view, evidence, row.round).get(number) for row in rows if row.decision.weight}
    updates = []
    reasons = []
    for row, round_ in zip(rows, rounds, strict=True):
        update_reasons = list_update_reasons(row, round_, rejections.get(row.round), shares.get(row.round))
        updates.append(describe_update(evidence, row, info.name, round_, update_reasons, shares.get(row.round)))
        reasons += update_reasons
    events = build_log_entries(view, index.query_events(client=number, kinds=_STATUS_EVENT_KINDS, last=last))
    cause_kinds = {"banned": ["ban"], "suspended": ["suspend"]}.get(info.status, ["status", "reinstate"])
    latest_causes = build_log_entries(view, index.query_events(client=number, kinds=cause_kinds, last=1))
    explanation = [
        _explain_status(info, latest_causes[0] if latest_causes else None, state.council.terms),
        *_summarize_updates(updates, reasons),
    ]
    if assessments := [event for event in events if event.kind == "assess"]:
        explanation.append(f"Its telemetry was assessed with {assessments[-1].detail}.")
    if info.would_be:
        explanation.append(f"The policy only observes. If it were enforced, {info.name} would be {info.would_be}.")
    latest_rows = rows or index.query_updates(client=number, last=1)
    metrics = read_update_metrics(evidence, latest_rows[-1].entry.update) if latest_rows else {}
    epsilon, is_lower_bound = resolve_epsilon(index.get_cumulative_epsilon(number), metrics)
    return ClientHistory(
        **vars(info),
        explanation=explanation,
        epsilon=epsilon,
        events=events,
        updates=updates,
        epsilon_is_lower_bound=is_lower_bound,
        metrics=metrics,
        configs={
            row.round: config
            for row in rows
            if (config := read_config(evidence, (batch for batch, _ in view.records.get_batches(row.round))))
        },
    )


def read_screening_reasons(view: LedgerView, name: str) -> dict[int, tuple[str, ...]]:
    """Return the reasons that screening stored for each update of the client `name`, by round."""
    return {
        row.round: tuple(map(str, row.reasons))
        for row in view.audit_log.query_updates(client=get_client_number(view.state, name))
    }


@lru_cache(maxsize=1)
def _is_observe_only(policy: OnChainPolicy) -> bool:
    try:
        return not policy.enforce and Policy.from_on_chain(policy).screening
    except FedLedgerError:  # clients must stay readable even if the policy cannot be decoded
        return False


def _compute_would_be_status(view: LedgerView, number: int, client: ClientState) -> str | None:
    """Return the status that enforcement would give the client, or None if no observed score applies.

    Old scores decay, so earlier updates are not read once the best and the worst initial state give the same status.
    """
    if client.is_blocked:
        return None
    last = DEFAULT_HISTORY_LENGTH
    while len(rows := view.audit_log.query_updates(client=number, last=last)) == last:
        best_case = _replay_observed_scores(view, rows, MAX_SCORE, ClientStatus.ACTIVE, has_observations=False)
        if best_case == _replay_observed_scores(view, rows, 0, ClientStatus.QUARANTINED, has_observations=True):
            return best_case
        last *= 4
    return _replay_observed_scores(view, rows, client.reputation, client.status, has_observations=False)


def _replay_observed_scores(
    view: LedgerView, rows: Sequence[UpdateRow], reputation: int, status: ClientStatus, has_observations: bool
) -> str | None:
    scored = [row for row in rows if row.signals or row.entry.intake == UpdateValidity.MALFORMED]
    for row, round_ in zip(scored, view.state.rounds.get_many([row.round for row in scored]), strict=True):
        if round_.terms.enforce:
            reputation = row.decision.reputation
            status = ClientStatus(row.decision.status)
            has_observations = False
        elif round_.phase == RoundPhase.COMMITTED:
            reputation = update_reputation(reputation, row.entry.score, round_.terms)
            has_observations = has_observations or bool(row.signals)
            status = compute_status(reputation, status == ClientStatus.QUARANTINED, round_.terms)
    return status.name.lower() if has_observations else None


def _explain_status(info: ClientInfo, cause: LogEntry | None, policy: OnChainPolicy) -> str:
    name = info.name
    reputation_text = f"its reputation is {info.reputation} of {MAX_SCORE}"
    since = f" since round {cause.round}" if cause and cause.round is not None else ""
    reason = f' on {cause.time:%Y-%m-%d}, for this reason: "{cause.detail}"' if cause else ""
    match info.status:
        case "banned":
            return f"{name} is banned. The members voted for that{reason}. Only a vote can reinstate it."
        case "suspended":
            return f"{name} is suspended. Its sponsor, {info.sponsor}, did that{reason}, and can resume it."
        case "quarantined":
            return (
                f"{name} is quarantined{since}: low scores took its reputation below {policy.quarantine_below}, and "
                f"{reputation_text}. Its updates are still scored but do not count. "
                f"It is released at {policy.release_from}. This is a statistical finding, not a ban."
            )
        case "suspicious":
            return (
                f"{name} is suspicious{since}: {reputation_text}, which is below {policy.suspicious_below}. "
                f"Updates that score {policy.accept_from} or more still count. "
                f"Below {policy.quarantine_below} it is quarantined."
            )
    return f"{name} is active: {reputation_text}."


def _summarize_updates(updates: Sequence[UpdateInfo], reasons: Sequence[StoredReason]) -> list[str]:
    if not updates:
        return ["It has sent no update. Absence costs no reputation."]
    groups = defaultdict[str, list[str]](list)
    for reason in filter(None, reasons):
        groups[reason.code if isinstance(reason, Reason) else _MEASURED_VALUE.sub("", reason)].append(str(reason))
    counted_count = sum(update.counted is True for update in updates)
    return [f"Of its last {len(updates)} updates, {counted_count} counted."] + [
        f"In {len(group)} of them{', most recently' if len(set(group)) > 1 else ''}: {group[-1]}."
        for group in sorted(groups.values(), key=len, reverse=True)[:_MAX_REASON_GROUPS]
    ]
