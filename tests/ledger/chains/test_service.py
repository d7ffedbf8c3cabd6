"""A member's service in front of each kind of chain."""

import pytest

import fedledger
from fedledger import Federation
from tests.support.rounds import run_round_with_updates
from tests.support.service import ServedFederation, wait_until

pytestmark = pytest.mark.slow


def test_remote_member_attests_and_votes(chain_url, tmp_path):
    with ServedFederation(tmp_path, chain=chain_url) as served:
        home = served.admit_member("south")
        fedledger.join(home, served.start_service("north").url)
        served.start_service("south", attest=True)
        run_round_with_updates(served.north, {"a": 1, "b": 3})
        wait_until(lambda: served.north.head.standing == "final")
        with Federation.open(home) as south:
            assert south.proposals.approve(served.north.ban("c", reason="compromised").id).executed
            assert south.verify(strict=True).ok
