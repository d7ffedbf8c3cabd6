"""Converts the code that an auditor passes, as objects or as references, to aggregators."""

import importlib.util
import inspect
import pkgutil
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from fl_core.aggregation.custom import Aggregator
from ledger.errors import FedLedgerError


def to_aggregators(code: Any) -> list[Aggregator]:
    """Convert an `Aggregator`, an aggregation function or a Flower strategy, or a list of them."""
    return [_to_aggregator(item) for item in (code if isinstance(code, list | tuple) else [code])]


def import_aggregators(references: Sequence[str]) -> list[Aggregator]:
    """Import each MODULE:NAME or FILE.py:NAME in `references`, which runs its code.

    A class is instantiated without arguments. The working directory, or that of the file, is added to `sys.path`.
    """
    return [_to_aggregator(_import_object(reference)) for reference in references]


def _to_aggregator(code: Any) -> Aggregator:
    if isinstance(code, Aggregator):
        return code
    if hasattr(code, "aggregate_train"):
        # Flower is an optional dependency.
        aggregator: Aggregator = import_module("fedledger.flower.aggregator").StrategyAggregator(code)
        return aggregator
    return Aggregator(code)


def _import_object(reference: str) -> Any:
    location, _, name = reference.rpartition(":")
    if not location or not name:
        raise FedLedgerError(f"An aggregator is given as MODULE:NAME or FILE.py:NAME, got {reference!r}.")
    try:
        if location.endswith(".py"):
            value = getattr(_import_file(Path(location).resolve()), name)
        else:
            sys.path.append(str(Path.cwd()))
            value = pkgutil.resolve_name(reference)
        return value() if inspect.isclass(value) else value
    except Exception as error:  # the module's code may raise anything
        raise FedLedgerError(f"The aggregator {reference} cannot be loaded: {error!r}") from error


def _import_file(path: Path) -> Any:
    spec = importlib.util.spec_from_file_location(f"fedledger_aggregator_{path.stem}", path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))
    sys.modules[spec.name] = module  # `inspect` finds the source of a class through its module
    spec.loader.exec_module(module)
    return module
