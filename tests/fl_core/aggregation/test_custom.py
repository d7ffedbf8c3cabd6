"""Rounds whose model an aggregator computes, and their audit."""

import numpy as np
import pytest

from fedledger import Aggregator, Federation, FedLedgerError, Policy, attest
from fl_core.aggregation.custom import WhitelistedUpdate, validate_result
from fl_core.aggregation.errors import AggregationError

CUSTOM = Policy(rule="custom", screening=False)


def take_maximum(base, updates):
    return {name: np.max([update.weights[name] for update in updates], axis=0) for name in base}


def take_minimum(base, updates):
    return {name: np.min([update.weights[name] for update in updates], axis=0) for name in base}


def concatenate(base, updates):
    return {"z": np.concatenate([base["z"], *(update.weights["z"] for update in updates)]), "a": base["z"]}


def impersonate(genuine, function):
    """Return an aggregator that runs `function` under the identifier of `genuine`."""
    aggregator = Aggregator(function, name=genuine.__name__)
    aggregator.digest = Aggregator(genuine).digest
    return aggregator


@pytest.fixture
def create_federation(tmp_path):
    federations = []

    def create(policy=CUSTOM, **options):
        federations.append(Federation.create(tmp_path / "home", {"z": np.zeros(2, "f4")}, policy, **options))
        federations[-1].enroll_many({"a": 100, "b": 15, "c": 100})
        return federations[-1]

    yield create
    for federation in federations:
        federation.close()


def run_round(federation, aggregator):
    with federation.open_round() as round_:
        for index, name in enumerate("abc", 1):
            weights = {"z": round_.model["z"] + index}
            signer = federation.signer(name)
            round_.submit(signer.sign(round_.task, base=round_.model, weights=weights, samples=10 * index))
        return round_.close(aggregator=aggregator)


def test_round_is_asserted_without_the_code_and_recomputed_with_it(create_federation):
    federation = create_federation()
    assert run_round(federation, take_maximum).model["z"].tolist() == [3, 3]
    assert federation.round(1).rule == f"custom:{Aggregator(take_maximum).identifier}/3"

    verdict = federation.verify()
    assert verdict.ok
    assert [(item.topic, item.round) for item in verdict.unchecked] == [("asserted", 1)]
    assert verdict.rests_on.recomputed == []
    assert not federation.verify(strict=True).ok
    assert federation.verify(aggregators=take_maximum, strict=True).rests_on.recomputed == [1]
    assert [item.topic for item in federation.verify(aggregators=[take_minimum]).unchecked] == ["aggregator"]


def test_aggregator_receives_only_the_whitelist_with_capped_weights(create_federation):
    federation = create_federation()
    federation.ban("c", reason="test")
    received = {}

    def record_weights(base, updates):
        received.update({update.client: update.weight for update in updates})
        return {"z": np.ones(2)}

    assert run_round(federation, record_weights).model["z"].dtype == np.float32
    assert received == {"a": 10, "b": 15}


def test_other_code_under_the_same_identifier_is_a_finding_and_is_disputed(create_federation):
    federation = create_federation(members=["first", "second"])
    run_round(federation, impersonate(take_maximum, take_minimum))
    assert [finding.rule for finding in federation.verify(aggregators=take_maximum).findings] == ["aggregate"]
    assert attest(federation.as_member("second"), aggregators=take_minimum)[-1].outcome == "skipped"
    assert attest(federation.as_member("second"), aggregators=take_maximum)[-1].outcome == "disputed"


def test_attestation_without_the_code_says_that_the_model_is_asserted(create_federation):
    federation = create_federation(members=["first", "second"])
    run_round(federation, take_maximum)
    initial, custom = attest(federation.as_member("second"))
    assert (initial.reason, custom.outcome) == ("", "co-signed")
    assert "asserted" in custom.reason


