"""Decisions depend only on verified state: the index, the chain file and bundles may be edited, replaced or stale."""

import multiprocessing
import random
import shutil
import sqlite3
import threading
from contextlib import closing

import msgspec
import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from fedledger import (
    Attestation,
    Federation,
    FedLedgerError,
    Policy,
    accept_restore,
    attest,
    export_bundle,
    export_model,
    join,
    move,
    verify,
)
from fedledger.auditing.attestation import follow
from fedledger.cli.main import main
from fl_core.audit import ReplayedHistory
from ledger.chains.memory import connect, open_in_memory_chain
from ledger.errors import ChainError, MissingEvidenceError
from ledger.records.commands import Publish
from ledger.records.signed import Record
from ledger.rules.state import RoundState
from ledger.storage.trusted_roots import HistoryRegressionError
from tests.support import malicious_coordinator, rounds


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    home = tmp_path_factory.mktemp("template") / "home"
    with malicious_coordinator.create_federation(home, rounds=2) as federation:
        attest(federation.as_member("south"))
        federation.publish("alerts", b"payload")
        federation.ban("eve", reason="pending")
    return home


@pytest.fixture
def home(template, tmp_path):
    return shutil.copytree(template, tmp_path / "home")


def run_sql(home, statement, *parameters):
    with closing(sqlite3.connect(home / "index.sqlite")) as connection, connection:
        return connection.execute(statement, parameters).fetchall()


def edit_round(home, number, edit):
    ((value,),) = run_sql(home, "SELECT value FROM state WHERE path = ?", f"round/{number}")
    edited = msgspec.msgpack.encode(edit(msgspec.msgpack.decode(value, type=RoundState)))
    run_sql(home, "UPDATE state SET value = ? WHERE path = ?", edited, f"round/{number}")


def read_verified_values(home):
    with Federation.open(home) as federation, federation.ledger.open_view() as view:
        return (
            federation.status(),
            federation.model["w"].tobytes(),
            federation.clients(),
            federation.statements("alerts"),
            view.state.rounds.get_many(range(3)),
            view.records.get_decisions(2),
            view.records.get_all(),
            view.records.signal_history.read_signals(federation.ledger.evidence, range(5), 1),
        )


def delete_index(home):
    for file in home.glob("index.sqlite*"):
        file.unlink()


def test_an_edited_state_row_does_not_change_the_model(home):
    expected = read_verified_values(home)
    with Federation.open(home) as federation:
        foreign = bytes.fromhex(federation.round(1).model)
    edit_round(home, 2, lambda round_: replace(round_, checkpoint=replace(round_.checkpoint, model=foreign)))
    assert read_verified_values(home) == expected


def test_a_round_marked_pruned_in_the_index_keeps_its_updates(home):
    edit_round(home, 2, lambda round_: replace(round_, pruned=True))
    with Federation.open(home) as federation:
        malicious_coordinator.approve_proposal(federation, federation.council.prune(1, reason="retention"))
        assert federation.verify().rests_on.recomputed == [2]


