"""Outages of the evidence store, and passwords in its URL."""

import traceback
from urllib.parse import urlsplit

import fsspec
import msgspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from fedledger import Federation, FedLedgerError
from ledger.errors import EvidenceStoreError
from tests.support.cli import run_cli
from tests.support.rounds import create_federation_with_clients, run_round_with_updates

PASSWORD = "hunter2"


class PasswordFileSystem(MemoryFileSystem):
    """Requires a password, and quotes it in errors as some libraries do."""

    protocol = "vault"
    cachable = False
    expected_password = PASSWORD

    def __init__(self, password=None, **options):
        super().__init__(**options)
        self.password = password

    @classmethod
    def _strip_protocol(cls, path):
        return urlsplit(path).path.rstrip("/")

    @staticmethod
    def _get_kwargs_from_urls(path):
        return {"password": password} if (password := urlsplit(path).password) else {}

    def cat_file(self, path, **options):
        if self.password != self.expected_password:
            raise PermissionError(f"login failed with password {self.password}")
        return super().cat_file(path, **options)


@pytest.fixture
def legacy_home(tmp_path, monkeypatch):
    """A home as 0.1.0 deploys it, with a password in the evidence URL."""
    fsspec.register_implementation("vault", PasswordFileSystem, clobber=True)
    monkeypatch.setattr("ledger.genesis.build_store_url", lambda url, _: url)
    federation, _ = create_federation_with_clients(
        tmp_path / "home", evidence=f"vault://ann:{PASSWORD}@host/{tmp_path.name}"
    )
    run_round_with_updates(federation, {"a": 1})
    return tmp_path / "home"


def test_password_is_absent_from_output_and_shared_files(legacy_home, tmp_path, caplog):
    output_paths = [tmp_path / name for name in ("welcome", "bundle", "report.html")]
    commands = [["status"], ["audit", "verify"], ["prune", "--through", 1, "--reason", "retention"]]
    commands += [["member", "welcome", output_paths[0]], ["audit", "export", output_paths[1]]]
    outputs = [run_cli(legacy_home, *command, "--json").output for command in [*commands, ["report", output_paths[2]]]]
    outputs += [run_cli(legacy_home, "status").output, caplog.text]
    assert not any(PASSWORD in output for output in outputs)
    assert not any(PASSWORD.encode() in path.read_bytes() for path in output_paths)


def test_member_joins_with_its_own_credentials(legacy_home, tmp_path, monkeypatch):
    run_cli(legacy_home, "member", "welcome", tmp_path / "welcome")
    assert "credentials" in run_cli(tmp_path / "member", "join", tmp_path / "welcome", status=2).output
    monkeypatch.setitem(fsspec.config.conf, "vault", {"password": PASSWORD})
    run_cli(tmp_path / "member", "join", tmp_path / "welcome")
    run_cli(tmp_path / "member", "audit", "verify")


def test_password_from_an_old_welcome_file_survives_joining_a_new_one(legacy_home, tmp_path):
    federation = Federation.open(legacy_home)
    welcome = federation.council.welcome()
    old_welcome = msgspec.structs.replace(welcome, evidence=federation.ledger.config.evidence)
    for version in (old_welcome, welcome):
        (tmp_path / "welcome").write_bytes(bytes(version))
        run_cli(tmp_path / "member", "join", tmp_path / "welcome")
    run_cli(tmp_path / "member", "audit", "verify")


def test_password_is_absent_from_errors_and_tracebacks(legacy_home, monkeypatch):
    monkeypatch.setattr(PasswordFileSystem, "expected_password", "changed")
    assert "vault://***@host" in run_cli(legacy_home, "audit", "verify", status=2).output
    with pytest.raises(EvidenceStoreError, match="login failed") as caught:
        Federation.open(legacy_home).verify()
    assert PASSWORD not in "".join(traceback.format_exception(caught.value))


