"""The executed proposals that change where the evidence is, and the check that a home has followed the latest."""

from collections.abc import Sequence
from typing import NamedTuple

from ledger.errors import EvidenceStoreError
from ledger.records.commands import Propose, Vote, Withdraw
from ledger.records.continuity_codes import parse_relocation_code, parse_takeover_code
from ledger.records.references import list_record_references
from ledger.records.signed import Record
from ledger.remedy.approvals import get_executed_actions, get_proposal_id
from ledger.remote.addresses import is_service_address
from ledger.rules.state import LedgerState, ProposalOutcome
from ledger.storage.urls import strip_credentials


class Relocation(NamedTuple):
    """`record` executed the proposal. `url` is empty for a takeover, whose new host selects the store."""

    record: bytes
    url: str


def build_relocation(record: Record, state: LedgerState) -> Relocation | None:
    """Return the relocation that `record` executed, or None. `state` is the state immediately after it."""
    proposal_id = get_proposal_id(record)
    if proposal_id is None or (proposal := state.proposals[proposal_id]).outcome != ProposalOutcome.EXECUTED:
        return None
    if url := parse_relocation_code(proposal.reason):
        return Relocation(record.id, url)
    is_takeover = parse_takeover_code(proposal.reason) and get_executed_actions(record, state) and state.council.closed
    return Relocation(record.id, "") if is_takeover else None


def get_approved_store(state: LedgerState, relocations: Sequence[Relocation]) -> str:
    """Return the URL of the latest relocation that is not repudiated, or an empty string."""
    return next((item.url for item in reversed(relocations) if state.record_validity[item.record]), "")


def is_direct_store(address: str) -> bool:
    """Return whether a home with the evidence `address` accesses the store itself, not a service or a bundle."""
    return not (is_service_address(address) or address.startswith("bundle:"))


def check_store_followed(record: Record, address: str, approved_url: str) -> None:
    """Raise `EvidenceStoreError` if a home with the evidence `address` must switch stores before it sends `record`.

    Otherwise it would write blobs that no other home finds, or dispute rounds whose blobs it does not find. Votes
    without blobs are allowed, so that a quorum can replace a relocation to an unusable store.
    """
    if not approved_url or not is_direct_store(address) or strip_credentials(address) == approved_url:
        return
    if not isinstance(record.body, Propose | Vote | Withdraw) or list_record_references(record):
        raise EvidenceStoreError(
            f"The members voted to relocate the evidence store to {approved_url}, and this home has not followed. "
            "Run `fedledger evidence relocate` with that location."
        )
