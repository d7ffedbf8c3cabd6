"""An evidence store that keeps a verified copy of each blob in the home, and fetches the rest from other members."""

import time
from typing import Protocol

from ledger.chains.bundle import MAX_MEMBER_BYTES
from ledger.errors import EvidenceStoreError
from ledger.records.encoding import Buffer, sha256
from ledger.remote.client import ServiceClient, ServiceError
from ledger.remote.peers import read_peer_list
from ledger.storage.evidence import DEFAULT_STORE_URL, FileEvidenceStore
from ledger.storage.files import create_private_directory, write_private_file
from ledger.storage.home import Home

_RETRY_SECONDS = 10


class BlobSource(Protocol):
    """The part of an `EvidenceStore` that a mirror uses."""

    def read(self, digest: bytes) -> bytes | None:
        """Return the unverified blob `digest`, or None if it is absent. Raises `EvidenceStoreError` in an outage."""

    def write(self, digest: bytes, data: Buffer) -> None:
        """Store `data` under `digest`."""

    def flush(self) -> None:
        """Make all writes durable."""


class ServiceBlobSource:
    """Implement `BlobSource` with requests through `client`."""

    def __init__(self, client: ServiceClient) -> None:
        self._client = client

    def read(self, digest: bytes) -> bytes | None:
        """Download the blob `digest`, or return None if the service lacks it."""
        try:
            return self._client.request("GET", f"/v1/evidence/{digest.hex()}", max_bytes=MAX_MEMBER_BYTES)
        except ServiceError as error:
            if error.code == "no_blob":
                return None
            raise EvidenceStoreError(str(error)) from error

    def write(self, digest: bytes, data: Buffer) -> None:
        """Upload `data`. It is durable at the service when this returns."""
        try:
            self._client.request("PUT", f"/v1/evidence/{digest.hex()}", data)
        except ServiceError as error:
            raise EvidenceStoreError(str(error)) from error

    def flush(self) -> None:
        """Do nothing: each upload is durable."""


class MirroredEvidenceStore(FileEvidenceStore):
    """The directory `evidence` in `home`, backed by `origin` and then by the services in the home's peer list.

    `origin` is the federation's store, or None if this directory is that store. Writes also go to `origin`. Listing and
    deletion affect the directory only. Each file is written atomically and durably, so one that exists is complete.
    """

    def __init__(self, home: Home, federation: bytes, origin: BlobSource | None, origin_url: str = "") -> None:
        super().__init__(home.path / DEFAULT_STORE_URL)
        self._home = home
        self._federation = federation
        self._origin = origin
        self._origin_url = origin_url
        self._origin_retry_time = 0.0
        self._peers: dict[str, ServiceBlobSource] = {}
        self._peer_retry_times: dict[str, float] = {}

    def read(self, digest: bytes) -> bytes | None:
        return self._read_through(digest, is_required=False)

    def fetch(self, digest: bytes) -> bool:
        """Store the blob `digest` in the directory unless it is there, and return whether it is there now."""
        if not self.get_path(digest).exists():
            self._read_through(digest, is_required=True)
        return self.get_path(digest).exists()

    def read_without_peers(self, digest: bytes) -> bytes | None:
        """Return the unverified blob from the directory or else from `origin`, and store nothing.

        A service answers with this, so that services never forward a request to each other in a cycle.
        """
        data = super().read(digest)
        return self._origin.read(digest) if data is None and self._origin else data

    def write(self, digest: bytes, data: Buffer) -> None:
        if self._origin:
            self._origin.write(digest, data)
        self._store_blob(digest, data)

    def flush(self) -> None:
        if self._origin:
            self._origin.flush()
        super().flush()

    def _require_directory(self) -> None:
        create_private_directory(self.directory)

    def _store_blob(self, digest: bytes, data: Buffer) -> None:
        self._require_directory()
        write_private_file(self.get_path(digest), data)

    def _read_through(self, digest: bytes, is_required: bool) -> bytes | None:
        """Return an intact copy from any source, or else an altered one, so that an audit reports it as altered."""
        local_data = super().read(digest)
        if local_data is not None and sha256(local_data) == digest:
            return local_data
        # Each request to a lost origin waits for a timeout, so it is asked last for a while after it has failed.
        is_origin_down = time.monotonic() < self._origin_retry_time
        if is_origin_down and ((data := self._copy_from_peers(digest)) is not None or is_required):
            return data
        try:
            origin_data = self._origin.read(digest) if self._origin else None
        except EvidenceStoreError:
            self._origin_retry_time = time.monotonic() + _RETRY_SECONDS
            if (data := self._copy_from_peers(digest)) is None:
                raise
            return data
        self._origin_retry_time = 0.0
        if origin_data is not None and sha256(origin_data) == digest:
            self._store_blob(digest, origin_data)
            return origin_data
        altered_data = local_data if origin_data is None else origin_data
        # A blob that the origin lacks may be pruned, at a time when a peer has not deleted it yet, so it is not stored.
        data = (
            self._copy_from_peers(digest) if is_required or altered_data is not None else self._read_from_peers(digest)
        )
        return altered_data if data is None else data

    def _copy_from_peers(self, digest: bytes) -> bytes | None:
        if (data := self._read_from_peers(digest)) is not None:
            self._store_blob(digest, data)
        return data

    def _read_from_peers(self, digest: bytes) -> bytes | None:
        """Return the first intact copy that another member's service has."""
        for url in read_peer_list(self._home).peer_urls:
            if url == self._origin_url or time.monotonic() < self._peer_retry_times.get(url, 0):
                continue
            if url not in self._peers:
                self._peers[url] = ServiceBlobSource(ServiceClient(url, self._home.keys, self._federation))
            try:
                data = self._peers[url].read(digest)
            except EvidenceStoreError:
                self._peer_retry_times[url] = time.monotonic() + _RETRY_SECONDS
                continue
            if data is not None and sha256(data) == digest:
                return data
        return None


def open_service_evidence(address: str, home: Home, federation: bytes) -> MirroredEvidenceStore:
    """Open the evidence of the service at `address`, mirrored in `home`."""
    client = ServiceClient(address, home.keys, federation)
    return MirroredEvidenceStore(home, federation, ServiceBlobSource(client), client.url)
