"""The records of a takeover: a proposal that is bound to its base history, its votes, and `Resume`.

The proposal has one `MigrateChain` action. No surviving member may know the lost chain's identity, so the action's
source is a digest of the base history. The rules only require the source to differ from the chain that resumes.
"""

from typing import NamedTuple

from fedledger.governance.upgrade_codes import append_reason_code
from fl_core.audit import ReplayedHistory
from ledger.crypto.signatures import EvidenceFetcher, check_author
from ledger.records.actions import MigrateChain, encode_actions
from ledger.records.commands import Propose
from ledger.records.continuity_codes import format_takeover_code, parse_takeover_code
from ledger.records.encoding import sha256
from ledger.records.parts import HistoryRoot
from ledger.records.references import decode_proposed_actions
from ledger.records.signed import Record
from ledger.remedy.approvals import get_proposal_id
from ledger.rules.state import ProposalOutcome


class Takeover(NamedTuple):
    """The proposal `id`, which immediately follows the history `base`."""

    id: bytes
    base: HistoryRoot
    is_executed: bool


def build_takeover_proposal(history: ReplayedHistory, destination: bytes, reason: str) -> Propose:
    """Return the command that continues `history` on the chain with the identity `destination`."""
    return Propose(
        history.get_state().council.epoch,
        append_reason_code(reason, format_takeover_code(history.root)),
        encode_actions([MigrateChain(_compute_source(history.root), destination)]),
    )


def find_last_takeover(history: ReplayedHistory, *, executed_only: bool = False) -> Takeover | None:
    """Return the latest takeover proposal in `history`, or None. Its signatures are not checked."""
    state = history.get_state()
    for number in reversed(range(history.root.count)):
        record = history.get_record(number)
        if base := _parse_base(record):
            is_executed = state.proposals[record.id].outcome == ProposalOutcome.EXECUTED
            if base.count == number and history.has_prefix_root(base) and (is_executed or not executed_only):
                return Takeover(record.id, base, is_executed)
    return None


def check_approvals(history: ReplayedHistory, takeover: Takeover, fetch: EvidenceFetcher) -> None:
    """Raise `SignatureError` unless each approval of `takeover` is signed with its member's key at the base."""
    state = ReplayedHistory.from_records(history.committed_records[: takeover.base.count]).get_state()
    for record in map(history.get_record, range(takeover.base.count, history.root.count)):
        if get_proposal_id(record) == takeover.id:
            check_author(state, record, fetch)


def _parse_base(record: Record) -> HistoryRoot | None:
    if isinstance(record.body, Propose) and (base := parse_takeover_code(record.body.reason)):
        match decode_proposed_actions(record.body.actions):
            case [MigrateChain(source)] if source == _compute_source(base):
                return base
    return None


def _compute_source(base: HistoryRoot) -> bytes:
    return sha256(f"fedledger lost chain {base}".encode())
