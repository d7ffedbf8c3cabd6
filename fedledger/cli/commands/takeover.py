"""Define the `fedledger takeover` commands."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from fedledger.cli.continuity import allow_missing_option, print_missing, sources_option
from fedledger.cli.options import home_option, json_option, open_federation
from fedledger.cli.output import print_json, print_line
from fedledger.cli.signing import member_option, print_result, reason_option

if TYPE_CHECKING:
    from fedledger import TakeoverResult

command = click.Group("takeover", help="Continue on a new embedded chain, by quorum, after the loss of its host.")
_force_option = click.option("--force", is_flag=True, help="Continue even if the host still responds.")


@command.command("propose")
@reason_option
@sources_option
@allow_missing_option
@_force_option
@member_option
@home_option
@json_option
def propose_takeover(
    reason: str,
    sources: tuple[str, ...],
    allow_missing: bool,
    force: bool,
    member: str | None,
    home: Path,
    as_json: bool,
) -> None:
    """Rebuild the chain in this home from the members' mirrors, and propose to host it.

    This member's service must be running to receive the votes.
    """
    import fedledger

    result = fedledger.propose_takeover(
        open_federation(home, member), reason=reason, sources=sources, allow_missing=allow_missing, force=force
    )
    _print_takeover(result, as_json)


@command.command("approve")
@click.argument("url")
@_force_option
@member_option
@home_option
@json_option
def approve_takeover(url: str, force: bool, member: str | None, home: Path, as_json: bool) -> None:
    """Vote for the takeover that the service at URL proposes, and follow it if the quorum is reached."""
    import fedledger

    _print_takeover(fedledger.approve_takeover(open_federation(home, member), url, force=force), as_json)


@command.command("follow")
@click.argument("url")
@click.option("--discard-fork", is_flag=True, help="Give up this home's records that the quorum's history lacks.")
@home_option
@json_option
def follow_takeover(url: str, discard_fork: bool, home: Path, as_json: bool) -> None:
    """Verify an approved takeover, and connect this home to the service at URL. The previous host does this too."""
    import fedledger

    _print_takeover(fedledger.follow_takeover(open_federation(home), url, discard_fork=discard_fork), as_json)


@command.command("cancel")
@click.option("--force", is_flag=True, help="Do not check with the proposer. If it is not lost, this risks a fork.")
@home_option
@json_option
def cancel_takeover(force: bool, home: Path, as_json: bool) -> None:
    """Delete this home's pending takeover, or release this home from one that its proposer has canceled."""
    import fedledger

    fedledger.cancel_takeover(open_federation(home), force=force)
    print_result("This home has no pending takeover now.", as_json, canceled=True)


def _print_takeover(result: TakeoverResult, as_json: bool) -> None:
    if as_json:
        print_json(result)
        return
    proposal = result.proposal
    print_line(f"The takeover {proposal.id[:16]} by {proposal.proposer} is {proposal.status}: {proposal.reason}")
    print_line(f"It continues the history {result.base}. Approved by {', '.join(proposal.approved_by)}.")
    print_missing(result.missing)
    if result.done:
        print_line("This home uses the new chain. If the coordinator is lost, run `fedledger member coordinator NAME`.")
        return
    print_line(f"It needs {proposal.approvals_needed} more of {', '.join(proposal.waiting_for)}.")
    print_line(f"Each runs `fedledger takeover approve URL`, with the URL of {proposal.proposer}'s service.")
