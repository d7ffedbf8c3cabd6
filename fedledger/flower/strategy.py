"""The server side: a Flower strategy, with every round recorded on the ledger."""

from collections.abc import Callable, Iterable
from functools import wraps
from types import MethodType
from typing import Any, NoReturn, final

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Strategy

from fedledger.flower import compatibility, wire
from fedledger.flower.options import RunOptions
from fedledger.flower.runner import StartCall, StrategyRunner
from fedledger.flower.sampling import SamplingGrid
from fl_core.coordinator.round import RoundResult
from fl_core.policy import Policy
from fl_core.screening import Validation
from ledger.errors import FedLedgerError
from ledger.storage.home import StrPath


@final
class Audited:
    """Run `strategy` on the ledger. Attributes that this class lacks are read from `strategy`.

    home         the coordinator's directory; by default $FEDLEDGER_HOME, or ./.fedledger
    validation   the validation set for screening
    policy       for a home that a simulation creates; for any other, it must equal the federation's
    min_updates  with fewer, a round is void; by default a majority of the sampled nodes, at most `min_train_nodes`
    sealed       whether updates are encrypted to the coordinator
    """

    def __init__(
        self,
        strategy: Strategy,
        home: StrPath | None = None,
        *,
        validation: Validation | None = None,
        policy: Policy | None = None,
        min_updates: int | None = None,
        sealed: bool = True,
    ) -> None:
        compatibility.check_strategy(strategy)
        self.strategy = strategy
        self._options = RunOptions(home, validation, policy, min_updates, sealed)
        self._runner = StrategyRunner(strategy)

    @property
    def identifier(self) -> str:
        """The strategy's NAME@DIGEST, which custom rounds are committed under and the policy's `aggregator` takes."""
        return self._runner.get_aggregator().identifier

    def start(self, *args: Any, **kwargs: Any) -> Any:
        """Call the strategy's `start` with these arguments, but from the head, and return its result.

        `timeout` limits each wait, in seconds. Raises FedLedgerError if every round of the run is void.
        """
        return self._runner.run(StartCall(self.strategy.start, args, kwargs), self._options)

    def configure_train(self, *_: object, **__: object) -> NoReturn:
        """Raise FedLedgerError. A strategy that wraps this one calls this method first."""
        raise FedLedgerError(compatibility.WRAPPED_STRATEGY_MESSAGE)

    def initialize_parameters(self, client_manager: object) -> NoReturn:
        """Raise FedLedgerError. Flower's legacy server and workflows call this method first."""
        raise FedLedgerError(compatibility.LEGACY_API_MESSAGE)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "strategy"), name)


def _run_on_ledger(start: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a `start` method of `AuditedFedAvg`. Of nested calls, the first that names its inputs opens the run."""

    @wraps(start)
    def start_on_ledger(self: AuditedFedAvg, *args: Any, **kwargs: Any) -> Any:
        call = StartCall(MethodType(start, self), args, kwargs)
        if self._fedledger_hooks or not call.names_inputs:
            return call.invoke()
        return self._runner.run(call, self._get_options())

    return start_on_ledger


class AuditedFedAvg(FedAvg):
    """FedAvg on the ledger, with whichever rule and optimizer the federation's policy names.

    It takes the options of `Audited` and of FedAvg. `proximal_mu` is sent to the clients as FedProx sends it.
    """

    # Set on the instance during a run, by `StrategyHooks.install` and `check_override`.
    _fedledger_hooks: object = None
    _fedledger_rule_result: RoundResult | None = None

    def __init__(
        self,
        home: StrPath | None = None,
        *,
        validation: Validation | None = None,
        policy: Policy | None = None,
        min_updates: int | None = None,
        proximal_mu: float | None = None,
        sealed: bool = True,
        **options: Any,
    ) -> None:
        compatibility.check_options(options)
        super().__init__(**options)
        self.home = home
        self.validation = validation
        self.policy = policy
        self.min_updates = min_updates
        self.proximal_mu = proximal_mu
        self.sealed = sealed
        self._get_options()  # an invalid option fails here
        self._runner = StrategyRunner(self)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "start" in vars(cls):
            cls.start = _run_on_ledger(cls.start)

    start = _run_on_ledger(FedAvg.start)
    initialize_parameters = Audited.initialize_parameters

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Return FedAvg's messages."""
        if not isinstance(grid, SamplingGrid):
            raise FedLedgerError(compatibility.WRAPPED_STRATEGY_MESSAGE)
        if self.proximal_mu is not None:
            config["proximal-mu"] = self.proximal_mu
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Return the aggregate of the whitelisted `replies` under the policy's rule, or under `custom` their mean."""
        replies = list(replies)
        arrays, metrics = super().aggregate_train(server_round, replies)
        result = self._fedledger_rule_result
        return (wire.to_arrays(result.model) if result and len(replies) == len(result.accepted) else arrays), metrics

    def _get_options(self) -> RunOptions:
        return RunOptions(self.home, self.validation, self.policy, self.min_updates, self.sealed)
