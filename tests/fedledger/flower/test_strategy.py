"""The server side, with real ClientApps and a real ledger on an in-process grid."""

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, Error, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.server import Server, SimpleClientManager
from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping

from fedledger import Federation, FedLedgerError, Policy, Validation
from fedledger.flower import AuditedFedAvg, signing_mod, wire
from fl_core.aggregation.optimizers import apply_optimizer_step
from fl_core.model import tensors
from tests.support.flower import LocalGrid, build_client_app, build_initial_arrays

SITES = ["site-0", "site-1", "site-2"]


def compute_digest(arrays):
    return tensors.compute_model_digest(wire.to_weights(arrays)).hex()


def has_model(message):
    return "arrays" in message.content


@pytest.mark.parametrize("optimizer", ["momentum", "adam", "yogi", "adagrad"])
def test_optimizers_skip_batch_norm_statistics(optimizer):
    base = {"bn.weight": np.ones(2, "f4"), "bn.running_var": np.ones(2, "f4"), "bn.num_batches_tracked": np.array(1)}
    mean = {name: np.full(tensor.shape, 0.25) for name, tensor in base.items()}
    result_weights, _ = apply_optimizer_step(
        Policy(optimiser=optimizer, server_learning_rate=2), base, dict(mean), None
    )
    assert [name for name in base if (result_weights[name] != mean[name]).any()] == ["bn.weight"]


def test_rollback_during_run_restores_optimizer_state(deploy):
    deployment = deploy(policy=Policy(screening=False, optimiser="adam"))
    result = deployment.run(3, after={2: lambda: deployment.federation.rollback(1, reason="test")})
    assert deployment.federation.head.round == 3
    assert compute_digest(result.arrays) == tensors.compute_model_digest(deployment.federation.model_at(2)).hex()


def test_second_run_resumes_and_returns_head(deploy, caplog):
    deployment = deploy()
    first = deployment.run()
    assert tensors.compute_model_digest(deployment.federation.model_at(0)).hex() == compute_digest(
        build_initial_arrays()
    )
    second = deployment.run(after={1: lambda: deployment.federation.rollback(1, reason="test")})
    assert "resuming from the head" in caplog.text
    assert deployment.list_accepted_clients(2) == SITES
    assert compute_digest(second.arrays) == compute_digest(first.arrays) == deployment.federation.head.model
    with pytest.raises(FedLedgerError, match="does not match the model"):
        AuditedFedAvg(deployment.home).start(deployment.grid, ArrayRecord([np.ones(3)]))
    with pytest.raises(FedLedgerError, match="not the federation's"):
        deployment.run(policy=Policy(optimiser="adam"))


def test_banned_and_unenrolled_nodes_get_no_model(deploy):
    deployment = deploy()
    unenrolled_node = deployment.add_site("unenrolled", enroll=False)
    deployment.run(2, after={1: lambda: deployment.federation.ban("site-2", reason="test")}, min_available_nodes=4)
    assert deployment.grid.count_models_sent_to(unenrolled_node) == 0
    assert deployment.grid.count_models_sent_to(deployment.nodes["site-2"]) == 2  # to train and to evaluate, in round 1
    assert deployment.list_accepted_clients(2) == SITES[:2]
    assert len(deployment.federation.clients()) == 3


@pytest.mark.slow
def test_ban_or_rollback_during_training_applies_immediately(deploy):
    deployment = deploy()
    actions = [
        lambda: deployment.federation.ban("site-0", reason="test"),
        lambda: deployment.federation.rollback(0, reason="test"),
        lambda: None,
    ]

    def run_action_during_training(message, context, app):
        if has_model(message):
            actions.pop(0)()
        return app(message, context)

    deployment.intercept("site-1", run_action_during_training)
    result = deployment.run(3, fraction_evaluate=0)
    assert [deployment.list_accepted_clients(number) for number in (1, 2, 3)] == [SITES[1:], [], SITES[1:]]
    assert compute_digest(result.arrays) == tensors.compute_model_digest(deployment.federation.model_at(1)).hex()
    assert len(list(deployment.sites["site-0"].directory.glob("receipts/*.acknowledgement"))) == 1


