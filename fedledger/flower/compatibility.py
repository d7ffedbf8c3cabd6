"""Detects Flower features that are incompatible with the ledger. Each error message names the alternative."""

from collections.abc import Mapping

from flwr.client.mod import secagg_mod, secaggplus_mod
from flwr.clientapp.typing import ClientAppCallable

from ledger.errors import FedLedgerError

LEGACY_API_MESSAGE = (
    "fedledger needs Flower's Message API, and this app uses the legacy one (server_fn, client_fn or a workflow, "
    "secure aggregation among them). Move to @app.main() with strategy.start(), and to @app.train(), as in "
    "Flower's guide 'Upgrade to Message API'."
)
SECURE_AGGREGATION_MESSAGE = (
    "Secure aggregation hides the individual updates that the ledger has to screen and attribute. Remove its mod: "
    "updates are encrypted to the coordinator, and client-side differential privacy hides rows from it too."
)
WRAPPED_STRATEGY_MESSAGE = (
    "An audited strategy must run through its own start(), not inside another strategy. Wrap the outermost one, as in "
    "Audited(Wrapper(FedAvg())). No auditor can recompute noise that the server adds: add it at the clients instead."
)
_POLICY_EQUIVALENTS = {
    "server_momentum": "Policy(optimiser='momentum', momentum=...)",
    "server_learning_rate": "Policy(optimiser='momentum', server_learning_rate=...)",
    "eta": "Policy(optimiser='adam', server_learning_rate=...)",
    "beta_1": "Policy(optimiser='adam', momentum=...)",
    "beta_2": "Policy(optimiser='adam', beta_2=...)",
    "tau": "Policy(optimiser='adam', tau=...)",
}


def check_options(options: Mapping[str, object]) -> None:
    """Raise FedLedgerError if a strategy option belongs in the policy, or to Flower's legacy API."""
    if names := options.keys() & _POLICY_EQUIVALENTS.keys():
        raise FedLedgerError(f"{min(names)} is part of the federation's policy. Use {_POLICY_EQUIVALENTS[min(names)]}.")
    if options.keys() & {"fraction_fit", "min_fit_clients", "min_available_clients", "initial_parameters"}:
        raise FedLedgerError(LEGACY_API_MESSAGE)


def check_strategy(strategy: object) -> None:
    """Raise FedLedgerError unless `strategy` is an instance of a strategy of Flower's Message API."""
    if hasattr(strategy, "aggregate_fit"):
        raise FedLedgerError(LEGACY_API_MESSAGE)
    if isinstance(strategy, type) or not hasattr(strategy, "aggregate_train"):
        raise FedLedgerError(f"strategy must be a Flower strategy such as FedAvg(), got {strategy!r:.100}.")


def unwrap_client_app(call_next: ClientAppCallable) -> ClientAppCallable:
    """Return the app's own function. Raise FedLedgerError if the app uses the legacy API or secure aggregation.

    A mod can inspect the app only through `call_next`: nested closures, each holding a mod and the next function.
    """
    function = call_next
    while closure := getattr(function, "__closure__", None):
        cells = dict(zip(function.__code__.co_freevars, closure, strict=True))
        if "client_fn" in cells:
            raise FedLedgerError(LEGACY_API_MESSAGE)
        if cells.keys() != {"_mod", "_ffn"}:
            break
        if cells["_mod"].cell_contents in (secagg_mod, secaggplus_mod):
            raise FedLedgerError(SECURE_AGGREGATION_MESSAGE)
        function = cells["_ffn"].cell_contents
    return function
