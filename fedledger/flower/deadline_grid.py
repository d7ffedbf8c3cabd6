"""A wrapper of Flower's grid that gives each message a deadline and isolates replies that cannot be decoded."""

import time
from collections.abc import Callable, Collection, Iterable
from logging import WARNING
from typing import TYPE_CHECKING, NamedTuple

import httpx
from flwr.app import Error, Message, RecordDict
from flwr.common import log
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid
from flwr.superlink.grid import InMemoryGrid

from fedledger.formatting import escape_unprintable

if TYPE_CHECKING:
    from flwr.supercore.run import Run

# The SuperLink refuses a message whose expiry is not a valid date, as it is with an infinite timeout.
_MAX_TTL_SECONDS = 365 * 24 * 3600


def is_simulation(grid: Grid) -> bool:
    """Return whether `grid` belongs to Flower's simulation runtime."""
    return isinstance(grid, InMemoryGrid)


def log_warning(subject: object, detail: object) -> None:
    """Log a warning. Control characters in `detail` are escaped, because it may contain a node's text."""
    log(WARNING, "fedledger: %s: %s", subject, escape_unprintable(detail))


class _PendingMessage(NamedTuple):
    """`error_reply` is returned if the node gives no valid reply. It holds none of the message's content."""

    deadline: float
    error_reply: Message


class DeadlineGrid(Grid):
    """A `Grid` on which every pushed message gets one reply within `timeout` seconds, if necessary an error.

    A message expires at its deadline, so a node that reconnects does no stale work. The SuperLink discards an expired
    message without a reply, so this class generates the error reply. `on_replies` gets replies as they arrive.
    """

    def __init__(self, grid: Grid, timeout: float) -> None:
        self._grid = grid
        self._timeout = timeout
        self._simulated = is_simulation(grid)
        self._pending: dict[str, _PendingMessage] = {}
        self.on_replies: Callable[[list[Message]], None] = lambda _: None

    @property
    def run(self) -> Run:
        """The run of the wrapped grid."""
        return self._grid.run

    def set_run(self, run: Run) -> None:
        """Set the run of the wrapped grid."""
        self._grid.set_run(run)

    def create_message(
        self, content: RecordDict, message_type: str, dst_node_id: int, group_id: str, ttl: float | None = None
    ) -> Message:
        """Create a message. `Grid` requires this method."""
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> Iterable[int]:
        """Return the ids of the connected nodes."""
        return self._grid.get_node_ids()

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        """Send `messages` with the default timeout, and return the ids of those that the SuperLink accepted."""
        return self._push_with_timeout(messages, self._timeout)

    def pull_messages(
        self, reply_to_message_ids: Iterable[str] | None = None, *, message_ids: Iterable[str] | None = None
    ) -> list[Message]:
        """Return the available replies to the given messages (by default all), and an error for each expired one."""
        requested = message_ids if reply_to_message_ids is None else reply_to_message_ids
        pending_ids = [id_ for id_ in (self._pending if requested is None else requested) if id_ in self._pending]
        # The clock is read before the pull, so a reply that arrived in time is never reported as expired.
        now = time.monotonic()
        # Over a network, one reply that Flower cannot decode discards all replies of the same request.
        batches = [pending_ids] if self._simulated else [[id_] for id_ in pending_ids]
        replies = [reply for batch in batches if batch for reply in self._pull_batch(batch)]
        expired_ids = [id_ for id_ in pending_ids if id_ in self._pending and self._pending[id_].deadline <= now]
        return replies + [self._fail_message(id_, "no reply arrived before the timeout.") for id_ in expired_ids]

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        """Send `messages`, and wait for a reply to each. `timeout` replaces the default timeout."""
        sent_ids = self._push_with_timeout(messages, self._timeout if timeout is None else timeout)
        replies = self.pull_messages(sent_ids)
        while not self._pending.keys().isdisjoint(sent_ids):
            self.sleep_poll_interval()
            replies += self.pull_messages(sent_ids)
        return replies

    def sleep_poll_interval(self) -> None:
        """Sleep for one poll interval."""
        time.sleep(0.02 if self._simulated else 1)

    def _push_with_timeout(self, messages: Iterable[Message], timeout: float) -> list[str]:
        messages = list(messages)
        for message in messages:
            message.metadata.ttl = min(timeout, _MAX_TTL_SECONDS)
        accepted_ids = set(self._grid.push_messages(messages))
        deadline = time.monotonic() + timeout
        accepted = {
            message.metadata.message_id: _PendingMessage(deadline, Message(Error(ErrorCode.UNKNOWN), reply_to=message))
            for message in messages
            if message.metadata.message_id in accepted_ids
        }
        self._pending |= accepted
        return list(accepted)

    def _pull_batch(self, message_ids: Collection[str]) -> list[Message]:
        try:
            replies = list(self._grid.pull_messages(message_ids))
        except httpx.HTTPError:
            raise
        except Exception as error:  # Flower's decoders raise arbitrary exception types on malformed input
            return [self._fail_message(id_, f"the reply cannot be decoded: {error!r}") for id_ in message_ids]
        accepted = [reply for reply in replies if self._accept_reply(reply)]
        self.on_replies(accepted)
        return accepted

    def _accept_reply(self, reply: Message) -> bool:
        """Mark a message as answered, if `reply` is its first reply and names its destination node as the source."""
        pending = self._pending.get(reply.metadata.reply_to_message_id)
        if pending is None or pending.error_reply.metadata.src_node_id != reply.metadata.src_node_id:
            return False
        del self._pending[reply.metadata.reply_to_message_id]
        return True

    def _fail_message(self, message_id: str, reason: str) -> Message:
        reply = self._pending.pop(message_id).error_reply
        reply.error = Error(ErrorCode.UNKNOWN, reason)
        return reply