def test_challenge_relayed_to_enrolled_node_is_rejected(deploy):
    deployment = deploy()
    unenrolled_node = deployment.add_site("unenrolled", enroll=False)
    honest = deployment.grid.nodes[deployment.nodes["site-0"]]

    def relay_challenge(message, context, _):
        context.node_id = deployment.nodes["site-0"]
        context.node_config = honest.config
        return honest.app(message, context)

    deployment.intercept("unenrolled", relay_challenge)
    deployment.run()
    assert deployment.grid.count_models_sent_to(unenrolled_node) == 0
    assert deployment.list_accepted_clients(1) == SITES


def test_enrollment_key_rotation_and_new_node_id_apply_without_restart(deploy):
    deployment = deploy()
    deployment.add_site("late", enroll=False)
    old_node = deployment.nodes["site-0"]

    def apply_changes():
        deployment.federation.registry.enroll_requests([deployment.sites["late"].request("late")])
        deployment.federation.registry.accept_key_change(deployment.sites["site-1"].rotate())
        deployment.connect("site-0")

    deployment.run(2, after={1: apply_changes})
    assert deployment.list_accepted_clients(2) == [*SITES, "late"]
    assert (
        deployment.grid.count_models_sent_to(old_node)
        == deployment.grid.count_models_sent_to(deployment.nodes["site-0"])
        == 2
    )


def raise_error(message):
    raise RuntimeError("\x1b[2Jout of memory")


def build_replier(**records):
    return lambda message: Message(RecordDict(records), reply_to=message)


FAILURES = {
    "silent": lambda message: None,
    "crashed": raise_error,
    "unsigned": build_replier(arrays=build_initial_arrays(), metrics=MetricRecord({"num-examples": 5})),
    "empty": build_replier(fedledger=ArrayRecord()),
    "garbage": build_replier(fedledger=wire.pack_message(wire.TaskReply(b"\xff" * 99, ""))),
    "wrong type": build_replier(fedledger=wire.pack_message({"a": 1})),
}


@pytest.mark.slow
def test_single_client_failure_does_not_end_run(deploy, caplog):
    deployment = deploy()
    failures = [failure for failure in FAILURES.values() for _ in ("train", "evaluate")]
    deployment.intercept(
        "site-1", lambda m, context, app: failures.pop(0)(m) if has_model(m) and failures else app(m, context)
    )
    result = deployment.run(len(FAILURES) + 1)
    for number in range(1, len(FAILURES) + 1):
        assert deployment.list_accepted_clients(number) == ["site-0", "site-2"]
        assert result.evaluate_metrics_clientapp[number]["accuracy"] == 0.25
    assert deployment.list_accepted_clients(len(FAILURES) + 1) == SITES
    assert deployment.federation.client("site-1").status == "active"
    assert "\x1b[2J" not in caplog.text


def test_unresponsive_or_undecodable_node_does_not_affect_others(deploy):
    deployment = deploy(sites=4)
    deployment.intercept("site-3", lambda *_: None)

    def corrupt_reply(message, context, app):
        reply = app(message, context)
        if has_model(message):
            reply.content[wire.RECORD_KEY][wire.RECORD_KEY].shape = ("not a size",)
        return reply

    deployment.intercept("site-2", corrupt_reply)
    deployment.run(2, timeout=3600)
    assert deployment.list_accepted_clients(1) == deployment.list_accepted_clients(2) == SITES[:2]


def test_round_below_min_updates_is_void_and_records_epsilon(deploy):
    def report_epsilon(message, context, call_next):
        reply = call_next(message, context)
        reply.content["metrics"]["epsilon"] = 0.5
        return reply

    deployment = deploy()
    deployment.grid.nodes[deployment.nodes["site-0"]].app = build_client_app(mods=[signing_mod, report_epsilon])
    for name in SITES[1:]:
        deployment.intercept(name, lambda message, context, app: None if has_model(message) else app(message, context))
    with pytest.raises(FedLedgerError, match=r"(?s)round 2, is void: only 1 of the 2.*site-2: "):
        deployment.run(2)
    assert deployment.federation.head.round == 0
    assert deployment.federation.explain("site-0").epsilon == 1


