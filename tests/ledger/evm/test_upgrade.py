"""Contract versions, and `fedledger upgrade` from version 1 to a second version that the tests derive from it."""

import hashlib
import json
import shutil
from contextlib import closing

import pytest
from eth_hash.auto import keccak

from fedledger import Federation, FedLedgerError, Policy, join, move
from fedledger.migration.upgrade import VersionedPart, upgrade
from ledger.chains.base import CodeVersion
from ledger.errors import ChainError, RuleViolationError
from ledger.evm import contract, embedded, rpc
from ledger.evm.inspection import inspecting
from ledger.records import commands
from ledger.records.actions import MigrateChain
from ledger.storage.home import Home
from tests.compat.releases import RELEASES
from tests.ledger.evm.proxy import run_proxy
from tests.support.cli import run_cli, run_cli_json
from tests.support.documentation import ROOT
from tests.support.record_builder import RecordBuilder, read_chain_records
from tests.support.rounds import create_federation_with_clients, get_constant_value, run_round_with_updates

SHIPPED_DIRECTORY = contract.ARTIFACT_DIRECTORY
OLD_VERSION = contract.get_current_artifact().version
NEW_VERSION = OLD_VERSION + 1
OUTDATED_POLICY = Policy(rule="trimmed-mean", aggregation_version=1)


@pytest.fixture
def release_contract(tmp_path, monkeypatch):
    """Return a function that adds a version in which the view `latest` is called `latestRound`."""

    def release():
        directory = shutil.copytree(SHIPPED_DIRECTORY, tmp_path / "artifacts")
        text = (directory / f"Federation-{OLD_VERSION}.json").read_text()
        text = text.replace(keccak(b"latest()")[:4].hex(), keccak(b"latestRound()")[:4].hex())
        (directory / f"Federation-{NEW_VERSION}.json").write_text(text.replace('"latest"', '"latestRound"'))
        monkeypatch.setattr(contract, "ARTIFACT_DIRECTORY", directory)

    return release


@pytest.fixture(params=["embedded", pytest.param("anvil", marks=pytest.mark.anvil)])
def location(request):
    return "embedded" if request.param == "embedded" else request.getfixturevalue("anvil")


def join_home(federation, home, **options):
    welcome = home.with_suffix(".welcome")
    welcome.write_bytes(bytes(federation.council.welcome()))
    join(home, welcome, **options)
    return home


def read_contract_version(home):
    with Federation.open(home) as federation:
        return federation.ledger.chain.code_version.deployed


def test_released_artifacts_are_unchanged():
    released = json.loads((ROOT / "contracts/released.json").read_text())
    assert "1" in released
    for version, digest in released.items():
        assert hashlib.sha256((SHIPPED_DIRECTORY / f"Federation-{version}.json").read_bytes()).hexdigest() == digest


def test_nothing_changes_if_every_part_is_current(tmp_path):
    with Federation.create(tmp_path) as federation:
        before = read_chain_records(federation.ledger.chain)
        assert "Nothing has changed" in run_cli(tmp_path, "upgrade").output
        result = run_cli_json(tmp_path, "upgrade")
        assert read_chain_records(federation.ledger.chain) == before
    assert result["done"]
    assert [part["name"] for part in result["parts"]] == ["contract", "screening", "aggregation", "recovery"]


def test_an_old_contract_continues_and_then_moves_to_the_current_one(location, release_contract, tmp_path):
    with create_federation_with_clients(tmp_path / "home", "a", chain=location)[0] as federation:
        release_contract()
        federation.close()
        run_round_with_updates(federation, {"a": 1})
        assert federation.ledger.chain.code_version == CodeVersion("contract", OLD_VERSION, NEW_VERSION)
        before = read_chain_records(federation.ledger.chain)

        result = upgrade(federation)
        assert result.done and result.parts[0] == VersionedPart("contract", OLD_VERSION, NEW_VERSION)
        assert federation.ledger.chain.code_version.deployed == NEW_VERSION
        assert read_chain_records(federation.ledger.chain)[: len(before)] == before
        assert get_constant_value(run_round_with_updates(federation, {"a": 5}).model) == 5
        assert federation.verify().ok
        assert not upgrade(federation).parts[0].is_outdated


def test_an_upgrade_waits_for_its_quorum_and_other_homes_follow(location, release_contract, tmp_path):
    home = tmp_path / "home"
    with Federation.create(home, policy=OUTDATED_POLICY, members=("north", "south"), chain=location) as federation:
        other_home = join_home(federation, tmp_path / "other")
    release_contract()
    pending_result = run_cli_json(home, "upgrade")
    assert not pending_result["done"]
    assert run_cli_json(home, "upgrade") == pending_result == run_cli_json(other_home, "upgrade")
    assert read_contract_version(home) == OLD_VERSION
    contract_proposal, policy_proposal = (proposal["id"] for proposal in pending_result["proposals"])

    run_cli(home, "proposal", "approve", contract_proposal, "--as", "south")
    assert [proposal["id"] for proposal in run_cli_json(home, "upgrade")["proposals"]] == [policy_proposal]
    run_cli(home, "proposal", "approve", policy_proposal, "--as", "south")
    assert "now has its latest version" in run_cli(other_home, "upgrade").output
    assert read_contract_version(home) == read_contract_version(other_home) == NEW_VERSION
    with Federation.open(other_home) as federation:
        assert federation.policy.rule_version == 3
        assert federation.verify().ok


