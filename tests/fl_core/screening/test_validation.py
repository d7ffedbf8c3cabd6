"""Validation sets, and the arguments that screening passes to and accepts from user code."""

import numpy as np
import pytest

from fedledger import Asserted, FedLedgerError, Policy, ScreeningSettings, Validation
from tests.support.rounds import create_federation_with_clients, run_round_with_updates
from tests.support.screening import (
    generate_similar_updates,
    measure_signals,
)


@pytest.mark.parametrize("version", [1, 2])
def test_predict_receives_tensors_in_model_order(tmp_path, version):
    def build_model(value):
        return {name: np.full(2, value, np.float32) for name in ("2.w", "10.w", "1.b")}

    orders = []
    validation = Validation(lambda weights: orders.append(list(weights)) or np.eye(2), [0, 1])
    with create_federation_with_clients(
        tmp_path / "home", model=build_model(0), policy=Policy(screening_version=version)
    )[0] as federation:
        run_round_with_updates(federation, {"a": build_model(1), "b": build_model(2), "c": build_model(3)}, validation)
    assert len(orders) > 3 and all(order == ["2.w", "10.w", "1.b"] for order in orders)


def test_quality_accepts_one_logit_per_row_and_digest_covers_labels_and_features():
    validation = Validation(lambda _: np.array([0.0, 0.0]), [0, 1])
    assert validation.quality({}) == {"loss": 693_147, "accuracy": 500_000}
    assert validation.digest == Validation(print, np.array([[0.0], [1.0]])).digest
    assert (
        len({Validation(print, [1, 0]).digest, Validation(print, [0, 1], features=[[1]]).digest, validation.digest})
        == 3
    )


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: Validation(print), "labels"),
        (lambda: Validation(print, ["normal", "attack"]), "Encode labels"),
        (lambda: Validation(print, [0.5, 1.2]), "For regression"),
        (lambda: Validation(print, []), "at least one row"),
        (lambda: Validation(lambda _: np.zeros((3, 2)), [0, 1]).loss({}), r"shape \(3, 2\)"),
        (lambda: Validation(lambda _: np.zeros((2, 2)), [0, 2]).loss({}), "3 classes"),
        (lambda: measure_signals(generate_similar_updates(3), extra=[Asserted("x", {0: 1001})]), "from 0 to 1000"),
        (lambda: measure_signals(generate_similar_updates(3), extra=[Asserted("x", {})] * 2), "Two signals"),
        (lambda: ScreeningSettings(clip=2.5), "whole number"),
    ],
)
def test_invalid_arguments_raise_descriptive_errors(invalid_call, message):
    with pytest.raises(FedLedgerError, match=message):
        invalid_call()
