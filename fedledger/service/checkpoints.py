"""Periodic cosigning of the history's root, and the latest checkpoint that a quorum has cosigned."""

import time

from fedledger.federation import Federation
from fedledger.interoperability.cosigning import HistoryCheckpoint, cosign_history, read_history_checkpoint
from fedledger.service.replica import HistoryReplica
from ledger.crypto.signed_note import COSIGNATURE_TOPIC
from ledger.rules.context import EventKind

COSIGN_INTERVAL_SECONDS = 600


class CheckpointPublisher:
    """Keeps `checkpoint` current, and cosigns if `is_cosigner`. Each step replays the history, so it runs rarely."""

    def __init__(self, federation: Federation, replica: HistoryReplica, is_cosigner: bool) -> None:
        self.checkpoint: HistoryCheckpoint | None = None
        self._federation = federation
        self._replica = replica
        self._is_cosigner = is_cosigner
        self._cosign_time = 0.0
        self._checkpoint_inputs: object = None

    def update_checkpoint(self) -> None:
        """Cosign if the interval has passed, and read the checkpoint again if its inputs have changed."""
        if self._replica.is_stale:
            return
        if self._is_cosigner and time.monotonic() >= self._cosign_time:
            cosign_history(self._federation)
            self._cosign_time = time.monotonic() + COSIGN_INTERVAL_SECONDS
            self._replica.refresh()
        inputs = (self._find_last_cosignature(), self._replica.get_members(), self._replica.get_state().council.quorum)
        if inputs != self._checkpoint_inputs:
            self.checkpoint = read_history_checkpoint(self._federation)
            self._checkpoint_inputs = inputs

    def _find_last_cosignature(self) -> bytes | None:
        statements = (
            record.id
            for record in reversed(self._replica.history.record_events)
            for event in record.events
            if event.kind == EventKind.PUBLISH and event.detail.startswith(f"{COSIGNATURE_TOPIC}: ")
        )
        return next(statements, None)
