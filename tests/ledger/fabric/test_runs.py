"""End-to-end runs on a real network."""

import json
import threading
from pathlib import Path

import psutil
import pytest

from fedledger import Federation
from ledger.fabric.gateway import Gateway
from tests.support.cli import run_cli, run_cli_json
from tests.support.record_builder import read_chain_records
from tests.support.rounds import UNSCREENED, create_federation_with_clients, get_constant_value, run_round_with_updates

pytestmark = pytest.mark.fabric


@pytest.fixture
def chain(fabric_network):
    return f"fabric:{fabric_network.get_status().profile}"


@pytest.mark.parametrize("service_name", ["orderer", "org1-peer", "org2-peer", "org1-chaincode"])
def test_round_completes_after_service_is_killed(fabric_network, chain, tmp_path, monkeypatch, service_name):
    """The service is killed after the batch is submitted to the orderer, and before its commit status is known."""
    (pid,) = (service.pid for service in fabric_network.get_status().services if service.name == service_name)
    federation, _ = create_federation_with_clients(tmp_path, chain=chain)
    before = len(read_chain_records(federation.ledger.chain))
    original_submit = Gateway._submit_to_orderer
    submissions = []
    restart = threading.Timer(1, fabric_network.start)

    def submit_then_kill(*arguments):
        original_submit(*arguments)
        submissions.append(None)
        if len(submissions) == 2:  # the first opens the round
            psutil.Process(pid).kill()
            restart.start()

    monkeypatch.setattr(Gateway, "_submit_to_orderer", submit_then_kill)
    with federation:
        result = run_round_with_updates(federation, {"a": 1, "b": 2, "c": 6})
        restart.join()
        assert (result.number, result.accepted, get_constant_value(result.model)) == (1, ["a", "b", "c"], 3)
        assert len(read_chain_records(federation.ledger.chain)) == before + 3
        with federation.ledger.open_view() as view:
            assert len(view.records.get_batches(1)) == 1
        assert federation.verify().ok
    status = fabric_network.get_status()
    assert status.running and pid not in [service.pid for service in status.services]


def test_second_organization_joins_binds_msp_and_votes(fabric_network, chain, tmp_path):
    north, south, request, welcome = (tmp_path / name for name in ("north", "south", "request", "welcome"))
    run_cli(north, "deploy", "--chain", chain, "--member", "north")
    run_cli(south, "member", "request", "south", "--out", request)
    run_cli(north, "member", "admit", request, "--reason", "a partner")
    run_cli(north, "member", "welcome", welcome)
    proposal = run_cli_json(north, "member", "quota", "south", 5, "--reason", "enough")["id"]
    fabric_network.start()  # commits through each peer, so both have all of the above
    run_cli(south, "join", welcome, "--chain", f"fabric:{fabric_network.get_status().profiles['Org2MSP']}")
    assert "fedledger fabric tie" in run_cli(south, "proposal", "approve", proposal, status=2).stderr
    assert run_cli_json(south, "fabric", "tie")["members"] == {"north": "Org1MSP", "south": "Org2MSP"}
    assert run_cli_json(south, "proposal", "approve", proposal)["status"] == "executed"


def test_misspelled_member_in_profile_logs_warning(fabric_network, tmp_path, caplog):
    profile = Path(fabric_network.get_status().profile)
    misspelled = profile.with_name("misspelled.json")
    misspelled.write_text(json.dumps(json.loads(profile.read_text()) | {"members": {"suoth": "Org2MSP"}}))
    Federation.create(tmp_path, members=("north", "south"), chain=f"fabric:{misspelled}").close()
    assert "'suoth', who is not a founder" in caplog.text


def test_the_flower_strategy_runs_on_fabric(chain, tmp_path):
    from fedledger.flower import AuditedFedAvg
    from tests.support.flower import LocalGrid, build_client_app, build_initial_arrays, create_site

    grid = LocalGrid()
    with Federation.create(tmp_path / "server", policy=UNSCREENED, chain=chain) as federation:
        for number in range(3):
            create_site(federation, tmp_path / f"site-{number}", True)
            grid.connect(
                build_client_app(), {"fedledger-site": str(tmp_path / f"site-{number}"), "partition-id": number}
            )
        AuditedFedAvg(tmp_path / "server").start(grid, build_initial_arrays(), 2)
        assert federation.head.round == 2 and federation.verify().ok


@pytest.mark.data
def test_a_poisoned_run_on_real_traffic_with_rollback_and_audit(chain, shared_dir, tmp_path):
    data = shared_dir / "data/unsw_nb15/UNSW_NB15_testing-set.csv"
    training = ("run", "--data", data, "--label", "label", "--drop", "id", "--drop", "attack_cat", "--clients", 20)
    training += ("--rounds", 5, "--attack", "label-flip:0.15", "--seed", 1)
    home = tmp_path / "fabric"
    run_cli(home, "deploy", "--chain", chain)
    run_cli(tmp_path / "embedded", "deploy")
    result = run_cli_json(home, *training)
    assert result["head"]["model"] == run_cli_json(tmp_path / "embedded", *training)["head"]["model"]
    assert result["excluded"] and set(result["excluded"]) <= set(result["attackers"])
    run_cli(home, "rollback", "--to", 2, "--reason", "a test")
    assert run_cli_json(home, "status")["head"]["round"] == 2
    assert run_cli_json(home, "audit", "verify")["ok"]
