"""Checks of the history against what the coordinator signed for clients: tasks, acknowledgements and receipts."""

from contextlib import suppress

from fl_core.audit.history import ReplayedHistory
from fl_core.audit.receipts import InclusionReceipt, verify_inclusion_receipt
from fl_core.audit.trusted_roots import find_signing_member
from fl_core.audit.verdict import FindingCollector
from fl_core.model.checkpoints import get_checkpoint
from fl_core.round_config import read_recorded_config
from ledger.errors import DecodeError, MissingEvidenceError, SignatureError
from ledger.records.commands import Commit
from ledger.records.encoding import ByteReader, sha256
from ledger.records.messages import AcknowledgedUpdate, Acknowledgement, Task
from ledger.records.signed import SignedMessage, parse_signed_message, read_signed_message
from ledger.storage.evidence import EvidenceStore

SignedReceipt = SignedMessage[Task | Acknowledgement | Commit]


def parse_signed_receipt(data: bytes) -> SignedReceipt:
    """Parse a signed task, an acknowledgement, or an inclusion receipt, which is verified and yields its commit.

    Raises `DecodeError` for any other `data`, and `SignatureError` for an invalid inclusion receipt.
    """
    if data.startswith(b"{"):
        verify_inclusion_receipt(receipt := InclusionReceipt.from_bytes(data))
        return parse_signed_message(receipt.commit, Commit)
    reader = ByteReader(data)
    try:
        message = read_signed_message(reader, Task | Acknowledgement)
        reader.check_exhausted()
    except DecodeError as error:
        raise DecodeError(f"A receipt is a signed task, an acknowledgement, or from `audit prove`. {error}") from error
    return message


class SignedReceiptChecker:
    """Check signed receipts against `history`, collecting the results in `reports` and `confirmed_receipts`."""

    def __init__(self, history: ReplayedHistory, evidence: EvidenceStore) -> None:
        self._history = history
        self._evidence = evidence
        self._state = history.get_state()
        self._tasks: dict[int, Task] = {}
        self.reports: list[FindingCollector] = []
        self.confirmed_receipts: list[str] = []

    def check_receipt(self, receipt: SignedReceipt) -> None:
        """Check one receipt. Raise `SignatureError` if no member signed it, because it then proves nothing."""
        member = find_signing_member(receipt, self._history, self._evidence)
        if member is None:
            raise SignatureError("The receipt is not signed by a member of this federation. Is it for another one?")
        body = receipt.body
        report = FindingCollector(receipt.body.round)
        self.reports.append(report)
        records = self._history.get_round_records(body.round)
        if receipt.header.signer not in {record.header.signer for record in records.values()}:
            report.add_finding(
                "receipt", f"{member} signed for this round, but this history has no record of it signed by that key."
            )
            return
        last_record = max(records)
        if isinstance(body, Task):
            self._check_task(body, member, last_record, report)
        elif isinstance(body, Acknowledgement):
            recorded_updates = {entry.update for entry, _ in self._history.get_decisions(body.round)}
            for acknowledged in body.updates:
                if acknowledged.update not in recorded_updates:
                    self._report_dropped_update(body.round, acknowledged, member, last_record, report)
        elif receipt.id != self._state.rounds[body.round].commit:
            report.add_finding(
                "receipt", f"{member} signed a commit for this round that differs from the recorded one.", last_record
            )
        if not (report.findings or report.unchecked):
            self.confirmed_receipts.append(f"{type(body).__name__.lower()} of round {body.round}, signed by {member}")

    def _check_task(self, task: Task, member: str, record: int, report: FindingCollector) -> None:
        base = get_checkpoint(self._state, self._state.rounds[task.round].parent).model
        if task.base != base:
            detail = f"{member} signed a task for the model {task.base.hex()}, but the round's base is {base.hex()}."
            report.add_finding("task", detail, record)
        elif self._tasks.setdefault(task.round, task) != task:
            report.add_finding(
                "task", f"{member} signed two tasks with different configurations or sealing keys.", record
            )
        with suppress(MissingEvidenceError, DecodeError):  # the round's own checks report these
            commands = (item.body for item in self._history.get_round_records(task.round).values())
            config = read_recorded_config(self._evidence, commands)
            if config and sha256(config) != task.config:
                report.add_finding("task", f"{member} signed a task with another config than the recorded one.", record)

    def _report_dropped_update(
        self, round_number: int, acknowledged: AcknowledgedUpdate, member: str, record: int, report: FindingCollector
    ) -> None:
        round_ = self._state.rounds[round_number]
        owner = self._state.key_owners.get(acknowledged.client)
        client = self._state.clients[owner.number].name if owner and not owner.is_member else acknowledged.client.hex()
        if round_.checkpoint is None:
            report.add_unchecked("receipt", f"The round is {round_.phase}, so it need not contain the update.", client)
        else:
            detail = f"{member} acknowledged the update {acknowledged.update.hex()} and omitted it from the round."
            report.add_finding("dropped-update", detail, record, client)
