"""An HTTP client that signs each request to one service with the home's member key."""

import io
import os
import time
from typing import NamedTuple

import msgspec
import requests
from requests.adapters import HTTPAdapter
from urllib3.exceptions import HTTPError

from ledger.crypto.keyring import Keyring
from ledger.crypto.keys import SigningKey
from ledger.errors import ChainError
from ledger.records.encoding import Buffer, sha256
from ledger.records.json_limits import decode_json
from ledger.remote.addresses import parse_service_url
from ledger.remote.protocol import (
    MAX_JSON_BYTES,
    Challenge,
    ErrorResponse,
    ServiceRequest,
    blind_key_digest,
    encode_authorization,
)

_CONNECT_TIMEOUT_SECONDS = 5
_READ_TIMEOUT_SECONDS = 60
_MAX_SMALL_BODY_BYTES = 16 << 10
_RETRY_DELAYS = (0.0, 0.3)
_MAX_RATE_LIMIT_WAIT_SECONDS = 120
_MAX_CONNECTIONS = 32
_MAX_DETAIL_LENGTH = 1000
# After these errors, a request with a new challenge can succeed: the service restarted, or the member's key changed.
_STALE_CREDENTIALS_CODES = ("stale_challenge", "not_a_member")


class ServiceError(ChainError):
    """A service is unreachable or refused a request. `code` is the service's error code, or empty if it sent none."""

    def __init__(self, message: str, code: str = "", detail: str = "") -> None:
        super().__init__(message)
        self.code = code
        self.detail = detail


class _Credentials(NamedTuple):
    challenge: Challenge
    key: SigningKey


