"""Lets a strategy sample as it does without the ledger, but only among the nodes that may receive the model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedledger.flower.deadline_grid import DeadlineGrid

_MINIMUM_NAMES = ("min_available_nodes", "min_train_nodes", "min_evaluate_nodes")


class SamplingGrid(DeadlineGrid):
    """The grid that a strategy's `configure_train` and `configure_evaluate` get. `list_node_ids` lists its nodes."""

    def __init__(self, grid: Grid, timeout: float, list_node_ids: Callable[[], list[int]]) -> None:
        super().__init__(grid, timeout)
        self._list_node_ids = list_node_ids

    def get_node_ids(self) -> list[int]:
        """Return the ids of the nodes that may be sampled."""
        return self._list_node_ids()


def iter_nested_strategies(strategy: Strategy) -> Iterator[Strategy]:
    """Yield `strategy` and the strategies that it wraps. Flower's wrappers hold theirs in the attribute `strategy`."""
    nested: object = strategy
    while isinstance(nested, Strategy):
        yield nested
        nested = getattr(nested, "strategy", None)


def get_option(strategy: Strategy, name: str, default: Any) -> Any:
    """Return FedAvg's option `name` from `strategy` or a strategy that it wraps, or `default` if none has it."""
    return next((getattr(item, name) for item in iter_nested_strategies(strategy) if hasattr(item, name)), default)


def get_weighted_by_key(strategy: Strategy) -> str:
    """Return the name of the metric that holds a reply's sample count."""
    return str(get_option(strategy, "weighted_by_key", "num-examples"))


@contextmanager
def limit_node_minimums(strategy: Strategy, node_count: int) -> Iterator[None]:
    """Lower the strategy's minimum node counts to `node_count`, because Flower waits for them without a timeout."""
    originals = [
        (item, name, getattr(item, name))
        for item in iter_nested_strategies(strategy)
        for name in _MINIMUM_NAMES
        if getattr(item, name, 0) > node_count
    ]
    for item, name, _ in originals:
        setattr(item, name, node_count)
    try:
        yield
    finally:
        for item, name, value in originals:
            setattr(item, name, value)
