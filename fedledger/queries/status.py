"""The current status of a federation."""

from collections import Counter
from dataclasses import dataclass

from fedledger.governance.actor import list_local_members
from fedledger.governance.proposal_info import ProposalInfo, summarize_proposals
from fl_core.model.checkpoints import get_checkpoint
from fl_core.model.lineage import get_round_status
from fl_core.model.releasability import Releasability, assess_releasability
from ledger.ledger import Ledger, LedgerView
from ledger.records.commands import Propose
from ledger.rules.rounds import get_open_round
from ledger.storage.evidence import EvidenceStore


@dataclass(frozen=True)
class HeadInfo:
    """The head. `model` is its file's SHA-256, and `doubtful` the disputed or repudiated rounds it depends on."""

    round: int
    model: str
    standing: str
    doubtful: list[int]
    releasability: Releasability


@dataclass(frozen=True)
class MemberInfo:
    """A member. `sponsored` is its client count, and `held_here` is true if this home holds its key."""

    name: str
    key: str
    coordinator: bool
    quota: int
    sponsored: int
    held_here: bool


@dataclass(frozen=True)
class CodeVersionInfo:
    """The version of the contract or chaincode (`kind`) that is `deployed`, and the one that this release deploys."""

    kind: str
    deployed: int
    current: int


@dataclass(frozen=True)
class FederationStatus:
    """A federation's status. In a `rehearsal`, one home holds several members' keys, so votes are not independent."""

    federation: str
    chain: str
    head: HeadInfo | None
    rounds: int
    open_round: int | None
    history: str
    quorum: int
    members: list[MemberInfo]
    rehearsal: bool
    clients: dict[str, int]
    pending: list[ProposalInfo]
    moved: bool
    code_version: CodeVersionInfo | None


def read_head(view: LedgerView, evidence: EvidenceStore) -> HeadInfo:
    """Describe the current checkpoint."""
    state = view.state
    number = state.progress.head
    # Traversing the ancestry is slow, and unnecessary in a history with no dispute or repudiation.
    is_contested = view.records.has_disputes_or_repudiations
    releasability = assess_releasability(
        state, evidence, number, has_disputes_or_repudiations=is_contested, has_recoveries=view.records.has_recoveries
    )
    model = get_checkpoint(state).model.hex()
    return HeadInfo(
        number, model, get_round_status(state.rounds[number]), releasability.contested_rounds, releasability
    )


def read_status(ledger: Ledger, view: LedgerView) -> FederationStatus:
    """Summarize the head, members, clients and pending proposals."""
    state = view.state
    council = view.state.council
    local_members = list_local_members(ledger, state)
    proposal_ids = view.records.get_ids(Propose)
    pending = [
        (proposal_id, proposal)
        for proposal_id, proposal in zip(proposal_ids, state.proposals.get_many(proposal_ids), strict=True)
        if proposal.outcome == "pending" and proposal.epoch == council.epoch
    ]
    code_version = ledger.chain.code_version
    return FederationStatus(
        federation=council.federation.hex(),
        chain=ledger.config.chain.partition(":")[0],
        head=read_head(view, ledger.evidence) if state.is_initialized else None,
        rounds=state.progress.latest if state.is_initialized else 0,
        open_round=state.progress.latest if get_open_round(state) else None,
        history=str(view.history),
        quorum=council.quorum,
        members=[
            MemberInfo(
                member.name,
                member.key.hex(),
                number == council.coordinator,
                member.quota,
                state.sponsored_counts.get(number) or 0,
                number in local_members,
            )
            for number, member in zip(council.members, state.members.get_many(council.members), strict=True)
        ],
        rehearsal=len(local_members) > 1,
        clients=dict(Counter(client.effective_status for client in state.clients.get_many(range(state.client_count)))),
        pending=summarize_proposals(state, pending, ledger.evidence),
        moved=council.closed is not None,
        code_version=CodeVersionInfo(code_version.kind, code_version.deployed, code_version.current)
        if code_version
        else None,
    )
