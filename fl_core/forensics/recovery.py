"""Model recovery: rebuild a model from stored updates without some clients, and without retraining.

A retained update was trained from the poisoned model of its round, not from the rebuilt one. Adding it unchanged
overshoots, because honest clients spend part of each step reversing the poisoning. So each round keeps only the
component of the difference between the two models that is orthogonal to the retained updates. Within their span,
training determines the result. Outside it, where a backdoor lies, training would have left the difference unchanged.

Version 1 is frozen. Like aggregation, it is bit-identical on every machine.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import msgspec
import numpy as np

from fl_core.aggregation import Contribution, aggregate_updates, apply_server_optimizer, run_aggregation_step
from fl_core.aggregation.contribution import MAX_QUANTIZATION_STEPS, FloatArray, compute_exact_gram_matrix
from fl_core.aggregation.mean import compute_weighted_mean
from fl_core.aggregation.optimizers import is_parameter
from fl_core.forensics.stored_round import DecisionLookup, StoredRound
from fl_core.model import checkpoints, tensors
from fl_core.model.lineage import RecoveryRecipe, SourceRound, list_ancestors, load_round_recipe
from fl_core.model.model_storage import read_model_bytes
from fl_core.model.tensors import Weights
from fl_core.policy import Policy
from ledger.errors import FedLedgerError
from ledger.records.encoding import sha256
from ledger.records.parts import Checkpoint
from ledger.rules.state import LedgerState
from ledger.storage.evidence import EvidenceStore

RECOVERY_RULE = "recovery/1"
# Clients are pooled if there are more than this, or if their directions would exceed `_MAX_BUFFERED_VALUES`.
_MAX_DIRECTIONS = 64
_MAX_BUFFERED_VALUES = 1 << 27
_CHUNK_SIZE = 1 << 13
_RIDGE = 1e-3


class RebuiltCheckpoint(NamedTuple):
    """Hold a recovered checkpoint, the blobs to store for it, and whether the removal is exact."""

    checkpoint: Checkpoint
    blobs: list[bytes]
    exact: bool


def rebuild_checkpoint(
    state: LedgerState,
    evidence: EvidenceStore,
    get_decisions: DecisionLookup,
    parent: int,
    sources: Sequence[SourceRound],
) -> RebuiltCheckpoint:
    """Replay `sources` from the checkpoint `parent` (recovery version 1). Raise `FedLedgerError` if one is pruned."""
    if pruned := [source.round for source in sources if state.rounds[source.round].pruned]:
        raise FedLedgerError(f"The updates of round {pruned[0]} are pruned. Roll back to round {parent} instead.")
    origin = checkpoints.get_checkpoint(state, parent)
    origin_weights = tensors.decode(read_model_bytes(evidence, origin))
    model = origin_weights
    exact = not _has_approximate_removal(
        state, evidence, parent, {client for source in sources for client in source.without}
    )
    optimizer_state = checkpoints.load_attachment(evidence, origin, checkpoints.OPTIMIZER_ATTACHMENT)
    for source in sources:
        round_ = StoredRound(state, evidence, get_decisions, source)
        base = round_.read_base()
        if not (retained := list(round_.build_whitelist(base).values())):
            continue
        has_diverged = tensors.compute_model_digest(model) != round_.base_digest
        exact = exact and not has_diverged
        step = partial(_replay_round, round_.policy, optimizer_state, has_diverged)
        model, optimizer_state = run_aggregation_step(round_.policy, base.weights, retained, step, model)
    data = tensors.encode(checkpoints.validate_model(model, origin_weights))
    attachments = {
        checkpoints.RECOVERY_ATTACHMENT: msgspec.json.encode(
            RecoveryRecipe(1, tuple(sources), exact), order="deterministic"
        )
    }
    if optimizer_state:
        attachments[checkpoints.OPTIMIZER_ATTACHMENT] = optimizer_state
    digests = {name: sha256(blob) for name, blob in attachments.items()}
    return RebuiltCheckpoint(
        checkpoints.build_child_checkpoint(parent, origin, RECOVERY_RULE, sha256(data), digests),
        [data, *attachments.values()],
        exact,
    )


def _replay_round(
    policy: Policy,
    optimizer_state: bytes | None,
    has_diverged: bool,
    base: Weights,
    retained: Sequence[Contribution],
    model: Weights,
) -> tuple[Weights, bytes | None]:
    combined = aggregate_updates(policy, base, retained)
    if has_diverged:
        _add_orthogonal_difference(model, base, retained, combined)
    return apply_server_optimizer(policy, model, combined, optimizer_state)


def _has_approximate_removal(state: LedgerState, evidence: EvidenceStore, number: int, clients: set[int]) -> bool:
    """Return whether an earlier recovery removed any of `clients` from checkpoint `number` only approximately."""
    recipes = (
        load_round_recipe(state, evidence, ancestor)
        for ancestor in list_ancestors(state, number)
        if state.rounds[ancestor].kind == "recovery"
    )
    return any(
        clients & source.without for recipe in recipes if recipe and not recipe.exact for source in recipe.sources
    )


@np.errstate(all="ignore")
def _add_orthogonal_difference(
    model: Weights, base: Weights, retained: Sequence[Contribution], combined: Weights
) -> None:
    """Add to `combined`, in place, the component of `model` - `base` that is orthogonal to the `retained` updates."""
    names = [name for name in sorted(base) if is_parameter(name, base[name])]
    if not (size := sum(base[name].size for name in names)):
        return

    def flatten(weights: Weights) -> FloatArray:
        return np.concatenate([weights[name].reshape(-1) for name in names], dtype=np.float64)

    pool_count = max(1, min(_MAX_DIRECTIONS, len(retained), _MAX_BUFFERED_VALUES // size))
    origin = flatten(base)
    rows = np.empty((pool_count + 1, size))
    for pool in range(pool_count):
        rows[pool] = flatten(compute_weighted_mean(base, retained[pool::pool_count])) - origin
    difference = rows[pool_count]
    difference[:] = flatten(model) - origin
    for direction, coefficient in zip(rows, solve_least_squares(rows), strict=False):
        difference -= direction * coefficient
    start = 0
    for name in names:
        combined[name] += difference[start : start + base[name].size].reshape(base[name].shape)
        start += base[name].size


def solve_least_squares(rows: FloatArray) -> FloatArray:
    """Return the least-squares coefficients that express the last row in terms of the others."""
    steps = np.maximum(np.array([np.abs(row).max() for row in rows]) / MAX_QUANTIZATION_STEPS, 1e-300)
    products = np.zeros((len(rows), len(rows)), np.int64)
    for start in range(0, rows.shape[1], _CHUNK_SIZE):
        products += compute_exact_gram_matrix(rows[:, start : start + _CHUNK_SIZE], steps[:, None])
    system = products[:-1].astype(np.float64)
    # Explicit Gauss-Jordan elimination, because LAPACK's rounding differs between machines.
    diagonal = np.arange(len(system))
    system[diagonal, diagonal] += _RIDGE * system[diagonal, diagonal] + 1
    for pivot in diagonal:
        row = system[pivot] / system[pivot, pivot]
        system -= system[:, pivot, None] * row
        system[pivot] = row
    return np.asarray(system[:, -1] * steps[-1] / steps[:-1])
