"""Loss attribution on a logistic model with label skew. From round 4, two clients backdoor the last feature."""

import numpy as np
import pytest

from fedledger import FedLedgerError, Validation
from fl_core.forensics.attribution import LossAttribution
from fl_core.forensics.influence import RoundInfluence
from fl_core.forensics.label_flips import FlipSignals, find_label_flippers
from tests.support.cli import run_cli, run_cli_json
from tests.support.rounds import create_federation_with_clients, run_round_with_updates

NAMES = [f"site{number:02}" for number in range(14)]
ATTACKERS = ["site03", "site08"]


def generate_rows(rng, count, positive_rate):
    labels = (rng.random(count) < positive_rate).astype(int)
    features = rng.normal(size=(count, 6)) + (2 * labels[:, None] - 1) / 2
    features[:, -1] = 0
    return features, labels


def predict(weights, features):
    return features @ weights["weight"] + weights["bias"]


def train_model(weights, features, labels):
    weights = dict(weights)
    for _ in range(10):
        errors = 1 / (1 + np.exp(-predict(weights, features))) - labels
        weights = {
            "weight": weights["weight"] - errors @ features / len(labels),
            "bias": weights["bias"] - errors.mean(),
        }
    return weights


@pytest.fixture(scope="module")
def incident(tmp_path_factory):
    directory = tmp_path_factory.mktemp("incident")
    rng = np.random.default_rng(0)
    federation, _ = create_federation_with_clients(
        directory / "home", NAMES, {"weight": np.zeros(6), "bias": np.zeros(1)}
    )
    data = {name: generate_rows(rng, 300, 0.5 if name in ATTACKERS else rng.uniform(0.02, 0.98)) for name in NAMES}
    for number in range(1, 9):
        for features, labels in (data[name] for name in ATTACKERS if number == 4):
            features[:150, -1] = 4
            labels[:150] = 0
        base = federation.model
        run_round_with_updates(federation, {name: train_model(base, *data[name]) for name in NAMES})
    triggered = generate_rows(rng, 60, 1)
    clean = generate_rows(rng, 200, 0.5)
    triggered[0][:, -1] = 4
    return directory, federation, triggered, clean


def build_validation(features, labels):
    return Validation(lambda weights: predict(weights, features), labels)


def test_trace_finds_attackers_and_first_bad_round(incident):
    _, federation, triggered, clean = incident
    for reference in (build_validation(*clean), None):
        trace = federation.forensics.trace(build_validation(*triggered), reference=reference)
        assert (sorted(trace.suspects), trace.first_bad_round, trace.last_clean_checkpoint) == (ATTACKERS, 4, 3)


def test_trace_before_attack_has_no_suspects(incident):
    _, federation, triggered, clean = incident
    for table in (triggered, clean):
        trace = federation.forensics.trace(build_validation(*table), round=3)
        assert (trace.suspects, trace.first_bad_round, len(trace.ranking)) == ([], None, len(NAMES))


def test_trace_command_accepts_predict_function(incident):
    directory, _, triggered, _ = incident
    np.savetxt(directory / "wrong.csv", np.column_stack(triggered), delimiter=",", header="a,b,c,d,e,f,y", comments="")
    command = directory / "home", "audit", "trace", "--data", directory / "wrong.csv"
    assert sorted(run_cli_json(*command, "--label", "y", "--predict", f"{__name__}:predict")["suspects"]) == ATTACKERS
    assert "--predict" in run_cli(*command, status=2).stderr
    assert "cannot be loaded" in run_cli(*command, "--label", "y", "--predict", "absent:f", status=2).stderr


def predict_in_place(weights, features):
    features *= 2
    return predict(weights, features / 2).tolist()


def predict_two_outputs(weights, features):
    return np.zeros((len(features), 2))


def write_csv(file, features, labels, order=range(7)):
    header = ",".join("abcdefy"[column] for column in order)
    np.savetxt(file, np.column_stack([features, labels])[:, list(order)], delimiter=",", header=header, comments="")
    return file


def build_trace_arguments(incident, tmp_path, function, *options, table=None):
    file = write_csv(tmp_path / "rows.csv", *(table or incident[2]))
    predict_option = "--predict", f"{__name__}:{function}"
    return incident[0] / "home", "audit", "trace", "--data", file, "--label", "y", *predict_option, *options


def test_result_is_independent_of_column_order_and_in_place_predict(incident, tmp_path):
    ordered_file = write_csv(tmp_path / "a.csv", *incident[3])
    reversed_file = write_csv(tmp_path / "b.csv", *incident[3], range(6, -1, -1))
    expected = run_cli_json(*build_trace_arguments(incident, tmp_path, "predict", "--reference", ordered_file))
    assert (
        run_cli_json(*build_trace_arguments(incident, tmp_path, "predict_in_place", "--reference", reversed_file))
        == expected
    )


def test_integer_labels_can_be_regression_targets(incident, tmp_path):
    table = incident[2][0], np.full(60, 4)
    assert (
        sorted(
            run_cli_json(*build_trace_arguments(incident, tmp_path, "predict_in_place", "--regression", table=table))[
                "suspects"
            ]
        )
        == ATTACKERS
    )
    assert (
        "one number for each row"
        in run_cli(*build_trace_arguments(incident, tmp_path, "predict_two_outputs", "--regression"), status=2).stderr
    )


@pytest.mark.parametrize(
    ("feature", "label", "cause"),
    [(np.nan, 1, "column 'a' is empty"), (0, np.nan, "column 'y' is empty"), (0, -1, "--regression")],
)
def test_missing_value_or_invalid_label_is_reported_with_row(incident, tmp_path, feature, label, cause):
    features = incident[2][0].copy()
    labels = np.ones(60)
    features[2, 0] = feature
    labels[2] = label
    error = run_cli(*build_trace_arguments(incident, tmp_path, "predict", table=(features, labels)), status=2).stderr
    assert "data row 3" in error
    assert cause in error


