"""A takeover: a quorum continues the history on a new embedded chain, without the previous chain's host.

Each member approves one takeover at a time, and signs nothing on the previous chain from then on. Any two quorums
share a member, so neither a second takeover nor the previous chain can reach a quorum.
"""

from collections.abc import Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, field

from msgspec.structs import replace

from fedledger.continuity.blob_transfer import copy_required_blobs, open_blob_reader
from fedledger.continuity.candidate_chain import CandidateChain, sign_command
from fedledger.continuity.histories import (
    fetch_histories,
    fetch_history,
    read_local_records,
    replay_history,
    resolve_sources,
    select_longest_history,
)
from fedledger.continuity.snapshot import is_chain_host
from fedledger.continuity.takeover_records import Takeover, check_approvals, find_last_takeover
from fedledger.federation import Federation
from fedledger.governance.proposal_info import ProposalInfo, describe_proposal
from fedledger.governance.proposals import check_reason
from fl_core.audit import ReplayedHistory
from ledger.errors import ChainError, ChainForkError, FedLedgerError, MissingEvidenceError
from ledger.ledger import Ledger
from ledger.records.commands import Vote
from ledger.remote.addresses import build_service_address, parse_service_url
from ledger.remote.client import ServiceClient, ServiceError
from ledger.storage.evidence import DEFAULT_STORE_URL, FileEvidenceStore
from ledger.storage.files import create_private_directory
from ledger.storage.home import StrPath
from ledger.storage.trusted_roots import TrustedRoots
from ledger.storage.write_block import WriteBlock, clear_write_block, read_write_block, set_write_block

NO_TAKEOVER_CODE = "no_takeover"


@dataclass(frozen=True)
class TakeoverResult:
    """The state of a takeover. It is `done` once this home uses the new chain.

    `base` is the root of the history that it continues. `missing` has the hex digests of the blobs that the proposer
    found at no source.
    """

    done: bool
    base: str
    proposal: ProposalInfo
    missing: list[str] = field(default_factory=list)


def propose_takeover(
    federation: Federation,
    *,
    reason: str,
    sources: Sequence[StrPath] = (),
    allow_missing: bool = False,
    force: bool = False,
) -> TakeoverResult:
    """Propose that this home hosts the chain, or return the state of the takeover that it has already proposed.

    The base is the longest history in this home and `sources`: URLs of services or paths of bundles, by default the
    known services. `allow_missing` accepts lost evidence, and `force` a host that still responds.
    """
    check_reason(reason)
    ledger = federation.ledger
    candidate = CandidateChain(federation.actor)
    missing = []
    if candidate.read_proposal() is None:
        _check_can_approve(ledger, None, force)
        missing = _create_candidate(federation, candidate, reason, sources, allow_missing)
    with ledger.home.transaction():
        proposed = candidate.read_proposal()
        candidate.activate_if_approved()
    if proposed is None:
        raise FedLedgerError("The takeover has just executed or been canceled. Run `fedledger status`.")
    return _build_result(*proposed, missing)


def approve_takeover(federation: Federation, url: str, *, force: bool = False) -> TakeoverResult:
    """Vote for the takeover that the service at `url` proposes, and follow it if it has reached its quorum.

    `force` accepts a host that still responds.
    """
    ledger = federation.ledger
    url = parse_service_url(url)
    if (proposed := _fetch_proposal(ledger, url)) is None:
        return follow_takeover(federation, url)
    history, takeover = proposed
    state = history.get_state()
    proposal = state.proposals[takeover.id]
    if federation.actor.get_member_number(state) in proposal.votes:
        return _build_result(history, takeover)
    _check_can_approve(ledger, takeover, force)
    check_approvals(history, takeover, open_blob_reader(ledger, [url]).get)
    with ledger.home.transaction():
        _check_single_approval(ledger, takeover)
        if (trusted := TrustedRoots(ledger.home).get_newest_root()) and not history.has_prefix_root(trusted):
            raise ChainForkError(
                f"The takeover continues the history {takeover.base}, which does not extend this home's, {trusted}. "
                "Its proposer must cancel it, and propose again with this member's service as a source."
            )
        vote = sign_command(federation.actor, history, Vote(takeover.id, proposal.epoch, proposal.actions))
        if not CandidateChain(federation.actor).read_proposal():
            set_write_block(ledger.home, WriteBlock("takeover", takeover.id.hex(), url))
    with closing(ServiceClient(url, ledger.home.keys, ledger.federation)) as client:
        client.request("POST", "/v1/takeover/votes", bytes(vote))
    proposed = _fetch_proposal(ledger, url)
    return _build_result(*proposed) if proposed else follow_takeover(federation, url)


