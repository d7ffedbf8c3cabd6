"""Version 2 is frozen: seeded rounds of MLP training give the recorded signals, and those signals the recorded scores.

`python -m tests.fl_core.screening.v2.test_golden_vectors` prints golden_vectors.jsonl. A failure means that version 2
has changed, so revert the change and keep the file.
"""

import hashlib
import json
from pathlib import Path

import msgspec
import numpy as np
import pytest

from fedledger import Validation
from fl_core.screening.v2 import SIGNALS, compute_score
from tests.support.image_task import CLASS_COUNT, ImageTask, add_trigger
from tests.support.screening import SETTINGS, measure_signals

VALIDATION_KINDS = ("logits", "loss", "none")
ROW_COUNTS = [400, 25, *[75] * 8]
ROUND_COUNT = 3


def measure_rounds(validation_kind):
    """Yield each update's signals. Sites 3 to 9: flipper, three backdoor authors, scaler, noise sender and clone."""
    task = ImageTask(ROW_COUNTS)
    _, flipped_labels = task.rows["site-3"]
    flipped_labels[:] = (flipped_labels + 1) % CLASS_COUNT
    for images, labels in (task.rows[f"site-{index}"] for index in (4, 5, 6)):
        images[::2] = add_trigger(images[::2])
        labels[::2] = 0
    validation = {"logits": task.validation, "loss": Validation(loss=task.validation.loss)}.get(validation_kind)
    base = task.initial_model
    values = None
    for round_number in range(1, ROUND_COUNT + 1):
        random = np.random.RandomState(round_number)
        models = list(task.train_sites(base, round_number).values())
        models[7] = {name: base[name] + 7 * (models[7][name] - base[name]) for name in base}
        models[8] = {name: np.float32(random.normal(tensor, 0.02)) for name, tensor in base.items()}
        models[9] = models[2]
        options = {"samples": ROW_COUNTS, "previous": values, "validation": validation}
        values = measure_signals(models, base, version=2, **options).values
        yield from values
        base = models[0]


def encode_score(values):
    return msgspec.json.decode(msgspec.json.encode(compute_score(values, SETTINGS)))


def read_vectors(validation_kind):
    lines = Path(__file__).with_name("golden_vectors.jsonl").read_text().splitlines()
    vectors = [vector for vector in map(json.loads, lines) if vector["validation"] == validation_kind]
    assert len(vectors) == ROUND_COUNT * len(ROW_COUNTS)
    return vectors


@pytest.mark.parametrize("validation_kind", VALIDATION_KINDS)
def test_signals_match_within_their_tolerances(validation_kind):
    for values, vector in zip(measure_rounds(validation_kind), read_vectors(validation_kind), strict=True):
        assert values == {
            name: pytest.approx(value, abs=SIGNALS[name].tolerance) for name, value in vector["signals"].items()
        }


@pytest.mark.parametrize("validation_kind", VALIDATION_KINDS)
def test_scores_match_exactly(validation_kind):
    for vector in read_vectors(validation_kind):
        assert encode_score(vector["signals"]) == vector["result"]


def test_scores_of_seeded_signal_values_match_their_digest():
    random = np.random.RandomState(0)
    digest = hashlib.sha256()
    for _ in range(2000):
        values = random.randint(-9000, 9000, len(SIGNALS)) // random.choice([1, 10, 100], len(SIGNALS))
        signals = {name: int(value) for name, value in zip(sorted(SIGNALS), values, strict=True) if random.rand() < 0.6}
        digest.update(json.dumps(encode_score(signals), sort_keys=True).encode())
    assert digest.hexdigest() == "40e9e2ad4a470473a225b37f64634328a6e6a18a6f1dced95b7835724f5b2b07"


if __name__ == "__main__":
    for kind in VALIDATION_KINDS:
        for signals in measure_rounds(kind):
            print(json.dumps({"validation": kind, "signals": signals, "result": encode_score(signals)}))
