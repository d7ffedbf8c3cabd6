"""The backdoor scan, on a small MLP that label-skewed clients train on correlated synthetic features."""

import tracemalloc

import numpy as np
import pytest

from fedledger import FedLedgerError, export_bundle
from fedledger.models.mlp import MLP
from fedledger.tables.rows import Rows, TaskSpec
from fl_core.forensics.backdoors.scanner import find_suspects
from fl_core.forensics.backdoors.sketch import ModelSketcher
from tests.support.cli import run_cli, run_cli_json
from tests.support.rounds import create_federation_with_clients, run_round_with_updates

FEATURE_COUNT = 24
CLIENT_COUNT = 8
NAMES = [f"site{number}" for number in range(CLIENT_COUNT)]
LEARNER = MLP(TaskSpec(FEATURE_COUNT, 3), hidden=(16,), min_steps=5)


def generate_clients(seed):
    rng = np.random.default_rng(seed)
    mixing = rng.normal(size=(6, FEATURE_COUNT)) / 3
    centers = rng.normal(size=(3, 6))
    clients = []
    for _ in range(CLIENT_COUNT):
        labels = rng.choice(3, 120, p=rng.dirichlet([2, 2, 2]))
        features = (centers[labels] + rng.normal(size=(120, 6))) @ mixing + rng.normal(0, 0.3, (120, FEATURE_COUNT))
        clients.append(Rows(features.astype(np.float32), labels))
    return clients


def add_trigger(rows):
    features = rows.features.copy()
    labels = rows.labels.copy()
    features[::2, [3, 11, 20]] = 3
    labels[::2] = 0
    return Rows(features, labels)


def simulate_rounds(attack_rounds, seed=0, round_count=6, clients=None, is_present=lambda client, number: True):
    """Return (base, updates by client) for each round. `attack_rounds` maps a client to the rounds that it poisons."""
    clients = clients or generate_clients(seed)
    base = LEARNER.initial_weights(seed)
    history = []
    for number in range(1, round_count + 1):
        rows = {
            client: add_trigger(clean) if number in attack_rounds.get(client, ()) else clean
            for client, clean in enumerate(clients)
            if is_present(client, number)
        }
        trained = LEARNER.train(base, list(rows.values()), [100 * number + client for client in rows])
        updates = {client: weights for client, (weights, _) in zip(rows, trained, strict=True)}
        history.append((base, updates))
        base = {name: np.mean([weights[name] for weights in updates.values()], axis=0) for name in base}
    return history


def scan_onsets(history):
    sketcher = ModelSketcher(history[0][0], history[-1][0], CLIENT_COUNT)
    rounds = [sketcher.sketch_round(number, base, updates.items()) for number, (base, updates) in enumerate(history, 1)]
    return {suspect.client: suspect.onset for suspect in find_suspects(lambda: rounds, sketcher.is_convolutional)}


def record_history(home, history):
    federation, _ = create_federation_with_clients(home, NAMES, history[0][0])
    for _, updates in history:
        run_round_with_updates(federation, {NAMES[client]: weights for client, weights in updates.items()})
    return federation


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("attack_rounds", "expected"),
    [
        pytest.param({}, {}, id="clean"),
        pytest.param(dict.fromkeys((1, 4), range(1, 7)), {1: None, 4: None}, id="group-from-round-1"),
        pytest.param({5: range(1, 7)}, {5: None}, id="one-client-from-round-1"),
        pytest.param(dict.fromkeys((0, 2, 7), range(4, 7)), {0: 4, 2: 4, 7: 4}, id="late-group"),
        pytest.param({6: [4]}, {6: 4}, id="one-round"),
        pytest.param({6: [6]}, {6: 6}, id="last-round"),
        pytest.param({1: range(3, 7), 3: range(5, 7)}, {1: 3, 3: 5}, id="staggered"),
    ],
)
def test_scan_finds_exactly_the_attackers_and_their_onsets(attack_rounds, expected, seed):
    assert scan_onsets(simulate_rounds(attack_rounds, seed)) == expected


def test_scan_supports_partial_participation_over_several_windows():
    history = simulate_rounds(
        {2: range(13, 25)}, round_count=24, is_present=lambda client, number: (client + number) % 3
    )
    assert scan_onsets(history) == {2: 14}


def test_scan_finds_attackers_that_join_late():
    history = simulate_rounds(
        dict.fromkeys((6, 7), range(12, 16)),
        round_count=15,
        is_present=lambda client, number: client < 5 or number > 11,
    )
    assert scan_onsets(history) == {6: None, 7: None}


def test_feature_shifted_client_is_not_a_suspect():
    clients = generate_clients(0)
    offset = np.random.default_rng(1).normal(size=FEATURE_COUNT).astype(np.float32)
    clients[3] = Rows(1.3 * clients[3].features + offset, clients[3].labels)
    assert scan_onsets(simulate_rounds({}, clients=clients)) == {}


def test_scan_accepts_matrices_with_outputs_last():
    def transpose_weights(weights):
        return {name: tensor.T for name, tensor in weights.items()}

    history = [
        (transpose_weights(base), {client: transpose_weights(weights) for client, weights in updates.items()})
        for base, updates in simulate_rounds(dict.fromkeys((1, 4), range(1, 7)))
    ]
    assert scan_onsets(history) == {1: None, 4: None}


