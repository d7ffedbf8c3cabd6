"""Strategies and replies as apps write them: own aggregation, own `start`, per-client config and extra records."""

import json
from functools import partial

import ml_dtypes
import numpy as np
import pytest
from click.testing import CliRunner
from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping, FedAdam, FedAvg, QFedAvg, Result
from msgspec.structs import replace

from fedledger import Federation, FedLedgerError, Policy
from fedledger.cli.main import main
from fedledger.flower import Audited, AuditedFedAvg, signing_mod, to_arrays, to_weights, wire
from fl_core.client.digests import compute_code_digest, compute_dataset_digest
from ledger.records.messages import UpdateHeader
from ledger.records.metrics import decode_annotations
from ledger.records.signed import parse_signed_message
from tests import support
from tests.support.flower import LocalGrid, build_client_app, build_initial_arrays

CUSTOM = Policy(rule="custom", screening=False)


def halve_arrays(arrays):
    return wire.to_arrays({name: tensor / 2 for name, tensor in wire.to_weights(arrays).items()})


class HalvingMixin:
    def aggregate_train(self, server_round, replies):
        arrays, metrics = super().aggregate_train(server_round, replies)
        return halve_arrays(arrays), metrics


class Halving(HalvingMixin, FedAvg):
    pass


class AuditedHalving(HalvingMixin, AuditedFedAvg):
    pass


class HalvingAdam(HalvingMixin, FedAdam):
    pass


class OwnLoop(FedAvg):
    """A `start` that does not call Flower's, with an argument of its own."""

    def start(self, grid, initial_arrays, num_rounds=1, *, transform=lambda arrays: arrays):
        arrays = initial_arrays
        for number in range(1, num_rounds + 1):
            replies = grid.send_and_receive(self.configure_train(number, arrays, ConfigRecord(), grid))
            arrays = transform(self.aggregate_train(number, replies)[0])
        return Result(arrays=arrays)


class AuditedOwnLoop(AuditedFedAvg):
    start = OwnLoop.start


