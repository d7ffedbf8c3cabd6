"""The console's routes. Every route but the login and the scripts requires a session."""

from collections.abc import Awaitable, Callable, Sequence
from http import HTTPStatus
from typing import Annotated, Any, Literal

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, RedirectResponse
from starlette.exceptions import HTTPException

from fedledger.federation import Federation
from fedledger.service.console.guards import check_csrf_token, check_loopback_host, read_form
from fedledger.service.console.live_views import LiveViews
from fedledger.service.console.pages import PageRenderer, find_member_name, read_voting_state
from fedledger.service.console.sessions import Session, SessionStore
from fl_core.aggregation.custom import Aggregator
from ledger.errors import ChainError, EvidenceStoreError, FedLedgerError

# How long a request waits for the audit. After that it gets the previous views, marked as outdated.
AUDIT_WAIT_SECONDS = 1.0

_Form = Annotated[dict[str, str], Depends(read_form)]


def create_console(
    federation: Federation, *, token: str, is_secure: bool, aggregators: Sequence[Aggregator] = ()
) -> FastAPI:
    """Return the console as an application to mount under any path.

    Args:
        federation: The federation, opened as the member that the console votes as.
        token: The login token.
        is_secure: Whether browsers connect over TLS. If not, only a loopback Host header is accepted.
        aggregators: The code that recomputes rounds of the rule `custom`.
    """
    console = _Console(federation, LiveViews(federation, aggregators), token, is_secure)
    host_checks = [] if is_secure else [Depends(check_loopback_host)]
    app = FastAPI(openapi_url=None, dependencies=host_checks)
    app.middleware("http")(console.add_security_headers)
    for error_type in (HTTPException, FedLedgerError, OSError):
        app.add_exception_handler(error_type, console.show_error)
    app.get("/")(console.show_overview)
    app.get("/live")(console.get_live_fragments)
    app.get("/scripts/{index}")(console.get_script)
    app.get("/proposals/{proposal}")(console.show_proposal)
    app.post("/proposals/{proposal}/{action}")(console.submit_vote)
    app.post("/login")(console.log_in)
    app.post("/logout")(console.log_out)
    return app


def _get_base_path(request: Request) -> str:
    return f"{request.scope.get('root_path', '')}/"


class _Console:
    def __init__(self, federation: Federation, live_views: LiveViews, token: str, is_secure: bool) -> None:
        self._federation = federation
        self._is_secure = is_secure
        self._sessions = SessionStore(token)
        self._pages = PageRenderer(federation.id)
        self._live_views = live_views

    async def add_security_headers(
        self, request: Request, call_next: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        response = await call_next(request)
        response.headers["Content-Security-Policy"] = self._pages.content_security_policy
        response.headers["X-Content-Type-Options"] = "nosniff"
        response.headers["Referrer-Policy"] = "same-origin"
        response.headers["Cross-Origin-Resource-Policy"] = "same-origin"
        response.headers.setdefault("Cache-Control", "no-store")
        return response

    def show_error(self, request: Request, error: Exception) -> Response:
        base = _get_base_path(request)
        if isinstance(error, HTTPException):
            template = "login.html" if error.status_code == HTTPStatus.UNAUTHORIZED else "error.html"
            return self._pages.render_page(template, error.status_code, base=base, message=error.detail)
        is_outage = isinstance(error, ChainError | EvidenceStoreError | OSError)
        status = HTTPStatus.SERVICE_UNAVAILABLE if is_outage else HTTPStatus.CONFLICT
        return self._pages.render_page("error.html", status, base=base, message=str(error))

    def log_in(self, request: Request, form: _Form) -> Response:
        session = self._sessions.open_session(form.get("token", ""))
        if session is None:
            raise HTTPException(HTTPStatus.UNAUTHORIZED, "That is not this console's login token.")
        response = RedirectResponse(_get_base_path(request), HTTPStatus.SEE_OTHER)
        response.set_cookie(
            self._sessions.cookie_name,
            session.id,
            path=_get_base_path(request),
            secure=self._is_secure,
            httponly=True,
            samesite="strict",
        )
        return response

    def log_out(self, request: Request, form: _Form) -> Response:
        session = self._require_session(request)
        check_csrf_token(form, session)
        self._sessions.close_session(session)
        return RedirectResponse(_get_base_path(request), HTTPStatus.SEE_OTHER)

    def get_script(self, index: int) -> Response:
        if index not in range(len(self._pages.scripts)):
            raise HTTPException(HTTPStatus.NOT_FOUND)
        # The page's URL for a script includes its hash.
        headers = {"Cache-Control": "private, max-age=31536000, immutable"}
        return Response(self._pages.scripts[index], media_type="text/javascript", headers=headers)

    def show_overview(self, request: Request) -> Response:
        if self._find_session(request) is None:
            return self._pages.render_page("login.html", base=_get_base_path(request), message=None)
        return self._pages.render_page("overview.html", has_sections=True, **self._build_live_context(request))

    def get_live_fragments(self, request: Request, views_id: str = "") -> Response:
        """Return the parts of the overview that change. The views are omitted if their id is still `views_id`."""
        context = self._build_live_context(request)
        views = context["views"]
        return JSONResponse(
            {
                "pending": self._pages.render_fragment("pending.html", **context),
                "freshness": self._pages.render_fragment("freshness.html", **context),
                "views": {"id": views.id, "html": views.html} if views and views.id != views_id else None,
            }
        )

    def show_proposal(self, request: Request, proposal: str) -> Response:
        session = self._require_session(request)
        return self._pages.render_page(
            "proposal.html",
            base=_get_base_path(request),
            csrf_token=session.csrf_token,
            proposal=self._federation.proposals.get(proposal),
            member=find_member_name(self._federation),
        )

    def submit_vote(
        self, request: Request, proposal: str, action: Literal["approve", "withdraw"], form: _Form
    ) -> Response:
        check_csrf_token(form, self._require_session(request))
        proposals = self._federation.proposals
        result = proposals.approve(proposal) if action == "approve" else proposals.withdraw(proposal)
        return RedirectResponse(f"{_get_base_path(request)}proposals/{result.id}", HTTPStatus.SEE_OTHER)

    def _find_session(self, request: Request) -> Session | None:
        return self._sessions.get_session(request.cookies.get(self._sessions.cookie_name, ""))

    def _require_session(self, request: Request) -> Session:
        session = self._find_session(request)
        if session is None:
            raise HTTPException(HTTPStatus.UNAUTHORIZED, "You are not logged in. Nothing was changed.")
        return session

    def _build_live_context(self, request: Request) -> dict[str, Any]:
        session = self._require_session(request)
        voting = read_voting_state(self._federation)
        if voting.history:
            self._live_views.request_update(voting.history, AUDIT_WAIT_SECONDS)
        return {
            "base": _get_base_path(request),
            "csrf_token": session.csrf_token,
            "voting": voting,
            "views": self._live_views.views,
            "audit_error": self._live_views.error,
        }
