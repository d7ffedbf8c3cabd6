"""Resuming an open round, and the durability that an acknowledgement promises."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from fedledger import Asserted, DecodeError, Federation, FedLedgerError, MissingEvidenceError, Policy
from fl_core.coordinator.journal import RoundJournal
from fl_core.model import envelope
from ledger.records.commands import Batch, Commit
from ledger.storage import files
from tests.support.rounds import create_federation_with_clients, get_constant_value, sign_update

KILLED_COORDINATOR = """
import os, signal, sys
from pathlib import Path
from fedledger import Federation
from tests.support.rounds import sign_update

directory = Path(sys.argv[1])
federation = Federation.open(directory / "home")
round_ = federation.open_round(config={"lr": 0.1}, sealed=sys.argv[2] == "True")
envelopes = [sign_update(federation.signer(name), round_, value) for name, value in zip("abc", (1, 2, 6))]
(directory / "task").write_bytes(round_.task)
(directory / "late").write_bytes(envelopes[2])
(directory / "a").write_bytes(round_.submit(envelopes[0]))
(directory / "b").write_bytes(round_.submit_all([envelopes[1]])[0])
os.kill(os.getpid(), signal.SIGKILL)
"""


class SimulatedCrash(BaseException):
    pass


@pytest.fixture
def federation(tmp_path):
    return create_federation_with_clients(tmp_path / "home")[0]


def submit_values(federation, round_, **values):
    return [round_.submit(sign_update(federation.signer(name), round_, value)) for name, value in values.items()]


def list_journals(federation):
    return list(federation.ledger.home.path.glob("*.journal"))


def crash_during_close(federation, round_, should_crash, **options):
    """Fail the first command for which `should_crash` is true and all later ones, so that the round stays open."""
    send = federation.ledger.send
    crashes = []

    def send_until_crash(command, *arguments, **keywords):
        if crashes or should_crash(command):
            crashes.append(command)
            raise SimulatedCrash
        return send(command, *arguments, **keywords)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SimulatedCrash):
        patch.setattr(federation.ledger, "send", send_until_crash)
        round_.close(**options)


@pytest.mark.slow
@pytest.mark.parametrize("sealed", [False, True])
def test_round_of_killed_process_resumes_with_acknowledged_updates(federation, tmp_path, sealed):
    process = subprocess.run(
        [sys.executable, "-c", KILLED_COORDINATOR, tmp_path, str(sealed)], cwd=Path(__file__).parents[3], timeout=120
    )
    assert process.returncode == -signal.SIGKILL

    round_ = federation.resume_round()
    assert (round_.number, round_.senders, round_.config) == (1, ["a", "b"], b'{"lr":0.1}')
    assert round_.task == (tmp_path / "task").read_bytes()
    (tmp_path / "c").write_bytes(round_.submit((tmp_path / "late").read_bytes()))
    assert get_constant_value(round_.close().model) == 3

    verdict = federation.verify(receipts=[(tmp_path / name).read_bytes() for name in ("task", "a", "b", "c")])
    assert verdict.ok
    assert not verdict.unchecked
    assert not list_journals(federation)


def test_acknowledgement_follows_sync_of_update_and_journal(federation, monkeypatch):
    round_ = federation.open_round()
    data = sign_update(federation.signer("a"), round_, 1)
    header, _ = envelope.unpack(data)
    synced_inodes = []
    monkeypatch.setattr(files, "_sync_descriptor", lambda descriptor: synced_inodes.append(os.fstat(descriptor).st_ino))
    round_.submit(data)

    evidence = federation.ledger.evidence
    journal_index = synced_inodes.index(list_journals(federation)[0].stat().st_ino)
    paths = [evidence.get_path(header.body.tensors), evidence.get_path(round_._receiver.close()[0].digest)]
    assert {path.stat().st_ino for path in (*paths, evidence.directory)} <= set(synced_inodes[:journal_index])


def test_submit_all_syncs_journal_once(federation, monkeypatch):
    round_ = federation.open_round()
    calls = []
    monkeypatch.setattr(RoundJournal, "sync", lambda journal: calls.append(journal))
    round_.submit_all([sign_update(federation.signer(name), round_, 1) for name in "abc"])
    round_.close()
    assert len(calls) == 1


def test_failed_sync_gives_no_acknowledgement_and_retry_succeeds(federation, monkeypatch):
    def raise_io_error(_):
        raise OSError(errno.EIO, "I/O error")

    round_ = federation.open_round()
    data = sign_update(federation.signer("a"), round_, 1)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="I/O error"):
        patch.setattr(files, "_sync_descriptor", raise_io_error)
        round_.submit(data)
    assert round_.submit(data)
    assert round_.close().accepted == ["a"]


def test_resumed_round_repeats_acknowledgement_and_refuses_second_update(federation):
    round_ = federation.open_round()
    data = sign_update(federation.signer("a"), round_, 1)
    round_.submit(data)
    with pytest.raises(FedLedgerError, match="already has round 1 open"):
        federation.resume_round()
    round_.suspend()
    with pytest.raises(FedLedgerError, match="closed"):
        round_.submit(data)

    resumed = federation.resume_round()
    assert resumed.submit(data)
    with pytest.raises(FedLedgerError, match="already sent another update"):
        submit_values(federation, resumed, a=5)
    assert get_constant_value(resumed.close().model) == 1


def test_nothing_resumes_after_round_ends(federation, caplog):
    assert federation.resume_round() is None
    federation.open_round().suspend()
    federation.open_round().suspend()
    assert "Round 1 was still open" in caplog.text
    assert federation.round(1).standing == "void"
    federation.rollback(to=0, reason="test")
    assert federation.resume_round() is None
    assert not list_journals(federation)


def test_client_reinstated_before_resume_stays_barred(federation):
    federation.ban("a", reason="test")
    round_ = federation.open_round()
    submit_values(federation, round_, a=9, b=1)
    round_.suspend()
    federation.council.reinstate("a", reason="test")
    assert federation.resume_round().close().accepted == ["b"]
    assert federation.verify().ok


def test_sealed_round_resumes_after_key_rotation(federation):
    round_ = federation.open_round(sealed=True)
    data = sign_update(federation.signer("a"), round_, 1)
    round_.suspend()
    federation.council.rotate_own_key()
    resumed = federation.resume_round()
    receipt = resumed.submit(data)
    assert resumed.close().accepted == ["a"]
    assert federation.verify(receipts=[receipt]).ok


@pytest.mark.parametrize("crashes_at_commit", [False, True])
def test_crash_during_close_resumes_from_recorded_batches(tmp_path, monkeypatch, crashes_at_commit):
    federation, _ = create_federation_with_clients(tmp_path / "home", "abcd", policy=Policy())
    monkeypatch.setattr(federation.ledger.chain, "batch_size", 1)
    round_ = federation.open_round(config={"lr": 1})
    late = sign_update(federation.signer("d"), round_, 1)
    submit_values(federation, round_, a=1, b=1.1, c=0.9)

    def should_crash(command):
        if crashes_at_commit:
            return isinstance(command, Commit)
        return isinstance(command, Batch) and command.entries[0].client == 1

    crash_during_close(federation, round_, should_crash)
    resumed = federation.resume_round()
    with pytest.raises(FedLedgerError, match="closed"):
        resumed.submit(late)
    if not crashes_at_commit:
        with pytest.raises(FedLedgerError, match="partly recorded"):
            resumed.close(signals=[Asserted("other", {})])
    assert resumed.close().accepted == ["a", "b", "c"]
    assert federation.round(1).config.values == {"lr": 1}
    assert federation.verify().ok


def test_lost_acknowledged_update_fails_until_restored(federation):
    round_ = federation.open_round()
    data = sign_update(federation.signer("a"), round_, 1)
    round_.submit(data)
    round_.suspend()
    header, tensors = envelope.unpack(data)
    federation.ledger.evidence.delete(header.body.tensors)
    with pytest.raises(MissingEvidenceError, match="without an acknowledged update"):
        federation.resume_round()
    federation.ledger.evidence.put(tensors)
    assert federation.resume_round().close().accepted == ["a"]


def test_unsynced_journal_tail_is_ignored(federation):
    round_ = federation.open_round()
    submit_values(federation, round_, a=1)
    round_.suspend()
    with list_journals(federation)[0].open("ab") as file:
        file.write(b"\1" * 32 + bytes(32) + b"\2" * 7)
    for name in "bc":
        resumed = federation.resume_round()
        submit_values(federation, resumed, **{name: 1})
        resumed.suspend()
    assert federation.resume_round().close().accepted == ["a", "b", "c"]


def test_damaged_journal_is_reported_and_next_round_opens(federation):
    federation.open_round(config=b"abc").suspend()
    (path,) = list_journals(federation)
    path.write_bytes(path.read_bytes().replace(b"abc", b"abd"))
    with pytest.raises(DecodeError, match="is damaged"):
        federation.resume_round()
    with Federation.open(federation.ledger.home.path) as reopened, reopened.open_round() as round_:
        assert round_.number == 2
