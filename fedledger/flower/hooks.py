"""Replaces a strategy's four round methods during a run, so that any `start` loop runs its rounds on the ledger."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedledger.flower import policy_mapping, wire
from fedledger.flower.aggregator import RoundContext, StrategyAggregator
from fedledger.flower.deadline_grid import log_warning
from fedledger.flower.dispatcher import AddressedMessage
from fedledger.flower.head import HeadModel
from fedledger.flower.node_registry import NodeRegistry
from fedledger.flower.options import RunOptions
from fedledger.flower.override_check import check_override
from fedledger.flower.sampling import SamplingGrid, get_option, get_weighted_by_key, limit_node_minimums
from fedledger.flower.session import StrategySession
from fl_core.aggregation.custom import check_aggregator
from ledger.errors import FedLedgerError

HOOK_NAMES = ("configure_train", "aggregate_train", "configure_evaluate", "aggregate_evaluate")
# A strategy that lists the nodes after this long is waiting for more, so the new ones are authenticated.
_AUTHENTICATION_INTERVAL_SECONDS = 1


class StrategyHooks:
    """The methods of `strategy` as its `start` sees them. Each calls the original one.

    `get_aggregator` returns the strategy's aggregator, and is called only if a round needs it.
    """

    def __init__(
        self,
        strategy: Strategy,
        options: RunOptions,
        session: StrategySession,
        registry: NodeRegistry,
        get_aggregator: Callable[[], StrategyAggregator],
        timeout: float,
    ) -> None:
        self._strategy = strategy
        self._originals = {name: getattr(strategy, name) for name in HOOK_NAMES}
        self._overrides_aggregation = policy_mapping.overrides_aggregation(strategy)
        self._options = options
        self._session = session
        self._registry = registry
        self._get_aggregator = get_aggregator
        self._timeout = timeout
        self._context = RoundContext(0, {}, [])
        self._min_updates = 0
        self.head = HeadModel(session.federation)

    @contextmanager
    def install(self) -> Iterator[None]:
        """Shadow the strategy's methods with this object's, as instance attributes."""
        attributes = vars(self._strategy)
        shadowed = {name: attributes[name] for name in HOOK_NAMES if name in attributes}
        attributes.update({name: getattr(self, name) for name in HOOK_NAMES}, _fedledger_hooks=self)
        try:
            yield
        finally:
            for name in (*HOOK_NAMES, "_fedledger_hooks"):
                del attributes[name]
            attributes.update(shadowed)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """Open a round from the head, and return the strategy's messages with its task."""
        self._session.close()
        self.head.check_unchanged(arrays, "start() passes to configure_train")
        is_training = bool(get_option(self._strategy, "fraction_train", 1))
        if is_training:
            self._registry.authenticate_nodes(self._has_enough_nodes, self._timeout)
        policy = self._session.federation.policy
        policy_mapping.check_policy(self._strategy, policy)
        if policy.rule == "custom":
            check_aggregator(policy, self._get_aggregator())
        self._context = RoundContext(server_round, dict(config), [])
        messages = self._configure("configure_train", server_round, config, grid)
        node_ids = [node.node_id for node in self._registry.get_client_nodes()]
        if not messages and (node_ids or not is_training):
            return []
        self._context.node_ids = node_ids
        self._min_updates = self._compute_min_updates(len(messages), len(node_ids))
        return self._session.open_round(messages, self.head.digest, self._options.sealed)

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> tuple[ArrayRecord, MetricRecord | None]:
        """Close the round, and return the head and the metrics of the whitelisted updates."""
        session = self._session
        if session.round is None:
            return self.head.hand_out(), None
        policy = session.round.policy
        self._context.sources = session.collect_updates(replies)
        is_custom = policy.rule == "custom"
        aggregator = self._get_aggregator() if is_custom or self._overrides_aggregation else None
        if aggregator:
            aggregator.context = self._context
            aggregator.aggregate_train = self._originals["aggregate_train"]
        result = session.close_round(self._options.validation, self._min_updates, aggregator if is_custom else None)
        if result.void:
            return self.head.hand_out(), None
        if aggregator is None:
            accepted = wire.filter_by_common_schema(session.build_accepted_replies(result, self._context.sources))
            function = get_option(self._strategy, "train_metrics_aggr_fn", None)
            contents = [reply.content for reply in accepted]
            metrics = _try_aggregate(function, contents, get_weighted_by_key(self._strategy)) if contents else None
            return self.head.hand_out(), metrics
        if not is_custom:
            check_override(self._strategy, aggregator, policy, result, *session.load_whitelist(result))
        return self.head.hand_out(), aggregator.metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """Return the strategy's messages that request an evaluation of the head, each with a signed task."""
        self.head.check_unchanged(arrays, "start() passes to configure_evaluate")
        if not get_option(self._strategy, "fraction_train", 1):
            self._registry.authenticate_nodes(self._has_enough_nodes, self._timeout)
        messages = self._configure("configure_evaluate", server_round, config, grid)
        return self._session.build_evaluate_messages(messages, self.head.digest)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        """Pass the valid evaluations to the strategy, and return its metrics."""
        evaluations = wire.filter_by_common_schema(self._session.collect_evaluations(replies))
        return _try_aggregate(self._originals["aggregate_evaluate"], server_round, evaluations)

    def _configure(self, method: str, server_round: int, config: ConfigRecord, grid: Grid) -> list[AddressedMessage]:
        """Call the strategy's `method` with the head, and keep the messages to nodes that may receive it."""
        arrays = self.head.load_arrays()
        if not (node_count := len(self._registry.get_client_nodes())):
            return []
        sampling_grid = SamplingGrid(grid, self._timeout, self._create_node_lister())
        with limit_node_minimums(self._strategy, node_count):
            messages: list[Message] = list(self._originals[method](server_round, arrays, config, sampling_grid))
        if len({message.metadata.dst_node_id for message in messages}) < len(messages):
            raise FedLedgerError(f"{method} returns several messages for one node. A client gets one task per round.")
        for message in messages:
            self.head.check_message(message, method)
        nodes = {node.node_id: node for node in self._registry.get_client_nodes()}
        return [
            AddressedMessage(nodes[message.metadata.dst_node_id], message)
            for message in messages
            if message.metadata.dst_node_id in nodes
        ]

    def _create_node_lister(self) -> Callable[[], list[int]]:
        start = time.monotonic()
        node_ids = [node.node_id for node in self._registry.get_client_nodes()]
        next_authentication = start + _AUTHENTICATION_INTERVAL_SECONDS

        def list_node_ids() -> list[int]:
            nonlocal node_ids, next_authentication
            if time.monotonic() >= next_authentication:
                if time.monotonic() - start > self._timeout:
                    raise FedLedgerError(f"The strategy has waited {self._timeout:g} s for over {len(node_ids)} nodes.")
                self._registry.authenticate_nodes(lambda *_: True, self._timeout)
                node_ids = [node.node_id for node in self._registry.get_client_nodes()]
                next_authentication = time.monotonic() + _AUTHENTICATION_INTERVAL_SECONDS
            return node_ids.copy()

        return list_node_ids

    def _has_enough_nodes(self, node_count: int, client_count: int) -> bool:
        return node_count >= get_min_node_count(self._strategy) and client_count >= self._compute_min_updates(0, 0)

    def _compute_min_updates(self, sampled_count: int, client_count: int) -> int:
        if self._options.min_updates is not None:
            return self._options.min_updates
        min_train_nodes: int = get_option(self._strategy, "min_train_nodes", 1)
        if sampled_count < min(min_train_nodes, client_count):  # the strategy chose fewer, as FedXgbCyclic does
            min_train_nodes = sampled_count
        return min(min_train_nodes, max(sampled_count, min_train_nodes) // 2 + 1)


def get_min_node_count(strategy: Strategy) -> int:
    """Return the number of connected nodes that `strategy` waits for."""
    return int(max(1, get_option(strategy, "min_available_nodes", 1), get_option(strategy, "min_train_nodes", 1)))


def _try_aggregate(function: Callable[..., MetricRecord | None], *arguments: Any) -> MetricRecord | None:
    try:
        return function(*arguments)
    except Exception as error:  # the app's function may raise anything on metrics that clients chose
        log_warning("this round's metrics cannot be averaged", repr(error))
        return None
