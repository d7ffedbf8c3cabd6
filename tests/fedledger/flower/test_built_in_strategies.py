"""Flower's own strategies: the policy settings that they map to, and their results against Flower's."""

import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import strategy as flower

from fedledger import FedLedgerError, Policy
from fedledger.flower import signing_mod, wire
from fedledger.flower.policy_mapping import derive_policy
from fl_core.aggregation import Contribution, compute_next_model
from tests.support.flower import LocalGrid, build_client_app, build_initial_arrays

STRATEGIES = {
    "FedAvg": flower.FedAvg,
    "FedProx": lambda: flower.FedProx(proximal_mu=0.1),
    "FedAvgM": lambda: flower.FedAvgM(server_learning_rate=0.7, server_momentum=0.9),
    "FedAvgM without momentum": lambda: flower.FedAvgM(server_learning_rate=0.5),
    "FedAdam": flower.FedAdam,
    "FedAdam with parameters": lambda: flower.FedAdam(eta=0.03, beta_1=0.5, beta_2=0.9, tau=0.01),
    "FedYogi": flower.FedYogi,
    "FedYogi with parameters": lambda: flower.FedYogi(eta=0.2, beta_1=0.5, beta_2=0.3, tau=0.01),
    "FedAdagrad": flower.FedAdagrad,
    "FedMedian": flower.FedMedian,
    "FedTrimmedAvg": lambda: flower.FedTrimmedAvg(beta=0.3),
    "Krum": lambda: flower.Krum(num_malicious_nodes=2),
    "MultiKrum": lambda: flower.MultiKrum(num_malicious_nodes=1, num_nodes_to_select=4),
    "Bulyan": lambda: flower.Bulyan(num_malicious_nodes=1),
    "Bulyan without malicious nodes": flower.Bulyan,
}


def build_reply(weights, samples):
    content = RecordDict({"arrays": wire.to_arrays(weights), "metrics": MetricRecord({"num-examples": samples})})
    return Message(content, reply_to=Message(RecordDict(), samples, "train"))


@pytest.mark.parametrize("client_count", [7, pytest.param(10, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", STRATEGIES)
@pytest.mark.slow
def test_policy_rule_equals_flower_over_five_rounds(name, client_count):
    random = np.random.default_rng(client_count)
    strategy = STRATEGIES[name]()
    policy = derive_policy(strategy, None)
    grid = LocalGrid()
    grid.nodes = dict.fromkeys((100, 101))
    expected = {"z": random.normal(size=(90, 100)), "a": random.normal(size=3)}
    actual = expected
    state = None
    for number in range(1, 6):
        updates = [
            {key: tensor + random.normal(size=tensor.shape) * scale for key, tensor in expected.items()}
            for scale in random.uniform(0.1, 1, client_count)
        ]
        strategy.configure_train(number, wire.to_arrays(expected), ConfigRecord(), grid)
        replies = [build_reply(update, samples) for samples, update in enumerate(updates, 1)]
        expected = wire.to_weights(strategy.aggregate_train(number, replies)[0])
        whitelist = [Contribution(update.copy, samples) for samples, update in enumerate(updates, 1)]
        actual, state = compute_next_model(policy, actual, whitelist, state)
        for key, tensor in expected.items():
            np.testing.assert_allclose(actual[key], tensor, rtol=0, atol=1e-8)


@pytest.mark.parametrize("rule", ["krum", "bulyan"])
def test_update_with_one_huge_element_is_dropped(rule):
    rows = np.random.default_rng(0).normal(size=(7, 5000))
    rows[0] = 0
    rows[0, 0] = 1e300
    whitelist = [Contribution({"w": row}.copy, 1) for row in rows]
    model, _ = compute_next_model(Policy(rule=rule, malicious_count=1), {"w": np.zeros(5000)}, whitelist)
    assert np.abs(model["w"]).max() < 10


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["FedProx", "FedAvgM", "FedAdam", "FedYogi", "FedAdagrad", "Bulyan without malicious nodes"]
)
def test_audited_run_equals_plain_run_and_is_recomputed(deploy, name):
    plain = LocalGrid()
    for number in range(3):
        plain.connect(build_client_app(mods=()), {"partition-id": number})
    expected = STRATEGIES[name]().start(plain, build_initial_arrays(), 2)

    deployment = deploy(policy=derive_policy(STRATEGIES[name](), Policy(screening=False)))
    result = deployment.start(STRATEGIES[name](), 2)

    assert list(result.arrays) == ["z.weight", "a.bias"]
    for key, array in result.arrays.items():
        np.testing.assert_allclose(array.numpy(), expected.arrays[key].numpy(), rtol=0, atol=1e-5)
    for kind in ("train_metrics_clientapp", "evaluate_metrics_clientapp"):
        for key, value in getattr(expected, kind)[2].items():
            assert getattr(result, kind)[2][key] == pytest.approx(value)
    assert deployment.federation.verify(strict=True).rests_on.recomputed == [1, 2]


def test_strategy_that_disagrees_with_the_policy_opens_no_round(deploy):
    deployment = deploy(sites=0, policy=Policy(optimiser="adam"))
    expected_settings = {
        'optimiser = "none"': flower.FedAvg(),
        "server_learning_rate = 0.5, and the federation has server_learning_rate": flower.FedAdam(eta=0.5),
        'rule = "custom"': flower.QFedAvg(0.1),
        "variable_shapes = true": flower.FedXgbBagging(),
    }
    for settings, strategy in expected_settings.items():
        with pytest.raises(FedLedgerError, match=settings):
            deployment.start(strategy)
    assert not deployment.federation.initialised


def test_policy_change_during_a_run_stops_a_strategy_that_disagrees(deploy):
    deployment = deploy(sites=2)

    def change_policy(number, _):
        if number == 1:
            deployment.federation.set_policy(Policy(rule="median"), reason="test")

    with pytest.raises(FedLedgerError, match='federation has rule = "median"'):
        deployment.start(flower.FedAvg(fraction_evaluate=0), 2, evaluate_fn=change_policy)
    assert deployment.federation.head.round == 1


def test_bulyan_round_with_too_few_updates_is_void(deploy):
    deployment = deploy(policy=Policy(screening=False, rule="bulyan", malicious_count=1))
    with pytest.raises(FedLedgerError, match="Bulyan needs 7 whitelisted updates, and there are 3"):
        deployment.start(flower.Bulyan(num_malicious_nodes=1, fraction_evaluate=0))


@pytest.mark.slow
def test_cyclic_training_of_a_growing_model_commits_one_update_per_round(deploy):
    def append_partition_id(message, context, call_next):
        reply = call_next(message, context)
        grown = np.array([*message.content["arrays"]["0"].numpy(), context.node_config["partition-id"]])
        reply.content["arrays"] = ArrayRecord([grown.astype("u1")])
        return reply

    strategy = flower.FedXgbCyclic(fraction_evaluate=0)
    deployment = deploy(policy=derive_policy(strategy, None))
    deployment.set_mods(signing_mod, append_partition_id)
    result = deployment.start(strategy, 3, ArrayRecord([np.zeros(0, "u1")]))
    assert sorted(result.arrays["0"].numpy()) == [0, 1, 2]
    assert deployment.federation.verify(aggregators=flower.FedXgbCyclic(), strict=True).ok
