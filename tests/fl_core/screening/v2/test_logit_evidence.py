"""An audit recomputes the validation signals from the stored logits, and those logits from a validation set."""

from unittest.mock import patch
from zipfile import ZipFile

import numpy as np
import pytest
from msgspec.structs import replace

import fedledger
from fedledger import Validation
from fl_core.coordinator.scoring import describe_signal
from fl_core.model import tensors
from fl_core.screening.v2 import SIGNALS, signals
from fl_core.screening.validation_outputs import evaluate_models
from ledger.records.encoding import sha256
from tests.support.malicious_coordinator import (
    MODEL_SIZE,
    create_federation,
    get_finding_keys,
    replace_client_item,
    run_round,
    tamper_with_round,
)

FEATURES = np.random.default_rng(0).normal(size=(60, MODEL_SIZE)) / 10
VALIDATION = Validation(lambda weights: FEATURES @ weights["w"], FEATURES.sum(axis=1) > 0, features=FEATURES)


@pytest.fixture
def federation(tmp_path):
    with create_federation(tmp_path / "home", rounds=0) as federation:
        yield federation


@pytest.fixture
def logits_path(federation):
    """Run a validated round, and return the file that holds its logits."""
    reports = []
    with tamper_with_round(federation, report=lambda report: reports.append(report) or report):
        run_round(federation, validation=VALIDATION)
    (path,) = federation.ledger.evidence.directory.glob(f"{reports[0].logits}*")
    return path


def forge_values(report, **values):
    """Return `report` with `values` among bob's signals."""
    return replace(report, entries=replace_client_item(report.entries, "bob", values=report.entries[1].values | values))


@pytest.mark.parametrize("name", ["validation_harm", "validation_weight"])
def test_forged_validation_signal_is_a_finding_without_the_validation_set(federation, name):
    with tamper_with_round(
        federation, report=lambda report: forge_values(report, **{name: report.entries[1].values[name] + 30})
    ):
        run_round(federation, validation=VALIDATION)
    assert ("signal", 1, "bob") in get_finding_keys(federation.verify())


def test_validation_weight_in_a_round_with_a_plain_loss_is_a_finding(federation):
    def add_validation_weight(report):
        return replace(
            report,
            signals=(*report.signals, describe_signal(SIGNALS["validation_weight"])),
            entries=tuple(replace(entry, values=entry.values | {"validation_weight": 0}) for entry in report.entries),
        )

    with tamper_with_round(federation, report=add_validation_weight):
        run_round(federation, validation=Validation(loss=lambda weights: 1.0))
    assert ("signal", 1, "bob") in get_finding_keys(federation.verify())


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_bytes(b"altered")])
def test_missing_or_altered_logits_are_a_finding(federation, logits_path, damage):
    damage(logits_path)
    assert get_finding_keys(federation.verify()) == {("evidence", 1, None)}


def test_forged_logits_are_a_finding_with_the_validation_set(federation):
    def evaluate_with_forgery(*arguments):
        stored = evaluate_models(*arguments)
        stored.outputs[2] *= -1
        return stored

    with patch.object(signals, "evaluate_models", evaluate_with_forgery):
        run_round(federation, validation=VALIDATION)
    assert federation.verify().ok
    assert get_finding_keys(federation.verify(validation=VALIDATION)) == {("logits", 1, "bob")}


def test_exclusion_on_unchecked_logits_names_the_option_that_checks_them(federation):
    def evaluate_with_inverted_labels(*arguments):
        stored = evaluate_models(*arguments)
        stored.outputs[2] = -20 * np.eye(2)[stored.labels].T
        return stored

    with patch.object(signals, "evaluate_models", evaluate_with_inverted_labels):
        run_round(federation, validation=VALIDATION)
    (item,) = federation.verify().unchecked
    assert (item.topic, item.client) == ("asserted", "bob") and "audit verify --validation" in item.detail


@pytest.mark.parametrize(
    ("shape", "value", "labels"),
    [
        pytest.param((5, 2, 2), 0, [0, 1], id="too few updates"),
        pytest.param((6, 2, 2), np.nan, [0, 1], id="NaN"),
        pytest.param((6, 2, 2), 0, [0, 2], id="label out of range"),
        pytest.param((6, 1, 2), 0, [0, 0], id="one class"),
        pytest.param((), 0, [], id="scalar"),
    ],
)
def test_malformed_logits_are_a_finding(federation, shape, value, labels):
    data = tensors.encode({"outputs": np.full(shape, value, np.float32), "labels": np.array(labels, np.int64)})
    federation.ledger.evidence.put(data)
    with tamper_with_round(federation, report=lambda report: replace(report, logits=sha256(data).hex())):
        run_round(federation, validation=VALIDATION)
    assert get_finding_keys(federation.verify()) == {("notes", 1, None)}


def test_validation_signals_without_logits_are_a_finding(federation):
    with tamper_with_round(federation, report=lambda report: replace(report, logits=None)):
        run_round(federation, validation=VALIDATION)
    assert get_finding_keys(federation.verify()) == {("notes", 1, None)}


@pytest.mark.parametrize("with_updates", [True, False])
def test_bundle_has_the_logits_only_with_updates(federation, logits_path, tmp_path, with_updates):
    path = tmp_path / "history.zip"
    fedledger.export_bundle(federation, path, with_updates=with_updates)
    with ZipFile(path) as bundle:
        assert (logits_path.read_bytes() in map(bundle.read, bundle.namelist())) == with_updates
    assert fedledger.verify(path, strict=with_updates, validation=VALIDATION if with_updates else None).ok
