"""Migration of a federation to another chain.

Records name no chain, so the new chain accepts the old one's records and its contract rebuilds the same state. The copy
precedes the vote, so the old chain is still open if the new one rejects a record. Every step is idempotent.
"""

import re
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from fedledger.federation import Federation
from fedledger.governance.proposal_info import ProposalInfo
from fedledger.governance.upgrade_codes import CONTRACT_UPGRADE_PREFIX, append_reason_code, get_reason_code
from ledger.chains.base import Chain, CommittedRecord, get_backend, replace_endpoint
from ledger.errors import ChainError, FedLedgerError, RuleViolationError
from ledger.evm import embedded
from ledger.evm.contract import get_current_artifact
from ledger.ledger import Ledger
from ledger.records.actions import MigrateChain
from ledger.records.commands import Genesis, Resume
from ledger.records.json_limits import decode_json
from ledger.records.references import decode_proposed_actions
from ledger.records.signed import Record
from ledger.storage.files import write_private_file

_WRONG_DESTINATION_MESSAGE = (
    "This chain is closed, and the members voted to continue on a different chain. Give the address that "
    "`fedledger move` printed in the home that proposed it. If that chain is permanently lost, add --elsewhere."
)
_CONTRACT_UPGRADE_CODE = re.compile(
    CONTRACT_UPGRADE_PREFIX + r"(?P<name>[0-9a-f]{64}-v\d+|\d{1,20}/0x[0-9a-f]{40}/\d{1,20})"
)


@dataclass(frozen=True)
class MoveResult:
    """The result of `move`. Until `done`, `proposal` awaits approvals. Other homes follow by moving to `address`."""

    done: bool
    address: str
    proposal: ProposalInfo | None = None


class _MovePlan(msgspec.Struct, frozen=True):
    """Stored in the home, so that a retry continues on the chain that the first attempt deployed."""

    version: Literal[1]
    source: str
    location: str = msgspec.field(name="place")
    address: str


def move(federation: Federation, to: str, *, reason: str | None = None, elsewhere: bool = False) -> MoveResult:
    """Advance a migration as far as possible. Call it again after an interruption, or once the quorum has approved.

    `to` is a deployment location, or the new chain's address to follow a migration that another home made. `elsewhere`
    accepts a chain other than the approved one, for when that one is lost.
    """
    ledger = federation.ledger
    with ledger.home.create_lock("move"):
        address = (
            _parse_address(to)
            or _find_planned_address(ledger, to)
            or _find_current_address(ledger, to)
            or _deploy_contract(federation, to, to, elsewhere)
        )
        if address == ledger.config.chain:
            return MoveResult(True, address)
        return _continue_move(federation, address, reason or "The federation moves to another chain.", elsewhere)


def move_to_current_contract(federation: Federation) -> MoveResult:
    """Advance the migration to the current contract version, on the same node or in the same directory.

    A `MigrateChain` action has only a hash of its destination, so the reason code names the new contract. Each
    home reads the name there, and connects through its own node URL or path.
    """
    ledger = federation.ledger
    with ledger.home.create_lock("move"):
        version = get_current_artifact().version
        location = _get_location(ledger)
        plan_key = f"contract version {version} at {location}"
        address = (
            _find_proposed_contract(federation)
            or _find_planned_address(ledger, plan_key)
            or _deploy_contract(federation, location, plan_key, elsewhere=False)
        )
        name = (
            address.rpartition("#")[2]
            if "#" in address
            else embedded.resolve_chain_path(address, ledger.home.chain_directory).stem
        )
        reason = append_reason_code(f"Upgrade to contract version {version}.", CONTRACT_UPGRADE_PREFIX + name)
        return _continue_move(federation, address, reason, elsewhere=False)


def _continue_move(federation: Federation, address: str, reason: str, elsewhere: bool) -> MoveResult:
    ledger = federation.ledger
    with _connect(ledger, address) as target:
        if not _is_closed(ledger):
            proposal = _copy_and_propose(federation, target, reason)
            if not proposal.executed:
                return MoveResult(False, address, proposal)
        if not elsewhere and target.identity not in _find_move_proposals(federation, "executed"):
            raise FedLedgerError(_WRONG_DESTINATION_MESSAGE)
        if not _copy_and_verify(ledger, target):
            target.append(
                Record.create(Resume(), ledger.federation, federation.actor.get_signing_key()), ledger.evidence.get
            )
    _switch_chain(ledger, address)
    return MoveResult(True, address)


def _connect(ledger: Ledger, address: str) -> closing[Chain]:
    return closing(get_backend(address).connect(address, ledger.home.chain_directory))


def _get_location(ledger: Ledger) -> str:
    """Return the node URL or embedded location at which `create` deploys beside the present contract."""
    address = ledger.config.chain
    if address.startswith("embedded:"):
        return embedded.get_location(address, ledger.home.chain_directory)
    return address.rpartition("#")[0]


