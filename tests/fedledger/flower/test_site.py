"""A site's task verification, stored receipts and trusted coordinator."""

import json

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, Message, RecordDict
from msgspec.structs import replace

from fedledger import Federation, FedLedgerError
from fedledger.flower import wire
from fedledger.flower.dispatcher import build_coordinator_history
from fl_core.client.task_verifier import TaskVerifier
from ledger.crypto.keys import SigningKey
from ledger.records.commands import Propose
from ledger.records.encoding import ZERO_DIGEST, sha256
from ledger.records.messages import Acknowledgement, Task
from ledger.records.signed import Record, create_signed_message, parse_signed_message
from tests.support.flower import build_client_app, build_initial_arrays


def change_model(message):
    message.content["arrays"]["a.bias"] = Array(np.ones(5, "f4"))


def change_tensor_order(message):
    message.content["arrays"] = ArrayRecord(dict(reversed(list(message.content["arrays"].items()))))


def change_config(message):
    message.content["config"]["learning-rate"] = 100.0


def forge_sealing_key(message):
    task_request = wire.unpack_message(message, wire.TaskRequest)
    task = parse_signed_message(task_request.task, Task)
    forged = create_signed_message(replace(task.body, sealing_key=b""), task.header.federation, SigningKey())
    message.content[wire.RECORD_KEY] = wire.pack_message(replace(task_request, task=bytes(forged)))


def change_message_type(message):
    message.metadata.message_type = "train.other"


def remove_task(message):
    del message.content[wire.RECORD_KEY]


def test_altered_task_does_not_reach_app(deploy):
    deployment = deploy(sites=1)
    changes = [change_model, change_tensor_order, change_config, change_message_type, forge_sealing_key, remove_task]

    def alter_task(message, context, app):
        if "arrays" in message.content:
            changes.pop(0)(message)
        return app(message, context)

    deployment.grid.nodes[deployment.nodes["site-0"]].app.train("other")(
        lambda message, _: deployment.app_messages.append(message)
    )
    deployment.intercept("site-0", alter_task)
    with pytest.raises(FedLedgerError, match="No round of this run was committed"):
        deployment.run(len(changes), fraction_evaluate=0, min_train_nodes=1, min_available_nodes=1)
    assert deployment.app_messages == []
    expected = ["model is not", *["configuration is not"] * 3, "not signed by", "not signed."]
    assert all(text in error for text, error in zip(expected, deployment.list_errors(), strict=True))


def test_restarted_site_rejects_replayed_task_and_keeps_receipts(deploy):
    deployment = deploy(sites=2)
    deployment.run(2, fraction_evaluate=0)
    tasks = [
        m
        for m in deployment.grid.sent
        if "arrays" in m.content and m.metadata.dst_node_id == deployment.nodes["site-0"]
    ]
    node = deployment.connect("site-0")
    replies = deployment.grid.send_and_receive([Message(task.content, node, "train") for task in tasks])
    assert ["already trained for round 2" in reply.error.reason for reply in replies] == [True, True]

    receipts = deployment.sites["site-0"].directory / "receipts"
    for body_type, suffix in ((Task, "task"), (Acknowledgement, "acknowledgement")):
        assert [
            parse_signed_message(path.read_bytes(), body_type).body.round
            for path in sorted(receipts.glob(f"*.{suffix}"))
        ] == [1, 2]


def test_pending_receipt_is_delivered_after_key_rotation(deploy):
    deployment = deploy(sites=2)
    site = deployment.sites["site-0"]
    deployment.run(
        2, after={1: lambda: deployment.federation.registry.accept_key_change(site.rotate())}, fraction_evaluate=0
    )
    assert [path.name[:6] for path in sorted(site.directory.glob("receipts/*.acknowledgement"))] == ["000001", "000002"]


