"""The chain on a real network: two organizations, both of which must endorse."""

import gzip
import ipaddress
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from msgspec.structs import replace

from ledger.errors import ChainError, ChainForkError, FedLedgerError, RuleViolationError
from ledger.fabric import backend, blocks, gateway, package, protocol
from ledger.fabric.connection import RetryableError
from ledger.fabric.local import processes
from ledger.fabric.local.layout import HOST, allocate_ports
from ledger.fabric.local.processes import LocalService, get_listening_addresses
from ledger.fabric.profile import PeerEndpoint, load_profile, save_profile
from ledger.records import actions
from ledger.rules.replay import RecordReplayer
from tests.support.record_builder import RecordBuilder, flip_last_bit, forge_record, read_chain_records

pytestmark = pytest.mark.fabric


class Deployment(RecordBuilder):
    def __init__(self, network, directory):
        super().__init__(("north", "south"), quorum=2)
        self.directory = directory
        self.profiles = network.get_status().profiles
        self.open_chains = []
        address = backend.create(f"fabric:{self.profiles['Org1MSP']}", directory, self.genesis, self.get_blob)
        self.identity = address.rpartition("#")[2]
        self.chain = self.connect()

    def get_profile(self, msp="Org1MSP"):
        return load_profile(Path(self.profiles[msp]))

    def connect(self, msp="Org1MSP", **changes):
        path = self.directory / f"profile{len(self.open_chains)}.json"
        save_profile(replace(self.get_profile(msp), **changes), path)
        self.open_chains.append(backend.connect(f"fabric:{path}#{self.identity}", self.directory))
        return self.open_chains[-1]

    def append_records(self, *records):
        for record in records:
            self.chain.append(record, self.get_blob)

    def read_records(self):
        return [committed.record for committed in read_chain_records(self.chain)[1:]]


@pytest.fixture
def deployment(fabric_network, tmp_path):
    deployment = Deployment(fabric_network, tmp_path)
    yield deployment
    for chain in deployment.open_chains:
        chain.close()


def test_every_listener_is_on_loopback(fabric_network):
    for service in fabric_network.get_status().services:
        addresses = [ipaddress.ip_address(host) for host, _ in get_listening_addresses(psutil.Process(service.pid))]
        assert addresses and all(
            (getattr(address, "ipv4_mapped", None) or address).is_loopback for address in addresses
        )


def test_forged_signatures_fail_endorsement(deployment):
    ban = deployment.build_proposal(actions.BanClient(0))
    deployment.append_records(*deployment.build_setup_records(2), ban)
    before = list(deployment.chain.read())[-1].cursor
    bad_update = deployment.build_entry(1, flip_last_bit(deployment.build_update(1)))
    with pytest.raises(RuleViolationError, match="signature is not its client's"):
        deployment.append_records(deployment.build_batch(deployment.build_entry(0), bad_update))
    with pytest.raises(RuleViolationError, match="signature is not south's"):
        deployment.append_records(forge_record(deployment.build_vote(ban, "south"), deployment.members["south"]))
    assert list(deployment.chain.read(before)) == [], "neither reached a block"


def test_msp_can_write_only_after_member_is_bound_to_it(deployment):
    other = deployment.connect("Org2MSP")
    statement = deployment.build_statement(signer="south")
    with pytest.raises(RuleViolationError, match="Org2MSP is not the organization of any member"):
        wait_for_genesis(other).append(statement, deployment.get_blob)
    other.bind_msp(deployment.members["south"])
    other.append(statement, deployment.get_blob)
    assert other.get_msp_bindings() == {"north": "Org1MSP", "south": "Org2MSP"}
    assert [committed.record for committed in read_chain_records(other)[1:]] == [bytes(statement)]


def wait_for_genesis(chain):
    """Another organization's peer may be a block behind; a commit through it shows that it has caught up."""
    chain._gateway.submit([b"version"], {})
    return chain


def test_an_identity_from_another_authority_can_neither_write_nor_read(deployment, fabric_network, tmp_path):
    settings = fabric_network.directory / "cryptogen.yaml"
    processes.run_program("cryptogen", "generate", "--config", settings, "--output", tmp_path / "crypto")
    profile = deployment.get_profile()
    untrusted = deployment.connect(
        certificate=tmp_path / profile.certificate.relative_to(fabric_network.directory),
        private_key=tmp_path / profile.private_key.relative_to(fabric_network.directory),
    )
    with pytest.raises(ChainError, match="access denied"):
        untrusted.append(deployment.build_statement(), deployment.get_blob)
    with pytest.raises(ChainError, match="does not let this identity read"):
        read_chain_records(untrusted)
    assert deployment.read_records() == []


