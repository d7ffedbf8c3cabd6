"""Aggregation of a whitelist into the next model, bit-identical on every machine.

Every value results from single IEEE 754 operations in float64, in enrollment order. Threads partition the elements,
never the clients, and no inexact BLAS call is used.
"""

from collections.abc import Sequence

import numpy as np

from fl_core.aggregation.changed_tensors import AggregationStep, update_changed_tensors
from fl_core.aggregation.contribution import Contribution, to_dtype
from fl_core.aggregation.errors import AggregationError
from fl_core.aggregation.krum import compute_mean_around_median, select_lowest_scores
from fl_core.aggregation.mean import compute_weighted_mean
from fl_core.aggregation.optimizers import apply_optimizer_step
from fl_core.aggregation.robust_rules import compute_trimmed_mean, select_by_krum
from fl_core.aggregation.statistics import find_statistic_names
from fl_core.model.finite_view import FiniteView
from fl_core.model.tensors import Weights
from fl_core.policy import Policy

__all__ = [
    "SELECTING_RULES",
    "Contribution",
    "aggregate_updates",
    "apply_server_optimizer",
    "check_update_count",
    "compute_next_model",
    "format_rule_name",
    "run_aggregation_step",
    "select_updates",
]

# The rules that drop whole updates.
SELECTING_RULES = ("multi-krum", "krum", "bulyan")


def check_update_count(policy: Policy, update_count: int) -> None:
    """Raise `AggregationError` if a round needs more than `update_count` whitelisted updates under `policy`."""
    if policy.rule == "bulyan" and update_count < (min_count := 4 * policy.malicious_count + 3):
        raise AggregationError(f"Bulyan needs {min_count} whitelisted updates, and there are {update_count}")


def format_rule_name(policy: Policy) -> str:
    """Return the value of `Checkpoint.rule` for `policy`, such as "mean+adam/2"."""
    return f"{policy.rule}{'' if policy.optimiser == 'none' else '+' + policy.optimiser}/{policy.rule_version}"


def compute_next_model(
    policy: Policy, base: Weights, whitelist: Sequence[Contribution], optimizer_state: bytes | None = None
) -> tuple[Weights, bytes | None]:
    """Return the new weights and server optimizer state. `whitelist` must be nonempty and in enrollment order."""

    def step(base: Weights, whitelist: Sequence[Contribution], start: Weights) -> tuple[Weights, bytes | None]:
        return apply_server_optimizer(policy, start, aggregate_updates(policy, base, whitelist), optimizer_state)

    return run_aggregation_step(policy, base, whitelist, step, base)


def run_aggregation_step[State](
    policy: Policy, base: Weights, whitelist: Sequence[Contribution], step: AggregationStep[State], start: Weights
) -> tuple[Weights, State]:
    """Run `step` on the tensors that the policy's aggregation version combines: from version 3, the changed ones."""
    # Versions 1 and 2 are defined for real, finite models only.
    if policy.rule_version < 3 and FiniteView(base).is_identity:
        return step(base, whitelist, start)
    return update_changed_tensors(base, whitelist, step, start)


@np.errstate(all="ignore")
def apply_server_optimizer(
    policy: Policy, base: Weights, aggregate: Weights, state: bytes | None
) -> tuple[Weights, bytes | None]:
    """Apply the server optimizer to the result of `aggregate_updates`, and round to the dtypes of `base`.

    Returns the weights and the new optimizer state. `aggregate` is consumed.
    """
    skips_statistics = policy.rule_version >= 3 and policy.optimiser != "none"
    statistics = find_statistic_names(base, aggregate) if skips_statistics else set()
    trained = {name: tensor for name, tensor in base.items() if name not in statistics}
    aggregate, state = apply_optimizer_step(policy, trained, aggregate, state)
    return {name: to_dtype(aggregate.pop(name), tensor) for name, tensor in base.items()}, state


@np.errstate(all="ignore")
def aggregate_updates(policy: Policy, base: Weights, whitelist: Sequence[Contribution]) -> Weights:
    """Combine `whitelist` with the policy's aggregation rule, in float64."""
    match policy.rule:
        case "mean":
            return compute_weighted_mean(base, whitelist)
        case "median":
            return compute_trimmed_mean(base, whitelist, (len(whitelist) - 1) // 2)
        case "trimmed-mean":
            return compute_trimmed_mean(base, whitelist, _count_outliers(policy, len(whitelist)))
        case "multi-krum" | "krum":
            return compute_weighted_mean(base, select_updates(policy, base, whitelist))
        case "bulyan":
            kept_count = len(whitelist) - 4 * _count_bulyan_outliers(policy, len(whitelist))
            return compute_mean_around_median(base, select_updates(policy, base, whitelist), kept_count)
        case "custom":
            raise AggregationError("A round with the rule 'custom' cannot be replayed. Roll back to before it instead.")


@np.errstate(all="ignore")
def select_updates(policy: Policy, base: Weights, whitelist: Sequence[Contribution]) -> list[Contribution]:
    """Return the updates that the policy's rule uses. Only the `SELECTING_RULES` drop any."""
    match policy.rule:
        case "multi-krum":
            return select_by_krum(base, whitelist, _count_outliers(policy, len(whitelist)))
        case "krum":
            return select_lowest_scores(base, whitelist, policy.malicious_count, policy.select_count)
        case "bulyan":
            outlier_count = _count_bulyan_outliers(policy, len(whitelist))
            return select_lowest_scores(base, whitelist, outlier_count, len(whitelist) - 2 * outlier_count)
    return list(whitelist)


def _count_bulyan_outliers(policy: Policy, update_count: int) -> int:
    """Return `malicious_count`, reduced for a recovery that keeps fewer updates than `check_update_count` requires."""
    return min(policy.malicious_count, max(0, update_count - 3) // 4)


def _count_outliers(policy: Policy, update_count: int) -> int:
    """Return the number of updates that Multi-Krum drops, and that the trimmed mean drops at each end."""
    count = int(update_count * policy.trim)
    if policy.rule_version >= 2 and policy.trim > 0 and update_count >= 3:
        return max(count, 1)
    return count
