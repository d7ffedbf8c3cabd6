"""Which announcements a service accepts. No test here sends a request."""

from contextlib import closing

import pytest

from fedledger import Federation
from fedledger.service.peers import PeerDirectory
from fedledger.service.replica import HistoryReplica
from ledger.crypto.keys import SigningKey
from ledger.records.signed import create_signed_message
from ledger.remote.peers import read_peer_list
from ledger.remote.protocol import ServiceAnnouncement


@pytest.fixture
def federation(tmp_path):
    with Federation.create(tmp_path, members=["north", "south"]) as federation:
        yield federation


def sign_announcement(federation, url, key=None):
    key = key or federation.as_member("south").actor.get_signing_key()
    return bytes(create_signed_message(ServiceAnnouncement(url), federation.ledger.federation, key))


def merge_announcements(federation, announcements, own_url="https://north.invalid"):
    """Start a directory from the stored list, merge `announcements`, and return the URLs that the home then uses."""
    ledger = federation.ledger
    with closing(HistoryReplica(ledger.home)) as replica:
        PeerDirectory(federation.actor, replica, ledger.evidence.get, own_url, []).merge_announcements(announcements)
    return read_peer_list(ledger.home).peer_urls


def test_only_valid_announcement_of_current_key_is_used(federation):
    valid = sign_announcement(federation, "https://south.invalid")
    invalid = [
        b"",
        valid.replace(b"south.invalid", b"other.invalid"),
        sign_announcement(federation, "https://other.invalid", SigningKey()),
        sign_announcement(federation, "http://south.invalid"),
        sign_announcement(federation, "https://south.invalid/path"),
    ]
    assert merge_announcements(federation, invalid) == ()
    assert merge_announcements(federation, [valid, *invalid]) == ("https://south.invalid",)
    federation.as_member("south").council.rotate_own_key()
    assert merge_announcements(federation, [valid]) == ()


def test_loopback_url_is_used_only_by_loopback_service(federation):
    announcement = sign_announcement(federation, "http://127.0.0.1:8471")
    assert merge_announcements(federation, [announcement]) == ()
    assert merge_announcements(federation, [], "http://127.0.0.1:8470") == ("http://127.0.0.1:8471",)