def test_twenty_conflicting_writes_append_twenty_records(deployment, monkeypatch):
    """Enrollments share the client count, so all but one in a block conflict and are retried."""
    conflicts = []
    monkeypatch.setattr(RetryableError, "__init__", lambda _, reason: conflicts.append(reason))
    records = [deployment.build_enrollment() for _ in range(20)]
    with ThreadPoolExecutor(20) as pool:
        list(pool.map(deployment.append_records, records))
    assert any("MVCC_READ_CONFLICT" in reason for reason in conflicts)
    assert sorted(deployment.read_records()) == sorted(map(bytes, records))
    replayer = RecordReplayer()
    for committed in read_chain_records(deployment.chain):
        replayer.apply_committed(committed)
    assert replayer.get_state().client_count == 20


def test_lost_commit_status_does_not_duplicate_record(deployment, monkeypatch):
    original = gateway.Gateway._wait_for_commit
    lost = []

    def drop_first_status(*arguments):
        if not lost:
            lost.append(True)
            raise RetryableError("the connection broke")
        original(*arguments)

    monkeypatch.setattr(gateway.Gateway, "_wait_for_commit", drop_first_status)
    statement = deployment.build_statement()
    deployment.append_records(statement)
    assert lost and deployment.read_records() == [bytes(statement)]


def test_interrupted_block_stream_is_resumed(deployment, monkeypatch):
    statements = [deployment.build_statement(number) for number in range(4)]
    deployment.append_records(*statements)

    def fail_after_two_blocks(*arguments):
        for count, block in enumerate(blocks.read_blocks(*arguments)):
            if count == 2:
                raise RetryableError("the stream broke")
            yield block

    monkeypatch.setattr(gateway, "read_blocks", fail_after_two_blocks)
    monkeypatch.setattr(gateway, "_BLOCKS_PER_CALL", 3)
    assert deployment.read_records() == list(map(bytes, statements))


def test_client_fails_over_when_first_peer_is_down(deployment):
    (peer,) = deployment.get_profile().peers
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        chain = deployment.connect(peers=[PeerEndpoint(f"127.0.0.1:{closed.getsockname()[1]}", peer.tls_ca), peer])
        chain.append(deployment.build_statement(), deployment.get_blob)
    assert len(read_chain_records(chain)) == 2


@pytest.fixture
def unjoined_peer(fabric_network, tmp_path):
    """A second peer of the first organization, with an empty ledger."""
    organization = fabric_network.load_layout().organizations[0]
    port, callback_port, _ = allocate_ports(1).organizations[0]
    address = f"{HOST}:{port}"
    settings = {
        "FABRIC_CFG_PATH": organization.directory,
        "CORE_PEER_ADDRESS": address,
        "CORE_PEER_LISTENADDRESS": address,
        "CORE_PEER_GOSSIP_EXTERNALENDPOINT": address,
        "CORE_PEER_CHAINCODELISTENADDRESS": f"{HOST}:{callback_port}",
        "CORE_PEER_FILESYSTEMPATH": tmp_path / "ledger",
    }
    service = LocalService(tmp_path, "unjoined-peer", (port, callback_port))
    process = service.start(
        [processes.get_program_path("peer"), "node", "start"], processes.build_environment(settings)
    )
    try:
        service.wait_until_listening(process)
        yield PeerEndpoint(address, organization.tls_ca)
    finally:
        service.stop()


def test_client_fails_over_when_first_peer_has_not_joined_channel(deployment, unjoined_peer):
    peers = [unjoined_peer, *deployment.get_profile().peers]
    cursor = list(deployment.chain.read())[-1].cursor
    statement = deployment.build_statement()
    deployment.connect(peers=peers).append(statement, deployment.get_blob)
    assert deployment.connect(peers=peers).get_msp_bindings() == deployment.chain.get_msp_bindings()
    assert len(read_chain_records(deployment.connect(peers=peers))) == 2
    assert [committed.record for committed in read_chain_records(deployment.connect(peers=peers), cursor)] == [
        bytes(statement)
    ]
    with pytest.raises(ChainForkError):
        read_chain_records(deployment.connect(peers=peers), f"1000000:{'0' * 64}")
    with pytest.raises(ChainError, match="has joined channel") as raised:
        read_chain_records(deployment.connect(peers=[unjoined_peer]), cursor)
    assert not isinstance(raised.value, ChainForkError)


