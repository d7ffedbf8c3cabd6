"""Queries about one round: its checkpoint, status and recovery, and the outcome and share of each update."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from fedledger.formatting import format_count
from fedledger.queries.training import ConfigInfo, read_claims, read_config
from fl_core.aggregation.sample_caps import get_sample_cap, is_sample_cap_binding
from fl_core.forensics.stored_round import StoredRound
from fl_core.model.checkpoints import QUALITY_ATTACHMENT, load_attachment, validate_round_number
from fl_core.model.lineage import RecoveryRecipe, SourceRound, get_round_status, load_round_recipe
from ledger.errors import DecodeError, EvidenceStoreError, FedLedgerError, MissingEvidenceError
from ledger.index.reader import UpdateRow
from ledger.ledger import LedgerView
from ledger.records.json_limits import decode_json
from ledger.records.metrics import MILLION
from ledger.records.parts import Checkpoint, ClientStatus, OnChainPolicy, UpdateValidity
from ledger.records.reasons import Reason, StoredReason, join_reasons
from ledger.rules.state import LedgerState, RoundPhase, RoundState
from ledger.storage.evidence import EvidenceStore


@dataclass(frozen=True)
class RecoveryInfo:
    """A recovery. `removed` are the clients whose updates are excluded from at least one of `replayed_rounds`.

    The recovery is approximate unless it is `exact`: the updates that it keeps were trained from models that the
    removed clients had influenced.
    """

    exact: bool
    removed: list[str]
    replayed_rounds: list[int]

    @property
    def exactness(self) -> str:
        """Return "exact" or "approximate"."""
        return "exact" if self.exact else "approximate"


def describe_recovery(state: LedgerState, recipe: RecoveryRecipe) -> RecoveryInfo:
    """Resolve the client numbers in `recipe`, which is untrusted and may name clients that do not exist."""
    numbers = sorted({number for source in recipe.sources for number in source.without})
    known = [number for number in numbers if 0 <= number < state.client_count]
    removed = [client.name for client in state.clients.get_many(known)]
    if unknown_count := len(numbers) - len(known):
        removed.append(format_count(unknown_count, "nonexistent client"))
    return RecoveryInfo(recipe.exact, removed, [source.round for source in recipe.sources])


# Under these rules an update has no single share of the aggregate.
_UNWEIGHTED_RULES = ("median", "trimmed-mean", "bulyan", "custom")


class AggregateShare(NamedTuple):
    """An update's share of the aggregate.

    `counted` is None if it cannot be recomputed. `fraction` is None if it is unknown or the rule has no weights.
    """

    counted: bool | None
    fraction: float | None
    note: str = ""


EXCLUDED_SHARE = AggregateShare(False, 0.0)


def compute_shares(view: LedgerView, evidence: EvidenceStore, number: int) -> dict[int, AggregateShare]:
    """Return the share of each whitelisted client in round `number`, by client. Multi-Krum reads the tensors."""
    round_ = view.state.rounds[number]
    if round_.checkpoint is None or not round_.batches:
        return {}
    decisions = [(row.entry, row.decision) for row in view.audit_log.query_updates(round=number)]
    stored_round = StoredRound(view.state, evidence, lambda _: decisions, SourceRound(number))
    try:
        aggregated = stored_round.find_aggregated_clients()
    except EvidenceStoreError:
        raise
    except FedLedgerError as error:
        cause = (
            "update tensors are absent" if isinstance(error, MissingEvidenceError) else "the round cannot be decoded"
        )
        unknown = AggregateShare(None, None, f"share unknown: {cause}")
        return {entry.client: unknown for entry, decision in decisions if decision.weight}
    weights = stored_round.compute_weights()
    cap_notes = _describe_binding_caps(stored_round)
    total_weight = sum(weights[client] for client in aggregated)
    rule = stored_round.policy.rule
    dropped = AggregateShare(False, 0.0, f"dropped by {rule.title()}")
    return {
        client: AggregateShare(
            True, None if rule in _UNWEIGHTED_RULES else weight / total_weight, cap_notes.get(client, "")
        )
        if client in aggregated
        else dropped
        for client, weight in weights.items()
    }


def _describe_binding_caps(round_: StoredRound) -> dict[int, str]:
    policy = round_.policy
    return {
        entry.client: f"sample cap: {get_sample_cap(policy, client):,} of {entry.samples:,} samples count"
        for client, (entry, _) in zip(round_.clients, round_.decided_entries, strict=True)
        if policy.rule not in _UNWEIGHTED_RULES and is_sample_cap_binding(policy, client, entry)
    }


@dataclass(frozen=True)
class UpdateInfo:
    """An update. `weight` is the contract's integer. `reputation` and `status` are the client's after the round.

    An `accepted` update is on the whitelist of a committed round, and is `counted` unless the rule dropped it. `share`
    is its fraction of the aggregate, and None under a rule that ignores weights. Both are None if they are unknown.
    The client signed `metrics`, and the hex digests `datasets` and `code`.
    """

    round: int
    client: str
    accepted: bool
    reason: str
    samples: int
    score: int
    weight: int
    reputation: int
    status: str
    signals: dict[str, int]
    hash: str
    counted: bool | None
    share: float | None
    metrics: dict[str, float]
    datasets: list[str]
    code: str | None
    reason_codes: list[Reason]
    """Screening's part of `reason`, as codes with arguments. Screening version 1 stores none."""


@dataclass(frozen=True)
class RoundInfo:
    """A round. `standing` is open, void, pending, final, disputed or repudiated. The coordinator asserts `quality`."""

    round: int
    kind: str
    standing: str
    superseded: bool
    pruned: bool
    parent: int
    model: str | None
    rule: str | None
    void_reason: str | None
    quality: dict[str, float]
    attested_by: list[str]
    disputed_by: list[str]
    updates: list[UpdateInfo]
    recovery: RecoveryInfo | None
    config: ConfigInfo | None


