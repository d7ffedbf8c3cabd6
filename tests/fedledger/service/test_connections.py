"""Slow connections: stalled requests are closed, and slow transfers complete."""

import socket
import threading
import time
from contextlib import contextmanager
from http.client import HTTPConnection

import pytest
from fastapi import FastAPI, Request, Response

from fedledger.service import ServiceSettings, connections
from fedledger.service.server import _run_http_server

pytestmark = pytest.mark.slow

LARGE_BODY = bytes(range(256)) * (1 << 17) + b"tail"


@contextmanager
def run_server(app):
    """Yield the address at which the service's HTTP server runs `app`."""
    with socket.create_server(("127.0.0.1", 0)) as listener, _run_http_server(app, listener, ServiceSettings()):
        yield listener.getsockname()


@pytest.fixture
def app(monkeypatch):
    monkeypatch.setattr(connections, "REQUEST_TIMEOUT_SECONDS", 0.5)
    app = FastAPI()

    @app.post("/")
    async def echo_body(request: Request):
        return Response(await request.body())

    return app


@pytest.mark.parametrize(
    "request_prefix", [b"", b"POST / HTTP/1.1\r\nHo", b"POST /absent HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n1"]
)
def test_incomplete_request_is_closed(app, request_prefix):
    with run_server(app) as address, socket.create_connection(address, timeout=60) as connection:
        connection.sendall(request_prefix)
        assert connection.makefile("rb").read()[:12] in (b"", b"HTTP/1.1 404")


def test_slow_handler_is_not_interrupted(app):
    @app.get("/slow")
    def respond_slowly():
        time.sleep(3 * connections.REQUEST_TIMEOUT_SECONDS)
        return Response(b"done")

    with run_server(app) as address, socket.create_connection(address, timeout=60) as connection:
        connection.sendall(b"GET /slow HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n")
        assert connection.makefile("rb").read().endswith(b"done")


def test_large_response_is_incomplete_until_client_reads_it():
    is_sent = threading.Event()

    async def send_large_body(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": LARGE_BODY})
        is_sent.set()

    with run_server(send_large_body) as address:
        connection = HTTPConnection(*address, timeout=60)
        connection.request("GET", "/")
        response = connection.getresponse()
        assert not is_sent.wait(0.5)
        assert response.read() == LARGE_BODY
        connection.close()
