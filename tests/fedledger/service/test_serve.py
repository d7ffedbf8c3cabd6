"""The settings of `fedledger serve`, TLS, and the command as a process."""

import ipaddress
import socket
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest
import requests
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

import fedledger
from fedledger import ChainError, FedLedgerError
from fedledger.service import ServiceSettings
from fedledger.service.authentication import CHALLENGE_LIFETIME_SECONDS, ChallengeRegistry
from fedledger.service.errors import RequestError
from ledger.remote.addresses import parse_service_url
from tests.support.cli import run_cli
from tests.support.service import ServedFederation


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("service:http://127.0.0.1:8470/", "http://127.0.0.1:8470"),
        ("HTTPS://North.Example:443", "https://north.example"),
        ("http://[::1]:80", "http://[::1]"),
        ("https://north.example:8443", "https://north.example:8443"),
    ],
)
def test_service_url_is_normalized(text, expected):
    assert parse_service_url(text) == expected


@pytest.mark.parametrize(
    "text",
    ["north.example", "http://north.example", "https://a:secret@b", "https://a/path", "https://a:99999", "https://[:]"],
)
def test_invalid_service_url_is_refused(text):
    with pytest.raises(FedLedgerError) as raised:
        parse_service_url(text)
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"host": "0.0.0.0"}, "requires TLS"),
        ({"host": ""}, "requires TLS"),
        ({"host": "north.example"}, "requires TLS"),
        ({"host": "::", "tls_certificate": "a.pem"}, "Add --url"),
        ({"tls_key": "a.pem"}, "requires --tls-cert"),
        ({"url": "http://north.example"}, "requires TLS"),
        ({"peer_urls": ("http://west.example",)}, "requires TLS"),
        ({"webhook_urls": ("http://hooks.example/a",)}, "Webhook 1 must be"),
        ({"poll_interval": float("nan")}, "poll_interval must be"),
    ],
)
def test_invalid_settings_are_refused(settings, message):
    with pytest.raises(FedLedgerError, match=message):
        ServiceSettings(**settings)


def test_default_url_is_loopback():
    assert ServiceSettings().build_url(8470) == "http://127.0.0.1:8470"


def test_challenge_is_replaced_and_then_expires():
    now = 0
    registry = ChallengeRegistry(lambda: now)
    challenge = registry.issue_challenge()
    now = CHALLENGE_LIFETIME_SECONDS - 1
    assert registry.issue_challenge() != challenge
    registry.consume_request(challenge, b"first")
    with pytest.raises(RequestError, match="already received"):
        registry.consume_request(challenge, b"first")
    now = CHALLENGE_LIFETIME_SECONDS
    with pytest.raises(RequestError, match="expired"):
        registry.consume_request(challenge, b"second")


def write_certificate(directory):
    """Write a self-signed certificate for 127.0.0.1, and return its path and that of its key."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=test")
    now = datetime.now(UTC)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(days=1), now + timedelta(days=1))
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    (directory / "certificate.pem").write_bytes(certificate.public_bytes(pem))
    key_bytes = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (directory / "key.pem").write_bytes(key_bytes)
    return directory / "certificate.pem", directory / "key.pem"


@pytest.mark.slow
def test_tls_certificate_is_verified(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    certificate, key = write_certificate(tmp_path)
    with ServedFederation(tmp_path) as served:
        with pytest.raises(FedLedgerError, match="matching pair"):
            served.start_service("north", tls_certificate=certificate, tls_key=certificate)
        url = served.start_service("north", tls_certificate=certificate, tls_key=key).url
        assert url.startswith("https://127.0.0.1:")
        home = served.admit_member("south")
        with pytest.raises(ChainError, match="REQUESTS_CA_BUNDLE"):
            fedledger.join(home, url)
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
        assert fedledger.join(home, url) == served.north.id


@pytest.mark.slow
def test_metrics_require_token_behind_public_url(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with ServedFederation(tmp_path) as served:
        served.start_service("north", port=port, url="https://north.invalid")
        token = (tmp_path / "north" / "service" / "metrics.token").read_text().strip()
        statuses = [
            requests.get(f"http://127.0.0.1:{port}/metrics", headers={"Authorization": value}).status_code
            for value in (None, "Bearer other", f"Bearer {token}")
        ]
    assert statuses == [401, 401, 200]


@pytest.mark.slow
def test_process_holds_home_and_port_and_stops_on_sigterm(tmp_path):
    for name in ("north", "other"):
        run_cli(tmp_path / name, "deploy", "--member", name)
    command = [sys.executable, "-c", "from fedledger.cli.main import main; main()", "serve", "--home"]
    with subprocess.Popen([*command, tmp_path / "north", "--port", "0"], stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[-1]
            assert requests.get(f"{url}/healthz").ok
            for name, message in [("north", "already running"), ("other", "Use another --port")]:
                arguments = [*command, tmp_path / name, "--port", url.rpartition(":")[2]]
                second = subprocess.run(arguments, capture_output=True, text=True, timeout=120)
                assert second.returncode == 2
                assert message in second.stderr
        finally:
            process.terminate()
    assert process.returncode == 0
