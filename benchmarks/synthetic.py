"""Synthetic models and updates, for benchmarks whose cost does not depend on the weights."""

import math

import numpy as np

from fl_core.model.tensors import Weights


def build_initial_model(parameters: int) -> Weights:
    """Return a two-layer classifier with about `parameters` float32 weights."""
    rng = np.random.default_rng(0)
    width = math.isqrt(parameters)
    shapes = {
        "hidden.weight": (width, max(1, parameters // width - 10)),
        "hidden.bias": (width,),
        "output.weight": (10, width),
        "output.bias": (10,),
    }
    return {name: rng.standard_normal(shape, np.float32) / np.float32(width**0.5) for name, shape in shapes.items()}


def simulate_training(base: Weights, seed: tuple[int, int]) -> Weights:
    """Return `base` plus a small random step that depends on `seed`."""
    rng = np.random.default_rng(seed)
    return {name: tensor + (rng.random(tensor.shape, np.float32) - 0.5) / 100 for name, tensor in base.items()}


def predict_logits(weights: Weights, rows: np.ndarray) -> np.ndarray:
    """Return the classifier's logits for `rows`."""
    hidden = np.maximum(rows @ weights["hidden.weight"].T + weights["hidden.bias"], 0)
    return hidden @ weights["output.weight"].T + weights["output.bias"]


def generate_labeled_rows(model: Weights, row_count: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(1)
    return rng.normal(size=(row_count, model["hidden.weight"].shape[1])).astype(np.float32), rng.integers(
        10, size=row_count
    )