def test_sites_trust_new_coordinator_and_reject_previous_one(deploy):
    deployment = deploy(sites=2, members=["first", "second"], quorum=2)
    federation = deployment.federation
    verifier = TaskVerifier(deployment.sites["site-0"])
    old_key = federation.actor.get_signing_key()
    old_history = build_coordinator_history(federation.ledger)

    def change_coordinator():
        # The outgoing coordinator signs a very high round number to block its successor's tasks.
        verifier.accept_task(
            create_signed_message(Task(10**9, ZERO_DIGEST, sha256(b""), b""), federation.ledger.federation, old_key),
            ZERO_DIGEST,
            b"",
        )
        proposal = federation.council.set_coordinator("second", reason="test")
        pending = [bytes(row.record) for row in get_records(federation)]
        verifier.update_coordinator(pending, old_history.public_keys)
        assert verifier.trusted_coordinator.coordinator == old_key.public_key
        federation.as_member("second").proposals.approve(proposal.id)

    deployment.run(3, after={1: change_coordinator, 2: federation.council.rotate_own_key})
    assert deployment.list_accepted_clients(2) == deployment.list_accepted_clients(3) == ["site-0", "site-1"]
    with pytest.raises(FedLedgerError, match="not signed by"):
        verifier.check_signer(
            create_signed_message(Task(9, ZERO_DIGEST, ZERO_DIGEST, b""), federation.ledger.federation, old_key)
        )
    with pytest.raises(FedLedgerError, match="lacks a change of coordinator"):
        verifier.update_coordinator(old_history.records, old_history.public_keys)


def get_records(federation):
    with federation.ledger.open_view() as view:
        return view.records.get_all()


def test_forged_or_foreign_history_is_rejected(deploy, tmp_path):
    deployment = deploy(sites=1)
    verifier = TaskVerifier(deployment.sites["site-0"])
    history = build_coordinator_history(deployment.federation.ledger)
    unknown_key = SigningKey()
    forged = Record.create(Propose(0, "take over", b""), deployment.federation.ledger.federation, unknown_key)
    with Federation.create(tmp_path / "other") as other:
        foreign = build_coordinator_history(other.ledger)
    before = verifier.trusted_coordinator
    for records, keys in [
        ([*history.records, bytes(forged)], [*history.public_keys, unknown_key.public_key]),
        (foreign.records, foreign.public_keys),
        (history.records, []),
        ([], []),
    ]:
        with pytest.raises(FedLedgerError):
            verifier.update_coordinator(records, keys)
    assert verifier.trusted_coordinator == before


def test_real_node_ignores_simulation_directory_from_server(deploy, tmp_path):
    deployment = deploy(sites=0)
    node = deployment.grid.connect(build_client_app(), {"partition-id": 0, "num-partitions": 1})
    challenge = wire.ChallengeRequest(
        b"", wire.SimulationConfig(str(tmp_path / "server-chosen"), deployment.federation.registry.welcome())
    )
    message = Message(
        RecordDict({wire.RECORD_KEY: wire.pack_message(challenge), "arrays": build_initial_arrays()}), node, "train"
    )
    [reply] = deployment.grid.send_and_receive([message])
    assert "fedledger-site" in reply.error.reason
    assert not (tmp_path / "server-chosen").exists()


def test_key_inserted_into_welcome_does_not_become_coordinator(deploy):
    deployment = deploy(sites=1)
    site = deployment.sites["site-0"]
    welcome = deployment.federation.registry.welcome()
    site.join(replace(welcome, founders=(SigningKey().public_key, *welcome.founders)))
    assert (
        TaskVerifier(site).trusted_coordinator.coordinator == deployment.federation.actor.get_signing_key().public_key
    )


@pytest.mark.parametrize(
    ("file_name", "change"),
    [("site.json", {"key": ""}), ("following.json", {"handovers": []})],
    ids=["key", "handovers"],
)
def test_empty_field_in_a_site_file_is_reported_as_damage(deploy, file_name, change):
    deployment = deploy(sites=2)
    deployment.run(fraction_evaluate=0)
    site = deployment.sites["site-0"]
    path = site.directory / file_name
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(FedLedgerError, match=f"{file_name} is damaged"):
        TaskVerifier(site).update_coordinator([], [])
