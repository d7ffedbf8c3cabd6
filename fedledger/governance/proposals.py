"""Creation, approval and withdrawal of proposals, directly or through signed files."""

from collections.abc import Sequence

from fedledger.governance.actor import Actor
from fedledger.governance.proposal_info import ProposalInfo, describe_proposal, summarize_proposals
from fedledger.governance.pruning import delete_pruned_tensors
from fedledger.governance.upgrade_codes import check_policy_upgrade
from fl_core.model.pruned_models import require_stored_model
from ledger import rules
from ledger.errors import FedLedgerError, RuleViolationError
from ledger.ledger import LedgerView
from ledger.records.actions import Action, AddMember, Rollback, SetPolicy, encode_actions
from ledger.records.commands import Command, Propose, Vote, Withdraw
from ledger.records.continuity_codes import parse_relocation_code
from ledger.records.names import check_name
from ledger.records.prune_codes import RetentionRule, parse_prune_code
from ledger.records.references import decode_proposed_actions, list_action_references
from ledger.records.relay_file import decode_record_file
from ledger.records.signed import Record
from ledger.rules.context import RuleContext
from ledger.rules.proposals import execute_proposal
from ledger.rules.state import ProposalOutcome, ProposalState

_MIN_ID_PREFIX_LENGTH = 6


