"""Prepares a run on the server: opens and checks the home, and wraps the app's validation function."""

import os
from collections.abc import Sequence
from logging import INFO

import numpy as np
from flwr.common import log

from fedledger.federation import Federation
from fedledger.flower import wire
from fedledger.flower.deadline_grid import log_warning
from fl_core.model import tensors
from fl_core.model.tensors import ReadOnlyWeights
from fl_core.policy import Policy
from fl_core.screening import Validation
from ledger.errors import DecodeError, FedLedgerError
from ledger.storage.home import Home, StrPath

_SITES_DIRECTORY = "simulated-sites"


def open_home(directory: StrPath | None, policy: Policy | None, simulated: bool) -> Federation:
    """Open the federation in `directory`. If there is none, create it with `policy`, but only in a simulation."""
    home = Home(directory or os.environ.get("FEDLEDGER_HOME") or ".fedledger")
    if home.is_deployed:
        return Federation.open(home.path)
    if not simulated:
        raise FedLedgerError(
            f"There is no federation in {home.path}, and a deployment does not create one. "
            "Run `fedledger deploy --home DIRECTORY` on the server, and pass that directory as home=."
        )
    log(INFO, "fedledger: creating a federation in %s", home.path)
    return Federation.create(home.path, policy=policy)


def check_home(federation: Federation, policies: Sequence[Policy], initial: ReadOnlyWeights) -> None:
    """Raise FedLedgerError if the federation's policy is none of `policies`, or `initial` has another layout."""
    if policies and federation.policy not in policies:
        raise FedLedgerError(
            "The argument policy is not the federation's, which only its members can change. "
            "Use `fedledger policy`, or omit policy=."
        )
    if federation.initialised and not federation.policy.variable_shapes:
        try:
            tensors.TensorLayout(tensors.encode(federation.model)).validate_weights(tensors.to_weights(initial))
        except DecodeError as error:
            raise FedLedgerError(
                f"initial_arrays does not match the model in {federation.ledger.home.path}: {error}. "
                "Use a new home, or adopt the new model with `fedledger model adopt --new-architecture`."
            ) from error


def initialize_or_resume(federation: Federation, initial: ReadOnlyWeights) -> None:
    """Store `initial` as checkpoint 0, unless the federation already has a model."""
    path = federation.ledger.home.path
    if federation.initialised:
        head = federation.head.round
        log(INFO, "fedledger: resuming from the head of %s, round %d. initial_arrays is not used.", path, head)
    else:
        federation.initialise(initial)
        log(INFO, "fedledger: initial_arrays is checkpoint 0 of %s", path)


def build_simulation_config(federation: Federation) -> wire.SimulationConfig:
    """Return the configuration for simulated sites.

    Raises FedLedgerError if the federation has real clients, because an enrollment cannot be removed from the history.
    """
    sites_directory = federation.ledger.home.path / _SITES_DIRECTORY
    if not sites_directory.exists() and federation.clients():
        raise FedLedgerError(f"{sites_directory.parent} has real clients. Use another home for the simulation.")
    return wire.SimulationConfig(str(sites_directory), federation.registry.welcome())


def guard_validation(validation: Validation, initial: ReadOnlyWeights) -> Validation:
    """Wrap `validation` so that weights chosen by a client cannot end the run.

    An exception counts as a NaN result, provided that the function still succeeds on `initial`.
    """
    measure = validation.loss if validation.labels is None else validation.compute_logits
    measure(initial)  # a broken function fails now, before any training

    def measure_or_nan(weights: ReadOnlyWeights) -> object:
        try:
            return measure(weights)
        except Exception as error:
            nan_result = np.full(np.shape(measure(initial)), np.nan)
            log_warning("validation raised on a model, so its result is NaN", repr(error))
            return nan_result

    result = (
        Validation(loss=measure_or_nan) if validation.labels is None else Validation(measure_or_nan, validation.labels)
    )
    result.digest = validation.digest
    return result
