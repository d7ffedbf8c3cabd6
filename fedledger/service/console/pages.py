"""The console's pages, which extend the report's templates."""

from dataclasses import dataclass
from http import HTTPStatus
from importlib.resources import files
from typing import Any

from fastapi.responses import HTMLResponse
from jinja2 import PackageLoader
from markupsafe import Markup

from fedledger.federation import Federation
from fedledger.governance.proposal_info import ProposalInfo
from fedledger.report.rendering import (
    build_content_security_policy,
    build_environment,
    compute_script_hash,
    load_scripts,
)
from ledger.errors import FedLedgerError


@dataclass(frozen=True)
class VotingState:
    """The `pending` proposals at the root `history`. `member` is None if the home holds no current member's key.

    If the chain or the evidence store could not be read, only `error` is set.
    """

    history: str | None = None
    member: str | None = None
    pending: tuple[ProposalInfo, ...] = ()
    error: str | None = None


def read_voting_state(federation: Federation) -> VotingState:
    """Read the pending proposals. This runs no audit, so a vote never waits for one."""
    try:
        status = federation.status()
        return VotingState(status.history, find_member_name(federation), tuple(status.pending))
    except (FedLedgerError, OSError) as error:
        return VotingState(error=str(error))


def find_member_name(federation: Federation) -> str | None:
    """Return the name of the member that `federation` signs as, or None if its key is not a current member's."""
    with federation.ledger.open_view() as view:
        try:
            return view.state.members[federation.actor.get_member_number(view.state)].name
        except FedLedgerError:
            return None


class PageRenderer:
    """Render the pages of the federation with the id `federation_id`. `scripts` are served by their index."""

    def __init__(self, federation_id: str) -> None:
        self.scripts = [*load_scripts(), (files(__package__) / "page" / "live.js").read_text("utf-8")]
        self.content_security_policy = (
            f"{build_content_security_policy(self.scripts)}; connect-src 'self'; form-action 'self'; "
            "frame-ancestors 'none'"
        )
        self._environment = build_environment(PackageLoader(__package__, "page"))
        self._environment.globals.update(
            federation_id=federation_id,
            script_hashes=[compute_script_hash(script) for script in self.scripts],
            has_sections=False,
        )

    def render_fragment(self, template: str, **context: Any) -> Markup:
        """Return the HTML of `template`."""
        return Markup(self._environment.get_template(template).render(context))

    def render_page(self, template: str, status_code: int = HTTPStatus.OK, **context: Any) -> HTMLResponse:
        """Return a response with the HTML of `template`."""
        return HTMLResponse(self.render_fragment(template, **context), status_code)