def test_degenerate_and_scaled_updates_do_not_hide_an_attacker():
    history = simulate_rounds({5: range(4, 7)})
    for base, updates in history:
        updates[0] = base
        updates[1] = {name: np.full_like(tensor, np.inf) for name, tensor in base.items()}
        updates[2] = {name: tensor[:1] for name, tensor in base.items()}
        updates[5] = {name: 1e200 * np.subtract(updates[5][name], base[name], dtype=float) for name in base}
    assert scan_onsets(history) == {5: 4}


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ({"a": (16, 24), "b": (8, 16), "c": (3, 8)}, ["a"]),
        ({"a": (64, 64), "b": (10, 64)}, ["a"]),
        ({"a": (8, 1, 3, 3), "b": (16, 8, 3, 3), "c": (32, 256), "d": (10, 32)}, ["a", "b", "c"]),
        ({"a": (3, 3, 1, 8), "a.bias": (8,), "b": (128, 10), "b.bias": (10,)}, ["a", "b"]),
        ({"weight": (6,), "bias": (1,), "scale": ()}, ["weight"]),
        ({"frozen": (16, 24), "head": (3, 16)}, ["head"]),
        ({"bias": (2,), "empty": (0, 4)}, []),
    ],
)
def test_sketcher_selects_layers_that_read_input_positions(shapes, expected):
    first = {name: np.zeros(shape) for name, shape in shapes.items()}
    last = {name: tensor + (name != "frozen") for name, tensor in first.items()}
    assert [layer.name for layer in ModelSketcher(first, last, 10).layers] == expected


@pytest.mark.parametrize("update_count", [10, 200, 1000])
def test_sketch_size_is_bounded_for_a_large_model(update_count):
    base = {"weight": np.zeros((300, 3000), np.float32)}
    weights = {"weight": np.random.default_rng(0).random((300, 3000), np.float32)}
    sketch = ModelSketcher(base, weights, update_count).layers[0].sketch_delta(base, weights)
    assert sketch.nbytes * update_count <= 16 << 20
    assert np.linalg.norm(sketch) == pytest.approx(1)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_round_count():
    base = {"weight": np.zeros((32, 64))}
    sketcher = ModelSketcher(base, {}, CLIENT_COUNT)

    def measure_peak_bytes(round_count):
        def read_rounds():
            for number in range(round_count):
                deltas = np.random.default_rng(number).normal(size=(CLIENT_COUNT, 32, 64))
                yield sketcher.sketch_round(number, base, enumerate({"weight": delta} for delta in deltas))

        tracemalloc.start()
        try:
            assert find_suspects(read_rounds, is_convolutional=False) == []
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert measure_peak_bytes(60) < 1.5 * measure_peak_bytes(20)


@pytest.fixture(scope="module")
def incident(tmp_path_factory):
    home = tmp_path_factory.mktemp("scan") / "home"
    with record_history(home, simulate_rounds(dict.fromkeys((2, 5), range(4, 6)), round_count=5)) as federation:
        yield home, federation


@pytest.mark.slow
def test_scan_reports_clients_rounds_and_last_clean_checkpoint(incident):
    scan = incident[1].forensics.scan()
    assert (scan.suspects, scan.first_bad_round, scan.last_clean_checkpoint) == (["site2", "site5"], 4, 3)
    assert [finding.rounds for finding in scan.findings] == [[4, 5], [4, 5]]
    assert (scan.tensors, scan.scanned, scan.warnings) == (["0.weight"], [1, 2, 3, 4, 5], [])


@pytest.mark.slow
def test_scan_command_prints_suspects_or_caveat(incident):
    assert "recover --ban --without site2 site5" in run_cli(incident[0], "audit", "scan").stdout
    assert "No client is a significant outlier" in run_cli(incident[0], "audit", "scan", "--round", 3).stdout


@pytest.mark.slow
def test_bundle_with_updates_gives_the_same_result(incident, tmp_path):
    home, federation = incident
    export_bundle(federation, tmp_path / "full.zip", with_updates=True)
    export_bundle(federation, tmp_path / "plain.zip")
    command = tmp_path / "absent", "audit", "scan", "--bundle"
    assert run_cli_json(*command, tmp_path / "full.zip") == run_cli_json(home, "audit", "scan")
    assert "--with-updates" in run_cli(*command, tmp_path / "plain.zip", status=2).stderr


@pytest.mark.parametrize(("number", "message"), [(0, "nothing to scan"), (99, "99")])
@pytest.mark.slow
def test_round_without_updates_is_rejected(incident, number, message):
    with pytest.raises(FedLedgerError, match=message):
        incident[1].forensics.scan(round=number)


def test_scan_warns_of_too_few_clients(tmp_path):
    with record_history(tmp_path, simulate_rounds({}, round_count=1, is_present=lambda client, _: client < 2)):
        assert "fewer than 4 clients" in run_cli(tmp_path, "audit", "scan").stderr


@pytest.mark.slow
def test_first_bad_round_includes_pruned_rounds_if_the_onset_is_unknown(tmp_path):
    with record_history(tmp_path, simulate_rounds(dict.fromkeys((1, 4), range(1, 7)))) as federation:
        run_cli(tmp_path, "prune", "--through", 1, "--reason", "retention")
        scan = federation.forensics.scan()
    assert (scan.suspects, scan.skipped, scan.last_clean_checkpoint) == (["site1", "site4"], [1], 0)
    assert "pruned" in scan.warnings[0]
