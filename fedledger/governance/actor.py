"""The member that signs a home's commands, and the lookup of members and clients by name."""

from collections.abc import Sequence
from difflib import get_close_matches

from fedledger.governance.name_references import resolve_reference
from ledger.crypto.keys import SigningKey
from ledger.errors import FedLedgerError
from ledger.ledger import Ledger
from ledger.records.commands import Command
from ledger.records.signed import Record
from ledger.rules.state import LedgerState


class Actor:
    """The signing member: `name`, or else the coordinator if the home holds its key, or else the first local member."""

    def __init__(self, ledger: Ledger, name: str | None = None) -> None:
        self.ledger = ledger
        self.name = name

    def get_member_number(self, state: LedgerState) -> int:
        """Return this member's number. Raise `FedLedgerError` if the home does not hold its current key."""
        local_members = list_local_members(self.ledger, state)
        if self.name is not None:
            number = get_member_number(state, self.name)
            if number not in local_members:
                raise FedLedgerError(f"This home holds no current key of {self.name}. Run this in that member's home.")
            return number
        if not local_members:
            raise FedLedgerError("This home holds no member's key, so it can only read. Run this in a member's home.")
        return state.council.coordinator if state.council.coordinator in local_members else local_members[0]

    def get_signing_key(self) -> SigningKey:
        """Load this member's current key from the home."""
        with self.ledger.open_view() as view:
            digest = view.state.members[self.get_member_number(view.state)].key
        return self.ledger.home.keys.get(digest)

    def send(self, command: Command, *, blobs: Sequence[bytes] = (), cosigners: Sequence[SigningKey] = ()) -> Record:
        """Sign `command` as this member, store `blobs`, and append the record."""
        return self.ledger.send(command, self.get_signing_key(), blobs=blobs, cosigners=cosigners)


def list_local_members(ledger: Ledger, state: LedgerState) -> list[int]:
    """Return the numbers of the current members whose keys the home of `ledger` holds."""
    return [number for number in state.council.members if state.members[number].key in ledger.home.keys]


def get_member_number(state: LedgerState, name: str) -> int:
    """Return the number of the member with the exact `name`, or of the one that a `NameReference` matches."""
    number = resolve_reference(
        _validate_name(name), state.member_numbers, lambda: state.members.get_many(range(state.council.seats))
    )
    if number is None:
        names = ", ".join(member.name for member in state.members.get_many(state.council.members))
        raise FedLedgerError(f"There is no member named {name!r}. The members are: {names}.")
    return number


def get_client_number(state: LedgerState, name: str) -> int:
    """Return the number of the client with the exact `name`, or of the one that a `NameReference` matches."""
    number = resolve_reference(
        _validate_name(name), state.client_numbers, lambda: state.clients.get_many(range(state.client_count))
    )
    if number is None:
        close_matches = get_close_matches(
            name, [client.name for client in state.clients.get_many(range(state.client_count))], n=1
        )
        hint = f"Did you mean {close_matches[0]!r}?" if close_matches else "`fedledger client list` shows them all."
        raise FedLedgerError(f"There is no client named {name!r}. {hint}")
    return number


def get_client_name(state: LedgerState, reference: str) -> str:
    """Return the exact name of the client that `reference` resolves to."""
    return state.clients[get_client_number(state, reference)].name


def _validate_name(name: object) -> str:
    if not isinstance(name, str):
        raise FedLedgerError(f"Give each member or client by its name, as one string; got {type(name).__name__}.")
    return name
