"""Computes a round's batch entries and screening report from its authentic updates. An audit repeats this."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from fl_core.aggregation import Contribution
from fl_core.aggregation.sample_caps import get_sample_cap
from fl_core.coordinator.screening_view import screen_candidates
from fl_core.model.tensors import Weights
from fl_core.policy import Policy
from fl_core.screening import (
    Baseline,
    Candidate,
    Signal,
    SignalInfo,
    UpdateScore,
    UpdateSummary,
    Validation,
    get_screening_version,
)
from ledger.crypto.signatures import get_claimed_values
from ledger.records.messages import UpdateHeader
from ledger.records.metrics import is_reserved_name
from ledger.records.parts import MAX_SCORE, UNCLIPPED_SCALE, BatchEntry, ClientStatus, UpdateValidity
from ledger.records.screening_report import ScreeningEntry, SignalDescriptor
from ledger.rules.state import ClientState

UNSCREENED_SCORE = UpdateScore(MAX_SCORE, MAX_SCORE, UNCLIPPED_SCALE, ())


@dataclass(frozen=True)
class ReceivedUpdate:
    """An authentic update. `error` is the error message if it is malformed, and `summary` is set if it is screened."""

    client: int
    digest: bytes
    update: UpdateHeader
    load: Callable[[], Weights]
    summary: UpdateSummary | None = None
    error: str = ""


@dataclass(frozen=True)
class ScoredRound:
    """One batch entry and one screening entry (`notes`) per update, and the signals that were computed."""

    entries: list[BatchEntry]
    notes: list[ScreeningEntry]
    signals: tuple[SignalDescriptor, ...]
    logits: bytes | None = None
    """The validation outputs, if the screening version stores them."""


def score_round(
    received: Sequence[ReceivedUpdate],
    clients: Mapping[int, ClientState],
    blocked: Mapping[int, str],
    previous: Mapping[int, Mapping[str, int]],
    baseline: Baseline,
    policy: Policy,
    validation: Validation | None = None,
    signals: Sequence[Signal] = (),
) -> ScoredRound:
    """Screen and score the `received` updates, which are in enrollment order.

    The mappings are keyed by client index: `clients` holds the states when the round opened, `blocked` the status of
    each blocked client, and `previous` the signal values from each client's previous round.
    """
    usable = [item for item in received if item.client not in blocked and item.summary is not None]
    candidates = build_candidates(usable, clients, previous, policy)
    codecs = [item.update.codec for item in usable]
    screening = screen_candidates(policy, baseline, candidates, codecs, validation, signals)
    values = {candidate.client: row for candidate, row in zip(candidates, screening.values, strict=True)}
    entry_pairs = [
        build_entry(item, blocked.get(item.client), values.get(item.client, {}), policy) for item in received
    ]
    descriptors = tuple(map(describe_signal, screening.signals))
    return ScoredRound(
        [entry for entry, _ in entry_pairs],
        [screening_entry for _, screening_entry in entry_pairs],
        descriptors,
        screening.logits,
    )


def describe_signal(signal: SignalInfo) -> SignalDescriptor:
    """Return the descriptor of `signal` for a batch's screening report."""
    return SignalDescriptor(signal.name, signal.version, signal.recomputable, signal.tolerance)


def build_candidates(
    received: Sequence[ReceivedUpdate],
    clients: Mapping[int, ClientState],
    previous: Mapping[int, Mapping[str, int]],
    policy: Policy,
) -> list[Candidate]:
    """Return a screening candidate for each update that has a summary."""
    return [
        Candidate(
            item.client,
            min(item.update.samples, get_sample_cap(policy, clients[item.client])),
            {metric.name: metric.millionths for metric in item.update.metrics if not is_reserved_name(metric.name)},
            item.summary,
            item.load,
            previous.get(item.client, {}),
            clients[item.client].status == ClientStatus.QUARANTINED,
        )
        for item in received
        if item.summary is not None
    ]


def build_entry(
    item: ReceivedUpdate, blocked_status: str | None, values: dict[str, int], policy: Policy
) -> tuple[BatchEntry, ScreeningEntry]:
    """Build an update's batch entry and screening entry, deterministically from its stored signal `values`.

    `blocked_status` is the client's status if it is blocked, otherwise None.
    """
    if blocked_status or item.error:
        validity = UpdateValidity.BARRED if blocked_status else UpdateValidity.MALFORMED
        update_score = UpdateScore(0, 0, 0, (blocked_status or item.error,))
    else:
        validity = UpdateValidity.USABLE
        compute_score = get_screening_version(policy.screening_version).compute_score
        update_score = compute_score(values, policy.thresholds) if policy.screening else UNSCREENED_SCORE
    samples, threat = get_claimed_values(item.update)
    entry = BatchEntry(
        item.client, item.digest, samples, update_score.scale, update_score.score, update_score.share, threat, validity
    )
    epsilon = next((max(metric.millionths, 0) for metric in item.update.metrics if metric.name == "epsilon"), None)
    return entry, ScreeningEntry(values, update_score.reasons, epsilon)


def build_contribution(load: Callable[[], Weights], entry: BatchEntry, weight: int, policy: Policy) -> Contribution:
    """Return an update's input to aggregation. An observe-only `policy` does not apply the recorded clipping."""
    return Contribution(load, weight, entry.scale if policy.is_enforced else UNCLIPPED_SCALE)
