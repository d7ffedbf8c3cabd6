"""Aggregation rules, server optimisers and codecs on a model with every dtype, and recovery."""

import hashlib
from functools import partial
from tempfile import TemporaryDirectory

import ml_dtypes
import numpy as np

from fedledger import Federation
from tests.compat.observations import compute_weights_digest
from tests.compat.vectors import version_1
from tests.compat.vectors.random_inputs import draw_normal

FLOAT_DTYPES = [np.dtype(dtype) for dtype in ("f2", "f4", "f8", ml_dtypes.bfloat16)]
INTEGER_DTYPES = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
STATISTIC_NAMES = ["bn.running_mean", "bn.running_var", "bn.moving_mean", "bn.moving_variance"]
SCALES = [1_000_000, 333_333, 1_000_000, 999_999, 1]


def draw_model(random, size, spread=1, has_extremes=False):
    """Return a tensor of each dtype. `has_extremes` adds the minimum and maximum of each."""
    weights = {}
    for dtype in FLOAT_DTYPES:
        extremes = [-ml_dtypes.finfo(dtype).max, ml_dtypes.finfo(dtype).max] if has_extremes else []
        values = draw_normal(random, size if dtype == "f8" else 12) * spread / 3
        weights[dtype.name] = np.concatenate([values.astype(dtype), np.array(extremes, dtype)])
    for dtype in INTEGER_DTYPES:
        extremes = [np.iinfo(dtype).min, np.iinfo(dtype).max] if has_extremes else []
        weights[dtype.name] = np.array([*random.randint(100, size=4).tolist(), *extremes], dtype)
    weights |= {name: np.abs(draw_normal(random, 2)).astype("f4") for name in STATISTIC_NAMES}
    scalar = np.array(random.randint(-99, 99) / 8, "f4")
    return weights | {"bool": random.randint(2, size=(2, 3)) > 0, "scalar": scalar, "empty": np.zeros((0, 3), "f4")}


def compute_digest(data):
    return data and hashlib.sha256(data).hexdigest()


def run_aggregation(settings, client_count, size=12, has_extremes=False, spread=1):
    """Run three rounds. Return the rule's name, and for each round the digests of the model and optimiser state."""
    random = np.random.RandomState(client_count)
    policy = version_1.build_policy(**settings)
    model = draw_model(random, size, spread, has_extremes)
    state = None
    results = [version_1.format_rule_name(policy)]
    for _ in range(3):
        whitelist = []
        for index in range(client_count):
            update = draw_model(random, size, spread * (30 if index % 7 == 2 else 1), has_extremes)
            if has_extremes:
                update["uint64"][-1] -= np.uint64(index)
            weight = random.randint(1, 5000) * 1_000_000 if client_count > 2 else 1
            whitelist.append(version_1.Contribution(partial(dict, update), weight, SCALES[index % len(SCALES)]))
        model, state = version_1.compute_next_model(policy, model, whitelist, state)
        results.append([compute_weights_digest(model), compute_digest(state)])
    return results


def run_krum(client_count, trim):
    """Return the digest of 40 rounds on small integers, whose tied distances depend on Multi-Krum's rounding."""
    random = np.random.RandomState(client_count)
    policy = version_1.build_policy(rule="multi-krum", trim=trim)
    results = []
    for _ in range(40):
        updates = [{"weight": row.astype(float)} for row in random.randint(-7, 8, size=(client_count, 2))]
        whitelist = [version_1.Contribution(partial(dict, update), 1) for update in updates]
        results += version_1.compute_next_model(policy, {"weight": np.zeros(2)}, whitelist)[0]["weight"].tolist()
    return compute_weights_digest({"results": np.array(results)})


def run_codec(codec, size):
    """Return the digests of an encoded update and of the weights that it decodes to."""
    random = np.random.RandomState(size)
    base = draw_model(random, size)
    data = version_1.encode_update(codec, base, draw_model(random, size))
    decoded = version_1.UpdateDecoder(version_1.tensors.encode(base)).decode(codec, data)
    return [compute_digest(data), compute_weights_digest(decoded)]


def run_recovery(settings, rounds, removals, size=200):
    """Train `rounds`, each a range of client indices, then recover without each client index of `removals` in turn."""
    random = np.random.RandomState(size)
    policy = version_1.build_policy(screening=False, **settings)
    with TemporaryDirectory() as home, Federation.create(home, draw_model(random, size), policy) as federation:
        clients = federation.enroll_many({f"client-{index}": 1000 for index in range(max(map(max, rounds)))})
        for start, stop in rounds:
            with federation.open_round() as round_:
                for index, client in enumerate(clients[start:stop]):
                    weights = draw_model(random, size)
                    round_.submit(client.sign(round_.task, base=round_.model, weights=weights, samples=10 + index))
                round_.close()
        results = []
        for index in removals:
            recovery = federation.forensics.recover(f"client-{index}")
            rule = federation.round(federation.head.round).rule
            results.append([rule, recovery.model, recovery.exact, recovery.parent, recovery.rounds])
        assert federation.verify(strict=True).ok
    return results


EVALUATORS = {"aggregation": run_aggregation, "krum": run_krum, "codec": run_codec, "recovery": run_recovery}
