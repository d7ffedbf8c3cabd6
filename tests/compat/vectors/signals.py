"""Multi-round screening scenarios: gradients of a linear classifier, some of them altered by an attack.

A case has a `seed`, and for each client its `samples`, `metrics`, `quarantined` flag and, for each round, a behaviour.
"""

import hashlib
from functools import partial

import numpy as np

from fedledger import Asserted, Baseline, Candidate, ScreeningSettings, Validation
from tests.compat.observations import compute_weights_digest
from tests.compat.vectors import version_1
from tests.compat.vectors.random_inputs import draw_normal, round_to_grid

BATCH_SIZE = 16


class Scenario:
    def __init__(self, case):
        self.case = case
        self.random = np.random.RandomState(case["seed"])
        self.centres = draw_normal(self.random, case["shape"]) / 2
        self.base = {"weight": self.centres * case["confidence"]}
        self.base |= {name: draw_normal(self.random, shape) for name, shape in case["other_shapes"].items()}
        self.features, self.labels = self.draw_rows(60, skew=0, main_class=0)
        self.digest = hashlib.sha256()

    def draw_rows(self, row_count, skew, main_class):
        labels = self.random.randint(len(self.centres), size=row_count)
        labels[self.random.random_sample(row_count) < skew] = main_class % len(self.centres)
        return self.centres[labels] + draw_normal(self.random, (row_count, self.centres.shape[1])), labels

    def draw_gradient(self, client, label_shift):
        features, labels = self.draw_rows(BATCH_SIZE, self.case["skew"], client)
        class_count = len(self.centres)
        errors = np.eye(class_count)[(labels + label_shift) % class_count] - round_to_grid(1 / class_count)
        gradient = {"weight": errors.T @ features / BATCH_SIZE}
        for name, shape in self.case["other_shapes"].items():
            factors = draw_normal(self.random, (shape[0], 2)), draw_normal(self.random, (2, *shape[1:]))
            gradient[name] = np.tensordot(*factors, 1) / 64
        return gradient

    def draw_delta(self, client, behaviour, previous_deltas):
        """Take the gradient, or client `copy`'s delta plus `gradient` times it. Multiply by `scale`, add `noise`."""
        if "copy" in behaviour:
            delta = previous_deltas[behaviour["copy"]]
            if "gradient" in behaviour:
                gradient = self.draw_gradient(client, 0)
                delta = {name: delta[name] + behaviour["gradient"] * gradient[name] for name in delta}
        else:
            delta = self.draw_gradient(client, behaviour.get("label_shift", 0))
        result = {}
        for name, tensor in delta.items():
            scale = behaviour.get("scale", 1) * behaviour.get(name, 1)
            result[name] = scale * tensor + behaviour.get("noise", 0) * draw_normal(self.random, tensor.shape)
        return result

    def convert_weights(self, weights):
        converted = {name: tensor.astype(self.case["dtype"]) for name, tensor in weights.items()}
        return converted | {"counter": np.array(self.random.randint(1000))}

    def build_validation(self):
        def compute_logits(weights):
            shift = weights["running_mean"][: len(self.centres)] if "running_mean" in weights else 0
            return self.features @ weights["weight"].astype(float).T + shift

        if self.case["validation"] == "loss":
            targets = np.eye(len(self.centres))[self.labels]
            return Validation(loss=lambda weights: np.mean((compute_logits(weights) - targets) ** 2))
        return Validation(compute_logits, self.labels) if self.case["validation"] == "logits" else None

    def measure_round(self, round_index, previous_values):
        """Return each client's signals. Call it for each round in order."""
        baseline = Baseline(self.convert_weights(self.base), bytes([round_index]))
        deltas = []
        candidates = []
        for index, client in enumerate(self.case["clients"]):
            deltas.append(self.draw_delta(index, client["rounds"][round_index], deltas))
            step = self.case["step"]
            weights = self.convert_weights({name: self.base[name] + step * deltas[-1][name] for name in self.base})
            self.digest.update(compute_weights_digest(weights).encode())
            candidate = Candidate(
                client=2 * index,
                samples=client.get("samples", 100),
                metrics=client.get("metrics", {}),
                summary=version_1.summarize_update(baseline, weights),
                load=partial(dict, weights),
                previous=previous_values[index] if previous_values else {},
                quarantined=client.get("quarantined", False),
            )
            candidates.append(candidate)
        settings = ScreeningSettings(**self.case["settings"])
        extra = [Asserted("device", {0: 700})] if round_index == 1 else []
        return version_1.screen(baseline, candidates, settings, self.build_validation(), extra).values


def transpose_columns(columns):
    """Convert a mapping from signal to values into one mapping for each client."""
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def describe_signals():
    return {name: [info.version, info.recomputable, info.tolerance] for name, info in version_1.SIGNALS.items()}
