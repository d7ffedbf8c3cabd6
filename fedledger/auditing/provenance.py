"""The provenance of a checkpoint: its ancestry, its contributors and the executed proposals."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from fedledger.auditing.training_history import TrainingRound, describe_training_round
from fedledger.governance.proposal_info import ProposalInfo, describe_proposal
from fedledger.queries.rounds import RecoveryInfo, describe_recovery
from fl_core.audit import ReplayedHistory, Verdict
from fl_core.audit.history import decode_policy
from fl_core.model.checkpoints import get_checkpoint, validate_round_number
from fl_core.model.lineage import get_round_status, list_ancestors, list_source_rounds, load_round_recipe
from fl_core.model.releasability import Releasability, assess_releasability
from ledger.errors import DecodeError, UnsupportedVersionError
from ledger.records.parts import OnChainPolicy
from ledger.rules.state import LedgerState, ProposalOutcome
from ledger.storage.evidence import EvidenceStore


@dataclass(frozen=True)
class Ancestor:
    """A checkpoint in a model's lineage. `recovery` is None unless a recovery produced it."""

    round: int
    model: str
    rule: str
    standing: str
    approved_by: list[str]
    disputed_by: list[str]
    recovery: RecoveryInfo | None


@dataclass(frozen=True)
class Contributor:
    """A client with its current `status` and `key`, and the `rounds` in which it was whitelisted."""

    name: str
    sponsor: str
    status: str
    key: str
    rounds: list[int]


@dataclass(frozen=True)
class Provenance:
    """The origin of a checkpoint.

    `place` is head, ancestor (of the head) or superseded. `doubtful` lists the disputed or repudiated rounds. The model
    is `approximate` if it descends from an approximate recovery. `policy` is None if this release cannot decode it.
    `training` has the rounds whose updates are in the model.
    """

    federation: str
    history: str
    round: int
    model: str
    standing: str
    place: str
    doubtful: list[int]
    attachments: dict[str, str]
    lineage: list[Ancestor]
    contributors: list[Contributor]
    decisions: list[ProposalInfo]
    policy: dict[str, Any] | None
    approximate: bool
    releasability: Releasability
    training: list[TrainingRound]


def build_provenance(
    history: ReplayedHistory, evidence: EvidenceStore, number: int, verdict: Verdict | None = None
) -> Provenance:
    """Describe the checkpoint of round `number`. `verdict` is that of its audit, if one ran."""
    state = history.get_state()
    number = validate_round_number(state, number)
    checkpoint = get_checkpoint(state, number)
    head = state.progress.head
    proposals = [(id_, proposal) for id_ in history.record_numbers if (proposal := state.proposals.get(id_))]
    releasability = assess_releasability(state, evidence, number, verdict)
    lineage = [_describe_ancestor(state, evidence, ancestor) for ancestor in list_ancestors(state, number)]
    return Provenance(
        federation=state.council.federation.hex(),
        history=str(history.root),
        round=number,
        model=checkpoint.model.hex(),
        standing=get_round_status(state.rounds[number]),
        place="head" if number == head else "ancestor" if number in list_ancestors(state, head) else "superseded",
        doubtful=releasability.contested_rounds,
        attachments={name: digest.hex() for name, digest in checkpoint.get_attachment_digests().items()},
        lineage=lineage,
        contributors=_list_contributors(history, state, evidence, number),
        decisions=[
            describe_proposal(state, proposal_id, proposal, evidence)
            for proposal_id, proposal in proposals
            if proposal.outcome == ProposalOutcome.EXECUTED
        ],
        policy=_decode_policy(state.rounds[number].terms),
        approximate=any(ancestor.recovery and not ancestor.recovery.exact for ancestor in lineage),
        releasability=releasability,
        training=[
            describe_training_round(history, evidence, source) for source in list_source_rounds(state, evidence, number)
        ],
    )


def _decode_policy(on_chain_policy: OnChainPolicy) -> dict[str, Any] | None:
    try:
        return decode_policy(on_chain_policy).to_dict()
    except UnsupportedVersionError, DecodeError:  # the audit reports both
        return None


def _describe_ancestor(state: LedgerState, evidence: EvidenceStore, number: int) -> Ancestor:
    round_ = state.rounds[number]
    checkpoint = get_checkpoint(state, number)
    approved, disputed = (
        [member.name for member in state.members.get_many(attesters)]
        for attesters in (round_.approvals, round_.disputes)
    )
    recipe = load_round_recipe(state, evidence, number) if round_.kind == "recovery" else None
    recovery = describe_recovery(state, recipe) if recipe else None
    return Ancestor(
        number, checkpoint.model.hex(), checkpoint.rule, get_round_status(round_), approved, disputed, recovery
    )


def _list_contributors(
    history: ReplayedHistory, state: LedgerState, evidence: EvidenceStore, number: int
) -> list[Contributor]:
    rounds_by_client = defaultdict(list)
    for source in list_source_rounds(state, evidence, number):
        for entry, decision in history.get_decisions(source.round):
            if decision.weight and entry.client not in source.without:
                rounds_by_client[entry.client].append(source.round)
    return [
        Contributor(
            client.name,
            state.members[client.sponsor].name,
            client.effective_status,
            client.key.hex(),
            rounds_by_client[client_number],
        )
        for client_number, client in zip(
            sorted(rounds_by_client), state.clients.get_many(sorted(rounds_by_client)), strict=True
        )
    ]