class Proposals:
    """The proposals of a federation. A `proposal` argument is an id, or a unique prefix of 6 or more digits."""

    def __init__(self, actor: Actor) -> None:
        self._actor = actor
        self._ledger = actor.ledger

    def propose(self, actions: Sequence[Action], reason: str, *, blobs: Sequence[bytes] = ()) -> ProposalInfo:
        """Propose `actions`. The author's approval counts, so with a quorum of one they execute immediately."""
        check_reason(reason)
        if not (actions or isinstance(parse_prune_code(reason), RetentionRule) or parse_relocation_code(reason)):
            raise FedLedgerError("There is nothing to propose. Name at least one client or round.")
        _check_admitted_names(actions)
        encoded = encode_actions(actions)
        with self._ledger.open_view() as view:
            state = view.state
            author = self._actor.get_member_number(state)
            epoch = state.council.epoch
            self._check_models_stored(view, actions)
            # A dry run, so that members are never asked to approve actions that cannot execute.
            execute_proposal(RuleContext(state, b"", author), ProposalState(epoch, reason, encoded, (author,)))
        return self._send_command(Propose(epoch, reason, encoded), None, blobs)

    def approve(self, proposal: str) -> ProposalInfo:
        """Vote for `proposal`, which executes if this vote completes the quorum."""
        proposal_id = self._resolve_id(proposal)
        with self._ledger.open_view() as view:
            pending = view.state.proposals[proposal_id]
            current_policy = view.state.council.terms
            if pending.outcome == ProposalOutcome.PENDING:
                self._check_models_stored(view, decode_proposed_actions(pending.actions))
        if pending.outcome == ProposalOutcome.PENDING:
            check_policy_upgrade(pending, current_policy)
            _check_admitted_names(decode_proposed_actions(pending.actions))
            # Require every referenced blob, or the vote could activate a model or key that is not in the store.
            for digest in list_action_references(pending.actions):
                self._ledger.evidence.get(digest)
        return self._send_command(Vote(proposal_id, pending.epoch, pending.actions), proposal_id)

    def withdraw(self, proposal: str) -> ProposalInfo:
        """Withdraw a pending `proposal` of this member."""
        proposal_id = self._resolve_id(proposal)
        return self._send_command(Withdraw(proposal_id), proposal_id)

    def get(self, proposal: str) -> ProposalInfo:
        """Describe `proposal` in full."""
        proposal_id = self._resolve_id(proposal)
        with self._ledger.open_view() as view:
            return describe_proposal(view.state, proposal_id, view.state.proposals[proposal_id], self._ledger.evidence)

    def all(self) -> list[ProposalInfo]:
        """Return all proposals, oldest first. Large ones that have not executed are abridged."""
        with self._ledger.open_view() as view:
            ids = view.records.get_ids(Propose)
            proposals = list(zip(ids, view.state.proposals.get_many(ids), strict=True))
            return summarize_proposals(view.state, proposals, self._ledger.evidence)

    def list_policy_changes(self) -> list[ProposalInfo]:
        """Return the executed proposals that contain a `SetPolicy` action, in the order in which they were proposed."""
        with self._ledger.open_view() as view:
            ids = view.records.get_ids(Propose)
            return [
                describe_proposal(view.state, proposal_id, proposal, self._ledger.evidence)
                for proposal_id, proposal in zip(ids, view.state.proposals.get_many(ids), strict=True)
                if proposal.outcome == ProposalOutcome.EXECUTED
                and any(isinstance(action, SetPolicy) for action in decode_proposed_actions(proposal.actions))
            ]

    def relay(self, data: bytes) -> tuple[int, int]:
        """Append the records of the signed file `data`. Return the counts of new and already committed records.

        If the rules reject a record, the rest are still tried, and `RuleViolationError` is raised at the end.
        """
        appended = []
        errors = []
        for item in decode_record_file(data):
            try:
                appended.append(self._ledger.relay(item))
            except RuleViolationError as error:
                errors.append(error)
        delete_pruned_tensors(self._ledger)
        if errors:
            total = len(appended) + len(errors)
            raise RuleViolationError(
                f"{len(errors)} of {total} records were refused; any others are committed. {errors[0]}"
            )
        return appended.count(True), appended.count(False)

    def _check_models_stored(self, view: LedgerView, actions: Sequence[Action]) -> None:
        """Raise if a rollback in `actions` would make a pruned model the head."""
        for action in actions:
            if isinstance(action, Rollback):
                require_stored_model(view.state, self._ledger.evidence, view.records.prune_orders, action.to)

    def _send_command(self, command: Command, proposal_id: bytes | None, blobs: Sequence[bytes] = ()) -> ProposalInfo:
        record = self._actor.send(command, blobs=blobs)
        delete_pruned_tensors(self._ledger)
        return self._describe_result(record, proposal_id or record.id)

    def _describe_result(self, record: Record, proposal_id: bytes) -> ProposalInfo:
        with self._ledger.open_view() as view:
            state = view.state
            is_unsent = record.id not in state.record_validity
            if is_unsent:  # the record was written to a file: describe its effect once it is relayed
                rules.apply_record(state, record)
            # The blobs of an unsent proposal are in its file, not yet in the store.
            evidence = None if is_unsent and isinstance(record.body, Propose) else self._ledger.evidence
            return describe_proposal(state, proposal_id, state.proposals[proposal_id], evidence)

    def _resolve_id(self, prefix: str) -> bytes:
        if not isinstance(prefix, str):
            raise FedLedgerError(f"Give a proposal by its `id`, not as {type(prefix).__name__}.")
        with self._ledger.open_view() as view:
            matches = [
                candidate for candidate in view.records.get_ids(Propose) if candidate.hex().startswith(prefix.lower())
            ]
        if len(matches) != 1 or len(prefix) < _MIN_ID_PREFIX_LENGTH:
            raise FedLedgerError(
                f"{prefix!r} is not the start ({_MIN_ID_PREFIX_LENGTH} digits or more) of exactly one proposal's id. "
                "`fedledger proposal list` shows them."
            )
        return matches[0]


def check_reason(reason: object) -> None:
    """Raise `FedLedgerError` unless `reason` is a string that is not blank."""
    if not isinstance(reason, str) or not reason.strip():
        raise FedLedgerError("A proposal needs a reason: a non-empty string, which the audit log keeps.")


def _check_admitted_names(actions: Sequence[Action]) -> None:
    for action in actions:
        if isinstance(action, AddMember):
            check_name(action.seat.name)
