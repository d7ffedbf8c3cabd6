"""A round's config, and the metrics and digests that clients sign, in queries, bundles, statements and the CLI."""

import base64
import hashlib
import json

import numpy as np
import pytest

import fedledger
from fedledger import FedLedgerError, compute_dataset_digest
from ledger.records.encoding import sha256
from ledger.records.messages import Task
from ledger.records.signed import create_signed_message, parse_signed_message
from tests.support.cli import run_cli, run_cli_json
from tests.support.rounds import build_constant_model, create_federation_with_clients, sign_update

DATASETS = {name: compute_dataset_digest(name.encode()) for name in "abc"}
CODE = "c0" * 32


def run_round(federation, names, *, config=b"", undeclared=""):
    with federation.open_round(config=config) as round_:
        for name in names:
            weights = build_constant_model(round_.number + ord(name))
            dataset = None if name in undeclared else DATASETS[name]
            options = {"metrics": {"loss": 0.25}, "dataset": dataset, "code": CODE}
            round_.submit(sign_update(federation.signer(name), round_, weights, **options))
        round_.close()
    return round_


@pytest.fixture
def federation(tmp_path):
    return create_federation_with_clients(tmp_path / "home")[0]


@pytest.fixture
def audit_dataset(federation, tmp_path):
    def audit(name, round=None):
        path = tmp_path / "model.safetensors"
        fedledger.export_model(federation, path, round=round)
        return fedledger.audit_model(federation, path, dataset=DATASETS[name]).dataset

    return audit


def test_bundle_holds_config_and_claims(federation, tmp_path):
    round_ = run_round(federation, "ab", config={"lr": np.float32(0.5), "layers": (1, 2)})
    run_round(federation, "a", config=b"\xff\x00")
    run_round(federation, "a")
    fedledger.export_bundle(federation, tmp_path / "bundle")
    with fedledger.open_bundle(tmp_path / "bundle") as bundle:
        first, second, third = map(bundle.round, (1, 2, 3))
    assert first.config.values == {"layers": [1, 2], "lr": 0.5}
    assert first.config.digest == parse_signed_message(round_.task, Task).body.config.hex()
    assert [(update.metrics, update.datasets, update.code) for update in first.updates] == [
        ({"loss": 0.25}, [DATASETS[name]], CODE) for name in "ab"
    ]
    assert (second.config.values, second.config.byte_count) == (None, 2)
    assert third.config is None


@pytest.mark.parametrize("config", ["text", {"lr": float("nan")}, {"lr": object()}, {"key": "\ud800"}])
def test_invalid_config_opens_no_round(federation, config):
    with pytest.raises(FedLedgerError, match="config"):
        federation.open_round(config=config)
    assert federation.status().rounds == 0


def test_task_with_other_config_than_recorded_is_finding(federation):
    round_ = run_round(federation, "a", config={"lr": 1})
    assert federation.verify(receipts=[round_.task]).ok
    task = Task(1, parse_signed_message(round_.task, Task).body.base, sha256(b'{"lr":9}'), b"")
    forged = create_signed_message(task, federation.ledger.federation, federation.actor.get_signing_key())
    (finding,) = federation.verify(receipts=[bytes(forged)]).findings
    assert "another config" in finding.detail


def test_statement_lists_config_and_claims(federation, tmp_path):
    run_round(federation, "a", config={"lr": 1})
    fedledger.export_model(federation, tmp_path / "model")
    payload = json.loads((tmp_path / "model.intoto.json").read_text())["payload"]
    (training,) = json.loads(base64.b64decode(payload))["predicate"]["training"]
    assert training["config"]["values"] == {"lr": 1}
    assert training["updates"] == [
        {"client": "a", "samples": 10, "metrics": {"loss": 0.25}, "datasets": [DATASETS["a"]], "code": CODE}
    ]