@pytest.mark.parametrize("seed", range(12))
def test_no_edit_of_the_index_changes_a_verified_value(home, seed):
    expected = read_verified_values(home)
    generator = random.Random(seed)
    table, column = generator.choice(
        [("state", "value"), ("state", "value"), ("records", "raw"), ("records", "decisions"), ("position", "value")]
    )
    rows = run_sql(home, f"SELECT rowid, {column} FROM {table}")
    for row_id, value in generator.sample(rows, max(1, len(rows) // 8)):
        replacement = generator.choice([None, "text", value[::-1], generator.choice(rows)[1]])
        if replacement is None:
            run_sql(home, f"DELETE FROM {table} WHERE rowid = ?", row_id)
        else:
            run_sql(home, f"UPDATE {table} SET {column} = ? WHERE rowid = ?", replacement, row_id)
    assert read_verified_values(home) == expected
    with Federation.open(home) as federation:
        malicious_coordinator.run_round(federation)
        assert federation.verify(strict=True).ok


def test_the_index_of_another_history_is_rebuilt(home, template, tmp_path):
    fork = shutil.copytree(template, tmp_path / "fork")
    with Federation.open(fork) as federation:
        malicious_coordinator.run_round(federation)
    expected = read_verified_values(home)
    shutil.copy(fork / "index.sqlite", home)
    assert read_verified_values(home) == expected


def test_reading_an_intact_index_replays_no_record(home, monkeypatch):
    monkeypatch.setattr("ledger.rules.replay.RecordReplayer.apply_committed", None)
    assert read_verified_values(home)[0].head.round == 2


@pytest.mark.parametrize("keeps_index", [True, False])
@pytest.mark.parametrize("is_forked", [True, False])
def test_an_older_chain_is_refused_until_the_restore_is_accepted(home, template, tmp_path, keeps_index, is_forked):
    backup = shutil.copytree(template, tmp_path / "backup")
    with Federation.open(home) as federation:
        malicious_coordinator.approve_proposal(federation, federation.ban("ann", reason="poison"))
    with Federation.open(backup) as federation:
        for _ in range(is_forked):
            malicious_coordinator.run_round(federation)
        restored_root = federation.status().history
    shutil.rmtree(home / "chain")
    shutil.copytree(backup / "chain", home / "chain")
    shutil.copytree(backup / "evidence", home / "evidence", dirs_exist_ok=True)
    if not keeps_index:
        delete_index(home)

    with Federation.open(home) as federation:
        for operation in (
            federation.open_round,
            federation.status,
            lambda: export_model(federation, tmp_path / "model.safetensors"),
            lambda: export_bundle(federation, tmp_path / "bundle.zip"),
        ):
            with pytest.raises(HistoryRegressionError, match="accept-restore"):
                operation()
        assert [finding.rule for finding in federation.verify().findings] == ["trusted-root"]

    result = CliRunner().invoke(main, ["accept-restore", "--home", str(home)])
    assert result.exit_code == 0 and restored_root in result.output
    with Federation.open(home) as federation:
        assert "ann" in malicious_coordinator.run_round(federation).accepted
        assert federation.verify().ok


@pytest.mark.parametrize("extra_record_count", [0, 1, 2])
def test_a_fork_that_is_restored_with_its_index_is_refused(home, template, tmp_path, extra_record_count):
    fork = shutil.copytree(template, tmp_path / "fork")
    with Federation.open(home) as federation:
        federation.publish("alerts", b"only in the home")
    with Federation.open(fork) as federation:
        for _ in range(1 + (extra_record_count == 2)):
            federation.publish("alerts", b"only in the fork")
        if extra_record_count == 1:  # the index matches the trusted root, and the chain is ahead of it
            malicious_coordinator.append_unchecked(
                federation, malicious_coordinator.sign_command(federation, Publish("unindexed", bytes(32)))
            )
    shutil.rmtree(home / "chain")
    shutil.copytree(fork / "chain", home / "chain")
    for file in fork.glob("index.*"):
        shutil.copy(file, home)
    with Federation.open(home) as federation, pytest.raises(HistoryRegressionError, match="forked"):
        federation.status()


def test_a_prune_after_an_accepted_restore_deletes_its_tensors(home, template):
    def prune_and_list_deleted():
        before = set((home / "evidence").iterdir())
        with Federation.open(home) as federation:
            malicious_coordinator.approve_proposal(federation, federation.council.prune(1, reason="retention"))
        return before - set((home / "evidence").iterdir())

    expected = prune_and_list_deleted()
    shutil.rmtree(home / "chain")
    for name in ("chain", "evidence"):
        shutil.copytree(template / name, home / name, dirs_exist_ok=True)
    accept_restore(home)
    assert len(expected) == len(malicious_coordinator.CLIENTS)
    assert prune_and_list_deleted() == expected


def test_an_open_handle_continues_on_the_chain_that_its_home_moved_to(home, tmp_path):
    with Federation.open(home, member="west") as stale, Federation.open(home) as federation:
        attestations = follow(stale, interval=0, on_outage=pytest.fail)
        assert [next(attestations).round for _ in range(3)] == [0, 1, 2]
        destination = f"embedded:{tmp_path / 'destination'}"
        malicious_coordinator.approve_proposal(federation, move(federation, destination).proposal)
        assert move(federation, destination).done
        malicious_coordinator.run_round(federation)
        assert stale.head.round == 3
        assert next(attestations) == Attestation(3, "co-signed")
        assert stale.verify().ok


@pytest.fixture
def concurrent_prune(home, monkeypatch):
    """Prune round 2 after the next audit or export has read the chain, and before it reads the evidence."""
    add = ReplayedHistory.add_record

    def prune_and_add(history, committed):
        monkeypatch.setattr(ReplayedHistory, "add_record", add)
        with Federation.open(home) as federation:
            malicious_coordinator.approve_proposal(federation, federation.council.prune(2, reason="retention"))
        return add(history, committed)

    monkeypatch.setattr(ReplayedHistory, "add_record", prune_and_add)


@pytest.mark.usefixtures("concurrent_prune")
def test_a_bundle_that_is_exported_during_a_prune_passes_its_audit(home, tmp_path):
    assert export_bundle(home, tmp_path / "bundle.zip", with_updates=True).damaged == 0
    assert verify(tmp_path / "bundle.zip").ok


@pytest.mark.usefixtures("concurrent_prune")
def test_a_prune_during_an_audit_is_no_finding(home):
    verdict = verify(home)
    assert verdict.ok
    assert [(item.topic, item.round) for item in verdict.unchecked] == [("pruned", 1), ("pruned", 2)]


@pytest.mark.usefixtures("concurrent_prune")
def test_a_prune_during_an_attestation_is_not_disputed(home):
    with Federation.open(home, member="west") as federation:
        assert [result.outcome for result in attest(federation)] == ["co-signed", "skipped", "skipped"]


def test_an_older_bundle_is_refused_until_the_restore_is_accepted(home, tmp_path):
    old = tmp_path / "old.zip"
    new = tmp_path / "new.zip"
    site = tmp_path / "site"
    with Federation.open(home) as federation:
        export_bundle(federation, old)
        malicious_coordinator.approve_proposal(federation, federation.rollback(1, reason="poison"))
        export_bundle(federation, new)

    def get_head():
        with Federation.open(site) as federation:
            return federation.head.round

    join(site, old)
    join(site, new)
    with pytest.raises(HistoryRegressionError):
        join(site, old)
    assert get_head() == 1
    with pytest.raises(FedLedgerError):
        accept_restore(site, tmp_path / "missing.zip")
    with pytest.raises(HistoryRegressionError):
        join(site, old)
    accept_restore(site, old)
    assert get_head() == 2


def test_a_record_without_its_account_signature_is_refused(tmp_path):
    with open_in_memory_chain() as address, Federation.create(tmp_path, chain=address) as federation:
        record = Record.create(
            Publish("topic", bytes(32)), federation.ledger.federation, federation.actor.get_signing_key()
        )
        connect(address, tmp_path).append(Record.parse(bytes(record)[:-65] + bytes(65)), None)
        with pytest.raises(ChainError, match="not signed by its member's account"):
            federation.status()


def test_an_index_that_was_built_without_a_notes_file_does_not_change_screening(home):
    with Federation.open(home) as federation, federation.ledger.open_view() as view:
        ((batch, _),) = view.records.get_batches(2)
    report_file = home / "evidence" / batch.notes.hex()
    hidden = report_file.rename(home / "hidden")
    delete_index(home)
    with Federation.open(home) as federation:
        with pytest.raises(MissingEvidenceError, match="notes of round 2"):
            malicious_coordinator.run_round(federation)
        hidden.rename(report_file)
        assert malicious_coordinator.run_round(federation).void is None
        assert federation.verify(strict=True).ok


def run_round_with_two_clients(federation):
    with federation.open_round() as round_:
        round_.submit_all(malicious_coordinator.build_envelope(federation, round_, name) for name in ("ann", "bob"))
        return round_.close()


@pytest.mark.parametrize("forged", [{"harm": 10**15}, {"length": 10**6}, {"idle": 10**9}, None])
def test_signals_of_a_repudiated_round_do_not_drive_screening(tmp_path, forged):
    def forge_report(notes):
        if forged is None:
            return b"unreadable"
        return replace(
            notes,
            entries=malicious_coordinator.replace_client_item(
                notes.entries, "bob", values=notes.entries[1].values | forged
            ),
        )

    validation = rounds.Validation(loss=lambda weights: 1.0)
    with malicious_coordinator.create_federation(tmp_path, Policy(screening_version=1), rounds=2) as federation:
        with malicious_coordinator.tamper_with_round(federation, report=forge_report):
            malicious_coordinator.run_round(federation, validation=validation)
        if forged == {"harm": 10**15}:
            assert "bob" in malicious_coordinator.run_round(federation, validation=validation).rejected
        elif forged != {"idle": 10**9}:
            with pytest.raises(FedLedgerError, match="repudiate"):
                run_round_with_two_clients(federation)  # only a round of fewer than three reads the previous norm
        malicious_coordinator.approve_proposal(
            federation, federation.council.repudiate(round=3, reason="forged signals")
        )
        assert run_round_with_two_clients(federation).accepted == ["ann", "bob"]
        results = [malicious_coordinator.run_round(federation, validation=validation) for _ in range(2)]
        assert [result.accepted for result in results] == [list(malicious_coordinator.CLIENTS)] * 2
        assert federation.round(results[0].number).updates[1].reason == ""
        verdict = federation.verify()
        assert verdict.ok and not [item for item in verdict.unchecked if item.round >= results[0].number]


def publish_in_child(home, inherited):
    inherited.publish("child", b"inherited handle")
    with Federation.open(home) as federation:
        federation.publish("child", b"new handle")


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded:DeprecationWarning")
@pytest.mark.parametrize("outlasts_fork", [False, True])
def test_a_child_forked_during_another_threads_transaction_can_write(tmp_path, monkeypatch, outlasts_fork):
    monkeypatch.setattr("ledger.storage.locking._FORK_TIMEOUT_SECONDS", 0.05 if outlasts_fork else 60)
    entered = threading.Event()
    forked = threading.Event()
    with Federation.create(tmp_path, policy=Policy()) as federation:

        def hold_transaction():
            with federation.ledger.open_view():
                entered.set()
                forked.wait(60 if outlasts_fork else 0.2)

        thread = threading.Thread(target=hold_transaction)
        thread.start()
        entered.wait()
        child = multiprocessing.get_context("fork").Process(target=publish_in_child, args=(tmp_path, federation))
        child.start()
        forked.set()
        thread.join()
        child.join(60)
        child.kill()
        assert child.exitcode == 0
        assert len(federation.statements("child")) == 2
