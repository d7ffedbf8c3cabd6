"""Text descriptions of proposals, which show a member what a vote approves."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from shlex import quote
from typing import Any

from msgspec.structs import asdict

from fedledger.formatting import format_count, format_ranges, format_rule
from fedledger.queries.rounds import describe_recovery
from fl_core.model.checkpoints import RECOVERY_ATTACHMENT
from fl_core.model.lineage import load_recipe
from fl_core.policy import Policy
from ledger.errors import DecodeError, FedLedgerError, MissingEvidenceError, UnsupportedVersionError
from ledger.records import actions
from ledger.records.continuity_codes import parse_relocation_code
from ledger.records.encoding import U32, ByteReader
from ledger.records.parts import ARCHITECTURE_RULE, Checkpoint, OnChainPolicy
from ledger.records.prune_codes import RetentionRule, WithdrawalRule, parse_prune_code
from ledger.rules.state import LedgerState, ProposalOutcome, ProposalState
from ledger.storage.evidence import EvidenceStore

# The proposals in a listing that have not executed share this many actions, within the limits for one proposal.
MAX_LISTED_ACTIONS = 2000
MIN_ACTIONS_PER_PROPOSAL = 3
MAX_ACTIONS_PER_PROPOSAL = 200
MAX_LISTED_TEXT_LENGTH = 1000
MAX_LISTED_RECIPE_BYTES = 1 << 16
# Decoding a policy is slow. Past this many in one proposal, each is shown as its on-chain fields.
_MAX_DECODED_POLICIES = 4


@dataclass(frozen=True)
class ProposalInfo:
    """A proposal. `status` is pending, executed, withdrawn, or lapsed if the membership changed while it was pending.

    In a listing, a large proposal that has not executed is `abridged`: `actions` has only the first of its
    `action_count` actions, or a text or recipe is omitted. `Proposals.get` never abridges.
    """

    id: str
    status: str
    reason: str
    actions: list[str]
    proposer: str
    approved_by: list[str]
    waiting_for: list[str]
    approvals_needed: int
    action_count: int
    abridged: bool

    @property
    def executed(self) -> bool:
        """Return whether the proposal reached its quorum and was applied."""
        return self.status == ProposalOutcome.EXECUTED

    def build_approval_commands(self) -> dict[str, str]:
        """Return the CLI command that approves this proposal, for each member in `waiting_for`."""
        return {name: f"fedledger proposal approve {self.id[:16]} --as {quote(name)}" for name in self.waiting_for}


def describe_proposal(
    state: LedgerState,
    proposal_id: bytes,
    proposal: ProposalState,
    evidence: EvidenceStore | None = None,
    max_actions: int | None = None,
) -> ProposalInfo:
    """Describe every action of `proposal`, or its first `max_actions`. `evidence` holds the recipes of recoveries."""
    council = state.council
    is_lapsed = proposal.outcome == ProposalOutcome.PENDING and proposal.epoch != council.epoch
    is_pending = proposal.outcome == ProposalOutcome.PENDING and not is_lapsed
    approved = [member.name for member in state.members.get_many(proposal.votes)]
    try:
        decoded, action_count = _decode_first_actions(proposal.actions, max_actions)
        omits_recipes = max_actions is not None and not _has_small_recipes(decoded, evidence)
        descriptions = _describe_actions(state, decoded, None if omits_recipes else evidence)
        if prune_rule := parse_prune_code(proposal.reason):
            descriptions.append(_describe_prune_rule(prune_rule))
            action_count += 1
        elif store_url := parse_relocation_code(proposal.reason):
            descriptions.append(f"relocate the evidence store to {store_url}")
            action_count += 1
    except DecodeError:
        descriptions = ["nothing: its actions cannot be decoded, so it can never execute"]
        action_count = 0
        omits_recipes = False
    return ProposalInfo(
        id=proposal_id.hex(),
        status="lapsed" if is_lapsed else str(proposal.outcome),
        reason=proposal.reason,
        actions=descriptions,
        proposer=approved[0],
        approved_by=approved,
        waiting_for=[
            state.members[number].name for number in council.members if is_pending and number not in proposal.votes
        ],
        approvals_needed=council.quorum - len(approved) if is_pending else 0,
        action_count=action_count,
        abridged=omits_recipes or len(descriptions) < action_count,
    )


def summarize_proposals(
    state: LedgerState, proposals: Sequence[tuple[bytes, ProposalState]], evidence: EvidenceStore
) -> list[ProposalInfo]:
    """Describe (id, proposal) pairs for a listing. Any one member can propose, so only executed ones are unbounded."""
    unexecuted_count = sum(proposal.outcome != ProposalOutcome.EXECUTED for _, proposal in proposals)
    quota = MAX_LISTED_ACTIONS // max(unexecuted_count, 1)
    max_actions = min(max(quota, MIN_ACTIONS_PER_PROPOSAL), MAX_ACTIONS_PER_PROPOSAL)
    return [
        describe_proposal(state, proposal_id, proposal, evidence)
        if proposal.outcome == ProposalOutcome.EXECUTED
        else _truncate_texts(describe_proposal(state, proposal_id, proposal, evidence, max_actions))
        for proposal_id, proposal in proposals
    ]


def _truncate_texts(info: ProposalInfo) -> ProposalInfo:
    texts = [info.reason, *info.actions]
    if all(len(text) <= MAX_LISTED_TEXT_LENGTH for text in texts):
        return info
    limit = MAX_LISTED_TEXT_LENGTH
    reason, *descriptions = (text if len(text) <= limit else f"{text[:limit]}..." for text in texts)
    return replace(info, reason=reason, actions=descriptions, abridged=True)


def _decode_first_actions(data: bytes, max_actions: int | None) -> tuple[Sequence[actions.Action], int]:
    """Return up to `max_actions` actions and the number of all, without decoding the rest."""
    reader = ByteReader(data)
    action_count = reader.read(U32)
    if max_actions is None or action_count <= max_actions:
        return actions.decode_actions(data), action_count
    return [reader.read(actions.Action) for _ in range(max_actions)], action_count


def _has_small_recipes(decoded: Sequence[actions.Action], evidence: EvidenceStore | None) -> bool:
    """Return whether `decoded` refers to at most one recipe, of at most `MAX_LISTED_RECIPE_BYTES`."""
    checkpoints = (action.checkpoint for action in decoded if isinstance(action, actions.AdoptCheckpoint))
    digests = {
        digest for checkpoint in checkpoints if (digest := checkpoint.get_attachment_digests().get(RECOVERY_ATTACHMENT))
    }
    if evidence is None or not digests:
        return True
    return len(digests) == 1 and len(evidence.read(digests.pop()) or b"") <= MAX_LISTED_RECIPE_BYTES


def _describe_actions(
    state: LedgerState, decoded: Sequence[actions.Action], evidence: EvidenceStore | None
) -> list[str]:
    """The cost is linear in the size of the proposal and its recipes: each recipe is described once."""
    descriptions = []
    policy_count = 0
    first_uses: dict[bytes, int] = {}
    for position, action in enumerate(decoded, 1):
        policy_count += isinstance(action, actions.SetPolicy)
        if isinstance(action, actions.SetPolicy) and policy_count > _MAX_DECODED_POLICIES:
            descriptions.append(f"set the policy to {_format_on_chain_fields(action.terms)}")
            continue
        description = describe_action(state, action)
        if isinstance(action, actions.AdoptCheckpoint) and (
            recipe := action.checkpoint.get_attachment_digests().get(RECOVERY_ATTACHMENT)
        ):
            if first_uses.setdefault(recipe, position) < position:
                description += f", with the recipe of action {first_uses[recipe]}"
            elif evidence:
                description += f": {_describe_recipe(state, evidence, action.checkpoint)}"
        descriptions.append(description)
    return descriptions


def _describe_prune_rule(rule: WithdrawalRule | RetentionRule) -> str:
    if isinstance(rule, WithdrawalRule):
        delay = f"after {format_count(rule.calibration_rounds, 'more round')}, " if rule.calibration_rounds else ""
        return f"{delay}delete all update tensors of each client that this proposal bans"
    selections = [
        *["superseded models"] * rule.superseded,
        *[f"intermediate models whose round is not a multiple of {rule.keep_every}"] * (rule.keep_every > 1),
    ]
    return (
        f"delete the {' and the '.join(selections) or 'model of no round'}, through round {rule.through}; keep the "
        "head, the latest releasable model and the base of each unpruned round"
    )


def _describe_recipe(state: LedgerState, evidence: EvidenceStore, checkpoint: Checkpoint) -> str:
    try:
        recipe = load_recipe(evidence, checkpoint)
    except DecodeError, MissingEvidenceError:
        recipe = None
    if recipe is None:
        return "a recovery whose recipe is missing or unreadable, so the removed clients are unknown"
    recovery = describe_recovery(state, recipe)
    removed = ", ".join(recovery.removed) or "no client"
    rounds = format_ranges(recovery.replayed_rounds)
    method = "" if recipe.target is None else f", by projection of round {recipe.target}"
    calibration = (
        f", followed by {format_count(recipe.calibration_rounds, 'calibration round')}"
        if recipe.calibration_rounds
        else ""
    )
    return f"an {recovery.exactness} recovery that removes {removed} from rounds {rounds}{method}{calibration}"


def describe_action(state: LedgerState, action: actions.Action) -> str:
    """Describe `action` as a verb phrase, such as "ban alice"."""

    # A pending proposal may refer to a member or client that does not exist.
    def get_member_name(number: int) -> str:
        return entity.name if (entity := state.members.get(number)) else f"member number {number}"

    def get_client_name(number: int) -> str:
        return entity.name if (entity := state.clients.get(number)) else f"client number {number}"

    match action:
        case actions.AddMember(member_record):
            keys = f"key {member_record.key.hex()}, account {member_record.account.hex()}"
            return f"admit {member_record.name} with {keys} and a quota of {member_record.quota} clients"
        case actions.RemoveMember(number):
            return f"remove the member {get_member_name(number)}"
        case actions.SetQuota(number, quota):
            return f"let {get_member_name(number)} sponsor {quota} clients"
        case actions.SetQuorum(quorum):
            return f"set the quorum to {quorum}"
        case actions.SetPolicy(on_chain_policy):
            return _describe_policy(on_chain_policy)
        case actions.SetCoordinator(number):
            return f"make {get_member_name(number)} the coordinator"
        case actions.BanClient(number):
            return f"ban {get_client_name(number)}"
        case actions.ReinstateClient(number):
            return f"reinstate {get_client_name(number)}"
        case actions.Rollback(to):
            return f"roll back to round {to}"
        case actions.AdoptCheckpoint(checkpoint) if checkpoint.rule == ARCHITECTURE_RULE:
            return f"adopt the model {checkpoint.model.hex()} as a new architecture, from round {checkpoint.parent}"
        case actions.AdoptCheckpoint(checkpoint):
            origin = f"{format_rule(checkpoint.rule)}, from round {checkpoint.parent}"
            return f"adopt the model {checkpoint.model.hex()} ({origin})"
        case actions.PruneRound(number):
            return f"delete the update tensors of round {number}"
        case actions.ReplaceClientKey(number, key):
            return f"give the client {get_client_name(number)} the key {key.hex()}"
        case actions.ReplaceMemberKey(number, key, account):
            return f"give the member {get_member_name(number)} the key {key.hex()} and the account {account.hex()}"
        case actions.RepudiateRound(number):
            return f"repudiate round {number}"
        case actions.RepudiateRecord(record):
            return f"repudiate the record {record.hex()}"
        case actions.RestoreReputation():
            change = f"{action.was - action.became:+}{_describe_status_changes(action)}"
            return f"change the reputation of {get_client_name(action.client)} by {change}"
        case actions.OverruleDisputes(number):
            return f"dismiss the disputes of round {number}"
        case actions.RevokeAttestation(number, attester):
            return f"stop counting {get_member_name(attester)}'s attestation of round {number}"
        case actions.MigrateChain(_, destination):
            return f"close this chain and continue on chain {destination.hex()}"


def _describe_status_changes(restore: actions.RestoreReputation) -> str:
    changes = ["lift its ban"] if restore.unban else []
    if restore.was_quarantined != restore.became_quarantined:
        changes.append("quarantine it" if restore.was_quarantined else "end its quarantine")
    return "".join(f", and {change}" for change in changes)


def _describe_policy(on_chain_policy: OnChainPolicy) -> str:
    try:
        policy = Policy.from_on_chain(on_chain_policy)
    except UnsupportedVersionError:
        return f"set a policy that needs a later release of fedledger: {_format_on_chain_fields(on_chain_policy)}"
    except FedLedgerError, ValueError:
        fields = _format_on_chain_fields(on_chain_policy)
        return f"set a policy that cannot be read, under which no round can open: {fields}"
    settings = policy.to_dict()
    defaults = _get_default_settings()
    changed = [f"{name} = {value}" for name, value in settings.items() if value != defaults[name]]
    return "set the default policy" + (f", but with {', '.join(changed)}" if changed else "")


@cache
def _get_default_settings() -> dict[str, Any]:
    return Policy().to_dict()


def _format_on_chain_fields(on_chain_policy: OnChainPolicy) -> str:
    return ", ".join(f"{name} = {value}" for name, value in asdict(on_chain_policy).items())
