"""Deletion of pruned tensors, in exclusive and in shared evidence stores."""

import random
import shutil

import pytest

from fedledger import Federation, FedLedgerError, attest
from fedledger.governance import pruning
from fl_core.model import tensors
from ledger.records.commands import Propose, Vote
from ledger.records.encoding import sha256
from ledger.storage.evidence import FileEvidenceStore
from tests.support.malicious_coordinator import intercept_commands
from tests.support.rounds import (
    admit_member,
    build_constant_model,
    create_federation_with_clients,
    list_stored_values,
    run_round_with_updates,
    sign_update,
)


def intercept_deletion(monkeypatch, before=lambda: None, after=lambda: None):
    """Call the hooks around the first deletion from a directory."""
    delete = FileEvidenceStore.delete

    def delete_with_hooks(evidence, digest):
        monkeypatch.setattr(FileEvidenceStore, "delete", delete)
        before()
        delete(evidence, digest)
        after()

    monkeypatch.setattr(FileEvidenceStore, "delete", delete_with_hooks)


class Crash(BaseException):
    pass


def raise_crash():
    raise Crash


@pytest.fixture
def pending_prune(tmp_path):
    """The coordinator, a voter in another home, and a proposal to prune the updates 1 and 3, whose mean is 2."""
    coordinator, _ = create_federation_with_clients(tmp_path / "coordinator", evidence=str(tmp_path / "store"))
    run_round_with_updates(coordinator, {"a": 1, "b": 3})
    voter = admit_member(coordinator, tmp_path / "voter")
    proposal = coordinator.council.prune(1, reason="retention")
    assert proposal.status == "pending"
    return coordinator, voter, proposal.id


@pytest.fixture
def flat_layout(monkeypatch):
    """Deploy as 0.1.0 does: the files of each federation are stored directly in the given directory."""
    monkeypatch.setattr("ledger.genesis.build_store_url", lambda url, _: url)


def test_new_federations_in_one_directory_prune_independently(tmp_path):
    first, second = (
        create_federation_with_clients(tmp_path / name, evidence=str(tmp_path / "store"))[0] for name in ("1", "2")
    )
    for federation in (first, second):
        run_round_with_updates(federation, {"a": 1, "b": 3})
    first.council.prune(1, reason="retention")
    assert list_stored_values(first) == [2]
    assert second.verify(strict=True).ok


@pytest.mark.parametrize("usage", ["update", "model", "initial model", "attachment"])
def test_shared_flat_store_keeps_what_another_federation_uses(tmp_path, flat_layout, caplog, usage):
    store = str(tmp_path / "store")
    first, _ = create_federation_with_clients(tmp_path / "first", evidence=store)
    run_round_with_updates(first, {"a": 5, "b": 9})
    second, _ = create_federation_with_clients(
        tmp_path / "second",
        model=build_constant_model(5 if usage == "initial model" else 0),
        attachments={"extra": tensors.encode(build_constant_model(5))} if usage == "attachment" else None,
        evidence=store,
    )
    if updates := {"update": {"a": 5, "b": 17}, "model": {"a": -10, "b": 20}}.get(usage):
        run_round_with_updates(second, updates)
    voter = admit_member(first, tmp_path / "voter")
    voter.proposals.approve(first.council.prune(1, reason="retention").id)
    run_round_with_updates(first, {"a": 1})
    assert "--shared-with" in caplog.text
    assert list_stored_values(first) == [1, 5, 7, 9]
    assert pruning.delete_pruned_in_shared_store(voter.ledger, [second.ledger]) == 1
    assert list_stored_values(first) == [1, 5, 7]
    assert first.verify().ok
    assert second.verify(strict=True).ok