def read_round(view: LedgerView, evidence: EvidenceStore, number: int) -> RoundInfo:
    """Describe round `number` and each of its updates."""
    return read_round_with_reasons(view, evidence, number)[0]


def read_round_with_reasons(
    view: LedgerView, evidence: EvidenceStore, number: int
) -> tuple[RoundInfo, list[list[str]]]:
    """Return the result of `read_round`, and for each of its updates the list of reasons that `reason` joins."""
    state = view.state
    number = validate_round_number(state, number)
    round_ = state.rounds[number]
    rows = view.audit_log.query_updates(round=number)
    events = view.audit_log.query_events(round=number, kinds=("reject", "void"))
    details = {event.client: event.detail for event in events}
    clients = state.clients.get_many([row.entry.client for row in rows])
    checkpoint = round_.checkpoint
    shares = compute_shares(view, evidence, number)
    reasons = [
        list_update_reasons(row, round_, details.get(row.entry.client), shares.get(row.entry.client)) for row in rows
    ]
    info = RoundInfo(
        round=number,
        kind=round_.kind,
        standing=get_round_status(round_),
        superseded=number in view.audit_log.get_superseded_rounds(),
        pruned=round_.pruned,
        parent=round_.parent,
        model=checkpoint.model.hex() if checkpoint else None,
        rule=checkpoint.rule if checkpoint else None,
        void_reason=details.get(None),
        quality=read_quality(evidence, checkpoint) if checkpoint else {},
        attested_by=[member.name for member in state.members.get_many(round_.approvals)],
        disputed_by=[member.name for member in state.members.get_many(round_.disputes)],
        updates=[
            describe_update(evidence, row, client.name, round_, update_reasons, shares.get(row.entry.client))
            for row, client, update_reasons in zip(rows, clients, reasons, strict=True)
        ],
        recovery=_read_recovery(state, evidence, number),
        config=read_config(evidence, (batch for batch, _ in view.records.get_batches(number))),
    )
    return info, [list(map(str, update_reasons)) for update_reasons in reasons]


def _read_recovery(state: LedgerState, evidence: EvidenceStore, number: int) -> RecoveryInfo | None:
    try:
        recipe = load_round_recipe(state, evidence, number) if state.rounds[number].kind == "recovery" else None
    except MissingEvidenceError, DecodeError:  # the audit reports this; the round stays readable
        return None
    return describe_recovery(state, recipe) if recipe else None


def describe_update(
    evidence: EvidenceStore,
    row: UpdateRow,
    name: str,
    round_: RoundState,
    reasons: Sequence[StoredReason],
    share: AggregateShare | None,
) -> UpdateInfo:
    """Describe `row`, given its `list_update_reasons` and its entry in `compute_shares`, if it has one."""
    entry = row.entry
    decision = row.decision
    accepted = _is_accepted(row, round_)
    share = share or (AggregateShare(None, None) if accepted else EXCLUDED_SHARE)
    is_void = round_.phase == RoundPhase.VOID
    return UpdateInfo(
        round=row.round,
        client=name,
        accepted=accepted,
        reason=join_reasons(reasons),
        reason_codes=[reason for reason in row.reasons if isinstance(reason, Reason)],
        samples=entry.samples,
        score=entry.score,
        weight=decision.weight,
        reputation=row.previous_reputation if is_void else decision.reputation,
        status=ClientStatus(row.previous_status if is_void else decision.status).name.lower(),
        signals=row.signals,
        hash=entry.update.hex(),
        counted=share.counted,
        share=share.fraction,
        **vars(read_claims(evidence, entry.update)),
    )


def list_update_reasons(
    row: UpdateRow, round_: RoundState, rejection: str | None, share: AggregateShare | None
) -> list[StoredReason]:
    """Return the reasons for an update's outcome. `rejection` is the detail of its "reject" event, if it has one."""
    if rejection:
        reasons = _list_rejection_reasons(row, rejection)
    elif _is_accepted(row, round_):
        reasons = _list_screening_reasons(row, round_.terms)
    else:
        reasons = [f"the round is {round_.phase}"]
    return [share.note, *reasons] if share and share.note else reasons


def _is_accepted(row: UpdateRow, round_: RoundState) -> bool:
    return row.decision.weight > 0 and round_.checkpoint is not None


def _list_rejection_reasons(row: UpdateRow, rejection: str) -> list[StoredReason]:
    is_quarantined = row.entry.intake == UpdateValidity.USABLE and row.decision.status == ClientStatus.QUARANTINED
    reasons = ["quarantined", *row.reasons] if is_quarantined else list(row.reasons)
    # If the client was blocked or no reason is stored, `rejection` is a single reason that `row` does not contain.
    return reasons if join_reasons(reasons) == rejection else [rejection]


def _list_screening_reasons(row: UpdateRow, policy: OnChainPolicy) -> list[StoredReason]:
    if policy.enforce:
        return list(row.reasons)
    rejected = ["it would be rejected if screening were enforced"] if row.entry.score < policy.accept_from else []
    return [*rejected, *(f"{reason} (observed only, not applied)" for reason in row.reasons)]


def read_quality(evidence: EvidenceStore, checkpoint: Checkpoint) -> dict[str, float]:
    """Return the validation metrics attached to `checkpoint`, or an empty dict if they are absent or unreadable."""
    try:
        stored = decode_json(load_attachment(evidence, checkpoint, QUALITY_ATTACHMENT) or b"{}", dict[str, float])
    except MissingEvidenceError, msgspec.DecodeError:  # the audit reports this; the round stays readable
        return {}
    return {name: value / MILLION for name, value in stored.items()}
