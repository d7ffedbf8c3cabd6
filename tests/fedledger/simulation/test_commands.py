import csv
import json
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

from fedledger import Federation
from fedledger.cli.main import main
from fedledger.simulation import session


def write_table(path, row_count=600, seed=0):
    rng = np.random.default_rng(seed)
    attack = rng.random(row_count) < 0.5
    columns = {
        "rate": rng.normal(2.5 * attack),
        "bytes": rng.lognormal(5 + 2 * attack).round(),
        "proto": rng.choice(["tcp", "udp"], row_count),
        "site": rng.choice(["north", "south", "007"], row_count),
        "label": np.where(attack, "=attack", "normal"),
    }
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    return path


class CliUser:
    def __init__(self, directory):
        self.home = directory / "home"
        self.table = write_table(directory / "flows.csv")

    def invoke_cli(self, *arguments, status=0):
        result = CliRunner().invoke(main, [*map(str, arguments), "--home", str(self.home)], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    def run(self, *options, rounds=1, label="label"):
        arguments = "run", "--data", self.table, "--label", label, "--rounds", rounds, "--json"
        return json.loads(self.invoke_cli(*arguments, *options).stdout)

    def run_expecting_error(self, *options):
        return self.invoke_cli("run", "--data", self.table, "--label", "label", *options, status=2).stderr

    def open(self):
        return Federation.open(self.home)


@pytest.fixture
def user(tmp_path):
    user = CliUser(tmp_path)
    Federation.create(user.home).close()
    return user


def test_run_requires_deployed_home(tmp_path):
    assert "fedledger deploy" in CliUser(tmp_path).run_expecting_error()
    assert not (tmp_path / "home").exists()


def test_invalid_options_are_rejected_before_any_write(user):
    user.table.write_text(user.table.read_text().replace("north", "n" * 400))
    for options, expected_message in [
        (["--model", "forest"], "no model 'forest'"),
        (["--attack", "label-flip"], "Cannot read the attack"),
        (["--clients", "5000"], "Lower --clients"),
        (["--client-column", "site", "--clients", "2"], "Leave out --clients"),
        (["--skew", "nan"], "--skew"),
        (["--client-column", "site"], "200 bytes"),
    ]:
        assert expected_message in user.run_expecting_error(*options)
    with user.open() as federation:
        assert not federation.initialised
        assert federation.clients() == []


@pytest.mark.slow
def test_only_attackers_are_excluded_and_model_converges(user):
    result = user.run("--clients", 10, "--attack", "noise:0.2", rounds=6)
    assert len(result["attackers"]) == 2
    assert result["excluded"] and set(result["excluded"]) <= set(result["attackers"])
    assert result["test"]["accuracy"] > 0.9
    with user.open() as federation:
        assert result["head"] == {"round": 6, "model": federation.head.model}
        assert federation.verify().ok


@pytest.mark.slow
def test_resumed_run_matches_single_longer_run(user, tmp_path_factory):
    other = CliUser(tmp_path_factory.mktemp("other"))
    Federation.create(other.home).close()
    user.run("--clients", 3, "--skew", 2, "--seed", 5)
    assert user.run()["head"] == other.run("--clients", 3, "--skew", 2, "--seed", 5, rounds=2)["head"]


def test_resumed_run_keeps_bans_adds_clients_and_rejects_changed_data(user):
    user.run("--clients", 3)
    with user.open() as federation:
        federation.ban("client-002", reason="test")
    resumed = user.run("--clients", 4, "--seed", 9)
    assert resumed["rounds"][0]["accepted"] == ["client-001", "client-003", "client-004"]
    assert resumed["excluded"] == ["client-002"]
    assert "only one run uses 'rate'" in user.run_expecting_error("--drop", "rate")
    assert "began with --skew 0.5, and this run has --skew 2" in user.run_expecting_error("--skew", 2)
    assert "began with --model mlp" in user.run_expecting_error("--model", "hybrid")
    assert "began with no --epsilon" in user.run_expecting_error("--epsilon", 1)
    write_table(user.table, seed=1)
    assert "other rows" in user.run_expecting_error()


def test_screening_is_restored_after_completed_or_killed_unscreened_run(user):
    result = user.run("--clients", 4, "--attack", "noise:0.25", "--no-screening")
    assert not result["screening"]
    assert len(result["rounds"][0]["accepted"]) == 4
    with user.open() as federation:
        assert federation.policy.screening
        federation.set_policy(replace(federation.policy, screening=False), reason=session._DISABLE_REASON)
    assert user.run()["screening"]
    with user.open() as federation:
        federation.set_policy(replace(federation.policy, screening=False), reason="the members want it so")
    assert "screening off" in user.invoke_cli("run", "--data", user.table, "--label", "label", "--rounds", 1).stderr


def test_client_names_are_case_insensitive(user):
    user.run("--client-column", "site")
    user.table.write_text(user.table.read_text().replace("north", "North"))
    assert user.run("--client-column", "site")["rounds"][0]["accepted"] == ["007", "north", "south"]


def test_predict_scores_new_rows_with_any_checkpoint(user, tmp_path):
    result = user.run("--client-column", "site", rounds=2)
    assert result["rounds"][0]["accepted"] == ["007", "north", "south"]
    new_file = tmp_path / "new.csv"
    new_file.write_text("PROTO;extra;bytes;rate\nudp;x;2000;3,5\nsctp;y;50;-1\n")
    scores = json.loads(user.invoke_cli("predict", new_file, "--json").stdout)
    assert scores["model"] == result["head"]["model"]
    assert [(row["row"], row["prediction"]) for row in scores["predictions"]] == [(1, "=attack"), (2, "normal")]
    assert (
        json.loads(user.invoke_cli("predict", new_file, "--round", 0, "--json").stdout)["predictions"]
        != scores["predictions"]
    )
    assert next(csv.DictReader(user.invoke_cli("predict", new_file).stdout.splitlines()))["prediction"] == "'=attack"
    assert json.loads(user.invoke_cli("predict", user.table, "--json").stdout)["test"]["accuracy"] > 0.85
    new_file.write_text("proto,bytes\nudp,1\n")
    assert "no column 'rate'" in user.invoke_cli("predict", new_file, status=2).stderr


def test_external_model_is_rejected_by_run_and_predict(user):
    with user.open() as federation:
        federation.initialise({"w": np.zeros(2, np.float32)})
    assert "not made by `fedledger run`" in user.run_expecting_error()
    assert "not made by `fedledger run`" in user.invoke_cli("predict", user.table, status=2).stderr


@pytest.mark.slow
def test_regression_over_windows_of_several_files(user, tmp_path):
    paths = [tmp_path / f"pump{number}.tsv" for number in range(3)]
    for number, path in enumerate(paths):
        signal = np.random.default_rng(number).normal(size=600)
        np.savetxt(path, np.column_stack([signal, 500 + 100 * np.roll(signal, 1)]), delimiter="\t")
    options = "--no-header", "--label", 2, "--regression", "--window", 3, "--client-per-file", "--rounds", 4, "--json"
    result = json.loads(user.invoke_cli("run", "--data", *paths, *options).stdout)
    assert result["rounds"][0]["accepted"] == ["pump0", "pump1", "pump2"]
    assert result["test"]["rmse"] < 20
    scores = json.loads(user.invoke_cli("predict", paths[2], "--no-header", "--json").stdout)["predictions"]
    assert scores[0]["row"] == 3
    assert np.abs([row["prediction"] for row in scores] - (500 + 100 * signal[1:-1])).mean() < 20


@pytest.mark.slow
def test_epsilon_accumulates_across_runs_and_rollback(user):
    pytest.importorskip("opacus")
    first = user.run("--clients", 3, "--epsilon", 4, rounds=2)
    assert 3.9 < first["epsilon"] <= 4
    assert first["rounds"][-1]["rejected"] == {}
    with user.open() as federation:
        federation.rollback(to=0, reason="test")
    assert 4.9 < user.run("--epsilon", 1)["epsilon"] <= 5
    assert "began with --epsilon" in user.run_expecting_error()


@pytest.mark.slow
def test_compressed_updates_over_a_simulated_network(user):
    pytest.importorskip("simpy")
    result = user.run("--clients", 3, "--network", "5g", "--compress", "int8", rounds=2)
    assert result["network"]["simulated"]
    assert 0 < result["network"]["ledger_share_of_bytes"] < 1
    assert result["test"]["accuracy"] > 0.8


@pytest.mark.slow
def test_demo_bans_attackers_and_recovers_accuracy(tmp_path):
    user = CliUser(tmp_path)
    incident = json.loads(user.invoke_cli("demo", "--json").stdout)
    accuracy = incident["accuracy"]
    assert incident["ok"]
    assert incident["banned"] == incident["attackers"]
    assert accuracy["poisoned"] + 0.05 < accuracy["clean"] == accuracy["rolled_back"] <= accuracy["final"]
    assert "left as it is" in user.invoke_cli("demo").stderr


@pytest.mark.slow
@pytest.mark.data
def test_unsw_nb15_with_label_flippers(user, shared_dir):
    user.table = shared_dir / "data/unsw_nb15/UNSW_NB15_testing-set.csv"
    result = user.run("--drop", "id", "--drop", "attack_cat", "--clients", 40, "--attack", "label-flip:0.15", rounds=20)
    assert result["test"]["accuracy"] >= 0.92
