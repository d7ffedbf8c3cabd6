"""Checks that a subclass's `aggregate_train` leaves the result of the policy's rule unchanged."""

from collections.abc import Sequence

from flwr.serverapp.strategy import Strategy

from fedledger.flower.aggregator import StrategyAggregator
from fl_core.aggregation import format_rule_name
from fl_core.aggregation.custom import WhitelistedUpdate, is_close, validate_result
from fl_core.aggregation.errors import AggregationError
from fl_core.aggregation.statistics import find_statistic_names
from fl_core.coordinator.round import RoundResult
from fl_core.model.finite_view import FiniteView, to_real
from fl_core.model.tensors import Weights, is_float
from fl_core.policy import Policy
from ledger.errors import FedLedgerError

# Flower accumulates in each tensor's own dtype, and an adaptive optimizer amplifies that rounding.
_TOLERANCE = 1e-4
_HALF_PRECISION_TOLERANCE = 1e-2


def check_override(
    strategy: Strategy,
    aggregator: StrategyAggregator,
    policy: Policy,
    result: RoundResult,
    base: Weights,
    whitelist: Sequence[WhitelistedUpdate],
) -> None:
    """Run the strategy on `whitelist`. Raise FedLedgerError unless it gives `result.model`, within rounding."""
    is_plain_mean = (policy.rule, policy.optimiser) == ("mean", "none")
    # AuditedFedAvg has no implementation of the other rules, so its `aggregate_train` returns this.
    vars(strategy)["_fedledger_rule_result"] = None if is_plain_mean else result
    # The rule differs from Flower's for non-finite base values, and for statistics under a server optimizer.
    exempt_names = set(FiniteView(base).masks)
    if policy.optimiser != "none":
        exempt_names |= find_statistic_names(base, result.model)
    try:
        returned = dict(aggregator.aggregate(base, whitelist).model)
        model = validate_result(policy, base, returned | {name: result.model[name] for name in exempt_names})
        for name, committed in result.model.items():
            tolerance = _TOLERANCE if committed.itemsize > 2 else _HALF_PRECISION_TOLERANCE
            if is_float(committed) and not is_close(to_real(model[name]), to_real(committed), tolerance):
                raise AggregationError(f"{aggregator.name}.aggregate_train returns another {name!r}")
    except AggregationError as error:
        raise FedLedgerError(
            f"Round {result.number} is committed with the policy's rule {format_rule_name(policy)}, but {error}. "
            'To commit the strategy\'s own result, propose rule = "custom" with `fedledger policy set`.'
        ) from error
    finally:
        del vars(strategy)["_fedledger_rule_result"]