def follow_takeover(federation: Federation, url: str, *, discard_fork: bool = False) -> TakeoverResult:
    """Verify the executed takeover in the history of the service at `url`, and connect this home to that service.

    If the home has records that the new history lacks, this raises `ChainForkError` unless `discard_fork` is set.
    """
    ledger = federation.ledger
    home = ledger.home
    url = parse_service_url(url)
    history = fetch_history(ledger, url)
    if (takeover := find_last_takeover(history, executed_only=True)) is None:
        raise FedLedgerError(f"The history at {url} has no takeover that a quorum has approved.")
    check_approvals(history, takeover, open_blob_reader(ledger, [url]).get)
    roots = TrustedRoots(home)
    with ledger.hold_lock():
        trusted = roots.get_newest_root()
        local = ReplayedHistory.from_records(read_local_records(home))
        block = read_write_block(home)
        if takeover.id in local.record_numbers:
            if block and block.cause == "takeover" and block.proposal != takeover.id.hex():
                raise FedLedgerError(f"The history at {url} has only a takeover that precedes the pending one.")
            if is_chain_host(home, ledger.config):
                return _build_result(history, takeover)
        if trusted and not history.has_prefix_root(trusted) and not discard_fork:
            raise ChainForkError(_describe_fork(local, history))
        config = replace(ledger.config, chain=build_service_address(url), evidence=build_service_address(url))
        if discard_fork:
            home.pruning_marker.unlink(missing_ok=True)  # it counts the prunes of the discarded history
        with (
            roots.replace_on_success() if discard_fork else nullcontext(),
            closing(Ledger(home, config)) as follower,
            follower.open_view() as view,
        ):
            if takeover.id not in view.state.record_validity:
                raise ChainError(f"The service at {url} does not serve the chain of the takeover yet. Try again.")
            home.write_config(config)
        CandidateChain(federation.actor).delete()
        clear_write_block(home)
    return _build_result(history, takeover)


def cancel_takeover(federation: Federation, *, force: bool = False) -> None:
    """Delete the takeover that this home proposed, or release this home from one that its proposer has canceled.

    `force` releases it even if the proposer is unreachable, or still has the vote.
    """
    ledger = federation.ledger
    candidate = CandidateChain(federation.actor)
    block = read_write_block(ledger.home)
    if block is None or block.cause != "takeover":
        raise FedLedgerError("This home has neither proposed nor approved a takeover.")
    if block.url and not force:
        proposed = _fetch_proposal(ledger, block.url)
        history = proposed[0] if proposed else ReplayedHistory()
        proposal_id = bytes.fromhex(block.proposal)
        if proposal_id in history.record_numbers or proposal_id in fetch_history(ledger, block.url).record_numbers:
            raise FedLedgerError(
                f"The takeover at {block.url} is pending or executed, and may count this member's vote. Follow it, "
                "or have its proposer cancel it first."
            )
    with ledger.home.transaction():
        if (own := candidate.read_proposal()) and own[1].is_executed:
            raise FedLedgerError("A quorum has approved the takeover. Run `fedledger takeover propose` to complete it.")
        candidate.delete()
        clear_write_block(ledger.home, "takeover")


