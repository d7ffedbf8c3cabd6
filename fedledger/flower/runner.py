"""Runs a strategy's `start` on the ledger: opens the home, authenticates the nodes and installs the hooks."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from logging import INFO
from typing import Any

from flwr.app import MessageType
from flwr.common import log
from flwr.serverapp.strategy import Result, Strategy

from fedledger.federation import Federation
from fedledger.flower import policy_mapping, startup, wire
from fedledger.flower.aggregator import StrategyAggregator
from fedledger.flower.deadline_grid import DeadlineGrid, is_simulation, log_warning
from fedledger.flower.dispatcher import TaskDispatcher
from fedledger.flower.hooks import StrategyHooks, get_min_node_count
from fedledger.flower.node_registry import GRACE_PERIOD_SECONDS, NodeRegistry
from fedledger.flower.options import RunOptions
from fedledger.flower.sampling import get_option, get_weighted_by_key
from fedledger.flower.session import StrategySession
from ledger.errors import FedLedgerError

_DEFAULT_TIMEOUT_SECONDS = 3600


class StartCall:
    """A pending call of a strategy's `start` method, whose arguments can be read and replaced by name."""

    def __init__(self, start: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._start = start
        parameters = list(inspect.signature(start).parameters.values())
        self.names_inputs = {"grid", "initial_arrays"} <= {parameter.name for parameter in parameters}
        if not self.names_inputs:  # it forwards *args and **kwargs to Flower's
            parameters = list(inspect.signature(Strategy.start).parameters.values())[1:]
        positional_names = [item.name for item in parameters if item.kind == item.POSITIONAL_OR_KEYWORD]
        self._positional = dict(zip(positional_names, args, strict=False))
        self._extra_args = args[len(positional_names) :]
        self._keywords = kwargs
        defaults = {item.name: item.default for item in parameters if item.default is not item.empty}
        self.arguments = defaults | self._positional | kwargs

    def invoke(self, **replacements: Any) -> Any:
        """Call `start`, with `replacements` for the arguments of the same names."""
        args = [replacements.get(name, value) for name, value in self._positional.items()]
        kwargs = {name: replacements.get(name, value) for name, value in self._keywords.items()}
        return self._start(*args, *self._extra_args, **kwargs)


class StrategyRunner:
    """Runs `strategy`, any number of times. An audit replays the state that it keeps between those runs."""

    def __init__(self, strategy: Strategy) -> None:
        self._strategy = strategy
        self._aggregator: StrategyAggregator | None = None

    def get_aggregator(self) -> StrategyAggregator:
        """Return the strategy's aggregator, whose digest is computed at the first call."""
        self._aggregator = self._aggregator or StrategyAggregator(self._strategy)
        return self._aggregator

    def run(self, call: StartCall, options: RunOptions) -> Any:
        """Invoke `call` from the head, and return its result. Raises FedLedgerError if every round is void."""
        if missing := {"grid", "initial_arrays"} - call.arguments.keys():
            raise FedLedgerError(f"start() needs the argument {min(missing)}.")
        timeout = call.arguments.get("timeout")
        timeout = _DEFAULT_TIMEOUT_SECONDS if timeout is None else timeout
        if not timeout > 0:
            raise FedLedgerError(f"timeout must be a positive number of seconds, got {timeout!r}.")
        strategy = self._strategy
        grid = DeadlineGrid(call.arguments["grid"], timeout)
        simulated = is_simulation(call.arguments["grid"])
        initial = wire.to_weights(call.arguments["initial_arrays"])
        if options.validation:
            validation = startup.guard_validation(options.validation, wire.to_weights(call.arguments["initial_arrays"]))
            options = replace(options, validation=validation)
        derived_policy = policy_mapping.derive_policy(strategy, options.policy)
        policy_mapping.check_policy(strategy, derived_policy)
        with startup.open_home(options.home, derived_policy, simulated) as federation:
            startup.check_home(federation, [options.policy, derived_policy] if options.policy else [], initial)
            policy_mapping.check_policy(strategy, federation.policy)
            if federation.policy.rule == "custom":
                log(INFO, "fedledger: rounds are committed as the result of %s", self.get_aggregator().identifier)
            # Challenges and receipts need a message type that the app handles, because Flower runs no mod for others.
            message_type = MessageType.TRAIN if get_option(strategy, "fraction_train", 1) else MessageType.EVALUATE
            simulation = startup.build_simulation_config(federation) if simulated else None
            registry = NodeRegistry(federation, grid, message_type, simulation)
            self._authenticate_nodes(registry, timeout)
            startup.initialize_or_resume(federation, initial)
            self._close_interrupted_round(federation, options)
            dispatcher = TaskDispatcher(federation, registry, simulation)
            session = StrategySession(federation, dispatcher, get_weighted_by_key(strategy))
            try:
                grid.on_replies = session.store_updates
                hooks = StrategyHooks(strategy, options, session, registry, self.get_aggregator, timeout)
                with hooks.install():
                    result = call.invoke(grid=grid, initial_arrays=hooks.head.hand_out())
            finally:
                session.suspend()
            receipts = dispatcher.build_receipt_messages(message_type)
            grid.send_and_receive(receipts, timeout=min(timeout, GRACE_PERIOD_SECONDS))
            session.check_any_committed()
            if isinstance(result, Result):
                if result.arrays and not hooks.head.is_unchanged(result.arrays):
                    log_warning("start() returned a model that is not the head", "result.arrays is set to the head.")
                result.arrays = hooks.head.load_arrays()
        return result

    def _close_interrupted_round(self, federation: Federation, options: RunOptions) -> None:
        """Close the round that an earlier run left open, with the updates that it stored."""
        if (round_ := federation.resume_round()) is None:
            return
        with round_:
            if round_.policy.rule == "custom":
                result = round_.void("the strategy's state was lost when the coordinator stopped")
            else:
                min_train_nodes = get_option(self._strategy, "min_train_nodes", 1)
                min_updates = min_train_nodes if options.min_updates is None else options.min_updates
                result = round_.close(options.validation, min_updates=min_updates)
        outcome = f"void: {result.void}" if result.void else f"committed with {len(result.accepted)} stored updates"
        log_warning(f"round {result.number} was left open", f"It is now {outcome}.")

    def _authenticate_nodes(self, registry: NodeRegistry, timeout: float) -> None:
        """If all nodes fail, raise before a round is opened."""
        min_count = get_min_node_count(self._strategy)
        log(INFO, "fedledger: waiting for at least %d nodes to prove their keys", min_count)
        registry.authenticate_nodes(lambda count, _: count >= min_count, timeout)
        if error := registry.get_common_error():
            raise FedLedgerError(f"Every node failed to authenticate. The first error: {error}")