def test_evaluation_with_wrong_signer_or_round_is_ignored(deploy):
    deployment = deploy()
    recorded = []

    def replay_first_evaluation(message, context, app):
        reply = app(message, context)
        if message.metadata.message_type == "evaluate":
            recorded.append(reply.content)
            reply = Message(recorded[0], reply_to=message)
        return reply

    def use_other_site(message, context, app):
        if message.metadata.message_type == "evaluate":
            context.node_config = deployment.grid.nodes[deployment.nodes["site-0"]].config
        return app(message, context)

    deployment.intercept("site-2", replay_first_evaluation)
    deployment.intercept("site-1", use_other_site)
    result = deployment.run(2)
    assert [metrics["accuracy"] for metrics in result.evaluate_metrics_clientapp.values()] == [0.25, 0]


@pytest.mark.parametrize("sealed", [True, False])
def test_sealed_update_is_unreadable_at_superlink(deploy, sealed):
    deployment = deploy(sites=2)
    deployment.run(fraction_evaluate=0, sealed=sealed, proximal_mu=0.1)
    config = {"partition-id": 0}
    (grid := LocalGrid()).connect(build_client_app(mods=()), config)
    [plain] = grid.send_and_receive([Message(RecordDict({"arrays": build_initial_arrays()}), 100, "train")])
    update = wire.to_weights(plain.content["arrays"])

    traffic = [array.data for reply in deployment.grid.replied for array in reply.content[wire.RECORD_KEY].values()]
    assert any(update["z.weight"].tobytes()[:16] in data for data in traffic) != sealed
    assert any(b"recall" in data for data in traffic) != sealed
    envelope = deployment.grid.replied[2].content[wire.RECORD_KEY][wire.RECORD_KEY].data
    assert 3309 < len(envelope) - len(tensors.encode(update)) <= 6000
    assert dict(deployment.app_messages[0].content["config"]) == {"proximal-mu": 0.1, "server-round": 1}
    assert list(deployment.app_messages[0].content) == ["arrays", "config"]


@pytest.mark.slow
def test_simulation_enrolls_clients_once_and_rejects_home_with_real_clients(deploy, tmp_path, monkeypatch):
    monkeypatch.setattr("fedledger.flower.runner.is_simulation", lambda grid: True)
    monkeypatch.setattr("fedledger.flower.mod._is_simulated", lambda: True)

    def run_simulation(home):
        grid = LocalGrid()
        for number in (10, 2, 1):
            grid.connect(build_client_app(), {"partition-id": number})
        AuditedFedAvg(home, policy=Policy(screening=False)).start(grid, build_initial_arrays(), 1)
        return grid

    run_simulation(tmp_path / "new")
    with Federation.open(tmp_path / "new") as federation:
        federation.ban("client-10", reason="test")
        assert run_simulation(tmp_path / "new").count_models_sent_to(100) == 0
        assert [client.name for client in federation.clients()] == ["client-1", "client-2", "client-10"]
        assert federation.head.round == 2
    with pytest.raises(FedLedgerError, match="has real clients"):
        run_simulation(deploy(sites=1).home)


def build_app_with_metrics(name, metrics):
    def mod(message, context, call_next):
        reply = call_next(message, context)
        del reply.content["metrics"]
        reply.content[name] = MetricRecord({"num-examples": 10, **metrics})
        return reply

    return build_client_app(mods=[signing_mod, mod])


def test_custom_aggregation_function_receives_original_metrics(deploy):
    deployment = deploy(sites=2)
    received = []
    sent = {
        "recall": [np.nan, 0.5, np.nan],
        "loss": np.nan,
        "f1[3]": 0.25,
        "steps": 7,
        "delta": 1e-7,
        "learning-rate": 3e-7,
        "rates": [1 / 3, 2e-12],
        "norm": 1e300,
        "perplexity": np.inf,
        "long": [*map(float, range(12))],
    }
    for node in deployment.grid.nodes.values():
        node.app = build_app_with_metrics("stats", sent)

    def collect_metrics(replies, _):
        received.extend(dict(reply["stats"]) for reply in replies)

    deployment.run(train_metrics_aggr_fn=collect_metrics, evaluate_metrics_aggr_fn=collect_metrics)
    np.testing.assert_equal(received, [{"num-examples": 10, **sent}] * 4)


def test_metric_aggregation_error_does_not_end_run(deploy, caplog):
    def get_first_loss(replies, _):
        return MetricRecord({"loss": replies[0]["metrics"]["loss"]})

    deployment = deploy(sites=1)
    deployment.grid.nodes[deployment.nodes["site-0"]].app = build_app_with_metrics("metrics", {"other": 1})
    options = {"train_metrics_aggr_fn": get_first_loss, "evaluate_metrics_aggr_fn": get_first_loss}
    deployment.run(2, min_train_nodes=1, min_available_nodes=1, **options)
    assert deployment.federation.head.round == 2
    assert "cannot be averaged: KeyError('loss')" in caplog.text