def _create_candidate(
    federation: Federation, candidate: CandidateChain, reason: str, sources: Sequence[StrPath], allow_missing: bool
) -> list[str]:
    """Return the hex digests of the missing blobs."""
    ledger = federation.ledger
    local = replay_history(read_local_records(ledger.home), ledger.federation)
    histories = fetch_histories(ledger, resolve_sources(ledger, sources), skip_errors=not sources)
    base = select_longest_history({ledger.home.path: local} | histories)
    if (executed := find_last_takeover(base, executed_only=True)) and executed.id not in local.record_numbers:
        raise FedLedgerError("A quorum has already taken over this chain. Run `fedledger takeover follow URL`.")
    if (trusted := TrustedRoots(ledger.home).get_newest_root()) and not base.has_prefix_root(trusted):
        raise ChainForkError(f"No source extends {trusted}, which this home has read. Name another with --from.")
    if base.get_state().council.closed:
        raise FedLedgerError("The members have voted to leave this chain. Continue with `fedledger move`.")
    federation.actor.get_member_number(base.get_state())  # fail before copying if this home cannot sign
    store = (
        ledger.evidence
        if candidate.can_keep_store(base)
        else FileEvidenceStore(create_private_directory(ledger.home.path / DEFAULT_STORE_URL))
    )
    missing = copy_required_blobs(base, open_blob_reader(ledger, list(histories)), store).missing
    if missing and not allow_missing:
        raise MissingEvidenceError(
            f"No source has {len(missing)} of the history's blobs, such as {missing[0]}. Name another member's service "
            "or a bundle with --from, or add --allow-missing."
        )
    with ledger.home.transaction():
        _check_single_approval(ledger, None)
        candidate.create(base, reason)
    return missing


def _check_can_approve(ledger: Ledger, takeover: Takeover | None, force: bool) -> None:
    if ledger.config.chain.startswith("bundle:"):
        raise FedLedgerError("This home only reads a bundle. Run `fedledger join URL` with a member's service first.")
    _check_single_approval(ledger, takeover)
    try:
        with ledger.open_view():
            pass
    except ChainError:
        return
    if takeover is None and is_chain_host(ledger.home, ledger.config):
        raise FedLedgerError("This home already hosts the chain.")
    if not force:
        raise FedLedgerError(
            "The chain's host still responds. To leave it, use `fedledger move`, or add --force if it refuses records."
        )


def _check_single_approval(ledger: Ledger, takeover: Takeover | None) -> None:
    block = read_write_block(ledger.home)
    if block and block.cause == "takeover" and (takeover is None or block.proposal != takeover.id.hex()):
        raise FedLedgerError(
            f"This member has already approved the takeover {block.proposal[:16]}, and approves one at a time. Run "
            "`fedledger takeover cancel` first."
        )


def _fetch_proposal(ledger: Ledger, url: str) -> tuple[ReplayedHistory, Takeover] | None:
    """Return the candidate history of the service at `url` with its proposal, or None if it has no candidate."""
    try:
        history = fetch_history(ledger, url, proposed=True)
    except ServiceError as error:
        if error.code == NO_TAKEOVER_CODE:
            return None
        raise
    if (takeover := find_last_takeover(history)) is None:
        raise ChainError(f"The history that {url} proposes has no valid takeover proposal.")
    if takeover.is_executed:
        raise ChainError(f"The takeover at {url} was interrupted. Its proposer reruns `fedledger takeover propose`.")
    return history, takeover


def _describe_fork(local: ReplayedHistory, history: ReplayedHistory) -> str:
    lost_ids = local.record_numbers.keys() - history.record_numbers.keys()
    commands = sorted({type(local.get_record(local.record_numbers[lost_id]).body).__name__ for lost_id in lost_ids})
    return (
        f"The quorum's history does not extend this home's: it lacks {len(lost_ids)} of its records "
        f"({', '.join(commands) or 'unknown commands'}). Add --discard-fork to continue without them."
    )


def _build_result(history: ReplayedHistory, takeover: Takeover, missing: Sequence[str] = ()) -> TakeoverResult:
    state = history.get_state()
    proposal = describe_proposal(state, takeover.id, state.proposals[takeover.id])
    return TakeoverResult(takeover.is_executed, str(takeover.base), proposal, list(missing))