def test_shared_flat_store_needs_the_home_of_each_federation_with_updates(tmp_path, flat_layout):
    first, second = (
        create_federation_with_clients(tmp_path / name, evidence=str(tmp_path / "store"))[0] for name in ("1", "2")
    )
    for federation in (first, second):
        run_round_with_updates(federation, {"a": 1, "b": 3})
        federation.council.prune(1, reason="retention")
    with pytest.raises(FedLedgerError, match=second.id):
        pruning.delete_pruned_in_shared_store(first.ledger, [])
    with pytest.raises(FedLedgerError, match="lacks the founder's key"):
        pruning.delete_pruned_in_shared_store(first.ledger, [Federation.create(tmp_path / "3").ledger])
    assert pruning.delete_pruned_in_shared_store(first.ledger, [second.ledger]) == 2


def test_flat_store_of_one_federation_is_pruned(tmp_path, flat_layout):
    federation, _ = create_federation_with_clients(tmp_path / "home", evidence=str(tmp_path / "store"))
    run_round_with_updates(federation, {"a": 1, "b": 3})
    federation.council.prune(1, reason="retention")
    assert list_stored_values(federation) == [2]


def test_key_of_a_failed_deployment_does_not_block_pruning_in_a_home(tmp_path):
    with pytest.raises(FedLedgerError):
        Federation.create(tmp_path, index="not a URL")
    federation, _ = create_federation_with_clients(tmp_path)
    run_round_with_updates(federation, {"a": 1, "b": 3})
    federation.council.prune(1, reason="retention")
    assert list_stored_values(federation) == [2]


@pytest.mark.parametrize("can_link", [True, False])
def test_deciding_vote_of_another_home_deletes_the_tensors(pending_prune, monkeypatch, can_link):
    coordinator, voter, proposal_id = pending_prune
    if not can_link:
        monkeypatch.setattr(pruning, "_link_blob", lambda *_: False)
        monkeypatch.setattr(pruning, "MAX_BACKUP_BYTES", 1)
    voter.proposals.approve(proposal_id)
    assert list_stored_values(coordinator) == [2]
    assert not (voter.ledger.home.path / "pruning").exists()
    assert coordinator.verify().ok


@pytest.mark.parametrize("forged_command", [Propose, Vote])
def test_prune_with_a_forged_approval_deletes_nothing_until_an_authentic_prune(tmp_path, caplog, forged_command):
    federation, _ = create_federation_with_clients(tmp_path / "home", members=["north", "south"])
    north = federation.as_member("north")
    south = federation.as_member("south")
    run_round_with_updates(north, {"a": 1, "b": 3})
    attest(south)
    with intercept_commands(federation, forge=(forged_command,)):
        assert south.proposals.approve(north.council.prune(1, reason="forged").id).executed
    Federation.open(tmp_path / "home")
    assert pruning.delete_pruned_in_shared_store(federation.ledger, []) == 0
    assert list_stored_values(federation) == [1, 2, 3]
    assert "fails verification" in caplog.text

    while findings := federation.verify().findings:
        south.proposals.approve(north.council.repudiate(record=findings[0].record, reason="forged").id)
    assert pruning.delete_pruned_in_shared_store(federation.ledger, []) == 0
    assert federation.verify().rests_on.recomputed == [1]

    run_round_with_updates(north, {"a": 5, "b": 7})
    attest(south)
    south.proposals.approve(north.council.prune(2, reason="retention").id)
    assert list_stored_values(federation) == [2, 6]
    assert federation.verify().ok


def test_next_command_retries_deletion_after_store_outage(pending_prune, caplog):
    coordinator, voter, proposal_id = pending_prune
    directory = coordinator.ledger.evidence.directory
    voter.status()
    unmounted = directory.rename(directory.with_name("unmounted"))
    directory.mkdir()
    assert voter.proposals.approve(proposal_id).status == "executed"
    assert "tries again" in caplog.text
    unmounted.replace(directory)
    Federation.open(voter.ledger.home.path)
    assert list_stored_values(coordinator) == [2]


def test_home_with_a_copy_of_the_store_deletes_its_own_tensors(pending_prune, tmp_path):
    coordinator, voter, proposal_id = pending_prune
    copy = shutil.copytree(coordinator.ledger.evidence.directory, tmp_path / "copy")
    voter.ledger.evidence = FileEvidenceStore(copy)
    voter.proposals.approve(proposal_id)
    assert list_stored_values(coordinator) == [1, 2, 3]
    Federation.open(coordinator.ledger.home.path)
    assert list_stored_values(coordinator) == list_stored_values(voter) == [2]


