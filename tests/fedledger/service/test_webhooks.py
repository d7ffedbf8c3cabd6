"""Events, and their delivery to webhooks."""

import shutil
from types import SimpleNamespace

import pytest
from standardwebhooks import Webhook

from fedledger import Policy
from fedledger.governance.restore import accept_restore
from ledger.storage.record_log import RecordLog
from tests.support import malicious_coordinator
from tests.support.rounds import run_round_with_updates
from tests.support.service import ServedFederation, run_http_stub, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def receiver():
    """Return a webhook receiver, which answers with its `status` and keeps each request's body and headers."""
    receiver = SimpleNamespace(status=204, accepted=[], refused=[])

    def respond(handler, body):
        status = receiver.status
        (receiver.accepted if status == 204 else receiver.refused).append((body, dict(handler.headers)))
        return status, b""

    with run_http_stub(respond) as url:
        receiver.url = f"{url}/secret-path"
        yield receiver


def read_events(home, deliveries):
    """Verify the signature of each delivery, and return the events."""
    webhook = Webhook((home / "service" / "webhook.secret").read_text().strip())
    return [webhook.verify(body, headers) for body, headers in list(deliveries)]


def wait_for_event(home, receiver, event_type):
    matches = wait_until(lambda: [item for item in read_events(home, receiver.accepted) if item["type"] == event_type])
    return matches[0]["data"]


def test_each_event_type_is_delivered(tmp_path, receiver):
    with ServedFederation(tmp_path, Policy()) as served:
        north = served.north
        north.enroll_many(dict.fromkeys(malicious_coordinator.CLIENTS, 100))
        served.start_service("north")
        served.add_member("south")
        served.start_service("south", attest=True, webhook_urls=(receiver.url,), round_timeout=0.5)
        home = tmp_path / "south"
        assert "since" in wait_for_event(home, receiver, "round.overdue")

        for number in range(1, 12):
            honest_updates = {name: number + index / 10 for index, name in enumerate(malicious_coordinator.CLIENTS)}
            run_round_with_updates(north, honest_updates | {"a": -1e6})
            if north.client("a").status == "quarantined":
                break
        assert wait_for_event(home, receiver, "client.quarantined")["client"] == "a"

        mutate = malicious_coordinator.build_checkpoint_mutator(model=north.ledger.evidence.put(b"not the aggregate"))
        with malicious_coordinator.tamper_with_round(north, commit=mutate):
            forged_round = run_round_with_updates(north, honest_updates).number
        assert wait_for_event(home, receiver, "audit.failed")["round"] == forged_round
        assert wait_for_event(home, receiver, "round.disputed")["by"] == "south"

        proposal = north.rollback(1, reason="a forged model")
        assert wait_for_event(home, receiver, "proposal.waiting")["proposal"] == proposal.id
        served.approve(proposal)
        assert wait_for_event(home, receiver, "model.rolled_back")["round"] == 1

        north.council.rotate_own_key()
        assert wait_for_event(home, receiver, "key.changed")["by"] == "north"


def test_events_survive_receiver_outage_and_restart(served, receiver, caplog):
    south = served.add_member("south")
    home = served.directory / "south"
    served.north.council.rotate_own_key()  # before the first start, so it causes no event
    receiver.status = 500
    served.start_service("south", webhook_urls=(receiver.url,))
    south.ban("c", reason="this member has voted")
    first = served.north.ban("a", reason="while the receiver fails")
    wait_until(lambda: receiver.refused)
    served.stop_service("south")
    second = served.north.ban("b", reason="while the service is down")

    receiver.status = 204
    node = served.restart_service("south", webhook_urls=(receiver.url,))
    wait_until(lambda: len(receiver.accepted) == 2 and not node.outbox.count_pending())
    served.restart_service("south", webhook_urls=(receiver.url,))
    third = served.north.ban("c", reason="after another restart")
    wait_until(lambda: len(receiver.accepted) >= 3)
    events = read_events(home, receiver.accepted)
    assert [event["data"]["proposal"] for event in events] == [first.id, second.id, third.id]
    assert receiver.refused[0][1]["webhook-id"] == receiver.accepted[0][1]["webhook-id"] == events[0]["id"]
    assert "HTTP 500" in caplog.text
    assert "secret-path" not in caplog.text


def test_events_after_fork_are_not_skipped(served, receiver):
    home = served.directory / "north"
    served.stop_service("north")
    served.north.close()
    shutil.copytree(home / "chain", served.directory / "older-chain")
    served.north.publish("notes", b"a record that the restore discards")
    shutil.rmtree(home / "service")
    node = served.start_service("north")
    wait_until(lambda: len(RecordLog(served.north.ledger.home).read_records()) == node.outbox.first_record)
    served.stop_service("north")
    served.north.close()

    shutil.rmtree(home / "chain")
    shutil.copytree(served.directory / "older-chain", home / "chain")
    accept_restore(home)
    served.north.council.rotate_own_key()
    served.start_service("north", webhook_urls=(receiver.url,))
    assert wait_for_event(home, receiver, "key.changed")["record"] < node.outbox.first_record
