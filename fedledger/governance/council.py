"""The operations that require a quorum, by member and client name."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgspec

from fedledger.governance.actor import Actor, get_client_number, get_member_number
from fedledger.governance.onboarding import build_member_welcome, parse_request
from fedledger.governance.proposal_info import ProposalInfo
from fedledger.governance.proposals import Proposals, check_reason
from fedledger.governance.prune_proposal import build_prune_proposal
from fedledger.governance.upgrade_codes import append_reason_code, format_base_policy_code
from fl_core.aggregation.sample_caps import encode_sample_cap
from fl_core.audit.resolutions import ResolutionPlanner
from fl_core.model import checkpoints, tensors
from fl_core.model.codecs import UpdateDecoder
from fl_core.model.lineage import find_last_clean_ancestor
from fl_core.model.model_storage import read_model_bytes
from fl_core.model.pruned_models import require_stored_model
from fl_core.policy import Policy, to_on_chain_policy
from ledger.crypto.keys import SigningKey
from ledger.errors import DecodeError, FedLedgerError
from ledger.ledger import LedgerView
from ledger.records import actions
from ledger.records.commands import RotateMemberKey
from ledger.records.encoding import sha256
from ledger.records.messages import ClientRequest, MemberRequest
from ledger.records.parts import ARCHITECTURE_RULE, Checkpoint, MemberRecord
from ledger.records.welcome import Welcome
from ledger.remedy.settings import compute_majority
from ledger.storage.evidence import EvidenceStore

# Quotas bound the Sybils that one of several members can enroll. A single member needs no such bound.
SINGLE_MEMBER_QUOTA = 1_000_000
MULTI_MEMBER_QUOTA = 1_000


class Council:
    """Builds one proposal per operation. Each executes once a quorum approves it, and `reason` is stored with it."""

    def __init__(self, actor: Actor) -> None:
        self._actor = actor
        self._ledger = actor.ledger
        self._propose = Proposals(actor).propose

    def ban(self, *names: str, reason: str) -> ProposalInfo:
        """Propose to ban the clients in `names` that are not already banned."""
        with self._ledger.open_view() as view:
            bans = build_ban_actions(view, names)
        if not bans:
            raise FedLedgerError("There is no client to ban. Name a client that is not banned already.")
        return self._propose(bans, reason)

    def reinstate(self, *names: str, reason: str) -> ProposalInfo:
        """Propose to reinstate the clients in `names`."""
        with self._ledger.open_view() as view:
            numbers = [get_client_number(view.state, name) for name in names]
        return self._propose([actions.ReinstateClient(number) for number in numbers], reason)

    def rollback(
        self, to: int | None = None, *, before: Sequence[str] | str = (), ban: Sequence[str] | str = (), reason: str
    ) -> ProposalInfo:
        """Propose to roll back to round `to`, or to the last round without the clients in `before`.

        The same proposal bans the clients in `ban`.
        """
        before, ban = ([names] if isinstance(names, str) else names for names in (before, ban))
        if (to is None) == (not before):
            raise FedLedgerError(
                "Give the rollback target: either a round (`to`) or a client (`before`), and not both."
            )
        with self._ledger.open_view() as view:
            target = find_last_round_without(view, self._ledger.evidence, before) if to is None else to
            checkpoints.get_checkpoint(view.state, target)
            bans = build_ban_actions(view, ban)
        return self._propose([*bans, actions.Rollback(target)], reason)

    def adopt(
        self,
        model: Mapping[str, Any],
        *,
        parent: int | None = None,
        new_architecture: bool = False,
        attachments: Mapping[str, bytes] | None = None,
        reason: str,
    ) -> ProposalInfo:
        """Propose an external `model` as the head. An audit reports that it cannot be recomputed.

        With `new_architecture`, `model` may have any tensors, and has `attachments` instead of those of `parent`.
        Any tensors are also accepted if `parent` is 0 and the initial model's record is repudiated.
        """
        if attachments and not new_architecture:
            raise FedLedgerError("attachments requires new_architecture=True. Otherwise the parent's are inherited.")
        with self._ledger.open_view() as view:
            parent = (
                view.state.progress.head if parent is None else checkpoints.validate_round_number(view.state, parent)
            )
            parent_checkpoint = checkpoints.get_checkpoint(view.state, parent)
            require_stored_model(view.state, self._ledger.evidence, view.records.prune_orders, parent)
            replaces_initial_model = parent == 0 and checkpoints.is_initial_model_repudiated(view.state)
        if new_architecture:
            checkpoint, blobs = checkpoints.build_standalone_checkpoint(
                parent, ARCHITECTURE_RULE, model, attachments or {}
            )
            return self._propose([actions.AdoptCheckpoint(checkpoint)], reason, blobs=blobs)
        weights = checkpoints.validate_model(model)
        attachments = {}
        if replaces_initial_model:
            parent_checkpoint = _drop_missing_attachments(parent_checkpoint, self._ledger.evidence)
            attachments[checkpoints.ORDER_ATTACHMENT] = msgspec.json.encode(list(weights))
        else:
            parent_model = UpdateDecoder(read_model_bytes(self._ledger.evidence, parent_checkpoint))
            try:
                checkpoints.check_inherited_tensors(parent_model.layout.validate_weights(weights), parent_model.weights)
            except DecodeError as error:
                raise FedLedgerError(
                    f"The model does not fit this federation's: {error}. To change its tensors, "
                    "pass new_architecture=True (--new-architecture)."
                ) from error
        data = tensors.encode(weights)
        digests = {name: sha256(blob) for name, blob in attachments.items()}
        checkpoint = checkpoints.build_child_checkpoint(parent, parent_checkpoint, "adopted/1", sha256(data), digests)
        return self._propose([actions.AdoptCheckpoint(checkpoint)], reason, blobs=[data, *attachments.values()])

    def set_policy(self, policy: Policy, *, reason: str) -> ProposalInfo:
        """Propose to replace the whole policy. The current `sample_caps` remain if `policy` has none."""
        with self._ledger.open_view() as view, suppress(FedLedgerError):  # the current policy may be unreadable
            sample_caps = Policy.from_on_chain(view.state.council.terms).sample_caps
            if isinstance(policy, Policy) and not policy.sample_caps:
                policy = replace(policy, sample_caps=sample_caps)
        return self._propose([actions.SetPolicy(to_on_chain_policy(policy))], reason)

    def set_sample_cap(self, name: str, max_samples: int | None, *, reason: str) -> ProposalInfo:
        """Propose another sample cap for the client `name`, or no cap if `max_samples` is None."""
        check_reason(reason)
        with self._ledger.open_view() as view:
            policy = Policy.from_on_chain(view.state.council.terms)
            reason = append_reason_code(reason, format_base_policy_code(view.state.council.terms))
            client = view.state.clients[get_client_number(view.state, name)]
        if policy.rule_version < 3:
            raise FedLedgerError("Changing a sample cap needs aggregation version 3. Run `fedledger upgrade` first.")
        sample_caps = policy.sample_caps | {client.name: encode_sample_cap(max_samples)}
        if sample_caps[client.name] == client.max_samples:
            del sample_caps[client.name]
        return self._propose([actions.SetPolicy(replace(policy, sample_caps=sample_caps).to_on_chain())], reason)

    def admit(
        self, request: bytes, *, reason: str, quota: int = MULTI_MEMBER_QUOTA, quorum: int | None = None
    ) -> ProposalInfo:
        """Propose to admit the member that signed `request`.

        Unless `quorum` is given, a majority quorum stays a majority, and a higher one changes only as far as it must.
        """
        member_request = parse_request(request, MemberRequest)
        member_record = MemberRecord(
            member_request.name, sha256(member_request.public_key), member_request.account, quota
        )
        return self._propose(
            [actions.AddMember(member_record), *self._build_quorum_actions(+1, quorum)],
            reason,
            blobs=[member_request.public_key],
        )

    def welcome(self) -> Welcome:
        """Return the welcome for another member's home: the genesis, and the chain and evidence locations."""
        return build_member_welcome(self._ledger)

    def remove(self, member: str, *, reason: str, quorum: int | None = None) -> ProposalInfo:
        """Propose to remove `member`. `quorum` has the same default as in `admit`."""
        return self._propose(
            [actions.RemoveMember(self._get_member_number(member)), *self._build_quorum_actions(-1, quorum)], reason
        )

    def set_quota(self, member: str, quota: int, *, reason: str) -> ProposalInfo:
        """Propose that `member` may sponsor up to `quota` clients."""
        return self._propose([actions.SetQuota(self._get_member_number(member), quota)], reason)

    def set_quorum(self, quorum: int, *, reason: str) -> ProposalInfo:
        """Propose that a proposal requires `quorum` approvals."""
        return self._propose([actions.SetQuorum(quorum)], reason)

    def set_coordinator(self, member: str, *, reason: str) -> ProposalInfo:
        """Propose `member` as the coordinator."""
        return self._propose([actions.SetCoordinator(self._get_member_number(member))], reason)

    def replace_member_key(self, member: str, request: bytes, *, reason: str) -> ProposalInfo:
        """Propose to replace the key and account of `member` with those in the signed `request`."""
        member_request = parse_request(request, MemberRequest)
        action = actions.ReplaceMemberKey(
            self._get_member_number(member), sha256(member_request.public_key), member_request.account
        )
        return self._propose([action], reason, blobs=[member_request.public_key])

    def replace_client_key(self, client: str, request: bytes, *, reason: str) -> ProposalInfo:
        """Propose to replace the key of `client` with the one in the signed `request`."""
        public_key = parse_request(request, ClientRequest).public_key
        with self._ledger.open_view() as view:
            action = actions.ReplaceClientKey(get_client_number(view.state, client), sha256(public_key))
        return self._propose([action], reason, blobs=[public_key])

    def rotate_own_key(self) -> bytes:
        """Rotate this member's key and return the new key's digest. Both keys sign, so no vote is needed."""
        self._actor.get_signing_key()
        new_key = SigningKey()
        self._ledger.home.keys.add([new_key])
        self._actor.send(
            RotateMemberKey(new_key.digest, new_key.account), blobs=[new_key.public_key], cosigners=[new_key]
        )
        return new_key.digest

    def prune(self, through: int, *, reason: str, superseded: bool = False, keep_every: int = 1) -> ProposalInfo:
        """Propose to delete the update tensors of the final, void and repudiated rounds up to `through`.

        With `superseded`, also delete those rounds' models that the head does not descend from. With `keep_every`,
        also delete the models of the head's ancestors whose round number is not a multiple of it.
        """
        with self._ledger.open_view() as view:
            prunes, reason = build_prune_proposal(view, through, superseded, keep_every, reason)
        return self._propose(prunes, reason)

    def overrule(self, *rounds: int, reason: str) -> ProposalInfo:
        """Propose to dismiss the disputes of `rounds`."""
        return self._propose([actions.OverruleDisputes(number) for number in dict.fromkeys(rounds)], reason)

    def repudiate(self, *, round: int | None = None, record: int | None = None, reason: str) -> ProposalInfo:
        """Propose to repudiate either `round` or the record with the number `record`, and to revert its effects.

        After a partial or forged repudiation of the same round or record, this proposes the actions that remain.
        """
        if (round is None) == (record is None):
            raise FedLedgerError("Name what to repudiate: either a round or a record.")
        with self._ledger.open_view() as view:
            history = [row.record for row in view.records.get_all()]
        planner = ResolutionPlanner(history, self._ledger.evidence)
        if record is not None:
            if record not in range(len(history)):
                raise FedLedgerError(
                    f"Name a record from 0 to {len(history) - 1}, as `fedledger audit log` numbers them."
                )
            resolution = planner.plan_record(int(record))
        elif number := checkpoints.validate_round_number(planner.state, round):
            resolution = planner.plan_round(number)
        else:
            initial_record = [item.id for item in history].index(planner.state.rounds[0].commit)
            raise FedLedgerError(
                f"The initial model cannot be repudiated as a round. Repudiate record {initial_record}, then replace "
                "the model with `fedledger model adopt FILE --parent 0`."
            )
        if not resolution:
            target = f"Round {round}" if record is None else f"Record {record}"
            raise FedLedgerError(f"{target} is already repudiated, and no reversible effect of it remains.")
        return self._propose(resolution, reason)

    def _get_member_number(self, name: str) -> int:
        with self._ledger.open_view() as view:
            return get_member_number(view.state, name)

    def _build_quorum_actions(self, size_change: int, requested_quorum: int | None) -> list[actions.Action]:
        with self._ledger.open_view() as view:
            council = view.state.council
        size = len(council.members) + size_change
        exceeds_majority = council.quorum > compute_majority(len(council.members))
        default_quorum = (
            min(max(council.quorum, compute_majority(size)), size) if exceeds_majority else compute_majority(size)
        )
        quorum = default_quorum if requested_quorum is None else requested_quorum
        return [] if quorum == council.quorum else [actions.SetQuorum(quorum)]


def _drop_missing_attachments(checkpoint: Checkpoint, evidence: EvidenceStore) -> Checkpoint:
    intact = tuple(item for item in checkpoint.attachments if sha256(evidence.read(item.digest) or b"") == item.digest)
    return msgspec.structs.replace(checkpoint, attachments=intact)


def build_ban_actions(view: LedgerView, names: Sequence[str]) -> list[actions.Action]:
    """Return one ban action for each distinct client in `names` that is not already banned."""
    numbers = dict.fromkeys(get_client_number(view.state, name) for name in names)
    return [actions.BanClient(number) for number in numbers if not view.state.clients[number].banned]


def find_last_round_without(view: LedgerView, evidence: EvidenceStore, names: Sequence[str]) -> int:
    """Return the head's latest ancestor that contains no update from the clients in `names`."""
    clean_round = find_last_clean_ancestor(
        view.state, evidence, {get_client_number(view.state, name) for name in names}, view.records.get_whitelist
    )
    if clean_round is None:
        raise FedLedgerError(f"No update from {', '.join(names)} is in the current model, so there is nothing to undo.")
    return clean_round