class ServiceClient:
    """A thread-safe client of the service at `url`. With `federation`, it refuses a service of another federation."""

    def __init__(self, url: str, keys: Keyring, federation: bytes | None = None) -> None:
        self.url = parse_service_url(url)
        self._keys = keys
        self._federation = federation
        self._credentials: _Credentials | None = None
        self._sessions: dict[int, requests.Session] = {}

    def request(self, method: str, target: str, body: Buffer = b"", *, max_bytes: int = MAX_JSON_BYTES) -> bytes:
        """Send a signed request, and return the response's body. Every request of the protocol is idempotent.

        Raises:
            ServiceError: The request failed, or the response is larger than `max_bytes`.
        """
        retry_delays = iter(_RETRY_DELAYS)
        while True:
            try:
                return self._send(method, target, bytes(body), max_bytes, is_signed=True)
            except ServiceError as error:
                is_retryable = error.code in _STALE_CREDENTIALS_CODES or _is_connection_error(error.__cause__)
                if not is_retryable or (retry_delay := next(retry_delays, None)) is None:
                    raise
            self._credentials = None
            time.sleep(retry_delay)

    def request_json[Response](
        self, method: str, target: str, response_type: type[Response], body: bytes = b""
    ) -> Response:
        """Send a signed request, and decode the response as a `response_type`."""
        return self._decode(self.request(method, target, body), response_type)

    def close(self) -> None:
        """Close this process's connections. They reopen on next use."""
        if session := self._sessions.pop(os.getpid(), None):
            session.close()

    def _send(self, method: str, target: str, body: bytes, max_bytes: int, *, is_signed: bool) -> bytes:
        deadline = time.monotonic() + _MAX_RATE_LIMIT_WAIT_SECONDS
        while True:
            authorization = self._sign_request(method, target, body) if is_signed else ""
            response, content = self._exchange(method, target, body, authorization, max_bytes)
            if response.status_code in (200, 204):
                return content
            retry_after = response.headers.get("Retry-After", "")
            retry_delay = max(1, int(retry_after[:9])) if retry_after.isdecimal() else 1
            if response.status_code != 429 or time.monotonic() + retry_delay > deadline:
                raise self._build_error(response.status_code, content)
            time.sleep(retry_delay)

    def _exchange(
        self, method: str, target: str, body: bytes, authorization: str, max_bytes: int
    ) -> tuple[requests.Response, bytes]:
        def set_authorization(request: requests.PreparedRequest) -> requests.PreparedRequest:
            if authorization:
                request.headers["Authorization"] = authorization
            return request

        # urllib3 applies the connect timeout to each write, and writes `bytes` at once but a file in blocks.
        is_upload = len(body) > _MAX_SMALL_BODY_BYTES
        connect_timeout = _READ_TIMEOUT_SECONDS if is_upload else _CONNECT_TIMEOUT_SECONDS
        try:
            with self._get_session().request(
                method,
                self.url + target,
                data=io.BytesIO(body) if is_upload else body,
                auth=set_authorization,  # ~/.netrc would override a plain header
                timeout=(connect_timeout, _READ_TIMEOUT_SECONDS),
                allow_redirects=False,
                stream=True,
            ) as response:
                # Without a Content-Length, as through some proxies, the size is known only after reading.
                size = response.raw.length_remaining
                if size is None:
                    content = response.raw.read(max_bytes + 1)
                    size = len(content)
                elif size <= max_bytes:
                    content = response.raw.read()
                if size > max_bytes:
                    raise ServiceError(f"The service at {self.url} sent more than {max_bytes} bytes for {target}.")
                return response, content
        except requests.exceptions.SSLError as error:
            raise ServiceError(
                f"TLS with the service at {self.url} failed: {error}. "
                "For a private certificate authority, set REQUESTS_CA_BUNDLE to its certificate file."
            ) from error
        except (requests.RequestException, HTTPError) as error:
            raise ServiceError(
                f"The service at {self.url} cannot be reached ({type(error).__name__}). "
                "Check that `fedledger serve` is running there, and try again."
            ) from error

    def _sign_request(self, method: str, target: str, body: bytes) -> str:
        credentials = self._credentials or self._fetch_credentials()
        self._credentials = credentials
        request = ServiceRequest(credentials.challenge.challenge, self.url, method, target, len(body), sha256(body))
        return encode_authorization(request, credentials.challenge.federation, credentials.key)

    def _fetch_credentials(self) -> _Credentials:
        """Fetch a challenge, and select the key in the home that the service accepts."""
        challenge = self._decode(self._send("GET", "/v1/challenge", b"", MAX_JSON_BYTES, is_signed=False), Challenge)
        if self._federation not in (None, challenge.federation):
            raise ServiceError(
                f"The service at {self.url} belongs to another federation, {challenge.federation.hex()}."
            )
        for digest in self._keys.list_digests():
            if blind_key_digest(challenge.challenge, digest) in challenge.signers:
                return _Credentials(challenge, self._keys.get(digest))
        raise ServiceError(
            f"The service at {self.url} answers current members only, and {self._keys.directory.parent} holds no "
            "current member's key. A new member must be admitted first. An auditor uses a bundle."
        )

    def _get_session(self) -> requests.Session:
        """Return this process's session: a forked audit worker must not share its parent's sockets."""
        if (session := self._sessions.get(os.getpid())) is None:
            session = requests.Session()
            session.mount(self.url, HTTPAdapter(pool_maxsize=_MAX_CONNECTIONS))
            session.headers["Accept-Encoding"] = "identity"
            # Plain HTTP must not leave the machine through a proxy from the environment.
            session.trust_env = self.url.startswith("https:")
            self._sessions[os.getpid()] = session
        return session

    def _decode[Response](self, content: bytes, response_type: type[Response]) -> Response:
        try:
            return decode_json(content, response_type)
        except msgspec.DecodeError as error:
            raise ServiceError(
                f"{self.url} does not answer as a fedledger service ({error}). Check the URL."
            ) from error

    def _build_error(self, status: int, content: bytes) -> ServiceError:
        try:
            error = decode_json(content, ErrorResponse)
        except msgspec.DecodeError:
            return ServiceError(f"{self.url} does not answer as a fedledger service (HTTP {status}). Check the URL.")
        detail = error.detail[:_MAX_DETAIL_LENGTH]
        return ServiceError(f"The service at {self.url} answered HTTP {status}: {detail}", error.code, detail)


def _is_connection_error(cause: BaseException | None) -> bool:
    """Return whether a connection was refused or dropped. A timeout or a TLS error would only recur."""
    return isinstance(cause, requests.ConnectionError | HTTPError) and not isinstance(
        cause, requests.Timeout | requests.exceptions.SSLError
    )
