"""Migration between chains. It is chain-independent, so its edge cases run between two embedded chains."""

from contextlib import closing

import pytest

from fedledger import Federation, FedLedgerError, join, move
from ledger.chains.base import get_backend
from ledger.errors import RuleViolationError
from ledger.evm.embedded import EmbeddedChain
from ledger.records.commands import Publish
from ledger.records.encoding import ZERO_DIGEST
from ledger.records.signed import Record
from ledger.storage.home import Home
from tests.support.cli import run_cli, run_cli_json
from tests.support.record_builder import read_chain_records
from tests.support.rounds import create_federation_with_clients, get_constant_value, run_round_with_updates


def append_directly(federation, address):
    record = Record.create(
        Publish("note", ZERO_DIGEST), federation.ledger.federation, federation.actor.get_signing_key()
    )
    with closing(get_backend(address).connect(address, federation.ledger.home.chain_directory)) as chain:
        chain.append(record, federation.ledger.evidence.get)


@pytest.fixture
def destination(tmp_path):
    return f"embedded:{tmp_path / 'there'}"


@pytest.fixture
def single_member(tmp_path):
    with create_federation_with_clients(tmp_path / "home", "a")[0] as federation:
        yield federation


@pytest.fixture
def two_members(tmp_path):
    with Federation.create(tmp_path / "home", members=("north", "south")) as federation:
        yield federation


def test_move_closes_old_chain_and_preserves_history(single_member, destination, tmp_path):
    run_round_with_updates(single_member, {"a": 1})
    old_address = single_member.ledger.config.chain
    before = read_chain_records(single_member.ledger.chain)
    assert move(single_member, destination).done
    with pytest.raises(RuleViolationError):
        append_directly(single_member, old_address)
    assert move(single_member, f"embedded:{tmp_path / 'further'}").done
    assert read_chain_records(single_member.ledger.chain)[: len(before)] == before
    result = run_round_with_updates(single_member, {"a": 5})
    assert (result.number, get_constant_value(result.model)) == (2, 5)
    assert single_member.verify().ok


# A move writes two copies, the proposal, its copy, the reopening and the home's address.
@pytest.mark.slow
@pytest.mark.parametrize("crash_index", range(6))
def test_interrupted_move_is_completed_by_retry(single_member, destination, monkeypatch, crash_index):
    count = len(read_chain_records(single_member.ledger.chain))
    write_counter = iter(range(100))

    def crash_after(original):
        def write(*arguments):
            original(*arguments)
            if next(write_counter) == crash_index:
                raise KeyboardInterrupt

        return write

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(EmbeddedChain, "append", crash_after(EmbeddedChain.append))
        patch.setattr(Home, "write_config", crash_after(Home.write_config))
        move(single_member, destination)
    with Federation.open(single_member.ledger.home.path) as federation:
        assert move(federation, destination).done
        assert federation.ledger.config.chain.startswith(destination) and not federation.status().moved
        assert len(read_chain_records(federation.ledger.chain)) == count + 2


def test_move_waits_for_quorum_and_second_home_switches_chain(two_members, destination, tmp_path):
    home = two_members.ledger.home.path
    other = tmp_path / "other"
    (tmp_path / "welcome").write_bytes(bytes(two_members.council.welcome()))
    join(other, tmp_path / "welcome")
    pending = run_cli_json(home, "move", "--to", destination)
    assert not pending["done"] and run_cli_json(home, "move", "--to", destination) == pending
    assert "already proposed" in run_cli(home, "move", "--to", f"{destination}2", status=2).stderr
    two_members.publish("note", b"published during the vote")
    run_cli(home, "proposal", "approve", pending["proposal"]["id"], "--as", "south")
    assert "voted to continue on a different" in run_cli(home, "move", "--to", f"{destination}2", status=2).stderr
    assert run_cli_json(home, "move", "--to", destination)["done"]
    assert run_cli_json(other, "status")["moved"]
    assert run_cli_json(other, "move", "--to", pending["address"])["done"]
    assert run_cli_json(other, "status")["history"] == run_cli_json(home, "status")["history"]


def test_record_rejected_by_destination_leaves_old_chain_open(single_member, destination, monkeypatch):
    def reject_record(*_):
        raise RuleViolationError("too large")

    with (
        monkeypatch.context() as patch,
        pytest.raises(RuleViolationError, match="refuses record 1 of the history: too large"),
    ):
        patch.setattr(EmbeddedChain, "append", reject_record)
        move(single_member, destination)
    assert run_round_with_updates(single_member, {"a": 1}).accepted == ["a"]


def test_diverged_destination_can_be_replaced(two_members, destination):
    pending = move(two_members, destination)
    append_directly(two_members, pending.address)
    with pytest.raises(FedLedgerError, match="differs from this one at record 1"):
        move(two_members, destination)
    two_members.as_member("south").proposals.approve(pending.proposal.id)
    assert move(two_members, f"{destination}2", elsewhere=True).done
    assert not two_members.status().moved


def test_move_to_current_chain_changes_nothing(single_member):
    assert move(single_member, "embedded").address == single_member.ledger.config.chain
    assert not single_member.log(kinds=["move"])
