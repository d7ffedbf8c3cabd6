"""Which weight reductions by the validation signals of screening version 2 a strict audit accepts."""

import numpy as np
import pytest

from fedledger import Federation, Validation

LABELS = np.arange(100) % 2


@pytest.mark.parametrize(("samples", "is_listed"), [(100, False), (900, True)])
def test_reduction_is_unchecked_only_if_it_removes_most_of_the_weight(tmp_path, samples, is_listed):
    def predict(weights):
        # The first client's update raises the wrong class on ten rows, which is too little for an exclusion.
        logits = 2.0 * np.eye(2)[LABELS]
        logits[:10] -= 1.95 * weights["w"][0] * np.eye(2)[LABELS[:10]]
        return logits

    with Federation.create(tmp_path, {"w": np.zeros(4, np.float32)}) as federation:
        clients = [federation.enroll(name) for name in "abcd"]
        with federation.open_round() as round_:
            for index, client in enumerate(clients):
                weights = {"w": np.eye(4, dtype=np.float32)[index]}
                count = 100 if index else samples
                round_.submit(client.sign(round_.task, base=round_.model, weights=weights, samples=count))
            round_.close(Validation(predict, LABELS))
        assert federation.round(1).updates[0].accepted
        assert federation.round(1).updates[0].share < 0.01
        assert [item.client for item in federation.verify().unchecked] == ["a"] * is_listed