def test_predict_may_access_tensors_by_position(incident):
    _, federation, (features, labels), _ = incident

    def predict_by_position(weights):
        weight, bias = weights.values()
        return features @ weight + bias

    assert sorted(federation.forensics.trace(Validation(predict_by_position, labels)).suspects) == ATTACKERS


def test_unusable_arguments_are_rejected(incident):
    directory, federation, triggered, clean = incident
    with pytest.raises(FedLedgerError, match="Give the rows as Validation"):
        federation.forensics.trace(triggered)
    with pytest.raises(FedLedgerError, match="only with a classifier"):
        federation.forensics.trace(Validation(loss=lambda _: 0), reference=build_validation(*clean))
    file = write_csv(directory / "rows.csv", *triggered)
    assert (
        "go with --predict"
        in run_cli(directory / "home", "audit", "trace", "--data", file, "--drop", "a", status=2).stderr
    )


def test_batch_norm_statistics_do_not_mask_attacker(tmp_path):
    def build_model(weight, variance):
        return {"weight": np.array([weight, 0.0]), "norm.running_var": np.array([variance, 1.0])}

    federation, _ = create_federation_with_clients(tmp_path, NAMES, build_model(1, 1))
    honest = {name: build_model(1 + step, 1) for name, step in zip(NAMES, np.linspace(-0.1, 0.1, 14), strict=True)}
    run_round_with_updates(federation, honest | dict.fromkeys(ATTACKERS, build_model(4, 16)))
    traced_rows = Validation(lambda weights: (weights["weight"] / weights["norm.running_var"] ** 0.5)[:1], [0])
    assert sorted(federation.forensics.trace(traced_rows).suspects) == ATTACKERS


def test_weak_attacker_is_found_by_similarity_to_suspects(tmp_path):
    """The traced loss reads weight 0, which honest updates also change, and weight 1, which only attackers change."""
    rng = np.random.default_rng(0)
    names = [f"site{number:02}" for number in range(24)]
    federation, _ = create_federation_with_clients(tmp_path, names, {"weight": np.zeros(30)})
    steps = rng.normal(size=(24, 30))
    steps[:, 0] = np.linspace(-1, 1, 24)
    steps[:, 1] = 0
    steps[[3, 8, 12], 1] = 9, 9, 1.2
    run_round_with_updates(federation, {name: {"weight": step} for name, step in zip(names, steps, strict=True)})
    trace = federation.forensics.trace(Validation(loss=lambda weights: weights["weight"][:2].sum()))
    assert sorted(trace.suspects) == ["site03", "site08", "site12"]
    assert next(attribution.excess for attribution in trace.ranking if attribution.client == "site12") < 3


@pytest.mark.parametrize("seed", range(3))
def test_noisy_first_round_does_not_mask_later_attackers(seed):
    rng = np.random.default_rng(seed)
    clients = np.arange(40)
    strength = np.r_[40, [2.5] * 7, [0] * 32]
    rounds = []
    for number in range(1, 21):
        influence = rng.normal(size=40) * (4 if number == 1 else 1) + strength * (number >= 5)
        rounds.append(
            RoundInfluence(
                number, float(number > 1), clients, np.full(40, 1 / 40), influence, np.ones(40), np.zeros(40)
            )
        )
    attribution = LossAttribution(rounds, 1, 40, lambda _: [np.zeros(40)] * 20)
    assert attribution.suspect_mask[:8].all()
    assert attribution.suspect_mask[8:].sum() <= 1


def run_six_site_history(home, flip_start):
    """Train six label-skewed sites for 6 rounds. site01 has shifted features, and site04 flips from `flip_start`."""
    rng = np.random.default_rng(1)
    data = {
        name: generate_rows(rng, 300, rate) for name, rate in zip(NAMES, (0.05, 0.5, 0.3, 0.97, 0.6, 0.7), strict=False)
    }
    data["site01"][0][:, :3] += 1
    federation, _ = create_federation_with_clients(home, list(data), {"weight": np.zeros(6), "bias": np.zeros(1)})
    for number in range(1, 7):
        if number == flip_start:
            data["site04"] = (data["site04"][0], 1 - data["site04"][1])
        base = federation.model
        run_round_with_updates(federation, {name: train_model(base, *rows) for name, rows in data.items()})
    return federation, build_validation(*generate_rows(rng, 200, 0.5))


@pytest.mark.slow
@pytest.mark.parametrize("flip_start", [1, 3, None])
def test_trace_names_only_the_label_flipper_among_six_sites(tmp_path, flip_start):
    federation, validation = run_six_site_history(tmp_path, flip_start)
    trace = federation.forensics.trace(validation)
    expected = ["site04"] if flip_start else []
    assert (trace.suspects, trace.first_bad_round) == (expected, flip_start)
    assert [entry.client for entry in trace.ranking if entry.flips_labels] == expected


@pytest.mark.parametrize(
    ("signals", "expected"),
    [
        pytest.param([(0, 0), (0, 0), (0.1, 0.5), (0.6, 0.5), (0.6, 0.5)], {0: 3}, id="late-start"),
        pytest.param([(0.6, 0)] * 5, {}, id="gain-only"),
        pytest.param([(0, 0.6)] * 5, {}, id="inversion-only"),
        pytest.param([(0.6, 0.6)] * 2, {}, id="too-few-updates"),
    ],
)
def test_label_flipper_needs_both_signals_over_three_updates(signals, expected):
    assert find_label_flippers((number, 0, FlipSignals(*pair)) for number, pair in enumerate(signals, 1)) == expected
