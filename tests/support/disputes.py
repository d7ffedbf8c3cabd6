"""Attestations that no honest audit would produce."""

from fedledger.auditing.proofs import compute_history_root
from ledger.records.commands import Attest


def build_attestation(federation, number, *, agrees, reason=""):
    """Return an attestation of round `number` that signs the current history root."""
    with federation.ledger.open_view() as view:
        commit = view.state.rounds[number].commit
    return Attest(number, commit, agrees, compute_history_root(federation), reason)


def send_dispute(federation, member, number, reason="unfounded"):
    """Dispute round `number` as `member`, without checking it."""
    federation.as_member(member).actor.send(build_attestation(federation, number, agrees=False, reason=reason))