def test_result_within_rounding_is_asserted_and_not_a_finding(create_federation):
    federation = create_federation()
    run_round(federation, impersonate(take_maximum, lambda *_: {"z": np.nextafter(np.full(2, 3, "f4"), 4)}))
    [unchecked] = federation.verify(aggregators=take_maximum).unchecked
    assert "rounding" in unchecked.detail


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (Policy(screening=False), "may not compute"),
        (Policy(screening=False, rule="custom", aggregator="other@" + "0" * 64), "policy's aggregator is other@"),
    ],
)
def test_aggregator_that_the_policy_does_not_permit_is_refused_or_found(
    create_federation, monkeypatch, policy, message
):
    federation = create_federation(policy)
    with pytest.raises(FedLedgerError, match=message):
        run_round(federation, take_maximum)
    monkeypatch.setattr("fl_core.coordinator.round.check_aggregator", lambda *_: None)
    run_round(federation, take_maximum)
    assert "checkpoint" in {finding.rule for finding in federation.verify().findings}


@pytest.mark.parametrize(
    ("aggregator", "reason"),
    [
        (concatenate, "variable_shapes"),
        (lambda *_: {"z": np.full(2, np.nan)}, "not finite"),
        (lambda *_: None, "mapping"),
    ],
)
def test_invalid_result_voids_the_round(create_federation, aggregator, reason):
    assert reason in run_round(create_federation(), aggregator).void


def test_model_grows_under_variable_shapes(create_federation):
    federation = create_federation(Policy(rule="custom", screening=False, variable_shapes=True))
    run_round(federation, concatenate)
    assert {name: tensor.size for name, tensor in federation.model.items()} == {"z": 8, "a": 2}
    assert federation.verify(aggregators=concatenate, strict=True).ok
    with pytest.raises(FedLedgerError, match="variable_shapes"):
        federation.forensics.sybils()


@pytest.mark.parametrize(
    "settings",
    [
        {"rule": "custom", "optimiser": "adam"},
        {"rule": "custom", "variable_shapes": True},
        {"rule": "custom", "aggregator": "name"},
        {"variable_shapes": True, "screening": False},
        {"rule": "krum", "aggregation_version": 2},
        {"rule": "krum", "select_count": 0},
        {"rule": "bulyan", "malicious_count": 1.5},
    ],
)
def test_contradictory_policy_is_refused(settings):
    with pytest.raises(FedLedgerError, match="must be"):
        Policy(**settings)


def test_result_in_a_wider_dtype_keeps_masks_and_imaginary_parts():
    base = {"mask": np.array([0, -np.inf], "f4"), "phase": np.array(1j, "c8"), "count": np.array(1)}
    wide = {"mask": np.array([1, -np.inf]), "phase": np.array(2 + 3j), "count": np.array(2.6)}
    model = validate_result(CUSTOM, base, wide)
    assert {name: (tensor.dtype, tensor.tolist()) for name, tensor in model.items()} == {
        "mask": ("f4", [1, -np.inf]),
        "phase": ("c8", 2 + 3j),
        "count": (int, 3),
    }
    for name, value in [("mask", [np.inf, -np.inf]), ("phase", 1.0), ("count", np.inf)]:
        with pytest.raises(AggregationError, match=name):
            validate_result(CUSTOM, base, wide | {name: np.array(value)})


def test_frozen_tensor_changes_only_by_more_than_rounding():
    tensor = np.array([0.1, 3, -np.inf], "f4")
    base = dict.fromkeys(["rounded", "subtracted", "decayed", "trained"], tensor)
    rounded = np.nextafter(tensor, -np.inf)
    updates = [WhitelistedUpdate("a", base | {"trained": rounded}, 1, None)]
    result = {
        "rounded": rounded,
        "subtracted": np.array([0.1, 3, np.nan], "f4"),
        "decayed": tensor * 0.99999,
        "trained": rounded,
    }
    expected = result | {"rounded": tensor, "subtracted": tensor}
    np.testing.assert_equal(validate_result(CUSTOM, base, result, updates), expected)
