"""A background task that repeats until it is stopped, and retries after errors."""

import logging
import threading
from collections.abc import Callable

from fedledger.formatting import escape_unprintable
from ledger.errors import FedLedgerError

_STOP_TIMEOUT_SECONDS = 10
_logger = logging.getLogger("fedledger")


class PeriodicTask:
    """Calls `function` on its own thread every `interval` seconds.

    After an error the delay doubles, up to `max_retry_delay`. An error is logged once, until it changes or ends.
    """

    def __init__(self, name: str, function: Callable[[], None], interval: float, max_retry_delay: float = 10) -> None:
        self.name = name
        self._function = function
        self._interval = interval
        self._max_retry_delay = max(interval, max_retry_delay)
        self._error: str | None = None
        self._is_stopping = False
        self._wake_event = threading.Event()
        self._thread = threading.Thread(target=self._repeat, name=f"fedledger-{name}", daemon=True)

    @property
    def is_healthy(self) -> bool:
        """Return whether the task is running and its last call succeeded."""
        return self._thread.is_alive() and self._error is None

    def start(self) -> None:
        """Start the thread."""
        self._thread.start()

    def wake(self) -> None:
        """End the current delay."""
        self._wake_event.set()

    def stop(self) -> None:
        """Stop the task, and wait a limited time for the current call. Every task tolerates being killed."""
        self._is_stopping = True
        self.wake()
        self._thread.join(_STOP_TIMEOUT_SECONDS)

    def _repeat(self) -> None:
        delay = self._interval
        while not self._is_stopping:
            delay = self._interval if self._call_function() else min(2 * delay, self._max_retry_delay)
            self._wake_event.wait(delay)
            self._wake_event.clear()

    def _call_function(self) -> bool:
        try:
            self._function()
        except Exception as error:  # the service outlives any one failure
            message = escape_unprintable(str(error))
            if message != self._error:
                is_expected = isinstance(error, FedLedgerError | OSError)
                _logger.warning("Task %s failed and will be retried: %s", self.name, message, exc_info=not is_expected)
            self._error = message
            return False
        if self._error is not None:
            _logger.info("Task %s has recovered.", self.name)
        self._error = None
        return True
