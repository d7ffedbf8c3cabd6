"""Define the data and the model's encoding, with no dependency on the ledger."""

from functools import cache

import numpy as np
import xgboost
from flwr.app import ArrayRecord, Context
from sklearn.datasets import load_breast_cancer

SERVER_ROW_COUNT = 120

type Rows = tuple[np.ndarray, np.ndarray]


@cache
def _load_shuffled_rows() -> Rows:
    features, labels = load_breast_cancer(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    return features[order], labels[order]


def load_server_rows() -> Rows:
    """Return the features and labels of the server's test set."""
    features, labels = _load_shuffled_rows()
    return features[:SERVER_ROW_COUNT], labels[:SERVER_ROW_COUNT]


def load_client_rows(context: Context) -> Rows:
    """Return the features and labels of the node's partition."""
    features, labels = _load_shuffled_rows()
    rows = slice(SERVER_ROW_COUNT + context.node_config["partition-id"], None, context.node_config["num-partitions"])
    return features[rows], labels[rows]


def encode_booster(booster: xgboost.Booster | None) -> ArrayRecord:
    """Return the JSON of `booster` as one array of bytes, which is what FedXgbBagging merges."""
    return ArrayRecord([np.frombuffer(b"" if booster is None else booster.save_raw("json"), np.uint8)])


def decode_booster(arrays: ArrayRecord) -> xgboost.Booster | None:
    """Return the booster in `arrays`, or None before the first round."""
    data = bytearray(arrays["0"].numpy().tobytes())
    return xgboost.Booster(model_file=data) if data else None
