"""Maps Flower's strategies to policy settings, and checks that a strategy and a policy agree."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from flwr.serverapp import strategy as strategies
from flwr.serverapp.strategy import Strategy
from flwr.serverapp.strategy.multikrum import select_multikrum

from fedledger.flower.sampling import iter_nested_strategies
from fl_core.aggregation.optimizers import get_learning_rate
from fl_core.policy import Policy
from ledger.errors import FedLedgerError

type Settings = dict[str, Any]

_MEAN: Settings = {"rule": "mean", "optimiser": "none"}
_CUSTOM: Settings = {"rule": "custom", "optimiser": "none"}
_VARIABLE_SHAPES: Settings = {"variable_shapes": True, "screening": False}
# The methods through which a subclass of a built-in strategy can change the aggregate.
_AGGREGATION_METHODS = ("aggregate_train", "_check_and_log_replies", "_compute_deltat_and_mt")


def _get_adaptive_settings(optimizer: str, strategy: Any) -> Settings:
    settings = _MEAN | {"optimiser": optimizer, "server_learning_rate": strategy.eta, "tau": strategy.tau}
    return settings if optimizer == "adagrad" else settings | {"momentum": strategy.beta_1, "beta_2": strategy.beta_2}


def _get_momentum_settings(strategy: Any) -> Settings:
    settings = {"server_learning_rate": strategy.server_learning_rate, "momentum": strategy.server_momentum}
    return _MEAN | {"optimiser": "momentum"} | settings if strategy.server_opt else _MEAN


def _get_krum_settings(strategy: Any) -> Settings:
    counts = {"malicious_count": strategy.num_malicious_nodes, "select_count": strategy.num_nodes_to_select}
    return _MEAN | {"rule": "krum"} | counts


def _get_bulyan_settings(strategy: Any) -> Settings | None:
    settings = _MEAN | {"rule": "bulyan", "malicious_count": strategy.num_malicious_nodes}
    return settings if strategy.selection_rule is select_multikrum else None


# By the class that defines `aggregate_train`: FedProx inherits FedAvg's, and Krum MultiKrum's.
_SETTINGS_BY_CLASS: dict[type, Callable[[Any], Settings | None]] = {
    strategies.FedAvg: lambda _: _MEAN,
    strategies.FedAvgM: _get_momentum_settings,
    strategies.FedAdam: lambda strategy: _get_adaptive_settings("adam", strategy),
    strategies.FedYogi: lambda strategy: _get_adaptive_settings("yogi", strategy),
    strategies.FedAdagrad: lambda strategy: _get_adaptive_settings("adagrad", strategy),
    strategies.FedMedian: lambda _: _MEAN | {"rule": "median"},
    strategies.FedTrimmedAvg: lambda strategy: _MEAN | {"rule": "trimmed-mean", "trim": strategy.beta},
    strategies.MultiKrum: _get_krum_settings,
    strategies.Bulyan: _get_bulyan_settings,
}


def get_rule_settings(strategy: Strategy) -> Settings | None:
    """Return the settings that reproduce the built-in strategy from which `strategy` derives, or None if none do.

    They are empty for `AuditedFedAvg`, which follows any policy.
    """
    for cls in type(strategy).__mro__:
        if "aggregate_train" in vars(cls) and not is_user_class(cls):
            if cls.__module__.startswith("fedledger."):
                return {}
            return _SETTINGS_BY_CLASS[cls](strategy) if cls in _SETTINGS_BY_CLASS else None
    return None


def is_user_class(cls: type) -> bool:
    """Return whether `cls` is defined outside Flower and fedledger."""
    return cls.__module__.partition(".")[0] not in ("flwr", "fedledger")


def overrides_aggregation(strategy: Strategy) -> bool:
    """Return whether code outside Flower and fedledger takes part in the aggregation of `strategy`."""
    namespaces = [vars(strategy), *(vars(cls) for cls in type(strategy).__mro__ if is_user_class(cls))]
    return any(name in namespace for namespace in namespaces for name in _AGGREGATION_METHODS)


def derive_policy(strategy: Strategy, policy: Policy | None) -> Policy:
    """Return `policy` with the aggregation of `strategy`, unless it names a rule or an optimizer of its own."""
    policy = policy or Policy()
    if _find_differences(_MEAN, policy):
        return policy
    settings = None if overrides_aggregation(strategy) else get_rule_settings(strategy)
    return replace(policy, **(_get_custom_settings(strategy) if settings is None else settings))


def check_policy(strategy: Strategy, policy: Policy) -> None:
    """Raise FedLedgerError, with the settings to propose, unless `policy` aggregates as `strategy` does."""
    settings = None if policy.rule == "custom" else get_rule_settings(strategy)
    if differences := _find_differences(_get_custom_settings(strategy) if settings is None else settings, policy):
        current = {name: getattr(policy, name) for name in differences}
        raise FedLedgerError(
            f"{type(strategy).__name__} needs the policy settings {_format_settings(differences)}, and the federation "
            f"has {_format_settings(current)}. Change the strategy, or propose those with `fedledger policy set`."
        )


def _get_custom_settings(strategy: Strategy) -> Settings:
    tree_strategies = (strategies.FedXgbBagging, strategies.FedXgbCyclic)
    has_trees = any(isinstance(item, tree_strategies) for item in iter_nested_strategies(strategy))
    return _CUSTOM | _VARIABLE_SHAPES if has_trees else _CUSTOM


def _find_differences(settings: Settings, policy: Policy) -> Settings:
    current = policy.to_dict() | {"server_learning_rate": get_learning_rate(policy)}
    return {name: value for name, value in settings.items() if current[name] != value}


def _format_settings(settings: Settings) -> str:
    return ", ".join(f"{name} = {json.dumps(value)}" for name, value in settings.items())
