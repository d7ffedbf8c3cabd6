"""Follows the chain: mirrors the records, and turns them into events."""

import time
from itertools import chain

from fedledger.service.events import EventBuilder, ServiceEvent
from fedledger.service.outbox import EventOutbox
from fedledger.service.replica import HistoryReplica, RecordEvents, ReplicatedHistory
from ledger.ledger import Ledger
from ledger.rules.context import EventKind
from ledger.storage.record_log import RecordLog
from ledger.storage.trusted_roots import HistoryRegressionError


class HistoryFollower:
    """Processes each new record for the member with the number `member`.

    `last_commit_time` is when the latest checkpoint was committed, in Unix seconds, or None before the first.
    """

    def __init__(
        self, ledger: Ledger, replica: HistoryReplica, outbox: EventOutbox, member: int, round_timeout: float
    ) -> None:
        self.last_commit_time: float | None = None
        self._ledger = ledger
        self._replica = replica
        self._outbox = outbox
        self._member = member
        self._round_timeout = round_timeout
        self._record_log = RecordLog(ledger.home)
        self._history: ReplicatedHistory | None = None
        self._record_count = 0
        self._unreported_commit: RecordEvents | None = None

    def follow_chain(self) -> bool:
        """Read and process the new records, and return whether there were any."""
        try:
            self._replica.refresh()
        except HistoryRegressionError as error:
            self._outbox.add_events([self._create_builder().build_history_event(str(error))])
            raise
        finally:
            # Also during an outage, which is a likely cause of an overdue round.
            has_new_records = self._process_new_records()
            self._report_overdue_round()
        if has_new_records:
            with self._ledger.open_view():  # advances the home's index and trusted root
                pass
        return has_new_records

    def _process_new_records(self) -> bool:
        history = self._replica.history
        start = self._record_count if history is self._history else 0
        stop = len(history.record_events)
        if start == stop:
            return False
        self._history = None  # after an error, the next call starts from the first record
        if start:
            self._record_log.append_records(history.committed_records[start:stop])
        else:
            self._include_forked_records(history)
            self._record_log.replace_records(history.committed_records[:stop])
        builder = self._create_builder()
        events: list[ServiceEvent] = []
        for number, record in enumerate(history.record_events[start:stop], start):
            if number >= self._outbox.first_record:
                events += builder.build_record_events(number, record)
            events += builder.build_proposal_events(number, record)
            if any(event.kind == EventKind.COMMIT for event in record.events):
                self._unreported_commit = record
                # A signer's clock is untrusted, and a time in the future would suppress the event.
                self.last_commit_time = min(record.time / 1000, time.time())
        self._outbox.add_events(events)
        self._history = history
        self._record_count = stop
        return True

    def _include_forked_records(self, history: ReplicatedHistory) -> None:
        """Records after a fork are new, even if their numbers are below that of the service's first start."""
        pairs = zip(self._record_log.read_records(), chain(history.committed_records, [None]), strict=False)
        for number, (mirrored, current) in enumerate(pairs):
            if mirrored != current:
                self._outbox.lower_first_record(number)
                return

    def _report_overdue_round(self) -> None:
        if self._unreported_commit and time.time() - (self.last_commit_time or 0) > self._round_timeout:
            event = self._create_builder().build_overdue_event(self._unreported_commit, self._round_timeout)
            self._outbox.add_events([event])
            self._unreported_commit = None

    def _create_builder(self) -> EventBuilder:
        return EventBuilder(self._replica.get_state(), self._member)
