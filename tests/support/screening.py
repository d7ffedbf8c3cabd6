"""Screens synthetic updates over several rounds, without a ledger. `version` selects the screening version."""

import numpy as np

from fl_core.screening import Baseline, Candidate, ScreeningSettings, get_screening_version, summarize_update

SETTINGS = ScreeningSettings()


def measure_signals(
    models, base=None, *, version=1, samples=None, metrics=None, previous=None, quarantined=(), **options
):
    """Screen one round of `models`, each a weights mapping or a vector. `metrics` is keyed by client index."""
    models = [model if isinstance(model, dict) else {"w": np.asarray(model)} for model in models]
    baseline = Baseline(base or {name: np.zeros_like(tensor) for name, tensor in models[0].items()}, b"seed")
    candidates = [
        Candidate(
            index,
            samples[index] if samples else 100,
            (metrics or {}).get(index, {}),
            summarize_update(baseline, model),
            lambda model=model: model,
            previous[index] if previous else {},
            index in quarantined,
        )
        for index, model in enumerate(models)
    ]
    return get_screening_version(version).measure_signals(baseline, candidates, SETTINGS, **options)


def score_updates(models, base=None, *, version=1, rounds=1, **options):
    values = options.pop("previous", None)
    for _ in range(rounds):
        values = measure_signals(models, base, version=version, previous=values, **options).values
    return [get_screening_version(version).compute_score(row, SETTINGS) for row in values]


def list_excluded_clients(models, base=None, **options):
    return [index for index, verdict in enumerate(score_updates(models, base, **options)) if verdict.score < 500]


def generate_similar_updates(count, size=1000, spread=1.0, seed=0):
    """Return `count` updates that share a direction and differ by noise."""
    rng = np.random.default_rng(seed)
    return (rng.normal(size=size) + spread * rng.normal(size=(count, size))).astype(np.float32)


def generate_gradients(count, seed=0, rank=8):
    """Return `count` sums of outer products, each with norm 1."""
    rng = np.random.default_rng(seed)
    steps = rng.normal(size=(count, 40, rank)) @ rng.normal(size=(count, rank, 50))
    return steps / np.linalg.norm(steps, axis=(1, 2), keepdims=True)


def generate_unit_noise(seed=9):
    """Return white noise with the shape and about the norm of a gradient from `generate_gradients`."""
    return np.random.default_rng(seed).normal(size=(40, 50)) / 2000**0.5
