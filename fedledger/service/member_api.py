"""The routes below /v1, through which other members read and write records and evidence."""

from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Depends, Path, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.security import APIKeyHeader
from starlette.requests import ClientDisconnect

from fedledger.continuity.candidate_chain import CandidateChain
from fedledger.continuity.histories import read_local_records
from fedledger.continuity.takeover import NO_TAKEOVER_CODE
from fedledger.governance.pruning import resume_pruning
from fedledger.service.authentication import AuthenticatedRequest, Authenticator
from fedledger.service.errors import RequestError
from fedledger.service.node import MemberNode
from fedledger.service.rate_limits import RateLimiter
from fedledger.service.record_pages import read_record_page
from ledger.records.encoding import sha256
from ledger.records.relay_file import RecordWithEvidence
from ledger.records.signed import Record
from ledger.remote.protocol import (
    AUTHORIZATION_SCHEME,
    CURSOR_PATTERN,
    MAX_RECORD_BYTES,
    Challenge,
    ErrorResponse,
    RecordsResponse,
)
from ledger.storage.record_log import encode_records

MAX_ANNOUNCEMENT_BYTES = 8192
_BINARY_TYPE = "application/octet-stream"
_BINARY_CONTENT = {"content": {_BINARY_TYPE: {"schema": {"type": "string", "format": "binary"}}}}
_BINARY_BODY = {"requestBody": _BINARY_CONTENT}
_AUTHORIZATION_HEADER = APIKeyHeader(
    name="Authorization",
    scheme_name="MemberSignature",
    description=f"`{AUTHORIZATION_SCHEME} BASE64`: a request that a current member signed with ML-DSA-65.",
    auto_error=False,
)
_DigestParameter = Annotated[str, Path(pattern="^[0-9a-f]{64}$", description="The blob's SHA-256.")]
RESPONSE_TYPES = (Challenge, RecordsResponse, ErrorResponse)


def get_client_address(request: Request) -> str:
    """Return the IP address of the connection's peer."""
    return request.client.host if request.client else ""


