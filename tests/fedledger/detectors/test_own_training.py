"""Detectors trained through the Python API or Flower, and then used from the command line."""

import csv

import numpy as np
import pytest

from fedledger import Federation, FedLedgerError
from fedledger.detectors import build_learner, restore_learner
from fedledger.detectors.deployment import create_detector_federation
from fedledger.tables.dataset import Recipe, fit_preprocessing
from fedledger.tables.preprocessing import Preprocessing
from fedledger.tables.reading import read_table
from fedledger.tables.rows import Rows, TaskSpec
from fedledger.tables.table import Table
from tests.support.cli import run_cli, run_cli_json


@pytest.fixture
def table(tmp_path, write_readings):
    return lambda seed, readings=100: read_table([write_readings(tmp_path / f"{seed}.csv", readings, seed)])


def build_initial_model(name, reference, window):
    """Return the initial weights and the attachments."""
    preprocessing = fit_preprocessing(
        reference, Recipe("state", (), ("pressure",), window=window, device_column="pump")
    )
    learner = build_learner(name, preprocessing.problem, preprocessing.rows(reference))
    return learner.initial_weights(0), preprocessing.attachments() | learner.attachments()


def train_site(name, attachment, table, base, round_number):
    preprocessing = Preprocessing.restore(attachment)
    site = restore_learner(name, preprocessing.problem, attachment)
    return site.train(base, [preprocessing.rows(table)], [round_number], round_number)[0]


def assert_detects_faults(home, live_file):
    result = run_cli_json(home, "detect", live_file)
    states = [row["state"] for row in csv.DictReader(live_file.read_text().splitlines())]
    true_positives = sum(states[alert["row"] - 1] == "fault" for alert in result["alerts"])
    assert true_positives >= 0.85 * max(states.count("fault"), len(result["alerts"]))
    assert {alert["device"] for alert in result["alerts"]} == {"007", "=b", "c"}
    assert {alert["standing"] for alert in run_cli_json(home, "audit", "alerts")["alerts"]} == {"current"}


@pytest.mark.parametrize(("name", "window"), [("cnn-lstm", 3), ("hybrid", 0)])
def test_detector_trained_through_python_api_detects_faults(tmp_path, table, write_readings, name, window):
    initial_weights, attachments = build_initial_model(name, table(1, 30), window)
    with Federation.create(tmp_path / "home", initial_weights, attachments=attachments) as federation:
        alice = federation.enroll("alice")
        site_table = table(2)
        for _ in range(3):
            round_ = federation.open_round()
            weights, _ = train_site(name, federation.attachment, site_table, round_.model, round_.number)
            round_.submit(alice.sign(round_.task, base=round_.model, weights=weights, samples=len(site_table)))
            round_.close()
    assert_detects_faults(tmp_path / "home", write_readings(tmp_path / "live.csv", 60, 3))


def test_missing_preprocessing_error_names_fit_preprocessing(tmp_path, write_readings):
    learner = build_learner("cnn-lstm", TaskSpec(1, 2), Rows(np.zeros((2, 1), np.float32), np.arange(2)))
    Federation.create(tmp_path / "home", learner.initial_weights(0), attachments=learner.attachments()).close()
    live = write_readings(tmp_path / "live.csv", 5, 0)
    assert "fit_preprocessing" in run_cli(tmp_path / "home", "detect", live, status=2).stderr


def test_classes_option_allows_class_absent_from_reference_rows():
    reference, site = (
        Table.from_arrays({"x": np.arange(2), "y": np.array(["ok", last])}) for last in ("scan", "Flood")
    )
    preprocessing = fit_preprocessing(reference, Recipe("y"), classes=["ok", "scan", "flood"])
    assert preprocessing.rows(site).labels.tolist() == [0, 2]
    with pytest.raises(FedLedgerError, match="different names"):
        fit_preprocessing(reference, Recipe("y"), classes=["ok", "OK", "scan"])


@pytest.mark.slow
def test_hybrid_trained_through_flower_detects_faults(tmp_path, table, write_readings):
    pytest.importorskip("flwr")
    from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
    from flwr.clientapp import ClientApp

    from fedledger.flower import AuditedFedAvg, signing_mod
    from tests.support.flower import LocalGrid, create_site

    initial_weights, attachments = build_initial_model("hybrid", table(9, 30), window=0)
    app = ClientApp(mods=[signing_mod])
    grid = LocalGrid()
    home = tmp_path / "home"
    tables = [table(0), table(1)]

    def to_array_record(weights):
        return ArrayRecord({name: Array(value) for name, value in weights.items()})

    @app.train()
    def train(message, context):
        site_table = tables[context.node_config["partition-id"]]
        number = message.content["config"]["server-round"]
        base = {name: array.numpy() for name, array in message.content["arrays"].items()}
        weights, metrics = train_site("hybrid", attachments.get, site_table, base, number)
        reply = {
            "arrays": to_array_record(weights),
            "metrics": MetricRecord(metrics | {"num-examples": len(site_table)}),
        }
        return Message(RecordDict(reply), reply_to=message)

    with Federation.create(home, initial_weights, attachments=attachments) as federation:
        for number in range(2):
            create_site(federation, directory := tmp_path / f"site-{number}")
            grid.connect(app, {"fedledger-site": str(directory), "partition-id": number})
        AuditedFedAvg(home, fraction_evaluate=0).start(grid, to_array_record(initial_weights), 3)
        assert federation.head.round == 3 and federation.verify().ok
    assert_detects_faults(home, write_readings(tmp_path / "live.csv", 60, 3))


@pytest.mark.slow
def test_reopened_detector_federation_validates_by_default_and_quarantines_label_flipper(tmp_path, table):
    recipe = Recipe("state", (), ("pressure",), device_column="pump")
    create_detector_federation(tmp_path / "home", "cnn-lstm", table(1, 200), recipe).close()
    with Federation.open(tmp_path / "home") as federation:
        preprocessing = Preprocessing.restore(federation.attachment)
        learner = restore_learner("cnn-lstm", preprocessing.problem, federation.attachment)
        sites = [preprocessing.rows(table(seed)) for seed in range(2, 6)]
        sites[0] = Rows(sites[0].features, 1 - sites[0].labels)
        clients = [federation.enroll(f"site-{index}") for index in range(4)]
        for _ in range(7):
            round_ = federation.open_round()
            trained = learner.train(round_.model, sites, range(4), round_.number)
            for client, (weights, _) in zip(clients, trained, strict=True):
                round_.submit(client.sign(round_.task, base=round_.model, weights=weights, samples=300))
            round_.close()
        assert [client.status for client in federation.clients()] == ["quarantined", "active", "active", "active"]
        assert federation.verify().ok