def test_commands_print_config_and_claims(federation, tmp_path):
    run_round(federation, "ab", config={"lr": 0.5}, undeclared="b")
    home = tmp_path / "home"
    for arguments in (("round", 1), ("client", "a")):
        output = run_cli(home, "audit", *arguments).stdout
        assert all(text in output for text in ('{"lr": 0.5}', "loss 0.25", DATASETS["a"], CODE))
    assert run_cli_json(home, "audit", "client", "a")["configs"]["1"]["values"] == {"lr": 0.5}

    fedledger.export_model(federation, tmp_path / "model")
    (tmp_path / "a.csv").write_text("a")
    command = ("audit", "model", tmp_path / "model", "--dataset")
    assert "is in it: a (rounds 1)" in run_cli(home, *command, tmp_path / "a.csv").stdout
    assert "Updates declare no data set: b (rounds 1)" in run_cli(home, *command, DATASETS["c"].upper()).stdout
    assert "64 hexadecimal digits" in run_cli(home, *command, "missing.csv", status=2).stderr


def test_dataset_usage_follows_rollback(federation, audit_dataset):
    run_round(federation, "a")
    run_round(federation, "ab")
    assert audit_dataset("b").direct == {"b": [2]}
    assert audit_dataset("c").included is False
    federation.rollback(to=1, reason="test")
    run_round(federation, "a")
    assert audit_dataset("b").included is False
    assert audit_dataset("b", round=2).included
    assert audit_dataset("a").direct == {"a": [1, 3]}


def test_dataset_usage_ignores_rejected_update(federation, audit_dataset):
    federation.ban("b", reason="test")
    run_round(federation, "ab")
    assert audit_dataset("b").included is False


def test_dataset_usage_distinguishes_exact_and_approximate_recovery(federation, audit_dataset):
    run_round(federation, "ab")
    assert federation.forensics.recover("b").exact
    assert audit_dataset("b").included is False
    run_round(federation, "ac")
    run_round(federation, "a")
    assert not federation.forensics.recover("c").exact
    usage = audit_dataset("c")
    assert (usage.included, usage.direct, usage.indirect) == (None, {}, {"c": [3]})
    assert audit_dataset("a").direct == {"a": [1, 3, 4]}


def test_dataset_usage_is_unknown_after_adoption(federation, audit_dataset):
    run_round(federation, "a")
    federation.council.adopt({"v": np.ones(2, np.float32)}, new_architecture=True, reason="test")
    usage = audit_dataset("a")
    assert (usage.included, usage.indirect, usage.adopted) == (None, {"a": [1]}, [2])


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [(), pytest.param(("--model", "hybrid"), id="detector"), pytest.param(("--epsilon", 5), id="private")]
)
def test_simulated_clients_declare_their_own_files(tmp_path, options):
    if options:
        pytest.importorskip("opacus" if "--epsilon" in options else "torch")
    random = np.random.default_rng(0)
    paths = [tmp_path / f"site-{index}.csv" for index in range(2)]
    for path in paths:
        path.write_text("x,y,label\n" + "".join(f"{x},{y},{int(x > y)}\n" for x, y in random.random((200, 2))))
    home = tmp_path / "home"
    run_cli(home, "deploy")
    data = [argument for path in paths for argument in ("--data", path)]
    run_cli(home, "run", *data, "--label", "label", "--client-per-file", "--rounds", 1, *options)

    round_ = run_cli_json(home, "audit", "round", 1)
    file_digests = [hashlib.sha256(path.read_bytes()).hexdigest() for path in paths]
    declared = [[digest for digest in file_digests if digest in update["datasets"]] for update in round_["updates"]]
    assert all(update["code"] for update in round_["updates"])
    if "--epsilon" in options:
        assert not any(update["datasets"] for update in round_["updates"])
        assert "seed" not in round_["config"]["values"]
    else:
        assert declared == [[digest] for digest in file_digests]
        assert round_["config"]["values"]["seed"] == 0
