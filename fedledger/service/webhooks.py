"""Delivery of events to a webhook, signed as Standard Webhooks specifies."""

from datetime import UTC, datetime
from urllib.parse import urlsplit

import requests
from standardwebhooks import Webhook

from fedledger.service.outbox import EventOutbox
from ledger.errors import FedLedgerError

_TIMEOUT_SECONDS = 15


class WebhookSender:
    """Sends the pending events of `outbox` to `url`, signed with `secret`."""

    def __init__(self, outbox: EventOutbox, url: str, secret: str) -> None:
        self._outbox = outbox
        self._url = url
        try:
            self._signer = Webhook(secret)
        except ValueError as error:
            raise FedLedgerError("The webhook secret must be `whsec_` followed by Base64 text.") from error

    def send_pending_events(self) -> None:
        """Send each pending event. One that the receiver refuses stays pending, and does not block later ones.

        Raises:
            FedLedgerError: An event was not delivered. The message omits the URL's path, which may be a secret.
        """
        host = urlsplit(self._url).hostname
        refused_status = None
        for event_id, body in self._outbox.list_pending(self._url):
            try:
                status = self._post_event(event_id, body)
            except requests.RequestException as error:
                raise FedLedgerError(f"The webhook at {host} cannot be reached ({type(error).__name__}).") from None
            if 200 <= status < 300:
                self._outbox.mark_delivered(self._url, event_id)
            else:
                refused_status = status
        if refused_status:
            raise FedLedgerError(f"The webhook at {host} answered HTTP {refused_status}.")

    def _post_event(self, event_id: str, body: bytes) -> int:
        now = datetime.now(UTC)
        headers = {
            "Content-Type": "application/json",
            "webhook-id": event_id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": self._signer.sign(event_id, now, body),
        }
        with requests.Session() as session:
            # Plain HTTP must not leave the machine through a proxy from the environment.
            session.trust_env = urlsplit(self._url).scheme == "https"
            with session.post(
                self._url, body, headers=headers, timeout=_TIMEOUT_SECONDS, allow_redirects=False, stream=True
            ) as response:
                return response.status_code
