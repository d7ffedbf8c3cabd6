"""Finds the data set and the code of a ClientApp, whose digests its updates sign."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

from flwr.app import Context
from flwr.clientapp.typing import ClientAppCallable

from fl_core.client.digests import compute_code_digest, compute_dataset_digest
from ledger.errors import FedLedgerError

DATASET_CONFIG_KEY = "fedledger-dataset"

type DatasetGetter = Callable[[Context], Any]


def compute_node_dataset_digest(get_dataset: DatasetGetter | None, context: Context) -> str | None:
    """Return the digest of the node's `fedledger-dataset` path, or else of what `get_dataset` returns, or else None."""
    if DATASET_CONFIG_KEY in context.node_config:
        return compute_dataset_digest(str(context.node_config[DATASET_CONFIG_KEY]))
    if get_dataset is None:
        return None
    data = get_dataset(context)
    return compute_dataset_digest(*data) if isinstance(data, tuple) else compute_dataset_digest(data)


def compute_app_digest(function: ClientAppCallable) -> str | None:
    """Return the digest of the package that defines `function`, or of its file. Without source code, return None."""
    module = inspect.getmodule(inspect.unwrap(function))
    package = sys.modules.get(getattr(module, "__package__", None) or "")
    try:
        return compute_code_digest(package if getattr(package, "__file__", None) else function)
    except FedLedgerError:
        return None
