"""The report's views of a growing history. They are audited in a background thread, and only while requested."""

import logging
import secrets
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from markupsafe import Markup

from fedledger.auditing.source import AuditSource, read_chain
from fedledger.auditing.verification import audit_later_records, finalize_verdict
from fedledger.federation import Federation
from fedledger.report.contents import read_report_contents
from fedledger.report.rendering import render_views
from fl_core.aggregation.custom import Aggregator
from fl_core.audit import Auditor
from ledger.errors import FedLedgerError

# Evidence can be lost or restored without a new record, so the whole history is audited again after these delays.
PASSED_AUDIT_SECONDS = 3600
FAILED_AUDIT_SECONDS = 60
RETRY_SECONDS = 5

_logger = logging.getLogger("fedledger")


@dataclass(frozen=True)
class RenderedViews:
    """The `html` of the views of the root `history`. `id` differs between any two renderings."""

    history: str
    html: Markup
    id: str = field(default_factory=secrets.token_hex)


class LiveViews:
    """The latest views of `federation`. `error` is why the last update failed, or None."""

    def __init__(self, federation: Federation, aggregators: Sequence[Aggregator]) -> None:
        self.views: RenderedViews | None = None
        self.error: str | None = None
        self._federation = federation
        self._aggregators = aggregators
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._audit: tuple[AuditSource, Auditor] | None = None
        self._requested_history: str | None = None
        self._expires_at = 0.0

    def request_update(self, history: str, timeout: float) -> None:
        """Start an update unless the views cover the root `history`, and wait up to `timeout` seconds for it."""
        with self._lock:
            is_expired = time.monotonic() >= self._expires_at
            is_outdated = history != self._requested_history and not self.error
            if (is_expired or is_outdated) and not (self._thread and self._thread.is_alive()):
                self._requested_history = history
                self._thread = threading.Thread(target=self._update_views, args=(is_expired,), daemon=True)
                self._thread.start()
            thread = self._thread
        if thread:
            thread.join(timeout)

    def _update_views(self, is_expired: bool) -> None:
        try:
            self.views = self._audit_new_records(None if is_expired else self._audit)
            self.error = None
        except Exception as error:  # no caller is left to handle it, and the page must not appear current
            if not isinstance(error, FedLedgerError | OSError):
                _logger.exception("The console's audit failed.")
            self.error = str(error) or type(error).__name__
            self._audit = None
            self._expires_at = time.monotonic() + RETRY_SECONDS

    def _audit_new_records(self, previous: tuple[AuditSource, Auditor] | None) -> RenderedViews:
        """Continue the `previous` audit, so that each round is recomputed once."""
        new_source = read_chain(self._federation.ledger, previous[0].cursor if previous else "")
        auditor = (
            previous[1]
            if previous
            else Auditor(new_source.evidence, with_updates=new_source.with_updates, aggregators=self._aggregators)
        )
        auditor.ingest_records(new_source.records)
        source = replace(new_source, records=previous[0].records + new_source.records) if previous else new_source
        source = audit_later_records(self._federation, source, auditor)
        verdict = finalize_verdict(source, auditor)
        html = render_views(verdict, read_report_contents(source, verdict))
        self._audit = source, auditor
        expires_at = time.monotonic() + (PASSED_AUDIT_SECONDS if verdict.ok else FAILED_AUDIT_SECONDS)
        self._expires_at = min(expires_at, self._expires_at) if previous else expires_at
        return RenderedViews(verdict.rests_on.history, html)