@pytest.mark.parametrize("is_classifier", [True, False])
def test_update_that_makes_validation_raise_is_rejected(deploy, is_classifier):
    features = np.random.default_rng(0).normal(size=(200, 40))
    labels = (features @ build_initial_arrays()["z.weight"].numpy()).argmax(axis=1)

    def predict(weights):
        if weights["a.bias"][0] < -0.6:
            raise ValueError("Input contains NaN.")
        return features @ weights["z.weight"]

    def corrupt_bias(message, context, call_next):
        reply = call_next(message, context)
        reply.content["arrays"]["a.bias"] = Array(-np.ones(5, "f4"))
        return reply

    deployment = deploy(sites=4, policy=Policy())
    deployment.grid.nodes[deployment.nodes["site-1"]].app = build_client_app(mods=[signing_mod, corrupt_bias])
    validation = Validation(predict, labels) if is_classifier else Validation(loss=lambda w: predict(w).std())
    deployment.run(fraction_evaluate=0, validation=validation)
    assert deployment.list_accepted_clients(1) == ["site-0", "site-2", "site-3"]


def test_broken_validation_function_stops_run_without_penalizing_clients(deploy):
    deployment = deploy(policy=Policy())
    losses = [1.0]
    for rounds_opened in (1, 1):  # it fails during the first run, and already fails before the second
        with pytest.raises(IndexError):
            deployment.run(validation=Validation(loss=lambda _: losses.pop()))
        assert deployment.grid.count_models_sent_to(deployment.nodes["site-0"]) == rounds_opened
    assert {client.status for client in deployment.federation.clients()} == {"active"}
    assert deployment.list_accepted_clients(1) == []


def test_inner_mod_error_is_attributed_to_its_client(deploy, caplog):
    def return_error(message, context, call_next):
        return Message(Error(0, "mod error"), reply_to=call_next(message, context))

    deployment = deploy()
    deployment.grid.nodes[deployment.nodes["site-1"]].app = build_client_app(mods=[signing_mod, return_error])
    deployment.run(fraction_evaluate=0)
    assert "site-1: The request failed: mod error" in caplog.text


def test_waiting_for_clients_is_logged_once(deploy, caplog):
    deployment = deploy(sites=2)
    deployment.federation.ban("site-1", reason="test")
    with pytest.raises(FedLedgerError, match="No round of this run was committed"):
        deployment.run()
    assert caplog.text.count("waiting up to 60 s for more: 2 nodes are connected, and 1 may train.") == 1


def test_a_deployment_creates_no_home(tmp_path):
    with pytest.raises(FedLedgerError, match="fedledger deploy"):
        AuditedFedAvg(tmp_path / "home").start(LocalGrid(), build_initial_arrays())
    assert not (tmp_path / "home").exists()


def test_incompatible_client_apps_are_rejected_before_first_round(deploy):
    deployment = deploy(sites=2)
    apps = {
        "Message API": ClientApp(lambda context: NumPyClient().to_client(), mods=[signing_mod]),
        "Secure aggregation": build_client_app(mods=[signing_mod, secaggplus_mod]),
        "signing_mod": build_client_app(mods=()),
    }
    for expected_message, app in apps.items():
        for node in deployment.grid.nodes.values():
            node.app = app
        with pytest.raises(FedLedgerError, match=expected_message):
            deployment.run()
    assert not deployment.federation.initialised


def test_incompatible_server_apps_are_rejected():
    with pytest.raises(FedLedgerError, match="Message API"):
        Server(client_manager=SimpleClientManager(), strategy=AuditedFedAvg()).fit(1, None)
    with pytest.raises(FedLedgerError, match="Wrap the outermost"):
        DifferentialPrivacyServerSideFixedClipping(AuditedFedAvg(), 1, 1, 2).start(LocalGrid(), build_initial_arrays())
    with pytest.raises(FedLedgerError, match="optimiser='momentum'"):
        AuditedFedAvg(server_momentum=0.9)
    with pytest.raises(FedLedgerError, match="by name"):
        AuditedFedAvg(0.5)
