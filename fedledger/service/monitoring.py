"""The routes for monitoring: /healthz, /metrics for Prometheus, and /checkpoint. None contains a name."""

import secrets
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fedledger.service.errors import RequestError
from fedledger.service.member_api import get_client_address
from fedledger.service.node import MemberNode
from fedledger.service.rate_limits import RateLimiter
from fedledger.service.tokens import METRICS_TOKEN_FILE, load_token
from fl_core.model.lineage import get_round_status
from ledger.remote.addresses import is_loopback_host, is_loopback_url
from ledger.rules.state import ProposalOutcome

_BEARER_TOKEN = HTTPBearer(scheme_name="MetricsToken", description="Not required on loopback.", auto_error=False)


class NodeCollector(Collector):
    """Reads the metrics from `node` at each scrape. `response_counts` is the number of responses by HTTP status."""

    def __init__(self, node: MemberNode, response_counts: Mapping[str, int]) -> None:
        self._node = node
        self._response_counts = response_counts

    def collect(self) -> Iterator[Metric]:
        """Yield every metric."""
        yield from self._collect_federation_metrics()
        node = self._node
        health = {task.name: int(task.is_healthy) for task in node.tasks}
        yield _build_family(GaugeMetricFamily, "task_up", "1 if the task's last run succeeded", "task", health)
        yield _build_gauge("missing_blobs", "Blobs that no source could supply", node.mirror.missing_count)
        yield _build_gauge("pending_webhooks", "Undelivered events", node.outbox.count_pending())
        outcomes = node.attester.outcome_counts
        yield _build_family(CounterMetricFamily, "attestations", "Attestations by outcome", "outcome", outcomes)
        yield _build_family(CounterMetricFamily, "responses", "Responses by status", "status", self._response_counts)

    def _collect_federation_metrics(self) -> Iterator[Metric]:
        history = self._node.replica.history
        records = history.record_events[:]
        state = history.get_state()
        yield _build_gauge("records", "Records in the history", len(records))
        yield _build_gauge("members", "Current members", len(state.council.members))
        pending_count = sum(
            proposal.outcome == ProposalOutcome.PENDING and proposal.epoch == state.council.epoch
            for record in records
            if (proposal := state.proposals.get(record.id))
        )
        yield _build_gauge("pending_proposals", "Proposals that wait for votes", pending_count)
        clients = Counter(client.effective_status for client in state.clients.get_many(range(state.client_count)))
        yield _build_family(GaugeMetricFamily, "clients", "Clients by status", "status", clients)
        if state.is_initialized:
            rounds = Counter(map(get_round_status, state.rounds.get_many(range(1, state.progress.latest + 1))))
            yield _build_family(GaugeMetricFamily, "rounds", "Rounds by status", "status", rounds)
            yield _build_gauge("head_round", "The round of the current model", state.progress.head)
        if (commit_time := self._node.follower.last_commit_time) is not None:
            yield _build_gauge("last_commit_timestamp_seconds", "When the last checkpoint was committed", commit_time)


def create_monitoring_router(node: MemberNode, limiter: RateLimiter, response_counts: Mapping[str, int]) -> APIRouter:
    """Return the routes. /metrics requires a bearer token if other machines can reach the service."""

    def count_request(request: Request) -> None:
        limiter.count_anonymous_request(get_client_address(request))

    router = APIRouter(tags=["monitoring"], dependencies=[Depends(count_request)])
    registry = CollectorRegistry()
    registry.register(NodeCollector(node, response_counts))
    ProcessCollector(registry=registry)
    is_local = is_loopback_host(node.settings.host) and is_loopback_url(node.url)
    token = None if is_local else load_token(node.federation.ledger.home, METRICS_TOKEN_FILE)

    @router.get("/healthz", responses={503: {"description": "A task is failing"}})
    def get_health() -> JSONResponse:
        """Report whether the service follows the chain and attests. A failing webhook does not make it unhealthy."""
        health = {task.name: task.is_healthy for task in node.tasks}
        is_healthy = health["chain"] and health["evidence"]
        return JSONResponse({"status": "ok" if is_healthy else "failing", "tasks": health}, 200 if is_healthy else 503)

    @router.get("/metrics", response_class=PlainTextResponse)
    def get_metrics(credentials: Annotated[HTTPAuthorizationCredentials | None, Depends(_BEARER_TOKEN)]) -> Response:
        """Get the metrics in the Prometheus text format."""
        if token and not (credentials and secrets.compare_digest(credentials.credentials.encode(), token.encode())):
            detail = f"Send the bearer token in the home's service/{METRICS_TOKEN_FILE}."
            raise RequestError(401, "unauthenticated", detail, {"WWW-Authenticate": "Bearer"})
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    @router.get("/checkpoint", response_class=PlainTextResponse)
    def get_checkpoint() -> str:
        """Get the latest history root that a quorum has cosigned, as a C2SP checkpoint."""
        if (checkpoint := node.checkpoints.checkpoint) is None:
            raise RequestError(404, "no_checkpoint", "No root has the cosignatures of a quorum yet.")
        return checkpoint.note

    return router


def _build_gauge(name: str, documentation: str, value: float) -> Metric:
    return GaugeMetricFamily(f"fedledger_{name}", documentation, value)


def _build_family(
    family_class: type[GaugeMetricFamily | CounterMetricFamily],
    name: str,
    documentation: str,
    label: str,
    values: Mapping[str, int],
) -> Metric:
    family = family_class(f"fedledger_{name}", documentation, labels=[label])
    for label_value, value in sorted(dict(values).items()):
        family.add_metric([label_value], value)
    return family