def _find_proposed_contract(federation: Federation) -> str | None:
    """Return the address of the contract that a pending or executed upgrade moves to."""
    ledger = federation.ledger
    moves = _find_move_proposals(federation, "executed" if _is_closed(ledger) else "pending")
    for destination, proposal in reversed(moves.items()):
        if not (match := _CONTRACT_UPGRADE_CODE.fullmatch(get_reason_code(proposal.reason))):
            continue
        if ledger.config.chain.startswith("embedded:"):
            address = embedded.build_address(_get_location(ledger), match["name"])
        else:
            address = f"{_get_location(ledger)}#{match['name']}"
        with _connect(ledger, address) as target:
            source_version = ledger.chain.code_version
            target_version = target.code_version
            is_newer = source_version and target_version and target_version.deployed > source_version.deployed
            if target.identity != destination or not is_newer:
                raise FedLedgerError(
                    f"Proposal {proposal.id[:16]} does not move to a newer contract at {match['name']}, as its reason "
                    "claims. Do not approve it. If it has executed, use `fedledger move`."
                )
        return address
    return None


def _parse_address(to: str) -> str | None:
    """Return `to` as an address if it names a contract, or None if it is only a deployment location."""
    if "#" in to:
        return replace_endpoint(to.rpartition("#")[0], to)
    return to if to.startswith("embedded:") and to.endswith(".sqlite") else None


def _find_planned_address(ledger: Ledger, location: str) -> str | None:
    try:
        plan = decode_json(_get_plan_file(ledger).read_bytes(), _MovePlan)
    except FileNotFoundError, msgspec.DecodeError:
        return None
    return plan.address if plan.location == location and ledger.config.chain in (plan.source, plan.address) else None


def _find_current_address(ledger: Ledger, location: str) -> str | None:
    """Return the open chain's address if it is at `location`: redeploying there would only disrupt other homes."""
    address = ledger.config.chain
    is_same_node = "#" in address and replace_endpoint(location, address) == address
    return address if is_same_node and not _is_closed(ledger) else None


def _deploy_contract(federation: Federation, location: str, plan_key: str, elsewhere: bool) -> str:
    """Deploy at `location`, and store the address under `plan_key` for `_find_planned_address`."""
    ledger = federation.ledger
    backend = get_backend(location)
    if _is_closed(ledger):
        if not elsewhere:
            raise FedLedgerError(_WRONG_DESTINATION_MESSAGE)
    elif pending := next(iter(_find_move_proposals(federation, "pending").values()), None):
        raise FedLedgerError(f"A move is already proposed. Approve or withdraw proposal {pending.id[:16]} first.")
    federation.actor.get_signing_key()  # fail before deploying if this home cannot sign
    with ledger.open_view() as view:
        genesis = view.records.get_by_command(Genesis)[0].record
    address = backend.create(location, ledger.home.chain_directory, genesis, ledger.evidence.get)
    write_private_file(
        _get_plan_file(ledger), msgspec.json.encode(_MovePlan(1, ledger.config.chain, plan_key, address))
    )
    return address


def _is_closed(ledger: Ledger) -> bool:
    with ledger.open_view() as view:
        return view.state.council.closed is not None


def _find_move_proposals(federation: Federation, status: str) -> dict[bytes, ProposalInfo]:
    """Return the proposals with `status` that close the current chain, by destination."""
    ledger = federation.ledger
    with ledger.open_view() as view:
        return {
            action.destination: proposal
            for proposal in federation.proposals.all()
            if proposal.status == status
            for action in decode_proposed_actions(view.state.proposals[bytes.fromhex(proposal.id)].actions)
            if isinstance(action, MigrateChain) and action.source == ledger.chain.identity
        }


def _copy_and_propose(federation: Federation, target: Chain, reason: str) -> ProposalInfo:
    ledger = federation.ledger
    if target.identity == ledger.chain.identity:
        raise FedLedgerError("The federation is already on that chain.")
    if _copy_and_verify(ledger, target):
        raise _build_divergence_error(ledger, "has more records than this one")
    existing = _find_move_proposals(federation, "pending").get(target.identity)
    return existing or federation.proposals.propose([MigrateChain(ledger.chain.identity, target.identity)], reason)


def _copy_and_verify(ledger: Ledger, target: Chain) -> bool:
    """Append the records that `target` lacks and read them back. Return whether it has more than the source."""
    _append_missing_records(ledger, target)
    return _append_missing_records(ledger, target)


def _append_missing_records(ledger: Ledger, target: Chain) -> bool:
    target_records = _read_records(target)
    for number, committed in enumerate(_read_records(ledger.chain)):
        target_record = next(target_records, None)
        if target_record is None:
            _append_record(ledger, target, number, committed)
        elif target_record != committed:
            raise _build_divergence_error(ledger, f"differs from this one at record {number}")
    return next(target_records, None) is not None


def _append_record(ledger: Ledger, target: Chain, number: int, committed: CommittedRecord) -> None:
    try:
        target.append(Record.parse(committed.record), ledger.evidence.get)
    except RuleViolationError as error:
        raise RuleViolationError(f"The new chain refuses record {number} of the history: {error}") from error


def _build_divergence_error(ledger: Ledger, difference: str) -> ChainError:
    return ChainError(
        f"The new chain's history {difference}. To start over, delete {_get_plan_file(ledger)} and move again: "
        "after withdrawing the proposal if it is pending, or with --elsewhere if it has executed."
    )


def _get_plan_file(ledger: Ledger) -> Path:
    return ledger.home.path / "move.json"


def _switch_chain(ledger: Ledger, address: str) -> None:
    with ledger.open_view():  # excludes the transactions of other threads and processes
        config = msgspec.structs.replace(ledger.config, chain=address)
        ledger.home.write_config(config)
    ledger.close()
    ledger.config = config


def _read_records(chain: Chain) -> Iterator[CommittedRecord]:
    return (committed for page in chain.read() for committed in page.records)