def create_member_router(node: MemberNode, limiter: RateLimiter) -> APIRouter:
    """Return the routes. All but the challenge require a member's signature."""
    router = APIRouter(prefix="/v1", tags=["members"], responses={"default": _describe_json(ErrorResponse, "Error")})
    authenticator = Authenticator(node.replica, node.get_public_key, node.url)
    ledger = node.federation.ledger

    def authenticate(
        request: Request, authorization: Annotated[str | None, Depends(_AUTHORIZATION_HEADER)]
    ) -> AuthenticatedRequest:
        target = request.url.path + (f"?{request.url.query}" if request.url.query else "")
        try:
            authenticated = authenticator.authenticate(authorization or "", request.method, target)
        except RequestError:
            limiter.count_anonymous_request(get_client_address(request))
            raise
        limiter.count_member_request(authenticated.member)
        return authenticated

    signed = Depends(authenticate)

    @router.get("/challenge", responses={200: _describe_json(Challenge, "The challenge")})
    def get_challenge(request: Request) -> Response:
        """Get the value that a request must sign."""
        limiter.count_anonymous_request(get_client_address(request))
        return _encode_json(authenticator.build_challenge())

    @router.get("/records", dependencies=[signed], responses={200: _describe_json(RecordsResponse, "One page")})
    def get_records(after: Annotated[str, Query(pattern=CURSOR_PATTERN)] = "", allow_stale: bool = False) -> Response:
        """Read the records after a history root. `allow_stale` accepts a service that cannot reach its chain."""
        if not allow_stale:
            node.replica.refresh()
        return _encode_json(read_record_page(node.replica, after))

    @router.post("/records", status_code=204, openapi_extra=_BINARY_BODY)
    async def submit_record(request: Request, caller: AuthenticatedRequest = signed) -> None:
        """Verify a signed record and append it to the chain. Its evidence must be uploaded first."""
        record = await _read_body(request, caller, MAX_RECORD_BYTES)
        await run_in_threadpool(ledger.relay, RecordWithEvidence(record, ()))
        await run_in_threadpool(resume_pruning, ledger)

    @router.get("/evidence/{digest}", dependencies=[signed], response_class=Response, responses={200: _BINARY_CONTENT})
    def get_blob(digest: _DigestParameter) -> Response:
        """Download a blob. The caller checks its digest."""
        if (data := node.mirror.store.read_without_peers(bytes.fromhex(digest))) is None:
            raise RequestError(404, "no_blob", f"The service does not have the evidence {digest}.")
        return Response(data, media_type=_BINARY_TYPE)

    @router.put("/evidence/{digest}", status_code=204, openapi_extra=_BINARY_BODY)
    async def put_blob(digest: _DigestParameter, request: Request, caller: AuthenticatedRequest = signed) -> None:
        """Store a blob durably."""
        if caller.signed.content_digest.hex() != digest:
            raise RequestError(400, "malformed", f"The content's SHA-256 is not {digest}.")
        max_bytes = node.settings.limits.max_blob_bytes
        _check_size(caller, max_bytes)
        limiter.count_upload(caller.member, caller.signed.content_length)
        data = await _read_body(request, caller, max_bytes)
        await run_in_threadpool(node.mirror.store.write, caller.signed.content_digest, data)
        await run_in_threadpool(node.mirror.store.flush)

    @router.post("/peers", openapi_extra=_BINARY_BODY, responses={200: _describe_json(list[bytes], "Announcements")})
    async def exchange_peers(request: Request, caller: AuthenticatedRequest = signed) -> Response:
        """Send a signed announcement of a service's URL, or an empty body, and get all that this service has."""
        announcement = await _read_body(request, caller, MAX_ANNOUNCEMENT_BYTES)
        return _encode_json(await run_in_threadpool(node.peers.merge_announcements, [announcement]))

    @router.get("/takeover/history", dependencies=[signed], response_class=Response, responses={200: _BINARY_CONTENT})
    def get_local_history(proposed: bool = False) -> Response:
        """Read every record that this home has, without its chain. `proposed` selects its pending takeover's."""
        if not proposed:
            return Response(encode_records(read_local_records(ledger.home)), media_type=_BINARY_TYPE)
        if (candidate := CandidateChain(node.federation.actor).read_proposal()) is None:
            raise RequestError(404, NO_TAKEOVER_CODE, "This member has no pending takeover.")
        return Response(encode_records(candidate[0].committed_records), media_type=_BINARY_TYPE)

    @router.post("/takeover/votes", status_code=204, openapi_extra=_BINARY_BODY)
    async def submit_takeover_vote(request: Request, caller: AuthenticatedRequest = signed) -> None:
        """Add a signed vote to this member's takeover. The vote that completes the quorum makes it the host."""
        record = Record.parse(await _read_body(request, caller, MAX_RECORD_BYTES))
        await run_in_threadpool(CandidateChain(node.federation.actor).add_vote, record)

    return router


def _check_size(caller: AuthenticatedRequest, max_bytes: int) -> None:
    if (size := caller.signed.content_length) > max_bytes:
        raise RequestError(413, "too_large", f"The content has {size} bytes, and the limit is {max_bytes}.")


async def _read_body(request: Request, caller: AuthenticatedRequest, max_bytes: int) -> bytes:
    """Return the body that `caller` signed. Nothing is read unless its declared length is the signed one."""
    _check_size(caller, max_bytes)
    if "transfer-encoding" in request.headers or (
        request.headers.get("content-length", "0") != str(caller.signed.content_length)
    ):
        raise RequestError(400, "malformed", "The request needs a Content-Length that equals the signed length.")
    try:
        body = await request.body()
    except ClientDisconnect as error:
        raise RequestError(400, "malformed", "The connection closed before the end of the content.") from error
    if await run_in_threadpool(sha256, body) != caller.signed.content_digest:
        raise RequestError(400, "malformed", "The content is not the one that the member signed.")
    return body


def _encode_json(document: object) -> Response:
    return Response(msgspec.json.encode(document), media_type="application/json")


def _describe_json(response_type: Any, description: str) -> dict[str, Any]:
    (schema,), _ = msgspec.json.schema_components([response_type], ref_template="#/components/schemas/{name}")
    return {"description": description, "content": {"application/json": {"schema": schema}}}