class UnparsableFileSystem(MemoryFileSystem):
    """Rejects every URL, and quotes the parts that it parsed."""

    protocol = "unparsable"

    @staticmethod
    def _get_kwargs_from_urls(path):
        parts = urlsplit(path)
        raise ValueError(f"cannot open {parts.path} on {parts.hostname} with {parts.query} {parts.fragment}")


@pytest.mark.parametrize("template", ["{0}/{0}", "x/{0}", "/{0}", "x@{0}/x", "x?{0}", "x#{0}", "x::{0}"])
def test_password_with_unescaped_delimiter_is_absent_from_errors(tmp_path, template):
    fsspec.register_implementation("unparsable", UnparsableFileSystem, clobber=True)
    url = f"unparsable://ann:{template.format(PASSWORD)}@host/evidence"
    with pytest.raises(EvidenceStoreError, match="unescaped") as caught:
        Federation.create(tmp_path, evidence=url)
    assert PASSWORD not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("prefix", ["embedded:http://", "embedded://", "fabric:https://", "bundle:http://"])
def test_password_is_absent_from_chain_path_errors(tmp_path, prefix):
    chain = f"{prefix}ann:{PASSWORD}@127.0.0.1"
    with Federation.create(tmp_path / "home") as federation:
        welcome = msgspec.structs.replace(federation.council.welcome(), chain="fabric:profile#id")
    (tmp_path / "welcome").write_bytes(bytes(welcome))
    for command in (["join", tmp_path / "welcome"], ["deploy"]):
        output = run_cli(tmp_path / "member", *command, "--chain", chain, status=2).output
        assert "takes a file path" in output
        assert PASSWORD not in output


@pytest.mark.parametrize(
    "template",
    [
        "postgresql://ann:{}@127.0.0.1:port/db",
        "postgresql://ann:a@{}@127.0.0.1/db",
        "postgresql://ann:{}",
        "mysql://ann:{}@127.0.0.1/db",
        "host=127.0.0.1 password={}",
    ],
)
def test_password_is_absent_from_index_url_errors(tmp_path, template):
    with pytest.raises(FedLedgerError) as caught:
        Federation.create(tmp_path, index=template.format(PASSWORD))
    assert PASSWORD not in "".join(traceback.format_exception(caught.value))


def test_welcome_file_with_nul_in_an_address_is_refused(legacy_home, tmp_path):
    welcome = msgspec.structs.replace(Federation.open(legacy_home).council.welcome(), evidence="/a\0b")
    (tmp_path / "welcome").write_bytes(bytes(welcome))
    assert "not a welcome file" in run_cli(tmp_path / "member", "join", tmp_path / "welcome", status=2).output


def test_bundle_url_is_rejected_as_evidence_store(tmp_path):
    with pytest.raises(FedLedgerError, match="bundle is read-only"):
        Federation.create(tmp_path, evidence=f"bundle:{tmp_path / 'bundle.zip'}")


def test_missing_directory_is_an_outage(tmp_path):
    federation, _ = create_federation_with_clients(
        tmp_path / "home", members=["x", "y"], evidence=str(tmp_path / "store")
    )
    run_round_with_updates(federation, {"a": 1})
    (tmp_path / "store").rename(tmp_path / "unmounted")
    for command in (["audit", "verify"], ["attest", "--as", "y"], ["audit", "export", tmp_path / "bundle"]):
        assert "no evidence directory" in run_cli(tmp_path / "home", *command, status=2).output
    with pytest.raises(EvidenceStoreError):
        federation.publish("topic", b"payload")
    assert not (tmp_path / "store").exists()


def test_missing_remote_directory_is_an_outage_and_a_missing_blob_is_a_finding(tmp_path):
    federation, _ = create_federation_with_clients(tmp_path, evidence=f"memory://{tmp_path.name}")
    federation.ledger.evidence.delete(bytes.fromhex(federation.head.model))
    assert {finding.rule for finding in federation.verify().findings} == {"evidence"}
    fsspec.filesystem("memory").rm(tmp_path.name, recursive=True)
    with pytest.raises(EvidenceStoreError):
        federation.verify()