def test_code_version_compares_chaincode_with_release(deployment, monkeypatch):
    assert deployment.chain.code_version[:3] == ("chaincode", 1, 1)
    monkeypatch.setattr(protocol, "VERSION", b"2")
    outdated = deployment.chain.code_version
    assert (outdated.deployed, outdated.current) == (1, 2)
    assert "approveformyorg --channelID fedledger --name fedledger --version 2" in outdated.upgrade_instructions
    monkeypatch.setattr(protocol, "VERSION", b"0")
    with pytest.raises(ChainError, match="Upgrade fedledger"):
        _ = deployment.chain.code_version


def test_a_peer_with_another_certificate_is_not_trusted(deployment):
    wrong = PeerEndpoint(deployment.get_profile().peers[0].address, deployment.get_profile("Org2MSP").peers[0].tls_ca)
    with pytest.raises(ChainError, match=r"(?i)certificate"):
        read_chain_records(deployment.connect(peers=[wrong], timeout_seconds=0.3))


@pytest.mark.parametrize("key", ["channel", "chaincode"])
def test_misspelled_channel_or_chaincode_is_reported(deployment, key, monkeypatch):
    monkeypatch.setattr("ledger.fabric.connection._GRACE_PERIOD_SECONDS", 0.3)
    chain = deployment.connect(**{key: "nowhere"})
    with pytest.raises(ChainError, match=f"{key} 'nowhere'"):
        chain.append(deployment.build_statement(), deployment.get_blob)
    with pytest.raises(ChainError, match="has joined channel" if key == "channel" else "holds no federation"):
        read_chain_records(chain)


def test_a_cursor_past_the_end_is_a_fork(deployment):
    with pytest.raises(ChainForkError):
        read_chain_records(deployment.chain, f"1000000:{'0' * 64}")


def test_network_approved_under_another_package_id_restarts_with_its_history(deployment, fabric_network, monkeypatch):
    """0.1.0 compressed the package with `gzip`, which gives the same label another package id."""

    def get_chaincode_command():
        return psutil.Process(fabric_network.get_status().services[-1].pid).cmdline()

    records = deployment.build_setup_records(2)
    with monkeypatch.context() as patch:
        patch.setattr(package, "_encode_gzip", lambda data: gzip.compress(data, mtime=0))
        fabric_network.start()
        previous_command = get_chaincode_command()
        deployment.append_records(*records)
        fabric_network.stop()
    fabric_network.start()
    assert get_chaincode_command() != previous_command
    records.append(deployment.build_batch(deployment.build_entry(0), deployment.build_entry(1)))
    deployment.append_records(records[-1])
    assert deployment.read_records() == list(map(bytes, records))


def test_restart_and_upgrade_keep_the_history(deployment, fabric_network):
    records = deployment.build_setup_records(2)
    deployment.append_records(*records)
    service_processes = [psutil.Process(service.pid) for service in fabric_network.get_status().services]
    assert len(fabric_network.stop()) == 5
    assert not any(process.is_running() for process in service_processes)
    first = fabric_network.load_layout().organizations[0]
    with (
        closing(socket.create_server(("127.0.0.1", first.chaincode_port))),
        pytest.raises(ChainError, match="holds port"),
    ):
        fabric_network.start()
    assert not any(service.pid for service in fabric_network.get_status().services)

    fabric_network.start()
    with pytest.raises(FedLedgerError, match="has 2 organizations"):
        fabric_network.start(3)
    assert fabric_network.start(label="fedledger_next").running
    assert any(
        "fedledger_next:" in argument
        for argument in psutil.Process(fabric_network.get_status().services[-1].pid).cmdline()
    )
    records.append(deployment.build_batch(deployment.build_entry(0), deployment.build_entry(1)))
    deployment.append_records(records[-1])
    assert deployment.read_records() == list(map(bytes, records))
