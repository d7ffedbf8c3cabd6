"""A Flower strategy as the aggregator of rounds under the policy rule `custom`, in a run and in an audit."""

import copy
import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any, cast

import msgspec
from flwr.app import ConfigRecord, MessageType, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy
from flwr.supercore.task_identity import TaskIdentity

from fedledger.flower import wire
from fedledger.flower.replies import ReplySource, build_reply
from fedledger.flower.sampling import SamplingGrid, get_weighted_by_key, iter_nested_strategies, limit_node_minimums
from fl_core.aggregation.custom import AggregationResult, Aggregator, WhitelistedUpdate, read_source
from fl_core.aggregation.errors import AggregationError
from fl_core.model.tensors import Weights

_SAMPLING_OPTION_PREFIXES = ("fraction_", "min_train_nodes", "min_evaluate_nodes", "min_available_nodes")


class RoundContext(msgspec.Struct):
    """The strategy's inputs in a round, besides the base model and the signed updates. A checkpoint stores it.

    `config` and `node_ids` are what `configure_train` was given, and `sources` is keyed by client name. `is_first` is
    whether the strategy object had aggregated no round before.
    """

    server_round: int
    config: dict[str, Any]
    node_ids: list[int]
    sources: dict[str, ReplySource] = {}
    is_first: bool = True


class StrategyAggregator(Aggregator):
    """Calls the `aggregate_train` of `strategy`. The digest covers its classes' source and its constructor arguments.

    In a run, set `context` and `aggregate_train` before each round closes, and read `metrics` afterwards.
    """

    def __init__(self, strategy: Strategy) -> None:
        source = "\n".join(map(_describe_strategy, iter_nested_strategies(strategy)))
        super().__init__(self._aggregate_whitelist, name=type(strategy).__name__, source=source)
        self._strategy = strategy
        self.aggregate_train = strategy.aggregate_train
        self._replayed_strategy: Strategy | None = None
        self._is_first = True
        self.context = RoundContext(0, {}, [])
        self.metrics: MetricRecord | None = None

    def aggregate(self, base: Weights, updates: Sequence[WhitelistedUpdate]) -> AggregationResult:
        """Aggregate the open round. Raises `AggregationError` if the strategy raises or returns no model."""
        self.context.is_first = self._is_first
        self._is_first = False
        try:
            model = self._aggregate_whitelist(base, updates)
        except AggregationError:
            raise
        except Exception as error:  # the strategy may raise anything on values that clients chose
            raise AggregationError(f"{self.name}.aggregate_train raised {error!r}") from error
        return AggregationResult(model, msgspec.msgpack.encode(self.context, enc_hook=float))

    def recompute(self, base: Weights, updates: Sequence[WhitelistedUpdate], context: bytes) -> Mapping[str, Any]:
        """Repeat a round's `configure_train`, in which strategies store the base model, and its `aggregate_train`."""
        self.context = msgspec.msgpack.decode(context, type=RoundContext)
        if self.context.is_first or self._replayed_strategy is None:
            self._replayed_strategy = copy.deepcopy(self._strategy)
        strategy = self._replayed_strategy
        self.aggregate_train = strategy.aggregate_train
        _ensure_task_identity()
        node_ids = self.context.node_ids
        grid = SamplingGrid(cast(Grid, None), math.inf, node_ids.copy)
        with limit_node_minimums(strategy, len(node_ids)):
            config = ConfigRecord(self.context.config)
            list(strategy.configure_train(self.context.server_round, wire.to_arrays(base), config, grid))
        return self._aggregate_whitelist(base, updates)

    def _aggregate_whitelist(self, _: Weights, updates: Sequence[WhitelistedUpdate]) -> Weights:
        sources = self.context.sources
        weighted_by = get_weighted_by_key(self._strategy)
        replies = [
            build_reply(
                sources[item.client], MessageType.TRAIN, weighted_by, item.weight, item.header.metrics, item.weights
            )
            for item in updates
        ]
        arrays, self.metrics = self.aggregate_train(self.context.server_round, replies)
        if arrays is None:
            raise AggregationError(f"{self.name}.aggregate_train returned no model")
        return wire.to_weights(arrays)


def _describe_strategy(strategy: Strategy) -> str:
    """Return the source of the classes of `strategy`, and the numeric constructor arguments that it keeps by name."""
    classes = [
        cls
        for cls in type(strategy).__mro__
        if cls.__module__.partition(".")[0] not in ("builtins", "abc", "typing", "fedledger")
    ]
    names = {name for cls in classes for name in inspect.signature(cls.__init__).parameters}  # type: ignore[misc]
    arguments = {
        name: value
        for name, value in vars(strategy).items()
        if name in names and isinstance(value, int | float) and not name.startswith(_SAMPLING_OPTION_PREFIXES)
    }
    return "".join(map(read_source, classes)) + "".join(f"{name}={arguments[name]}\n" for name in sorted(arguments))


def _ensure_task_identity() -> None:
    """Flower creates no `Message` in a process that has no task identity, which only its runtime sets."""
    for name in ("run_id", "node_id", "task_id"):
        try:
            getattr(TaskIdentity, name)
        except RuntimeError:
            setattr(TaskIdentity, name, 1)
