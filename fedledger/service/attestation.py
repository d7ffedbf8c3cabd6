"""Automatic attestation of new rounds."""

import logging
import time
from collections import Counter
from typing import Any

from fedledger.auditing.attestation import Attester
from fedledger.federation import Federation
from fedledger.formatting import escape_unprintable
from fedledger.service.events import EventBuilder
from fedledger.service.outbox import EventOutbox
from fedledger.service.replica import HistoryReplica
from ledger.rules.rounds import get_open_round

# A round with batches normally commits within this time. Auditing it before then would check its updates twice.
_COMMIT_WAIT_SECONDS = 30
_logger = logging.getLogger("fedledger")


class AutomaticAttester:
    """Attests as the member with the number `member`, and reports findings. `outcome_counts` is for the metrics."""

    def __init__(
        self, federation: Federation, replica: HistoryReplica, outbox: EventOutbox, member: int, aggregators: Any
    ) -> None:
        self.outcome_counts: Counter[str] = Counter()
        self._federation = federation
        self._replica = replica
        self._outbox = outbox
        self._member = member
        self._aggregators = aggregators
        self._attester: Attester | None = None
        self._attester_inputs: object = None
        self._audited_version: object = None
        self._deferred_round: tuple[int, float] | None = None

    def attest_new_rounds(self, missing_blob_count: int) -> None:
        """Audit and attest, unless the history and the mirror's `missing_blob_count` are those of the last call."""
        version = (self._replica.history.root, missing_blob_count)
        if version == self._audited_version or self._replica.is_stale or self._is_commit_expected():
            return
        attester = self._get_attester()
        try:
            for result in attester.attest_new_rounds():
                self.outcome_counts[result.outcome] += 1
                _logger.info("Round %d: %s. %s", result.round, result.outcome, escape_unprintable(result.reason))
        finally:
            builder = EventBuilder(self._replica.get_state(), self._member)
            self._outbox.add_events(builder.build_audit_events(attester.findings))
        self._audited_version = version

    def _get_attester(self) -> Attester:
        """Start again on another chain, and after a change of quorum, which can allow a second attestation."""
        inputs = (self._federation.ledger.config, self._replica.get_state().council.epoch)
        if self._attester is None or inputs != self._attester_inputs:
            self._attester = Attester(self._federation, self._aggregators)
            self._attester_inputs = inputs
        return self._attester

    def _is_commit_expected(self) -> bool:
        state = self._replica.get_state()
        if not ((round_ := get_open_round(state)) and round_.batches):
            return False
        if self._deferred_round is None or self._deferred_round[0] != state.progress.latest:
            self._deferred_round = (state.progress.latest, time.monotonic() + _COMMIT_WAIT_SECONDS)
        return time.monotonic() < self._deferred_round[1]
