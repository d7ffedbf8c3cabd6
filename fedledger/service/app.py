"""The ASGI application of a service."""

from collections import Counter
from importlib.metadata import version

import msgspec
from fastapi import FastAPI
from fastapi.responses import RedirectResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fedledger.auditing.aggregators import to_aggregators
from fedledger.service.console import create_console
from fedledger.service.errors import add_error_handlers
from fedledger.service.member_api import RESPONSE_TYPES, create_member_router
from fedledger.service.monitoring import create_monitoring_router
from fedledger.service.node import MemberNode
from fedledger.service.rate_limits import RateLimiter
from fedledger.service.tokens import CONSOLE_TOKEN_FILE, load_token


class _ResponseCounter:
    """ASGI middleware that counts the responses by HTTP status."""

    def __init__(self, app: ASGIApp, counts: Counter[str]) -> None:
        self._app = app
        self._counts = counts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def count_and_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._counts[str(message["status"])] += 1
            await send(message)

        await self._app(scope, receive, count_and_send)


def create_app(node: MemberNode) -> FastAPI:
    """Return the application that serves `node`."""
    app = FastAPI(
        title="fedledger member service",
        version=version("fedledger"),
        generate_unique_id_function=lambda route: route.name,
        # Both pages load scripts from another host.
        docs_url=None,
        redoc_url=None,
    )
    limiter = RateLimiter(node.settings.limits)
    response_counts = Counter[str]()
    add_error_handlers(app)
    app.add_middleware(_ResponseCounter, counts=response_counts)
    app.include_router(create_member_router(node, limiter))
    app.include_router(create_monitoring_router(node, limiter, response_counts))
    console = create_console(
        node.federation,
        token=load_token(node.federation.ledger.home, CONSOLE_TOKEN_FILE),
        is_secure=node.url.startswith("https:"),
        aggregators=to_aggregators(node.settings.aggregators),
    )
    app.mount("/console", console)
    app.add_route("/", lambda _: RedirectResponse("/console/"), include_in_schema=False)
    _, schemas = msgspec.json.schema_components(RESPONSE_TYPES, ref_template="#/components/schemas/{name}")
    app.openapi()["components"].setdefault("schemas", {}).update(schemas)
    return app
