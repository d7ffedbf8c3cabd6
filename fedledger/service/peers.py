"""Discovery of the other members' services: each signs its URL, and services exchange what they have received."""

import logging
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress

from fedledger.governance.actor import Actor
from fedledger.service.replica import HistoryReplica
from ledger.errors import FedLedgerError
from ledger.records.signed import SignedMessage, create_signed_message, parse_signed_message
from ledger.remote.addresses import is_loopback_url, is_service_address, parse_service_url
from ledger.remote.client import ServiceClient, ServiceError
from ledger.remote.peers import PeerList, read_peer_list, write_peer_list
from ledger.remote.protocol import ServiceAnnouncement
from ledger.rules.members import MAX_MEMBERS

_logger = logging.getLogger("fedledger")


class PeerDirectory:
    """Keeps the latest announcement of each current member, and writes the home's peer list.

    `url` is this service's, and `configured_urls` are the services that the operator named.
    """

    def __init__(
        self,
        actor: Actor,
        replica: HistoryReplica,
        get_public_key: Callable[[bytes], bytes],
        url: str,
        configured_urls: Sequence[str],
    ) -> None:
        self._actor = actor
        self._home = actor.ledger.home
        self._replica = replica
        self._get_public_key = get_public_key
        self._url = url
        self._configured_urls = [parse_service_url(peer_url) for peer_url in configured_urls]
        self._lock = threading.Lock()
        self._announcements: dict[bytes, SignedMessage[ServiceAnnouncement]] = {}
        self.merge_announcements(read_peer_list(self._home).announcements)

    def merge_announcements(self, announcements: Iterable[bytes]) -> tuple[bytes, ...]:
        """Store those of `announcements` that are valid and new, and return all that are stored."""
        members = self._replica.get_members()
        verified = [message for data in announcements if (message := self._verify_announcement(data))]
        with self._lock:
            oldest_first = sorted([*self._announcements.values(), *verified], key=lambda message: message.header.time)
            self._announcements = {
                message.header.signer: message for message in oldest_first if message.header.signer in members
            }
            peers = PeerList(self._url, self._list_peer_urls(), tuple(map(bytes, self._announcements.values())))
            if peers != read_peer_list(self._home):
                write_peer_list(self._home, peers)
        return peers.announcements

    def exchange_announcements(self) -> None:
        """Announce this service to the home's host and to every known service, including those learned on the way."""
        announcement = self._sign_announcement()
        self.merge_announcements([announcement])
        contacted = {self._url}
        while remaining := {*self._list_upstream_urls(), *read_peer_list(self._home).peer_urls} - contacted:
            url = min(remaining)
            contacted.add(url)
            # A loopback URL means nothing on another machine.
            body = announcement if is_loopback_url(url) or not is_loopback_url(self._url) else b""
            try:
                with closing(ServiceClient(url, self._home.keys, self._replica.federation)) as client:
                    self.merge_announcements(client.request_json("POST", "/v1/peers", list[bytes], body)[:MAX_MEMBERS])
            except ServiceError as error:
                _logger.debug("%s", error)
            if len(contacted) > MAX_MEMBERS + len(self._configured_urls):
                return

    def _sign_announcement(self) -> bytes:
        state = self._replica.get_state()
        key = self._home.keys.get(state.members[self._actor.get_member_number(state)].key)
        if (current := self._announcements.get(key.digest)) and current.body.url == self._url:
            return bytes(current)
        return bytes(create_signed_message(ServiceAnnouncement(self._url), self._replica.federation, key))

    def _verify_announcement(self, data: bytes) -> SignedMessage[ServiceAnnouncement] | None:
        with suppress(FedLedgerError):
            message = parse_signed_message(data, ServiceAnnouncement)
            signer = message.header.signer
            if (
                message.header.federation == self._replica.federation
                and signer in self._replica.get_members()
                and parse_service_url(message.body.url) == message.body.url
                and message.is_signed_by(self._get_public_key(signer))
            ):
                return message
        return None

    def _list_upstream_urls(self) -> list[str]:
        config = self._home.read_config()
        return [
            parse_service_url(address) for address in (config.chain, config.evidence) if is_service_address(address)
        ]

    def _list_peer_urls(self) -> tuple[str, ...]:
        """A member on another machine must not be able to direct requests to this machine's loopback ports."""
        is_single_machine = all(map(is_loopback_url, [self._url, *self._list_upstream_urls()]))
        announced = [message.body.url for message in self._announcements.values()]
        usable = [url for url in announced if is_single_machine or not is_loopback_url(url)]
        return tuple(sorted({*self._configured_urls, *usable} - {self._url}))
