"""`backup` and `restore`: consistency, encryption, and archives that are damaged or hostile."""

import io
import random
import shutil
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest

import fedledger
from fedledger import ChainError, DecodeError, Federation, FedLedgerError, create_backup, restore_backup
from fedledger.continuity.archive import ArchiveWriter
from ledger.storage.evidence import FileEvidenceStore
from tests.support.cli import run_cli, run_cli_json
from tests.support.rounds import admit_member, get_constant_value, run_round_with_updates, sign_update
from tests.support.service import wait_for_mirrors

PASSPHRASE = {"FEDLEDGER_BACKUP_PASSPHRASE": "correct horse"}


def write_tar(path, *members):
    with tarfile.open(path, "w") as archive:
        for member in members:
            archive.addfile(member, io.BytesIO(bytes(member.size)))


def build_member(name, **fields):
    member = tarfile.TarInfo(name)
    for field, value in fields.items():
        setattr(member, field, value)
    return member


@pytest.mark.slow
def test_restored_home_trains_and_passes_strict_audit(federation, tmp_path):
    file = tmp_path / "home.backup"
    written = run_cli_json(tmp_path / "home", "backup", file, env=PASSPHRASE)
    assert (written["encrypted"], written["damaged"], written["omits"]) == (True, 0, [])
    assert b"PRIVATE KEY" not in file.read_bytes() and file.stat().st_mode & 0o077 == 0
    federation.close()
    shutil.rmtree(tmp_path / "home")
    assert written["history"] in run_cli(tmp_path / "new", "restore", file, env=PASSPHRASE).stdout
    assert [path for path in (tmp_path / "new").rglob("*") if path.stat().st_mode & 0o077] == []
    with Federation.open(tmp_path / "new") as restored:
        assert get_constant_value(restored.model) == 2
        run_round_with_updates(restored, {"a": 5})
        assert restored.verify(strict=True, trust=written["history"]).ok


@pytest.mark.slow
def test_passphrase_is_required_and_checked(federation, tmp_path):
    file = tmp_path / "home.backup"
    assert "--unencrypted" in run_cli(tmp_path / "home", "backup", file, status=2).stderr
    create_backup(tmp_path / "home", file, passphrase="right")
    assert "is encrypted" in run_cli(tmp_path / "new", "restore", file, status=2).stderr
    with pytest.raises(DecodeError, match="passphrase is wrong"):
        restore_backup(tmp_path / "new", file, passphrase="wrong")
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(DecodeError, match="truncated"):
        restore_backup(tmp_path / "new", file, passphrase="right")
    assert not (tmp_path / "new").exists()


@pytest.mark.slow
def test_backups_during_training_pass_strict_audit(federation, tmp_path):
    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(lambda: [run_round_with_updates(federation, {"a": n, "b": 1}) for n in range(4)])
        files = [tmp_path / f"{number}.tar" for number in range(4)]
        results = [create_backup(tmp_path / "home", file, passphrase=None) for file in files]
        training.result()
    for file, result in zip(files, results, strict=True):
        restore_backup(file.with_suffix(""), file)
        assert fedledger.verify(file.with_suffix(""), trust=result.history).findings == []


@pytest.mark.slow
def test_round_committed_after_first_evidence_listing_is_complete(federation, tmp_path, monkeypatch):
    add_file = ArchiveWriter.add_file

    def train_then_add_file(*arguments):
        monkeypatch.undo()
        run_round_with_updates(federation, {"a": 7})
        add_file(*arguments)

    monkeypatch.setattr(ArchiveWriter, "add_file", train_then_add_file)
    create_backup(tmp_path / "home", tmp_path / "home.tar", passphrase=None)
    restore_backup(tmp_path / "new", tmp_path / "home.tar")
    with Federation.open(tmp_path / "new") as restored:
        assert get_constant_value(restored.model) == 7 and restored.verify(strict=True).ok


def test_backup_omits_journal_caches_and_altered_blobs(federation, tmp_path):
    round_ = federation.open_round(sealed=True)
    round_.submit(sign_update(federation.signer("a"), round_, 4))
    store = FileEvidenceStore(tmp_path / "home" / "evidence")
    store.get_path(store.put(b"blob")).write_bytes(b"altered")
    assert create_backup(tmp_path / "home", tmp_path / "home.tar", passphrase=None).damaged == 1
    with tarfile.open(tmp_path / "home.tar") as archive:
        roots = {name.partition("/")[0] for name in archive.getnames()}
    assert roots == {"chain", "evidence", "keys", "home.json", "verified.json", "fedledger-backup.json"}
    round_.suspend()


