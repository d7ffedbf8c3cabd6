"""A chain that is read and written through a member's service.

The service is trusted no more than a bundle: the index and the audit replay the rules and check the signatures of what
it sends, and the home's trusted root detects a truncated or forked history.
"""

from collections.abc import Iterator

from ledger.chains.base import CodeVersion, CommittedRecord, RecordPage
from ledger.chains.bundle import MAX_MEMBER_BYTES
from ledger.crypto.signatures import EvidenceFetcher
from ledger.errors import ChainForkError, MissingEvidenceError, RuleViolationError, SignatureError
from ledger.records.signed import Record
from ledger.remote.client import ServiceClient, ServiceError
from ledger.remote.protocol import ChainDescription, RecordsResponse

_SUBMISSION_ERRORS = {
    "rule_violation": RuleViolationError,
    "invalid_signature": SignatureError,
    "missing_evidence": MissingEvidenceError,
}
_UPGRADE_INSTRUCTIONS = "Run `fedledger upgrade` in the home that hosts the chain, and approve its proposal here."


class ServiceChain:
    """Implement `Chain` with requests through `client`.

    With `allow_stale`, a service that has lost its own chain returns the records that it has, instead of an error.
    """

    def __init__(self, client: ServiceClient, *, allow_stale: bool = False) -> None:
        self._client = client
        self._allow_stale = allow_stale
        self._description: ChainDescription | None = None

    @property
    def identity(self) -> bytes:
        """Return the identity of the chain behind the service."""
        return self._get_description().identity

    @property
    def code_version(self) -> CodeVersion | None:
        """Return the version of the code that the chain behind the service runs."""
        code = self._get_description().code
        return CodeVersion(*code, _UPGRADE_INSTRUCTIONS) if code else None

    @property
    def batch_size(self) -> int:
        """Return the maximum number of entries in one batch."""
        return self._get_description().batch_size

    @property
    def enrollment_size(self) -> int:
        """Return the maximum number of clients that one record can enroll."""
        return self._get_description().enrollment_size

    def append(self, record: Record, fetch: EvidenceFetcher) -> None:
        """Submit `record`. `fetch` is unused: the evidence store has uploaded the blobs."""
        try:
            self._client.request("POST", "/v1/records", bytes(record))
        except ServiceError as error:
            if error.code in _SUBMISSION_ERRORS:
                raise _SUBMISSION_ERRORS[error.code](error.detail) from error
            raise

    def read(self, cursor: str = "") -> Iterator[RecordPage]:
        """Yield the records after `cursor`, which is a history root. Their total size has a bundle's limit."""
        total_bytes = 0
        while (response := self._fetch_page(cursor)).records:
            total_bytes += sum(len(record) + len(decisions) + 1024 for record, decisions in response.records)
            if total_bytes > MAX_MEMBER_BYTES or response.cursor == cursor:
                raise ServiceError(f"The records of {self._client.url} repeat, or exceed {MAX_MEMBER_BYTES} bytes.")
            cursor = response.cursor
            yield RecordPage([CommittedRecord(*fields) for fields in response.records], cursor)
            if not response.has_more:
                return

    def close(self) -> None:
        """Close the connections."""
        self._client.close()

    def _get_description(self) -> ChainDescription:
        return self._description or self._fetch_page("").chain

    def _fetch_page(self, cursor: str) -> RecordsResponse:
        target = f"/v1/records?after={cursor}" + "&allow_stale=true" * self._allow_stale
        try:
            response = self._client.request_json("GET", target, RecordsResponse)
        except ServiceError as error:
            if error.code == "fork":
                raise ChainForkError(f"The history at {self._client.url} does not extend {cursor}.") from error
            raise
        self._description = response.chain
        return response
