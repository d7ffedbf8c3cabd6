"""Timeouts, message expiry, undecodable replies and early stopping."""

import math

import pytest
from flwr.app import Message, RecordDict

from fedledger import FedLedgerError
from fedledger.flower import wire
from fedledger.flower.deadline_grid import DeadlineGrid

SITES = ["site-0", "site-1", "site-2"]


def get_node(deployment, name):
    return deployment.grid.nodes[deployment.nodes[name]]


def count_challenges(deployment, name):
    messages = [message for message in deployment.grid.sent if message.metadata.dst_node_id == deployment.nodes[name]]
    requests = [
        wire.unpack_message(message, wire.ChallengeRequest | wire.SiteSync | wire.TaskRequest) for message in messages
    ]
    return sum(isinstance(request, wire.ChallengeRequest) for request in requests)


def test_node_is_challenged_again_after_its_challenge_expires(deploy):
    deployment = deploy()
    node = get_node(deployment, "site-2")
    node.polling = False

    def resume_polling():
        deployment.clock.sleep(60)
        node.polling = True

    deployment.run(2, after={1: resume_polling}, timeout=60)
    assert deployment.list_accepted_clients(1) == SITES[:2]
    assert deployment.list_accepted_clients(2) == SITES


def test_pending_challenge_is_not_repeated_and_its_late_answer_counts(deploy):
    deployment = deploy()
    node = get_node(deployment, "site-2")
    node.polling = False
    deployment.run(3, after={2: lambda: setattr(node, "polling", True)}, timeout=3600)
    assert count_challenges(deployment, "site-2") == 1
    assert [deployment.list_accepted_clients(number) for number in (1, 2, 3)] == [SITES[:2], SITES[:2], SITES]


def test_task_expires_at_the_deadline_and_never_reaches_the_app(deploy):
    deployment = deploy()
    node = get_node(deployment, "site-2")
    after = {0: lambda: setattr(node, "polling", False), 1: lambda: setattr(node, "polling", True)}
    deployment.run(2, after=after, timeout=60, fraction_evaluate=0)

    received = [
        message for message in deployment.app_messages if message.metadata.dst_node_id == deployment.nodes["site-2"]
    ]
    assert [message.content["config"]["server-round"] for message in received] == [2]
    assert [deployment.list_accepted_clients(number) for number in (1, 2)] == [SITES[:2], SITES]
    assert deployment.clock.now == 60


@pytest.mark.parametrize("name", SITES)
def test_undecodable_reply_is_attributed_and_does_not_delay_the_round(deploy, caplog, name):
    def corrupt_reply(message, context, app):
        reply = app(message, context)
        if "arrays" in message.content:
            reply.content[wire.RECORD_KEY][wire.RECORD_KEY].shape = ("not a size",)
        return reply

    deployment = deploy()
    deployment.intercept(name, corrupt_reply)
    deployment.run(timeout=3600)
    assert deployment.list_accepted_clients(1) == [site for site in SITES if site != name]
    assert f"{name}: The request failed: the reply cannot be decoded" in caplog.text
    assert deployment.clock.now == 0


def test_reply_with_another_source_node_does_not_displace_that_node(deploy):
    deployment = deploy()

    def change_source(message, context, app):
        if "arrays" in message.content:
            message.metadata.dst_node_id = deployment.nodes["site-1"]
        return app(message, context)

    deployment.intercept("site-0", change_source)
    deployment.run(fraction_evaluate=0)
    assert deployment.list_accepted_clients(1) == SITES[1:]


def test_disconnected_node_does_not_delay_the_round(deploy, caplog):
    deployment = deploy()

    def disconnect(message, context, app):
        if "arrays" not in message.content:
            return app(message, context)
        del deployment.grid.nodes[context.node_id]
        return None

    deployment.intercept("site-2", disconnect)
    deployment.run(timeout=3600)
    assert deployment.list_accepted_clients(1) == SITES[:2]
    assert "site-2: The request failed: The destination node is unavailable." in caplog.text
    assert deployment.clock.now == 0


def test_send_and_receive_returns_an_error_for_an_expired_message(deploy):
    deployment = deploy(sites=1)
    get_node(deployment, "site-0").polling = False
    message = Message(RecordDict(), deployment.nodes["site-0"], "train")
    [reply] = DeadlineGrid(deployment.grid, timeout=3600).send_and_receive([message], timeout=30)
    assert reply.metadata.reply_to_message_id == message.metadata.message_id
    assert "timeout" in reply.error.reason
    assert deployment.clock.now == 30


def test_should_stop_ends_the_run_and_the_last_receipts_are_delivered(deploy):
    deployment = deploy()
    result = deployment.run(5, should_stop=lambda _, result: len(result.train_metrics_clientapp) == 2)
    assert deployment.federation.head.round == 2
    assert list(result.evaluate_metrics_clientapp) == [1, 2]
    assert len(list(deployment.sites["site-0"].directory.glob("receipts/*.acknowledgement"))) == 2


def test_infinite_timeout_is_accepted(deploy):
    deployment = deploy()
    deployment.run(timeout=math.inf)
    assert deployment.list_accepted_clients(1) == SITES


@pytest.mark.parametrize("timeout", [0, -1, math.nan])
def test_non_positive_timeout_is_rejected(deploy, timeout):
    with pytest.raises(FedLedgerError, match="timeout must be a positive number"):
        deploy(sites=0).run(timeout=timeout)


def test_next_run_commits_the_updates_that_an_interrupted_run_stored(deploy, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    deployment = deploy()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("flwr.serverapp.strategy.strategy_utils.sleep", interrupt)
        deployment.run(after={0: lambda: setattr(get_node(deployment, "site-2"), "polling", False)})
    deployment.run(0)
    assert deployment.federation.head.round == 1
    assert deployment.list_accepted_clients(1) == SITES[:2]
