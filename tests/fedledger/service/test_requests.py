"""Authentication, size limits and rate limits of the HTTP API."""

import time
from types import SimpleNamespace

import msgspec
import pytest
import requests
from msgspec.structs import replace
from openapi_spec_validator import validate
from prometheus_client.parser import text_string_to_metric_families

from fedledger import ChainError, EvidenceStoreError
from fedledger.service import ServiceLimits
from fedledger.service.authentication import ChallengeRegistry
from fedledger.service.server import MAX_HEADER_BYTES
from ledger.crypto.keys import SigningKey
from ledger.records.encoding import sha256
from ledger.remote import client as client_module
from ledger.remote.client import ServiceClient, ServiceError
from ledger.remote.protocol import MAX_RECORD_BYTES, Challenge, ServiceRequest, encode_authorization
from tests.support.service import ServedFederation, wait_until

pytestmark = pytest.mark.slow

BLOB_PATH = f"/v1/evidence/{sha256(b'blob').hex()}"


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    """Return a running service that the tests of this module share."""
    with ServedFederation(tmp_path_factory.mktemp("host")) as served:
        served.north.ledger.evidence.put(b"blob")
        url = served.start_service("north").url
        yield SimpleNamespace(url=url, federation=served.north, key=served.north.actor.get_signing_key())


def sign_request(service_url, key, method, path, body=b"", **changes):
    """Return the headers of a signed request. `changes` replace fields of what is signed."""
    challenge = msgspec.json.decode(requests.get(f"{service_url}/v1/challenge").content, type=Challenge)
    request = ServiceRequest(challenge.challenge, service_url, method, path, len(body), sha256(body))
    return {"Authorization": encode_authorization(replace(request, **changes), challenge.federation, key)}


def send_signed(service_url, key, method, path, body=b"", **changes):
    headers = sign_request(service_url, key, method, path, body, **changes)
    return requests.request(method, service_url + path, data=body, headers=headers)


def get_error(response):
    return response.status_code, response.json()["code"]


@pytest.mark.parametrize("authorization", [None, "Bearer token", "FedLedger !", "FedLedger AAAA", "FedLedger é"])
def test_every_member_route_refuses_unsigned_request(host, authorization):
    paths = requests.get(f"{host.url}/openapi.json").json()["paths"]
    routes = [(method, path) for path in paths if path.startswith("/v1/") for method in paths[path]]
    routes.remove(("get", "/v1/challenge"))
    assert len(routes) == 7
    for method, path in routes:
        url = host.url + path.format(digest=sha256(b"blob").hex())
        response = requests.request(method, url, headers={"Authorization": authorization})
        assert get_error(response) == (401, "unauthenticated")


def test_client_key_and_unknown_key_are_refused(host):
    keys = host.federation.ledger.home.keys
    client_key = keys.get(next(digest for digest in keys.list_digests() if digest != host.key.digest))
    for key in (client_key, SigningKey()):
        assert get_error(send_signed(host.url, key, "GET", BLOB_PATH)) == (403, "not_a_member")


def test_signature_of_another_key_is_refused(host):
    other_key = SigningKey()
    other_key.digest = host.key.digest
    assert get_error(send_signed(host.url, other_key, "GET", BLOB_PATH)) == (401, "unauthenticated")


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"target": "/v1/records"}, "unauthenticated"),
        ({"challenge": bytes(32)}, "stale_challenge"),
        ({"url": "https://other.invalid"}, "wrong_url"),
    ],
)
def test_signature_for_another_request_is_refused(host, changes, code):
    assert get_error(send_signed(host.url, host.key, "GET", BLOB_PATH, **changes)) == (401, code)


def test_request_is_accepted_once_even_across_restart(served):
    url = served.nodes["north"].url
    headers = sign_request(url, served.north.actor.get_signing_key(), "GET", "/v1/records")
    assert requests.get(f"{url}/v1/records", headers=headers).ok
    assert get_error(requests.get(f"{url}/v1/records", headers=headers)) == (401, "replayed")
    served.restart_service("north")
    assert get_error(requests.get(f"{url}/v1/records", headers=headers)) == (401, "stale_challenge")


@pytest.mark.parametrize("body", [b"bomb", b"longer", iter([b"blob"])], ids=["altered", "longer", "chunked"])
def test_body_must_be_the_signed_one(host, body):
    headers = sign_request(host.url, host.key, "PUT", BLOB_PATH, b"blob")
    assert get_error(requests.put(host.url + BLOB_PATH, body, headers=headers)) == (400, "malformed")
    assert host.federation.ledger.evidence.get(sha256(b"blob")) == b"blob"


@pytest.mark.parametrize(
    ("method", "path", "body", "expected"),
    [
        ("PUT", BLOB_PATH, b"other", (400, "malformed")),
        ("GET", "/v1/evidence/home.json", b"", (400, "malformed")),
        ("GET", f"/v1/evidence/{'0' * 64}", b"", (404, "no_blob")),
        ("GET", "/v1/records?after=x", b"", (400, "malformed")),
        ("GET", f"/v1/records?after=1:{'0' * 64}", b"", (409, "fork")),
        ("GET", f"/v1/records?after=999:{'0' * 64}", b"", (409, "fork")),
        ("POST", "/v1/records", b"not a record", (400, "malformed")),
    ],
)
def test_invalid_request_gets_error_code(host, method, path, body, expected):
    assert get_error(send_signed(host.url, host.key, method, path, body)) == expected


