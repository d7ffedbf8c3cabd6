"""Automatic attestation, and the mirror of records and evidence."""

import shutil
from contextlib import closing

import pytest
import requests

import fedledger
from fedledger import Federation
from fedledger.service import mirror
from fl_core.model import tensors
from ledger.chains.bundle import Bundle, compute_records_root
from ledger.evm import embedded
from ledger.records.encoding import sha256
from ledger.records.signed import Record
from ledger.remote.chain import ServiceChain
from ledger.remote.client import ServiceClient
from ledger.remote.peers import read_peer_list
from ledger.storage.evidence import FileEvidenceStore
from ledger.storage.home import Home, HomeConfig
from ledger.storage.record_log import RecordLog
from tests.support.rounds import build_constant_model, get_constant_value, list_stored_values, run_round_with_updates
from tests.support.service import ServedFederation, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def short_rescan_interval(monkeypatch):
    monkeypatch.setattr(mirror, "RESCAN_SECONDS", 0.2)


def open_mirror(served, name):
    return FileEvidenceStore(served.directory / name / "evidence")


def list_exported_digests(served):
    bundle_file = served.directory / "bundle.zip"
    fedledger.export_bundle(served.north, bundle_file, with_updates=True, with_statements=True)
    return Bundle(bundle_file).evidence.list_digests()


def wait_for_mirror(served, name):
    """Wait until the mirror of `name` has the host's records, and exactly the blobs of a full bundle."""
    record_log = RecordLog(Home(served.directory / name))
    wait_until(lambda: str(compute_records_root(record_log.read_records())) == served.north.status().history)
    expected = list_exported_digests(served)
    wait_until(lambda: open_mirror(served, name).list_digests() == expected)
    return expected


def test_rounds_become_final_and_roots_are_cosigned(served):
    served.add_member("south")
    served.restart_service("north", attest=True)
    node = served.start_service("south", attest=True)
    for number in (1, 2):
        run_round_with_updates(served.north, {"a": number, "b": number + 2})
        wait_until(lambda: served.north.head.standing == "final")
    assert served.north.round(2).attested_by == ["north", "south"]
    wait_until(lambda: requests.get(f"{node.url}/checkpoint").ok)
    assert served.north.id in requests.get(f"{node.url}/checkpoint").text
    assert served.north.verify(strict=True).ok


def test_embedded_chain_is_rebuilt_from_mirror_after_host_is_lost(served, tmp_path):
    served.add_member("south")
    run_round_with_updates(served.north, {"a": 1, "b": 3})
    served.start_service("south")
    served.north.publish("notes", b"text")
    run_round_with_updates(served.north, {"a": 4, "b": 6})
    wait_for_mirror(served, "south")
    served.close()
    shutil.rmtree(tmp_path / "north")

    home = Home(tmp_path / "south")
    genesis, *records = (Record.parse(committed.record) for committed in RecordLog(home).read_records())
    fetch = open_mirror(served, "south").get
    address = embedded.create("embedded", home.chain_directory, genesis, fetch)
    with closing(embedded.connect(address, home.chain_directory)) as chain:
        for record in records:
            chain.append(record, fetch)
    home.write_config(HomeConfig(federation=genesis.id.hex(), chain=address))
    with Federation.open(home.path) as south:
        assert south.verify(strict=True).ok
        assert get_constant_value(south.model) == 5


def test_restart_downloads_only_new_evidence(served):
    served.add_member("south")
    served.start_service("south")
    run_round_with_updates(served.north, {"a": 1, "b": 3})
    store = open_mirror(served, "south")
    inodes = {digest: store.get_path(digest).stat().st_ino for digest in wait_for_mirror(served, "south")}
    served.stop_service("south")
    with RecordLog(Home(served.directory / "south")).path.open("ab") as file:
        file.write(b"\0\0\x10\0 an interrupted append")
    run_round_with_updates(served.north, {"a": 4, "b": 6})
    served.restart_service("south")
    assert wait_for_mirror(served, "south") > inodes.keys()
    assert {digest: store.get_path(digest).stat().st_ino for digest in inodes} == inodes


def test_host_repairs_missing_and_altered_evidence_from_peer(served):
    served.add_member("south")
    served.start_service("south")
    run_round_with_updates(served.north, {"a": 1, "b": 3})
    expected = wait_for_mirror(served, "south")
    store = open_mirror(served, "north")
    model_digest = bytes.fromhex(served.north.head.model)
    store.get_path(model_digest).write_bytes(b"altered")
    for digest in expected - {model_digest, *served.nodes["north"].replica.get_members()}:
        store.delete(digest)
    wait_until(lambda: served.north.verify(strict=True).ok)


def test_peer_serves_evidence_and_records_while_host_is_down(served):
    south = served.add_member("south")
    served.add_member("west")
    served.start_service("west")
    south_url = served.start_service("south").url
    wait_until(lambda: served.nodes["west"].url in read_peer_list(south.ledger.home).peer_urls)
    wait_until(lambda: south_url in read_peer_list(served.members["west"].ledger.home).peer_urls)
    served.stop_service("south")
    run_round_with_updates(served.north, {"a": 1, "b": 3})
    expected = wait_for_mirror(served, "west")
    served.stop_service("north")
    west_url = served.restart_service("west").url

    assert all(south.ledger.evidence.get(digest) for digest in expected)
    assert open_mirror(served, "south").list_digests() == expected
    client = ServiceClient(west_url, south.ledger.home.keys)
    with pytest.raises(fedledger.ChainError, match="503"):
        list(ServiceChain(client).read())
    assert list(ServiceChain(client, allow_stale=True).read())[-1].cursor == served.north.status().history
    assert requests.get(f"{west_url}/healthz").status_code == 503
    served.restart_service("north")
    wait_until(lambda: requests.get(f"{west_url}/healthz").ok)


@pytest.mark.parametrize("is_store_shared", [False, True])
def test_vote_prunes_mirror(tmp_path, is_store_shared):
    options = {"evidence": str(tmp_path / "shared")} if is_store_shared else {}
    with ServedFederation(tmp_path, **options) as served:
        served.start_service("north")
        south = served.add_member("south")
        node = served.start_service("south")
        run_round_with_updates(served.north, {"a": 1, "b": 3})
        fedledger.attest(south)
        before = wait_for_mirror(served, "south")
        served.approve(served.north.council.prune(1, reason="retention"))
        for name in ("south", "north"):
            assert len(before - wait_for_mirror(served, name)) == 2
        assert south.verify().ok
        wait_for_mirror(served, "south")
        wait_until(lambda: node.mirror.missing_count == 0)


def test_mirror_deletes_pruned_models_and_withdrawn_clients_tensors(served):
    south = served.add_member("south")
    served.start_service("south")
    run_round_with_updates(served.north, {"a": 1, "c": 101})
    run_round_with_updates(served.north, {"a": 3, "b": 7})
    fedledger.attest(south)
    superseded_model = bytes.fromhex(served.north.head.model)
    store = open_mirror(served, "south")
    wait_for_mirror(served, "south")
    assert list_stored_values(south, [1, 3, 7, 101]) == [1, 3, 7, 101]

    served.approve(served.north.rollback(0, reason="incident"))
    served.approve(served.north.forensics.withdraw_client("c").proposal)
    wait_until(lambda: store.read(sha256(tensors.encode(build_constant_model(101)))) is None)
    assert list_stored_values(south, [1, 3, 7, 101]) == [1, 3, 7]
    assert store.read(superseded_model)

    served.approve(served.north.council.prune(2, reason="models", superseded=True))
    assert superseded_model not in wait_for_mirror(served, "south")
    assert south.verify().ok
