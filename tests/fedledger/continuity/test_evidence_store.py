"""Importing evidence, relocating the store, and the permissions of a shared directory."""

import os
import shutil
import stat

import pytest

import fedledger
from fedledger import EvidenceStoreError, Federation, FedLedgerError, MissingEvidenceError, relocate_evidence
from ledger.storage.evidence import open_evidence_store
from tests.support.cli import run_cli, run_cli_json
from tests.support.rounds import (
    admit_member,
    get_constant_value,
    list_stored_values,
    run_round_with_updates,
    sign_update,
)


@pytest.fixture
def set_umask():
    original = os.umask(0o022)
    yield os.umask
    os.umask(original)


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize(
    ("umask", "existing_mode", "directory_mode", "blob_mode"),
    [
        (0o002, None, 0o770, 0o640),
        (0o022, None, 0o750, 0o640),
        (0o077, None, 0o700, 0o600),
        (0o077, 0o2770, 0o2770, 0o640),
        (0o022, 0o755, 0o755, 0o644),
        (0o000, 0o700, 0o700, 0o600),
        (0o022, 0o1777, 0o750, 0o640),
    ],
)
def test_shared_directory_determines_modes(tmp_path, set_umask, umask, existing_mode, directory_mode, blob_mode):
    if existing_mode:
        (tmp_path / "shared").mkdir()
        (tmp_path / "shared").chmod(existing_mode)
    set_umask(umask)
    store = open_evidence_store(str(tmp_path / "shared" / "id"), tmp_path / "home", create=True)
    path = store.get_path(store.put(b"blob"))
    assert (get_mode(store.directory), get_mode(path)) == (directory_mode, blob_mode)
    path.write_bytes(b"altered")
    store.put(b"blob")
    assert get_mode(path) == blob_mode


def test_home_stays_private_beside_shared_store(tmp_path, set_umask):
    set_umask(0o002)
    Federation.create(tmp_path / "home", evidence=str(tmp_path / "shared")).close()
    assert [path for path in (tmp_path / "home").rglob("*") if get_mode(path) & 0o077] == []
    assert {get_mode(path) for path in (tmp_path / "shared").glob("*/*")} == {0o640}


@pytest.mark.slow
def test_import_restores_deleted_and_altered_blobs(federation, tmp_path):
    home = tmp_path / "home"
    fedledger.export_bundle(federation, tmp_path / "full.zip", with_updates=True)
    fedledger.export_bundle(federation, tmp_path / "small.zip")
    shutil.rmtree(home / "evidence")
    assert len(run_cli_json(home, "evidence", "import", tmp_path / "small.zip")["missing"]) == 2
    min((home / "evidence").iterdir()).write_bytes(b"altered")
    transfer = run_cli_json(home, "evidence", "import", tmp_path / "full.zip")
    assert (transfer["copied"], transfer["missing"]) == (3, [])
    assert federation.verify(strict=True).ok


@pytest.mark.slow
def test_import_skips_pruned_and_altered_blobs_and_other_federations(federation, tmp_path):
    bundle = tmp_path / "full.zip"
    fedledger.export_bundle(federation, bundle, with_updates=True)
    federation.council.prune(1, reason="retention")
    key = federation.actor.get_signing_key()
    federation.ledger.evidence.delete(key.digest)
    bundle.write_bytes(bundle.read_bytes().replace(key.public_key, bytes(len(key.public_key))))
    transfer = fedledger.import_evidence(federation, bundle)
    assert (transfer.copied, transfer.missing) == (0, [key.digest.hex()])
    assert list_stored_values(federation) == [2]
    with Federation.create(tmp_path / "other") as other, pytest.raises(FedLedgerError, match="another federation"):
        fedledger.import_evidence(other, bundle)


@pytest.mark.slow
def test_relocation_needs_quorum_and_each_home_follows(federation, tmp_path):
    target = tmp_path / "new store"
    with admit_member(federation, tmp_path / "second") as second:
        proposal = relocate_evidence(federation, target, reason="a larger disk").proposal
        assert proposal.actions == [f"relocate the evidence store to {target / federation.id}"]
        assert relocate_evidence(federation, target).proposal.id == proposal.id
        run_round_with_updates(federation, {"a": 5})
        round_ = federation.open_round()
        round_.submit(sign_update(federation.signer("a"), round_, 6))
        second.proposals.approve(proposal.id)
        with pytest.raises(EvidenceStoreError, match="has not followed"):
            fedledger.attest(second)
        with pytest.raises(FedLedgerError, match="has a round open"):
            relocate_evidence(federation, target)
        round_.suspend()
        for home in ("home", "second"):
            assert run_cli_json(tmp_path / home, "evidence", "relocate", target)["done"]
        shutil.rmtree(tmp_path / "home" / "evidence")
        federation.resume_round().close()
        fedledger.attest(second)
        assert get_constant_value(second.model) == 6 and second.verify(strict=True).ok


@pytest.mark.slow
def test_repudiation_cancels_relocation_that_no_home_has_followed(federation, tmp_path):
    with admit_member(federation, tmp_path / "second") as second:
        second.proposals.approve(relocate_evidence(federation, tmp_path / "store").proposal.id)
        with pytest.raises(EvidenceStoreError, match="has not followed"):
            federation.open_round()
        proposal = federation.council.repudiate(record=federation.log()[-1].record, reason="the wrong disk")
        second.proposals.approve(proposal.id)
        run_round_with_updates(federation, {"a": 5})
        assert get_constant_value(second.model) == 5


@pytest.mark.slow
def test_relocation_to_fsspec_store_refuses_missing_evidence(federation, tmp_path):
    url = f"memory://{tmp_path.name}"
    key = federation.signer("c").key
    federation.ledger.evidence.delete(key.digest)
    with pytest.raises(MissingEvidenceError, match="--allow-missing"):
        relocate_evidence(federation, url)
    assert federation.proposals.all() == []
    assert relocate_evidence(federation, url, allow_missing=True).evidence.missing == [key.digest.hex()]
    shutil.rmtree(tmp_path / "home" / "evidence")
    run_round_with_updates(federation, {"a": 5})
    assert get_constant_value(federation.model) == 5


@pytest.mark.slow
def test_remote_homes_use_relocated_store_through_host(consortium, tmp_path):
    consortium.approve(relocate_evidence(consortium.members["south"], tmp_path / "store").proposal)
    run_cli(tmp_path / "north", "evidence", "relocate", tmp_path / "store")
    consortium.members["west"].publish("topic", b"payload")
    assert b"payload" in [path.read_bytes() for path in (tmp_path / "store").glob("*/*")]
    assert consortium.members["south"].statements("topic")[0].payload == b"payload"