def test_removed_member_is_refused_at_once_by_host_and_peer(served):
    served.add_member("south")
    west = served.add_member("west")
    # With this interval, only the check within a request can see the removal.
    urls = [
        served.restart_service("north", poll_interval=3600).url,
        served.start_service("south", poll_interval=3600).url,
    ]
    key = west.actor.get_signing_key()
    path = f"/v1/evidence/{served.north.head.model}"
    assert all(send_signed(url, key, "GET", path).ok for url in urls)
    headers = {url: sign_request(url, key, "GET", path) for url in urls}
    served.approve(served.north.council.remove("west", reason="left"))
    for url in reversed(urls):
        assert get_error(requests.get(url + path, headers=headers[url])) == (403, "not_a_member")
    with pytest.raises(ChainError, match="current members only"):
        west.status()


def test_size_limits_apply_before_body_is_read(host):
    for path, size in [("/v1/records", MAX_RECORD_BYTES + 1), ("/v1/peers", 8193)]:
        assert get_error(send_signed(host.url, host.key, "POST", path, content_length=size)) == (413, "too_large")
    response = send_signed(host.url, host.key, "PUT", BLOB_PATH, b"blob", content_length=(1 << 30) + 1)
    assert get_error(response) == (413, "too_large")


def test_oversized_headers_are_refused(host):
    try:
        status = requests.get(f"{host.url}/healthz", headers={"Padding": "x" * 64 * MAX_HEADER_BYTES}).status_code
    except requests.RequestException:  # the service may close the connection before the client has sent everything
        status = 400
    assert status == 400


def test_client_limits_size_of_response(host):
    client = ServiceClient(host.url, host.federation.ledger.home.keys)
    assert client.request("GET", BLOB_PATH, max_bytes=4) == b"blob"
    with pytest.raises(ServiceError, match="more than 3 bytes"):
        client.request("GET", BLOB_PATH, max_bytes=3)


def test_upload_limits(served):
    south = served.add_member("south")
    served.restart_service("north", limits=ServiceLimits(max_blob_bytes=1000, upload_bytes_per_hour=2500))
    evidence = south.ledger.evidence
    for size in (1001, 20_000_000):
        with pytest.raises(EvidenceStoreError, match=f"has {size} bytes, and the limit is 1000"):
            evidence.put(bytes(size))
    evidence.put(b"a" * 1000)
    evidence.put(b"b" * 1000)
    with pytest.raises(EvidenceStoreError, match="2500 uploaded bytes per hour"):
        evidence.put(b"c" * 1000)
    assert served.north.ledger.evidence.read(sha256(b"c" * 1000)) is None


def test_rate_limits_are_separate_for_each_member_and_for_unsigned_requests(served, monkeypatch):
    monkeypatch.setattr(client_module, "_MAX_RATE_LIMIT_WAIT_SECONDS", 0)
    south = served.add_member("south")
    limits = ServiceLimits(member_requests_per_minute=3, anonymous_requests_per_minute=4)
    url = served.restart_service("north", limits=limits).url
    south_client, north_client = (ServiceClient(url, member.ledger.home.keys) for member in (south, served.north))
    north_client.request("GET", "/v1/records")
    for _ in range(3):
        south_client.request("GET", "/v1/records")
    with pytest.raises(ServiceError, match="3 requests per minute"):
        south_client.request("GET", "/v1/records")
    responses = [requests.get(f"{url}/v1/records") for _ in range(3)]
    assert [response.status_code for response in responses] == [401, 401, 429]
    assert 1 <= int(responses[-1].headers["Retry-After"]) <= 60
    assert north_client.request("GET", "/v1/records")


def test_health_metrics_and_description(host):
    assert wait_until(lambda: requests.get(f"{host.url}/healthz")).json()["status"] == "ok"
    families = text_string_to_metric_families(requests.get(f"{host.url}/metrics").text)
    values = {(sample.name, *sample.labels.values()): sample.value for item in families for sample in item.samples}
    assert values["fedledger_records",] == 3
    assert values["fedledger_clients", "active"] == 3
    assert values["fedledger_task_up", "chain"] == 1
    assert values["fedledger_responses_total", "200"] >= 1
    description = requests.get(f"{host.url}/openapi.json").json()
    validate(description)
    assert {"Challenge", "RecordsResponse", "ErrorResponse"} <= description["components"]["schemas"].keys()


def test_upload_outlasts_connect_timeout(host, monkeypatch):
    content = bytes(32 << 20)
    consume_request = ChallengeRegistry.consume_request

    def consume_after_delay(*arguments):
        time.sleep(1)
        consume_request(*arguments)

    monkeypatch.setattr(client_module, "_CONNECT_TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr(ChallengeRegistry, "consume_request", consume_after_delay)
    client = ServiceClient(host.url, host.federation.ledger.home.keys)
    client.request("PUT", f"/v1/evidence/{sha256(content).hex()}", content)
    assert host.federation.ledger.evidence.get(sha256(content)) == content