def test_nothing_is_overwritten(federation, tmp_path):
    with pytest.raises(FedLedgerError, match="inside the home"):
        create_backup(tmp_path / "home", tmp_path / "home" / "home.json", passphrase=None)
    create_backup(tmp_path / "home", tmp_path / "home.tar", passphrase=None)
    with pytest.raises(FedLedgerError, match="not empty"):
        restore_backup(tmp_path / "home", tmp_path / "home.tar")
    assert get_constant_value(federation.model) == 2


@pytest.mark.parametrize(
    "members",
    [
        [build_member("../escaped")],
        [build_member("keys/../../escaped")],
        [build_member("link", type=tarfile.SYMTYPE, linkname=".."), build_member("link/escaped")],
        [build_member("link", type=tarfile.LNKTYPE, linkname="../hostile.tar")],
        [build_member("pipe", type=tarfile.FIFOTYPE)],
        [build_member("sparse", pax_headers={"GNU.sparse.map": "0,0", "GNU.sparse.size": str(1 << 24)})],
        [build_member("index.sqlite")],
        [build_member("a/" * 100 + "b")],
    ],
    ids=lambda members: members[0].name[:20],
)
def test_unsafe_member_is_refused(tmp_path, members):
    write_tar(tmp_path / "hostile.tar", *members)
    with pytest.raises(DecodeError, match="no backup may have"):
        restore_backup(tmp_path / "new", tmp_path / "hostile.tar")
    assert [path.name for path in tmp_path.iterdir()] == ["hostile.tar"]


def test_absolute_repeated_and_compressed_members_are_refused(tmp_path):
    file = tmp_path / "hostile.tar"
    for names in ([str(tmp_path / "escaped")], ["a", "a"], ["a", "a/b"]):
        write_tar(file, *map(build_member, names))
        with pytest.raises(DecodeError, match=r"no backup may have|damaged"):
            restore_backup(tmp_path / "new", file)
    with tarfile.open(file, "w:gz") as archive:
        archive.addfile(build_member("a", size=1 << 20), io.BytesIO(bytes(1 << 20)))
    with pytest.raises(DecodeError, match="damaged"):
        restore_backup(tmp_path / "new", file)
    assert list(tmp_path.iterdir()) == [file]


@pytest.mark.slow
def test_truncated_or_altered_archive_is_refused(federation, tmp_path):
    file = tmp_path / "home.tar"
    create_backup(tmp_path / "home", file, passphrase=None)
    data = file.read_bytes()
    with tarfile.open(file) as archive:
        members = random.Random(0).sample(archive.getmembers(), 6)
    for member in members:
        offset = member.offset_data
        for damaged in (data[: member.offset], data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :]):
            file.write_bytes(damaged)
            with pytest.raises(DecodeError):
                restore_backup(tmp_path / "new", file)
    assert not (tmp_path / "new").exists()


@pytest.mark.slow
def test_restored_host_is_blocked_until_it_catches_up_or_accepts(federation, tmp_path):
    admit_member(federation, tmp_path / "second").close()
    create_backup(tmp_path / "home", tmp_path / "home.tar", passphrase=None)
    run_round_with_updates(federation, {"a": 9})
    fedledger.export_bundle(federation, tmp_path / "later.zip", with_updates=True)
    for name in ("accepted", "caught-up"):
        assert restore_backup(tmp_path / name, tmp_path / "home.tar").needs_catch_up
        with Federation.open(tmp_path / name) as restored, pytest.raises(ChainError, match="catch-up"):
            restored.publish("topic", b"payload")
    run_cli(tmp_path / "accepted", "accept-restore")
    assert "Records appended: 3" in run_cli(tmp_path / "caught-up", "catch-up", "--from", tmp_path / "later.zip").stdout
    for name, value in (("accepted", 2), ("caught-up", 9)):
        with Federation.open(tmp_path / name) as restored:
            restored.publish("topic", b"payload")
            assert get_constant_value(restored.model) == value
    stderr = run_cli(tmp_path / "accepted", "catch-up", "--from", tmp_path / "later.zip", status=2).stderr
    assert "does not extend" in stderr


@pytest.mark.slow
def test_restored_host_catches_up_from_mirrors_and_members_continue(consortium, tmp_path):
    create_backup(tmp_path / "north", tmp_path / "north.tar", passphrase=None)
    run_round_with_updates(consortium.north, {"a": 4})
    wait_for_mirrors(consortium, "south", "west")
    consortium.stop_service("north")
    consortium.north.close()
    shutil.rmtree(tmp_path / "north")
    restore_backup(tmp_path / "north", tmp_path / "north.tar")
    with pytest.raises(ChainError, match="catch-up"):
        consortium.restart_service("north")
    assert run_cli_json(tmp_path / "north", "catch-up")["evidence"]["missing"] == []
    consortium.restart_service("north")
    south = consortium.members["south"]
    fedledger.attest(south)
    assert get_constant_value(south.model) == 4 and fedledger.verify(tmp_path / "north", strict=True).ok
