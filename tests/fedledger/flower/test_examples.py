"""The examples, run as a user runs them."""

import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path
from pkgutil import resolve_name

import pytest
from flwr.app import Context, RecordDict

from benchmarks.flower import create_plain_example
from benchmarks.flower_runtime import EXAMPLE_DIRECTORY, NO_RAY_MESSAGE, FlowerRuntime, is_ray_installed
from fedledger import Federation, Policy
from fedledger.flower import wire


def test_example_adds_at_most_five_lines_to_plain_app(tmp_path):
    plain = create_plain_example(tmp_path / "plain")
    assert not any("fedledger" in path.read_text() for path in plain.glob("digits/*.py"))
    diff = (EXAMPLE_DIRECTORY / "from-plain.diff").read_text()
    assert len(re.findall(r"^\+(?!\+\+)", diff, re.MULTILINE)) <= 5


@pytest.mark.slow
def test_scikit_learn_example_quarantines_label_flipper():
    script = EXAMPLE_DIRECTORY.with_name("scikit_learn.py")
    output = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True).stdout
    assert output.endswith("left out: clinic-7\nclinic-7 is quarantined\nthe audit passes\n")


@pytest.mark.flower
@pytest.mark.skipif(not is_ray_installed(), reason=NO_RAY_MESSAGE)
def test_100_simulated_clients_enroll_and_train(tmp_path):
    with FlowerRuntime(tmp_path, simulation=True) as flower:
        flower.start_superlink()
        flower.start_run(EXAMPLE_DIRECTORY, {"home": str(tmp_path / "home"), "rounds": 2}, 100)
        flower.wait_for_run()
    with Federation.open(tmp_path / "home") as federation:
        assert len(federation.clients()) == 100
        assert federation.head.round == 2
        with federation.ledger.open_view() as view:
            assert len(view.audit_log.query_updates()) == 200
        assert federation.verify().ok


@pytest.mark.slow
def test_private_updates_are_accepted_and_rollback_keeps_epsilon(deploy, monkeypatch):
    pytest.importorskip("opacus")
    monkeypatch.syspath_prepend(EXAMPLE_DIRECTORY)
    from digits import client_app, server_app

    deployment = deploy(sites=4, policy=Policy())
    for node in deployment.grid.nodes.values():
        node.app = client_app.app
        node.config["num-partitions"] = 20
    settings = {"home": str(deployment.home), "rounds": 3, "local-epochs": 2, "learning-rate": 0.1, "epsilon": 8.0}
    server_app.app(deployment.grid, Context(1, 1, {}, RecordDict(), settings))

    assert [len(deployment.list_accepted_clients(number)) for number in (1, 2, 3)] == [4, 4, 4]
    deployment.federation.rollback(1, reason="test")
    assert 7.9 < deployment.federation.explain("site-0").epsilon <= 8


def run_example(deploy, monkeypatch, name, policy, overrides):
    """Run the ServerApp and ClientApp of the example `name` on two sites, and return the federation."""
    directory = EXAMPLE_DIRECTORY.with_name(name)
    monkeypatch.syspath_prepend(directory)
    app_config = tomllib.loads((directory / "pyproject.toml").read_text())["tool"]["flwr"]["app"]
    deployment = deploy(sites=2, policy=policy)
    for node in deployment.grid.nodes.values():
        node.app = resolve_name(app_config["components"]["clientapp"])
        node.config["num-partitions"] = 2
    settings = app_config["config"] | overrides | {"home": str(deployment.home)}
    resolve_name(app_config["components"]["serverapp"])(deployment.grid, Context(1, 1, {}, RecordDict(), settings))
    return deployment.federation


@pytest.mark.slow
def test_xgboost_example_grows_its_model_and_is_recomputed_with_the_strategy(deploy, monkeypatch):
    pytest.importorskip("xgboost")
    policy = Policy(rule="custom", variable_shapes=True, screening=False)
    federation = run_example(deploy, monkeypatch, "flower-xgboost", policy, {"rounds": 3})

    metrics = resolve_name("boosting.server_app:evaluate")(3, wire.to_arrays(federation.model))
    assert metrics["trees"] == 6
    assert metrics["accuracy"] > 0.9
    assert [item.topic for item in federation.verify().unchecked] == ["asserted"] * 3
    # In a process of its own, where Flower has no task identity.
    command = [Path(sys.executable).with_name("fedledger"), "audit", "verify", "--home", federation.ledger.home.path]
    options = ["--strict", "--json", "--aggregator", "flwr.serverapp.strategy:FedXgbBagging"]
    process = subprocess.run([*command, *options], capture_output=True, text=True, check=True)
    assert json.loads(process.stdout)["rests_on"]["recomputed"] == [1, 2, 3]


@pytest.mark.slow
def test_lora_example_lowers_the_loss_and_is_recomputed(deploy, monkeypatch):
    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "600")  # a value above 2**31 ms overflows in the Hub's client
    pytest.importorskip("peft")
    overrides = {"rounds": 2, "local-steps": 1, "learning-rate": 0.005}
    federation = run_example(deploy, monkeypatch, "flower-lora", Policy(), overrides)

    assert all("lora_" in name for name in federation.model)
    losses = [json.loads(federation.attachment("quality", number))["loss"] / 1e6 for number in (1, 2)]
    assert losses[1] < losses[0] - 0.05
    verdict = federation.verify(strict=True)
    assert (verdict.ok, verdict.rests_on.recomputed) == (True, [1, 2])