@pytest.mark.anvil
def test_a_home_follows_through_its_own_node_after_an_earlier_move(anvil, release_contract, tmp_path):
    with Federation.create(tmp_path / "home") as federation, run_proxy(anvil) as other_url:
        move(federation, anvil)
        other_home = join_home(federation, tmp_path / "other", chain=other_url)
        release_contract()
        assert upgrade(federation).done
        assert run_cli_json(other_home, "upgrade")["done"]
        assert Home(other_home).read_config().chain == federation.ledger.config.chain.replace(anvil, other_url)


# An upgrade writes the copied records, the proposal and its copy, the reopening and the home's address.
@pytest.mark.slow
@pytest.mark.parametrize("write_index", range(6))
def test_an_interrupted_upgrade_resumes(location, release_contract, tmp_path, monkeypatch, write_index):
    home = tmp_path / "home"
    with create_federation_with_clients(home, "a", chain=location)[0] as federation:
        record_count = len(read_chain_records(federation.ledger.chain))
        chain_class = type(federation.ledger.chain)
    release_contract()
    write_indices = iter(range(100))

    def interrupt_after(write):
        def interrupting_write(*arguments):
            write(*arguments)
            if next(write_indices) == write_index:
                raise KeyboardInterrupt

        return interrupting_write

    with Federation.open(home) as federation, monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(chain_class, "append", interrupt_after(chain_class.append))
        patch.setattr(Home, "write_config", interrupt_after(Home.write_config))
        upgrade(federation)
    with Federation.open(home) as federation:
        assert upgrade(federation).done
        assert federation.ledger.chain.code_version.deployed == NEW_VERSION
        assert len(read_chain_records(federation.ledger.chain)) == record_count + 2


@pytest.mark.slow
def test_a_home_of_the_first_release_upgrades(release_contract, tmp_path, monkeypatch):
    RELEASES[0].extract_fixture("federation", tmp_path)
    monkeypatch.chdir(tmp_path)
    release_contract()
    with Federation.open("home") as federation:
        assert federation.ledger.chain.code_version.deployed == 1
        head = federation.head
        while pending := upgrade(federation).proposals:
            federation.as_member(pending[0].waiting_for[0]).proposals.approve(pending[0].id)
        assert federation.ledger.chain.code_version.deployed == NEW_VERSION
        assert federation.head == head and federation.verify().ok


def test_a_proposal_whose_reason_names_another_contract_is_reported(release_contract, tmp_path):
    with Federation.create(tmp_path / "home", members=("north", "south")) as federation:
        release_contract()
        (proposal,) = upgrade(federation).proposals
        federation.proposals.withdraw(proposal.id)
        federation.proposals.propose([MigrateChain(federation.ledger.chain.identity, bytes(32))], proposal.reason)
        with pytest.raises(FedLedgerError, match="Do not approve it"):
            upgrade(federation)


def test_an_outdated_policy_alone_deploys_nothing(tmp_path):
    with Federation.create(tmp_path, policy=OUTDATED_POLICY) as federation:
        address = federation.ledger.config.chain
        result = upgrade(federation)
        assert result.done
        assert [part for part in result.parts if part.is_outdated] == [VersionedPart("aggregation", 1, 3)]
        assert (federation.policy, federation.policy.rule_version) == (OUTDATED_POLICY, 3)
        assert federation.ledger.config.chain == address


def test_a_chain_with_upgrade_instructions_gets_them_and_no_move(tmp_path, monkeypatch):
    Federation.create(tmp_path).close()
    monkeypatch.setattr(embedded.EmbeddedChain, "code_version", CodeVersion("chaincode", 1, 2, "Install.\nApprove."))
    assert run_cli(tmp_path, "upgrade").output.endswith("Install.\nApprove.\n")
    result = run_cli_json(tmp_path, "upgrade")
    assert (result["done"], result["proposals"]) == (False, [])


def test_unknown_code_says_to_upgrade_fedledger(location, release_contract, tmp_path, monkeypatch):
    backend = embedded if location == "embedded" else rpc
    release_contract()
    address = backend.create(location, tmp_path, RecordBuilder().genesis, None)
    monkeypatch.setattr(contract, "ARTIFACT_DIRECTORY", SHIPPED_DIRECTORY)
    with pytest.raises(ChainError, match="Upgrade fedledger"):
        backend.connect(address, tmp_path)


def test_each_chain_uses_the_abi_and_errors_of_its_version(release_contract, tmp_path):
    author = RecordBuilder()
    old_address = embedded.create("embedded", tmp_path, author.genesis, None)
    release_contract()
    new_address = embedded.create("embedded", tmp_path, author.genesis, None)
    for address, view in [(old_address, "latest"), (new_address, "latestRound")]:
        with closing(embedded.connect(address, tmp_path)) as chain:
            with pytest.raises(RuleViolationError, match="no client to enrol") as raised:
                chain.append(author.build_record(commands.Enroll(())), None)
            assert ("run `fedledger upgrade`" in str(raised.value)) == (address == old_address)
            with inspecting(chain) as deployed:
                assert deployed.functions[view]().call() == 0
