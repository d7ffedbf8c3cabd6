"""Incident response: Sybil detection, attribution of model damage to clients, and recovery without them."""

from collections.abc import Sequence

from fedledger.forensics.quality import DEFAULT_MAX_DROP, QualityComparison
from fedledger.forensics.recovery import Recovery, Withdrawal, propose_recovery, propose_withdrawal
from fedledger.forensics.recovery_candidates import CalibrationRounds, RecoveryOptions
from fedledger.forensics.scanning import Scan, ScanFinding, scan_history
from fedledger.forensics.sybils import SybilGroup, find_sybil_groups
from fedledger.forensics.tracing import trace_loss
from fedledger.governance.actor import Actor
from fedledger.governance.council import build_ban_actions
from fedledger.governance.proposal_info import ProposalInfo
from fedledger.governance.proposals import Proposals
from fl_core.forensics.attribution import ClientAttribution, Trace
from fl_core.model.calibration import count_remaining_calibration_rounds
from fl_core.screening import Validation

__all__ = [
    "ClientAttribution",
    "Forensics",
    "QualityComparison",
    "Recovery",
    "Scan",
    "ScanFinding",
    "SybilGroup",
    "Withdrawal",
]

_MAX_REASON_LENGTH = 4000


class Forensics:
    """The forensic operations of a federation."""

    def __init__(self, actor: Actor) -> None:
        self._actor = actor
        self._ledger = actor.ledger
        self._propose = Proposals(actor).propose

    def sybils(self) -> list[SybilGroup]:
        """Find Sybil groups in all committed rounds, including superseded ones and excluding repudiated ones."""
        return find_sybil_groups(self._ledger)

    def blacklist(self, groups: Sequence[SybilGroup]) -> ProposalInfo | None:
        """Propose to ban the copies in `groups`, with the evidence as the reason. Return None if all are banned."""
        with self._ledger.open_view() as view:
            bans = build_ban_actions(view, [name for group in groups for name in group.copies])
        reason = "Sybils: " + ". ".join(group.evidence for group in groups)
        return self._propose(bans, reason[:_MAX_REASON_LENGTH]) if bans else None

    def scan(self, *, round: int | None = None) -> Scan:
        """Find the clients that planted a backdoor in the model of `round`, by default the head. It needs no rows."""
        return scan_history(self._ledger, round)

    def trace(self, rows: Validation, *, reference: Validation | None = None, round: int | None = None) -> Trace:
        """Attribute the loss on `rows` of the model of `round`, by default the head, to clients.

        `rows` are mispredicted rows with their true labels, or a validation set. `reference` are clean rows, which
        distinguish a poisoner from a client whose data has only one class.
        """
        return trace_loss(self._ledger, rows, reference=reference, round=round)

    def recover(
        self,
        without: Sequence[str] | str,
        *,
        reason: str = "",
        ban: bool = False,
        validation: Validation | None = None,
        max_drop: float = DEFAULT_MAX_DROP,
        calibration_rounds: CalibrationRounds = 0,
    ) -> Recovery:
        """Propose as the head a model rebuilt without the clients in `without`.

        Args:
            without: The clients to remove.
            reason: The proposal's reason. The result on `validation` is appended to it.
            ban: Whether the proposal also bans those clients. With `calibration_rounds`, it always does.
            validation: The set on which the rebuilt model is compared with the head.
            max_drop: How much worse than the head it may be, in points of accuracy or in percent of a plain loss.
            calibration_rounds: The ordinary rounds that must train it before it is releasable. "auto" selects a
                quarter of the rounds that retraining would repeat. `max_drop` does not limit a model that has any.

        Raises:
            FedLedgerError: The model exceeds `max_drop`, or the head has no update from those clients.
        """
        names = [without] if isinstance(without, str) else list(without)
        options = RecoveryOptions(validation, max_drop, calibration_rounds)
        return propose_recovery(self._actor, names, reason, ban, options)

    def withdraw_client(
        self,
        name: str,
        *,
        reason: str = "",
        validation: Validation | None = None,
        max_drop: float = DEFAULT_MAX_DROP,
        calibration_rounds: CalibrationRounds = "auto",
    ) -> Withdrawal:
        """Propose to ban the client `name`, to recover without it, and after calibration to delete its tensors.

        The options are those of `recover`.
        """
        return propose_withdrawal(self._actor, name, reason, RecoveryOptions(validation, max_drop, calibration_rounds))

    def count_calibration_rounds(self) -> int:
        """Return how many more rounds must train the head before it is releasable."""
        with self._ledger.open_view() as view:
            return count_remaining_calibration_rounds(view.state, self._ledger.evidence, view.state.progress.head)
