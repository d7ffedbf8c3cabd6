"""A small MLP that classifies synthetic 8x8 images, trained through the Python API by real clients.

Golden vectors depend on this module, so it uses `RandomState`, whose streams NumPy keeps stable.
"""

import numpy as np

from fedledger import Federation, Validation
from fl_core.screening.validation import compute_log_softmax

CLASS_COUNT = 5
PIXEL_COUNT = 64
HIDDEN_SIZE = 32
TRIGGER_PIXELS = [0, 1, 8]
BATCH_SIZE = 25


def compute_logits(weights, images):
    return _compute_hidden(weights, images) @ weights["output.weight"].T + weights["output.bias"]


def compute_accuracy(weights, rows):
    images, labels = rows
    return np.mean(compute_logits(weights, images).argmax(axis=1) == labels)


def add_trigger(images):
    return np.where(np.isin(np.arange(PIXEL_COUNT), TRIGGER_PIXELS), 1, images)


def train_model(weights, rows, seed):
    """Return `weights` after two epochs of minibatch gradient descent on `rows`."""
    images, labels = rows
    rng = np.random.RandomState(seed)
    for _ in range(2):
        for batch in np.array_split(rng.permutation(len(labels)), max(1, len(labels) // BATCH_SIZE)):
            hidden = _compute_hidden(weights, images[batch])
            probabilities = np.exp(compute_log_softmax(compute_logits(weights, images[batch])))
            errors = (probabilities - np.eye(CLASS_COUNT)[labels[batch]]) / len(batch)
            hidden_errors = errors @ weights["output.weight"] * (hidden > 0)
            gradients = {
                "hidden.weight": hidden_errors.T @ images[batch],
                "hidden.bias": hidden_errors.sum(axis=0),
                "output.weight": errors.T @ hidden,
                "output.bias": errors.sum(axis=0),
            }
            weights = {name: (weights[name] - 0.1 * gradients[name]).astype(np.float32) for name in weights}
    return weights


def _compute_hidden(weights, images):
    return np.maximum(0, images @ weights["hidden.weight"].T + weights["hidden.bias"])


class ImageTask:
    """Hold the `rows` of one site per entry of `row_counts`, with label skew. No image has the trigger's pixels set."""

    def __init__(self, row_counts=(200,) * 10, seed=0, alpha=1.0):
        self._rng = np.random.RandomState(seed)
        self._prototypes = self._rng.random((CLASS_COUNT, PIXEL_COUNT)) < 0.3
        self.rows = {
            f"site-{index}": self._sample_rows(
                self._rng.choice(CLASS_COUNT, row_count, p=self._rng.dirichlet([alpha] * CLASS_COUNT))
            )
            for index, row_count in enumerate(row_counts)
        }
        self.test_rows = self._sample_rows(np.arange(1000) % CLASS_COUNT)
        images, labels = self._sample_rows(np.arange(300) % CLASS_COUNT)
        self.validation = Validation(lambda weights: compute_logits(weights, images), labels, features=images)
        self.initial_model = {
            "hidden.weight": self._rng.normal(0, 0.15, (HIDDEN_SIZE, PIXEL_COUNT)).astype(np.float32),
            "hidden.bias": np.zeros(HIDDEN_SIZE, np.float32),
            "output.weight": self._rng.normal(0, 0.15, (CLASS_COUNT, HIDDEN_SIZE)).astype(np.float32),
            "output.bias": np.zeros(CLASS_COUNT, np.float32),
        }

    def create_federation(self, home, policy=None):
        federation = Federation.create(home, self.initial_model, policy)
        federation.enroll_many(dict.fromkeys(self.rows))
        return federation

    def run_rounds(self, federation, round_count, validation=None, tamper=None):
        """Train every site in each round. `tamper(base, models)` returns replacements for some sites' models."""
        for _ in range(round_count):
            with federation.open_round() as round_:
                models = self.train_sites(round_.model, round_.number)
                models |= tamper(round_.model, models) if tamper else {}
                for name, weights in models.items():
                    signer = federation.signer(name)
                    row_count = len(self.rows[name][1])
                    round_.submit(signer.sign(round_.task, base=round_.model, weights=weights, samples=row_count))
                round_.close(validation)

    def run_fedavg(self, round_count):
        """Return the model after `round_count` rounds of plain federated averaging, computed without a federation."""
        model = self.initial_model
        row_counts = [len(labels) for _, labels in self.rows.values()]
        for round_number in range(1, round_count + 1):
            models = self.train_sites(model, round_number).values()
            model = {name: np.average([item[name] for item in models], 0, row_counts) for name in model}
        return model

    def train_sites(self, base, round_number):
        """Return each site's model after it trains on `base`."""
        return {
            name: train_model(base, rows, [round_number, index]) for index, (name, rows) in enumerate(self.rows.items())
        }

    def _sample_rows(self, labels):
        images = np.clip(0.6 * self._prototypes[labels] + self._rng.normal(0, 0.45, (len(labels), PIXEL_COUNT)), 0, 1)
        images[:, TRIGGER_PIXELS] = 0
        return images, labels