class PerClientConfig(FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        return self.add_rates(super().configure_train(server_round, arrays, config, grid))

    def configure_evaluate(self, server_round, arrays, config, grid):
        return self.add_rates(super().configure_evaluate(server_round, arrays, config, grid))

    def add_rates(self, messages):
        for message in messages:
            config = ConfigRecord({**message.content["config"], "rate": message.metadata.dst_node_id / 1000})
            message.content = RecordDict({**message.content, "config": config})
        return messages


def assert_arrays_equal(arrays, weights, tolerance=0):
    assert list(arrays) == list(weights)
    for name, array in arrays.items():
        np.testing.assert_allclose(array.numpy(), weights[name], rtol=0, atol=tolerance)


def run_plain(strategy, rounds, partition_ids=(0, 1, 2)):
    grid = LocalGrid()
    for partition_id in partition_ids:
        grid.connect(build_client_app(mods=()), {"partition-id": partition_id})
    return wire.to_weights(strategy.start(grid, build_initial_arrays(), rounds).arrays)


def read_headers(federation, number):
    with federation.ledger.open_view() as view:
        digests = [entry.update for entry, _ in view.records.get_decisions(number)]
    return [parse_signed_message(federation.ledger.evidence.get(digest), UpdateHeader).body for digest in digests]


@pytest.mark.slow
@pytest.mark.parametrize("create_strategy", [Halving, HalvingAdam, partial(QFedAvg, 0.1, train_loss_key="loss")])
def test_custom_result_is_evaluated_committed_returned_and_recomputed(deploy, create_strategy):
    deployment = deploy(policy=CUSTOM)
    federation = deployment.federation
    evaluated = {}
    result = deployment.start(create_strategy(), 2, evaluate_fn=evaluated.__setitem__)

    for arrays in (result.arrays, evaluated[2], deployment.app_messages[-1].content["arrays"]):
        assert_arrays_equal(arrays, federation.model)
    assert_arrays_equal(result.arrays, run_plain(create_strategy(), 2), 1e-5)
    assert Audited(create_strategy()).identifier in federation.round(2).rule
    assert [(item.topic, item.round) for item in federation.verify().unchecked] == [("asserted", 1), ("asserted", 2)]

    deployment.start(create_strategy())  # a new object, without the state of the first
    verdict = federation.verify(aggregators=create_strategy(), strict=True)
    assert (verdict.ok, verdict.rests_on.recomputed) == (True, [1, 2, 3])


def test_identifier_covers_numeric_arguments_but_not_sampling():
    identifier = Audited(QFedAvg(0.1)).identifier
    assert Audited(QFedAvg(0.1, fraction_train=0.5, min_train_nodes=7)).identifier == identifier
    assert Audited(QFedAvg(0.1, q=0.2)).identifier != identifier


@pytest.mark.slow
def test_command_line_audit_imports_the_strategy_from_a_file(deploy):
    deployment = deploy(sites=2, policy=CUSTOM)
    deployment.start(Halving(fraction_evaluate=0))
    arguments = ["audit", "verify", "--home", str(deployment.home), "--strict", "--aggregator"]
    result = CliRunner().invoke(main, [*arguments, f"{__file__}:Halving"])
    assert (result.exit_code, "Rounds recomputed: 1" in result.output) == (0, True)
    result = CliRunner().invoke(main, [*arguments, "flwr.serverapp.strategy:FedAvg"])
    assert (result.exit_code, "The round names Halving@" in result.output) == (1, True)


@pytest.mark.slow
def test_subclass_of_audited_fedavg_commits_its_result(deploy):
    deployment = deploy(policy=CUSTOM)
    result = AuditedHalving(deployment.home).start(deployment.grid, build_initial_arrays(), 1)
    assert_arrays_equal(result.arrays, deployment.federation.model)
    assert_arrays_equal(result.arrays, run_plain(Halving(), 1), 1e-6)
    assert deployment.federation.verify(aggregators=AuditedHalving(), strict=True).ok


@pytest.mark.parametrize("rule", ["mean", "median"])
@pytest.mark.slow
def test_subclass_that_changes_the_result_of_a_named_rule_stops_the_run(deploy, rule):
    deployment = deploy(sites=2, policy=Policy(screening=False, rule=rule))
    evaluated = {}
    with pytest.raises(FedLedgerError, match=r'returns another .*rule = "custom"'):
        AuditedHalving(deployment.home).start(
            deployment.grid, build_initial_arrays(), evaluate_fn=evaluated.__setitem__
        )
    assert list(evaluated) == [0]
    assert deployment.federation.verify(strict=True).ok


@pytest.mark.slow
@pytest.mark.parametrize(("base_class", "rule"), [(FedAvg, "mean"), (AuditedFedAvg, "median")])
def test_subclass_that_only_observes_keeps_the_named_rule(deploy, base_class, rule):
    class Observing(base_class):
        def aggregate_train(self, server_round, replies):
            self.losses = [reply.content["metrics"]["loss"] for reply in replies]
            return super().aggregate_train(server_round, replies)

    deployment = deploy(policy=Policy(screening=False, rule=rule))
    strategy = Observing()
    deployment.start(strategy)
    assert strategy.losses == [0, 0.25, 0.5]
    assert deployment.federation.verify(strict=True).rests_on.recomputed == [1]


@pytest.mark.slow
def test_own_start_loop_runs_on_the_ledger(deploy):
    deployment = deploy()
    deployment.start(OwnLoop(), 2)
    result = AuditedOwnLoop(deployment.home).start(initial_arrays=build_initial_arrays(), grid=deployment.grid)
    assert_arrays_equal(result.arrays, run_plain(OwnLoop(), 3), 1e-6)
    assert deployment.federation.verify(strict=True).rests_on.recomputed == [1, 2, 3]
    with pytest.raises(FedLedgerError, match="passes to configure_train is not the committed one"):
        deployment.start(OwnLoop(), 2, transform=halve_arrays)


def test_message_with_another_model_opens_no_round(deploy):
    class SendingHalf(FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            return super().configure_train(server_round, halve_arrays(arrays), config, grid)

    deployment = deploy(sites=2)
    with pytest.raises(FedLedgerError, match="must hold exactly one ArrayRecord, the model"):
        deployment.start(SendingHalf())
    assert deployment.app_messages == []


@pytest.mark.slow
def test_config_records_reach_the_strategy_and_the_audit(deploy):
    class SkippingUntrained(FedAvg):
        def aggregate_train(self, server_round, replies):
            trained = [reply for reply in replies if next(iter(reply.content.config_records.values()))["trained"]]
            return super().aggregate_train(server_round, trained)

    def add_status(message, context, call_next):
        reply = call_next(message, context)
        reply.content["status"] = ConfigRecord({"trained": context.node_config["partition-id"] != 1, "raw": [b"\xff"]})
        return reply

    deployment = deploy(policy=CUSTOM)
    deployment.set_mods(signing_mod, add_status)
    evaluations = []
    result = deployment.start(
        SkippingUntrained(evaluate_metrics_aggr_fn=lambda replies, _: evaluations.extend(replies))
    )
    assert_arrays_equal(result.arrays, run_plain(FedAvg(), 1, (0, 2)), 1e-6)
    assert [reply["status"]["raw"] for reply in evaluations] == [[b"\xff"]] * 3
    assert deployment.federation.verify(aggregators=SkippingUntrained(), strict=True).ok


@pytest.mark.slow
def test_per_client_config_is_signed_and_cannot_be_exchanged(deploy):
    def use_rate_of_site_0(message, context, app):
        if "config" in message.content:
            message.content["config"]["rate"] = 0.1
        return app(message, context)

    deployment = deploy()
    deployment.intercept("site-2", use_rate_of_site_0)
    config = ConfigRecord({"seed": b"\x00", "limit": float("inf")})
    deployment.start(PerClientConfig(), train_config=config)

    rates = [(message.metadata.message_type, message.content["config"]["rate"]) for message in deployment.app_messages]
    assert sorted(rates) == [("evaluate", 0.1), ("evaluate", 0.101), ("train", 0.1), ("train", 0.101)]
    assert deployment.list_errors() == ["The configuration is not the one that the coordinator signed."] * 2
    task_message = next(message for message in deployment.grid.sent if "config" in message.content)
    stored = json.loads(wire.unpack_message(task_message, wire.TaskRequest).config)
    assert stored["config"] == {"limit": {"float": "inf"}, "seed": {"base64": "AA=="}, "server-round": 1}
    assert stored["fedledger"]["clients"]["site-1"]["records"] == {"config": {"rate": 0.101}}


@pytest.mark.slow
def test_site_that_does_not_read_the_round_config_gets_the_released_encoding(deploy):
    def hide_capability(message, context, app):
        reply = app(message, context)
        request = (
            wire.unpack_message(message, wire.ChallengeRequest | wire.SiteSync | wire.TaskRequest)
            if wire.RECORD_KEY in message.content
            else None
        )
        if not isinstance(request, wire.ChallengeRequest):
            return reply
        identity = replace(wire.unpack_message(reply, wire.ChallengeReply), reads_round_config=False)
        return Message(RecordDict({wire.RECORD_KEY: wire.pack_message(identity)}), reply_to=message)

    deployment = deploy(sites=2)
    deployment.intercept("site-0", hide_capability)
    deployment.run(fraction_evaluate=0)
    tasks = [
        wire.unpack_message(message, wire.TaskRequest)
        for message in deployment.grid.sent
        if "config" in message.content
    ]
    assert [task.config for task in tasks] == [None, None]
    assert deployment.list_accepted_clients(1) == ["site-0", "site-1"]


@pytest.mark.slow
def test_mod_compresses_and_signs_the_data_set_and_code_digests(deploy, tmp_path):
    deployment = deploy(sites=2)
    rows = np.arange(6)
    deployment.set_mods(partial(signing_mod, codec="int8", dataset=lambda context: rows))
    (tmp_path / "rows.csv").write_text("1,2\n")
    deployment.grid.nodes[deployment.nodes["site-1"]].config["fedledger-dataset"] = str(tmp_path / "rows.csv")
    result = deployment.run(fraction_evaluate=0)

    assert_arrays_equal(result.arrays, run_plain(FedAvg(), 1, (0, 1)), 0.01)
    headers = read_headers(deployment.federation, 1)
    assert ["int8" in header.codec for header in headers] == [True, True]
    signed = [decode_annotations(header.metrics) for header in headers]
    expected_datasets = [compute_dataset_digest(rows), compute_dataset_digest(tmp_path / "rows.csv")]
    assert [annotations["dataset"].hex() for annotations in signed] == expected_datasets
    assert {annotations["code"].hex() for annotations in signed} == {compute_code_digest(support)}


def test_run_without_a_commit_fails_with_each_reason(deploy, caplog):
    class Failing(FedAvg):
        def aggregate_train(self, server_round, replies):
            raise KeyError("missing")

    def return_nan(message, context, call_next):
        reply = call_next(message, context)
        if context.node_config["partition-id"] == 0:
            raise MemoryError
        if context.node_config["partition-id"] == 1:
            reply.content["arrays"] = wire.to_arrays(
                {"z.weight": np.full((40, 5), np.nan, "f4"), "a.bias": np.ones(5, "f4")}
            )
        return reply

    deployment = deploy(policy=CUSTOM)
    deployment.set_mods(signing_mod, return_nan)
    with pytest.raises(FedLedgerError, match="No round of this run was committed") as raised:
        deployment.start(Failing(fraction_evaluate=0, min_train_nodes=1))
    for text in ("KeyError('missing')", "MemoryError", "not finite"):
        assert text in str(raised.value)
        assert text in caplog.text


@pytest.mark.slow
def test_server_side_noise_is_committed_as_asserted(deploy):
    deployment = deploy(policy=CUSTOM)
    result = deployment.start(DifferentialPrivacyServerSideFixedClipping(FedAvg(), 0.1, 1.0, 3))
    assert_arrays_equal(result.arrays, deployment.federation.model)
    assert [item.topic for item in deployment.federation.verify().unchecked] == ["asserted"]


@pytest.mark.slow
def test_simulation_creates_its_home_with_the_settings_of_the_strategy(tmp_path, monkeypatch):
    monkeypatch.setattr("fedledger.flower.runner.is_simulation", lambda grid: True)
    monkeypatch.setattr("fedledger.flower.mod._is_simulated", lambda: True)
    for _ in range(2):  # the second run finds the home
        grid = LocalGrid()
        for number in range(2):
            grid.connect(build_client_app(), {"partition-id": number})
        strategy = Audited(Halving(fraction_evaluate=0), tmp_path, policy=Policy(screening=False))
        strategy.start(grid, build_initial_arrays(), 1)
    with Federation.open(tmp_path) as federation:
        assert (federation.policy, federation.head.round) == (CUSTOM, 2)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_dtype_that_numpy_lacks_is_kept_in_an_array_record(dtype):
    tensor = wire.to_weights(wire.to_arrays({"w": np.array([0.5, 2], dtype)}))["w"]
    assert (tensor.dtype, tensor.tolist()) == (dtype, [0.5, 2])


class Observing(FedAvg):
    def aggregate_train(self, server_round, replies):
        return super().aggregate_train(server_round, replies)


@pytest.mark.parametrize("policy", [CUSTOM, Policy(screening=False)], ids=["custom", "mean"])
def test_subclass_aggregates_every_dtype_and_keeps_frozen_tensors(deploy, policy):
    initial = {
        "trained": np.zeros(2, ml_dtypes.bfloat16),
        "frozen": np.random.default_rng(0).normal(size=500).astype("f4"),
        "mask": np.array([0, -np.inf], "f4"),
        "scale": np.array(0.5, ml_dtypes.float8_e5m2),
        "_extra_state": {"name": "layer", "steps": 7},
    }
    app = ClientApp(mods=[signing_mod])

    @app.train()
    def train(message, context):
        trained = to_arrays({"trained": to_weights(message.content["arrays"])["trained"] + 1})
        metrics = MetricRecord({"num-examples": 10 + context.node_config["partition-id"]})
        return Message(RecordDict({"arrays": trained, "metrics": metrics}), reply_to=message)

    deployment = deploy(policy=policy)
    for node in deployment.grid.nodes.values():
        node.app = app
    result = deployment.start(Observing(fraction_evaluate=0), arrays=to_arrays(initial))

    assert result.arrays == to_arrays(initial | {"trained": initial["trained"] + 1})
    assert deployment.federation.attachment("delta/tensors")
    assert deployment.federation.verify(aggregators=Observing(fraction_evaluate=0), strict=True).ok


@pytest.mark.parametrize("policy", [CUSTOM, Policy(screening=False)], ids=["custom", "mean"])
def test_changed_sample_cap_weights_the_model_and_metrics_and_is_logged(deploy, caplog, policy):
    deployment = deploy(sites=2, policy=policy)
    deployment.federation.council.set_sample_cap("site-1", 5, reason="test")
    result = deployment.start(FedAvg(fraction_evaluate=0))

    first, second = (np.random.default_rng(index).normal(size=(40, 5)) for index in range(2))
    base = to_weights(build_initial_arrays())["z.weight"]
    expected = base + (1 + (10 * first + 5 * second) / 15 - base) / 4
    np.testing.assert_allclose(deployment.federation.model["z.weight"], expected, atol=1e-6)
    assert result.train_metrics_clientapp[1]["loss"] == pytest.approx(0.25 * 5 / 15)
    assert "site-1 is capped: Only 5 of its samples count" in caplog.text


class ObservingAdam(FedAdam):
    def aggregate_train(self, server_round, replies):
        return super().aggregate_train(server_round, replies)


@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")
@pytest.mark.parametrize(("strategy_class", "optimizer"), [(Observing, "none"), (ObservingAdam, "adam")])
def test_subclass_that_only_observes_may_differ_in_observers_and_statistics(deploy, strategy_class, optimizer):
    app = ClientApp(mods=[signing_mod])

    @app.train()
    def train(message, context):
        value = np.full(2, context.node_config["partition-id"] ** 2, "f4")
        arrays = to_arrays(dict.fromkeys(message.content["arrays"], value))
        return Message(RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": 1})}), reply_to=message)

    deployment = deploy(policy=Policy(screening=False, optimiser=optimizer))
    for node in deployment.grid.nodes.values():
        node.app = app
    initial = {"weight": np.zeros(2, "f4"), "running_var": np.ones(2, "f4"), "min_val": np.full(2, np.inf, "f4")}
    model = to_weights(deployment.start(strategy_class(fraction_evaluate=0), arrays=to_arrays(initial)).arrays)
    assert [model["min_val"][0], model["running_var"][0]] == pytest.approx([1, 5 / 3])