def test_tensors_of_open_round_are_not_deleted(pending_prune):
    coordinator, voter, proposal_id = pending_prune
    round_ = coordinator.open_round()
    round_.submit(sign_update(coordinator.signer("a"), round_, 1))
    voter.proposals.approve(proposal_id)
    assert list_stored_values(coordinator) == [1, 2]
    round_.close()
    assert [result.outcome for result in attest(voter)][-1] == "co-signed"


def test_closing_round_defers_deletion_because_its_model_is_not_yet_recorded(pending_prune, monkeypatch):
    coordinator, voter, proposal_id = pending_prune
    round_ = coordinator.open_round()
    for name, value in {"a": 0, "b": 6}.items():
        round_.submit(sign_update(coordinator.signer(name), round_, value))
    put = coordinator.ledger.evidence.put

    def put_then_vote(data):
        digest = put(data)
        if digest == sha256(tensors.encode(build_constant_model(3))):
            assert voter.proposals.approve(proposal_id).executed
            assert list_stored_values(coordinator) == [1, 2, 3, 6]
        return digest

    monkeypatch.setattr(coordinator.ledger.evidence, "put", put_then_vote)
    round_.close()
    assert list_stored_values(coordinator) == [2, 3, 6]


@pytest.mark.parametrize("crashes", [False, True])
def test_bytes_stored_again_during_the_deletion_are_restored(pending_prune, monkeypatch, crashes):
    coordinator, voter, proposal_id = pending_prune
    round_ = coordinator.open_round()

    def finish_round():
        for name, value in {"a": 1, "b": 3}.items():
            round_.submit(sign_update(coordinator.signer(name), round_, value))
        round_.close()

    if crashes:
        intercept_deletion(monkeypatch, finish_round, raise_crash)
        with pytest.raises(Crash):
            voter.proposals.approve(proposal_id)
        Federation.open(voter.ledger.home.path)
    else:
        intercept_deletion(monkeypatch, finish_round)
        voter.proposals.approve(proposal_id)
    assert list_stored_values(coordinator) == [1, 2, 3]
    assert coordinator.verify(strict=True).ok


@pytest.mark.parametrize("next_home", ["coordinator", "voter"])
def test_next_command_of_any_home_finishes_after_a_crash(pending_prune, monkeypatch, tmp_path, next_home):
    coordinator, voter, proposal_id = pending_prune
    intercept_deletion(monkeypatch, after=raise_crash)
    with pytest.raises(Crash):
        voter.proposals.approve(proposal_id)
    Federation.open(tmp_path / next_home)
    assert list_stored_values(coordinator) == [2]
    Federation.open(tmp_path / "voter")
    assert not (tmp_path / "voter/pruning").exists()


def test_unreadable_file_does_not_abort_scan_for_unrecorded_updates(tmp_path):
    federation, _ = create_federation_with_clients(tmp_path)
    with federation.open_round() as round_:
        round_.submit(sign_update(federation.signer("a"), round_, 1))
    for digest in (bytes(32), b"\xff" * 32):
        federation.ledger.evidence.get_path(digest).mkdir()
    federation.council.prune(1, reason="retention")
    assert list_stored_values(federation) == []


@pytest.mark.parametrize("seed", range(3))
def test_only_tensors_exclusive_to_pruned_rounds_are_deleted(tmp_path, seed):
    rng = random.Random(seed)
    federation, _ = create_federation_with_clients(tmp_path)
    rounds = [rng.sample([2, 4, 6, 8], 2) for _ in range(4)]
    for first_value, second_value in rounds:
        run_round_with_updates(federation, {"a": first_value, "b": second_value})
    through = rng.randint(2, 4)
    federation.council.prune(through, reason="retention")
    expected = {sum(values) // 2 for values in rounds}.union(*rounds[through:])
    assert list_stored_values(federation) == sorted(expected)
