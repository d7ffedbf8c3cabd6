"""Starts and stops a service: its socket, HTTP server and background tasks."""

import socket
import ssl
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

import uvicorn
from fastapi import FastAPI
from filelock import Timeout

from fedledger.continuity.catch_up import check_host_is_current
from fedledger.federation import Federation
from fedledger.service.app import create_app
from fedledger.service.connections import RequestTimeoutProtocol, ResponseSplitter
from fedledger.service.node import MemberNode
from fedledger.service.replica import HistoryReplica
from fedledger.service.settings import ServiceSettings
from ledger.errors import FedLedgerError

MAX_CONNECTIONS = 512
MAX_HEADER_BYTES = 16 << 10
_SHUTDOWN_TIMEOUT_SECONDS = 5


@contextmanager
def run_service(federation: Federation, settings: ServiceSettings | None = None) -> Iterator[MemberNode]:
    """Run the service of `federation`'s acting member on background threads, until the block exits."""
    settings = settings or ServiceSettings()
    home = federation.ledger.home
    if federation.ledger.config.chain.startswith("bundle:"):
        raise FedLedgerError("This home only reads a bundle. Run `fedledger join URL` with a member's service first.")
    with ExitStack() as stack:
        try:
            stack.enter_context(home.create_lock("serve").acquire(timeout=0))
        except Timeout:
            raise FedLedgerError(f"`fedledger serve` is already running in {home.path}.") from None
        _check_certificate(settings)
        check_host_is_current(federation.ledger)
        listener = stack.enter_context(_create_listener(settings))
        replica = stack.enter_context(closing(HistoryReplica(home)))
        node = MemberNode(federation, replica, settings, settings.build_url(listener.getsockname()[1]))
        app = create_app(node)
        for task in node.tasks:
            task.start()
            stack.callback(task.stop)
        stack.enter_context(_run_http_server(app, listener, settings))
        yield node


def _check_certificate(settings: ServiceSettings) -> None:
    if settings.tls_certificate:
        try:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            context.load_cert_chain(settings.tls_certificate, settings.tls_key, password="")
        except OSError as error:
            raise FedLedgerError(
                f"Cannot load the certificate {settings.tls_certificate} ({error}). --tls-cert and --tls-key must be "
                "a matching pair of PEM files, and the key must have no passphrase."
            ) from error


def _create_listener(settings: ServiceSettings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family, backlog=MAX_CONNECTIONS)
    except OSError as error:
        raise FedLedgerError(
            f"Cannot listen on port {settings.port} of {settings.host}: {error.strerror}. Use another --port or --host."
        ) from error
    # Connections inherit this option. Without it, each small response waits for a delayed acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextmanager
def _run_http_server(app: FastAPI, listener: socket.socket, settings: ServiceSettings) -> Iterator[None]:
    config = uvicorn.Config(
        ResponseSplitter(app),
        http=RequestTimeoutProtocol,  # based on h11: httptools has no limit on the size of the headers
        h11_max_incomplete_event_size=MAX_HEADER_BYTES,
        ws="none",
        lifespan="off",
        limit_concurrency=MAX_CONNECTIONS,
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
        ssl_certfile=settings.tls_certificate,
        ssl_keyfile=settings.tls_key,
        proxy_headers=False,
        server_header=False,
        access_log=False,
        log_config=None,
    )
    config.load()
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="fedledger-http", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join(2 * _SHUTDOWN_TIMEOUT_SECONDS)
