"""A real SuperLink and three SuperNodes, as separate processes on loopback."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.flower_runtime import FlowerRuntime
from fedledger import Federation

pytestmark = pytest.mark.flower

APP = Path(__file__).with_name("app")
SITES = ["steady", "restarted", "poisoner"]


def run_cli(*arguments):
    command = [Path(sys.executable).with_name("fedledger"), *arguments]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def enroll_sites(directory, home):
    for name in SITES:
        run_cli("client", "request", name, "--home", directory / name, "--out", directory / f"{name}.request")
    requests = [directory / f"{name}.request" for name in SITES]
    run_cli("client", "enroll", *requests, "--welcome", directory / "welcome", "--home", home)
    for name in SITES:
        run_cli("join", directory / "welcome", "--home", directory / name)


def get_acceptance_by_sender(federation, round_number):
    with federation.ledger.open_view() as view:
        rows = view.audit_log.query_updates(round=round_number)
        return {view.state.clients[row.entry.client].name: bool(row.decision.weight) for row in rows}


def test_run_tolerates_poisoning_and_node_and_server_crashes(tmp_path):
    home = tmp_path / "home"
    first_sync = tmp_path / "first"
    second_sync = tmp_path / "second"
    first_sync.mkdir()
    second_sync.mkdir()
    run_cli("deploy", "--home", home)
    enroll_sites(tmp_path, home)

    with FlowerRuntime(tmp_path, simulation=False) as flower, Federation.open(home) as federation:

        def start_node(name):
            config = {"fedledger-site": str(tmp_path / name), "seed": SITES.index(name), "poison": name == "poisoner"}
            flower.start_supernode(name, config)

        flower.start_superlink()
        for name in SITES:
            start_node(name)
        flower.start_run(APP, {"home": str(home), "sync-directory": str(first_sync), "rounds": 4})
        flower.wait_until((first_sync / "done-1").exists)
        flower.kill_process("restarted")
        (first_sync / "continue-1").touch()
        flower.wait_until((first_sync / "done-2").exists)
        start_node("restarted")
        (first_sync / "continue-2").touch()
        flower.wait_until((first_sync / "done-3").exists)
        (first_sync / "continue-3").touch()
        flower.wait_until(lambda: any(entry.round == 4 for entry in federation.log()))
        flower.kill_process("link")
        flower.kill_process("run")

        flower.start_superlink()
        flower.start_run(APP, {"home": str(home), "sync-directory": str(second_sync), "rounds": 2, "evaluate": 1.0})
        flower.wait_until((second_sync / "done-1").exists)
        run_cli("client", "ban", "poisoner", "--reason", "flips labels", "--home", home)
        (second_sync / "continue-1").touch()
        (second_sync / "continue-2").touch()
        log = flower.wait_for_run()

        expected = {"steady": True, "restarted": True, "poisoner": False}
        assert [get_acceptance_by_sender(federation, round_number) for round_number in (1, 3, 5)] == [expected] * 3
        assert get_acceptance_by_sender(federation, 2).keys() == {"steady", "poisoner"}
        assert get_acceptance_by_sender(federation, 4) == {}
        assert get_acceptance_by_sender(federation, 6) == {"steady": True, "restarted": True}
        assert federation.head.round == 6
        assert "resuming from the head" in log and "'hits'" in log

    receipts = sorted((tmp_path / "restarted" / "receipts").iterdir())
    assert {int(path.name[:6]) for path in receipts if path.suffix == ".acknowledgement"} >= {5, 6}
    options = [part for path in receipts for part in ("--receipt", path)]
    assert json.loads(run_cli("audit", "verify", "--json", "--home", home, *options))["ok"]
