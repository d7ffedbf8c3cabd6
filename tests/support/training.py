"""A small softmax regression task with label skew, trained through the Python API by real clients."""

import numpy as np

from fedledger import Federation, Policy, Validation

CLASS_COUNT = 4
FEATURE_COUNT = 64
TRIGGER_FEATURE = FEATURE_COUNT - 1
SITES = ("a", "b", "c", "leaver")


class SoftmaxTask:
    """Each site holds mostly one class. The last feature is 0, except in the rows that `leaver` backdoors."""

    def __init__(self, seed=0, has_backdoor=False):
        self._rng = np.random.default_rng(seed)
        self._centers = self._rng.normal(0, 0.4, (CLASS_COUNT, FEATURE_COUNT))
        self.rows = {
            name: self._sample_rows(np.r_[np.full(70, index), np.arange(30) % CLASS_COUNT])
            for index, name in enumerate(SITES)
        }
        if has_backdoor:
            features, labels = self.rows["leaver"]
            features[::2, TRIGGER_FEATURE] = 5
            labels[::2] = 0
        features, labels = self._sample_rows(np.arange(400) % CLASS_COUNT)
        self.validation = Validation(lambda weights: features @ weights["w"], labels)

    def create_federation(self, home, policy=None, **options):
        model = {"w": np.zeros((FEATURE_COUNT, CLASS_COUNT), np.float32)}
        federation = Federation.create(home, model, policy or Policy(screening=False), **options)
        federation.enroll_many(dict.fromkeys(SITES, 100))
        return federation

    def run_rounds(self, federation, round_count, names=SITES, validation=None):
        for _ in range(round_count):
            with federation.open_round() as round_:
                for name in names:
                    weights = {"w": self._train_site(name, round_.model["w"])}
                    signer = federation.signer(name)
                    round_.submit(signer.sign(round_.task, base=round_.model, weights=weights, samples=100))
                round_.close(validation)

    def compute_accuracy(self, weights):
        return self.validation.quality(weights)["accuracy"] / 1e6

    def _sample_rows(self, labels):
        features = self._centers[labels] + self._rng.normal(size=(len(labels), FEATURE_COUNT))
        features[:, TRIGGER_FEATURE] = 0
        return features, labels

    def _train_site(self, name, weights):
        features, labels = self.rows[name]
        for _ in range(5):
            probabilities = np.exp(features @ weights)
            errors = probabilities / probabilities.sum(axis=1, keepdims=True) - np.eye(CLASS_COUNT)[labels]
            weights = weights - 0.2 * features.T @ errors / len(labels)
        return weights.astype(np.float32)
