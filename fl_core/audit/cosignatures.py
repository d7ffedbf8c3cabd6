"""The statements in which members publish cosignatures, and the verification of a C2SP checkpoint against them."""

from collections.abc import Iterator
from typing import Annotated, Literal

import msgspec

from fl_core.audit.history import ReplayedHistory
from ledger.crypto.signed_note import COSIGNATURE_TOPIC, CheckpointNote, Cosigner
from ledger.errors import MissingEvidenceError, SignatureError
from ledger.records.commands import Publish
from ledger.records.json_limits import decode_json
from ledger.records.signed import Record
from ledger.storage.evidence import EvidenceStore

MAX_ROOTS_PER_STATEMENT = 256


class RootCosignature(msgspec.Struct, frozen=True):
    """A cosignature of the `root` of the first `size` records."""

    size: Annotated[int, msgspec.Meta(ge=1)]
    root: bytes
    cosignature: bytes


class CosignatureStatement(msgspec.Struct, frozen=True):
    """The payload of a statement. The signature of its record binds `public_key` to the member."""

    version: Literal[1]
    public_key: bytes
    roots: Annotated[list[RootCosignature], msgspec.Meta(max_length=MAX_ROOTS_PER_STATEMENT)]


def iterate_records_backward(history: ReplayedHistory) -> Iterator[tuple[int, Record]]:
    """Yield each record of `history` with its number, newest first."""
    return ((number, history.get_record(number)) for number in reversed(range(history.root.count)))


def is_cosignature_statement(record: Record) -> bool:
    """Return whether `record` publishes cosignatures."""
    return isinstance(record.body, Publish) and record.body.topic == COSIGNATURE_TOPIC


def read_cosignature_statement(record: Record, evidence: EvidenceStore) -> CosignatureStatement | None:
    """Return the payload of the statement `record`, or None if it is missing, malformed or not its signer's."""
    assert isinstance(record.body, Publish)
    try:
        # An EVM chain verifies only the account signature.
        if not record.is_signed_by(evidence.get(record.header.signer)):
            return None
        return decode_json(evidence.get(record.body.payload), CosignatureStatement)
    except MissingEvidenceError, msgspec.DecodeError:
        return None


def list_cosigning_members(note: CheckpointNote, history: ReplayedHistory, evidence: EvidenceStore) -> list[str]:
    """Return the names of the current or former members that cosigned `note`, sorted.

    A line is ignored unless a statement in `history` announces its key, as signed-note specifies for unknown keys.

    Raises:
        SignatureError: A line names an announced key, and its cosignature is invalid.
    """
    state = history.get_state()
    unverified = dict(note.cosignatures)
    names = set[str]()
    for _, record in iterate_records_backward(history):
        if not unverified:
            break
        if not is_cosignature_statement(record) or not state.record_validity.get(record.id):
            continue
        if (statement := read_cosignature_statement(record, evidence)) is None:
            continue
        cosigner = Cosigner(record.header.federation, record.header.signer, statement.public_key)
        if (cosignature := unverified.pop((cosigner.name, cosigner.key_id), None)) is None:
            continue
        name = state.members[state.key_owners[record.header.signer].number].name
        if note.federation != cosigner.federation or not cosigner.is_valid_cosignature(cosignature, note.root):
            raise SignatureError(f"The file names {name} as a cosigner, but is altered: the cosignature is invalid.")
        names.add(name)
    return sorted(names)
