"""Handling of slow connections: a timeout for requests, and backpressure for responses."""

import asyncio

import h11
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

# A connection with an incomplete request is closed after an interval in which it sent less than the minimum.
REQUEST_TIMEOUT_SECONDS = 30
MIN_BYTES_PER_INTERVAL = 64 << 10
RESPONSE_CHUNK_BYTES = 256 << 10


class RequestTimeoutProtocol(H11Protocol):
    """Closes a connection whose request stalls. uvicorn has a timeout only between requests."""

    _request_timer: asyncio.TimerHandle | None = None
    _received_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._restart_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._received_bytes += len(data)
        super().data_received(data)

    def on_response_complete(self) -> None:
        self._restart_timer()
        super().on_response_complete()

    def _check_progress(self) -> None:
        is_waiting_for_client = self.conn.their_state in (h11.IDLE, h11.SEND_BODY) and not self.flow.read_paused
        if is_waiting_for_client and self._received_bytes < MIN_BYTES_PER_INTERVAL:
            self.transport.close()
        else:
            self._restart_timer()

    def _restart_timer(self) -> None:
        self._cancel_timer()
        self._received_bytes = 0
        if not self.transport.is_closing():
            self._request_timer = self.loop.call_later(REQUEST_TIMEOUT_SECONDS, self._check_progress)

    def _cancel_timer(self) -> None:
        if self._request_timer:
            self._request_timer.cancel()


class ResponseSplitter:
    """ASGI middleware that sends a large body in chunks, each when the transport has drained.

    A body that is sent whole is complete for uvicorn once it is buffered. The keep-alive timeout then closes the
    connection, and the TLS shutdown timeout discards what the client has not read.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_chunks(message: Message) -> None:
            body = message.get("body", b"")
            start = 0
            while len(body) - start > RESPONSE_CHUNK_BYTES:
                await send({**message, "body": body[start : start + RESPONSE_CHUNK_BYTES], "more_body": True})
                start += RESPONSE_CHUNK_BYTES
            await send({**message, "body": body[start:]} if start else message)

        await self._app(scope, receive, send_chunks)
