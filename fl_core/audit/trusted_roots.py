"""History roots from an independent source. Only they can show that a history was truncated, forked or replaced."""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fl_core.audit.cosignatures import list_cosigning_members
from fl_core.audit.history import ReplayedHistory
from fl_core.audit.verdict import FindingCollector
from ledger.crypto.signed_note import CheckpointNote, parse_checkpoint_note
from ledger.errors import DecodeError, FedLedgerError, SignatureError
from ledger.records.messages import HistoryStatement
from ledger.records.parts import HistoryRoot
from ledger.records.signed import MAX_SIGNED_BYTES, SignedMessage, parse_signed_message
from ledger.storage.evidence import EvidenceStore
from ledger.storage.files import read_file_limited

_ROOT_PATTERN = re.compile(r"([1-9][0-9]{0,17}):([0-9a-fA-F]{64})")


class TrustedRoot(NamedTuple):
    """Hold a trusted root, a description of its origin, and its signed statement or checkpoint if it has one."""

    root: HistoryRoot
    origin: str
    signed: SignedMessage[HistoryStatement] | None = None
    note: CheckpointNote | None = None


def read_trusted_root(source: str | Path, origin: str = "given by the caller") -> TrustedRoot:
    """Parse `source` as COUNT:HEX, or as the path of a signed root or C2SP checkpoint, or raise `FedLedgerError`."""
    if match := _ROOT_PATTERN.fullmatch(str(source).strip()):
        return TrustedRoot(HistoryRoot(int(match[1]), bytes.fromhex(match[2])), origin)
    try:
        data = read_file_limited(Path(str(source)), MAX_SIGNED_BYTES)
        with suppress(DecodeError):
            note = parse_checkpoint_note(data)
            return TrustedRoot(note.root, f"in {Path(source).name}", note=note)
        signed = parse_signed_message(data, HistoryStatement)
    except (OSError, ValueError, DecodeError) as error:
        raise FedLedgerError(
            f"{str(source)!r} is not a history root. Give COUNT:HEX, or a file that `fedledger audit root FILE` wrote."
        ) from error
    return TrustedRoot(signed.body.history, f"in {Path(source).name}", signed)


def check_trusted_root(
    trusted_root: TrustedRoot, history: ReplayedHistory, evidence: EvidenceStore, report: FindingCollector
) -> str | None:
    """Return the root's description if `history` extends it. Otherwise add a finding to `report` and return None."""
    origin = trusted_root.origin
    if trusted_root.signed:
        with report.capture_errors("trusted-root"):
            member = find_signing_member(trusted_root.signed, history, evidence)
            origin += f", signed by {member or 'a key that this history does not know'}"
    if trusted_root.note:
        with report.capture_errors("trusted-root"):
            members = list_cosigning_members(trusted_root.note, history, evidence)
            origin += f", cosigned by {', '.join(members) or 'no key that this history knows'}"
    if history.has_prefix_root(trusted_root.root):
        return f"{trusted_root.root} ({origin})"
    mismatch = (
        f"has only {history.root.count} records: it was truncated, or is an older copy"
        if trusted_root.root.count > history.root.count
        else "has other records: it was forked or replaced"
    )
    report.add_finding("trusted-root", f"Against the root {trusted_root.root} ({origin}), this history {mismatch}.")
    return None


def find_signing_member(signed: SignedMessage[object], history: ReplayedHistory, evidence: EvidenceStore) -> str | None:
    """Return the name of the current or former member that signed `signed`, or None if the key is not a member's.

    Raises `SignatureError` if the key is a member's and the signature is invalid.
    """
    state = history.get_state()
    owner = state.key_owners.get(signed.header.signer)
    if owner is None or not owner.is_member or signed.header.federation != state.council.federation:
        return None
    name = state.members[owner.number].name
    if not signed.is_signed_by(evidence.get(signed.header.signer)):
        raise SignatureError(f"The file names {name} as its signer, but is altered: the signature is invalid.")
    return name
