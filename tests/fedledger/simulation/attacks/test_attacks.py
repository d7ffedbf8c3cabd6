import numpy as np
import pytest

from fedledger import FedLedgerError
from fedledger.models.mlp import MLP
from fedledger.simulation.attacks import (
    BUILTIN_ATTACKS,
    Adversary,
    BackdoorAttack,
    parse_attack_plan,
    split_attack_specs,
)
from fedledger.simulation.training import RoundTrainer
from fedledger.simulation.vectors import add_delta, flatten_weights
from fedledger.tables.rows import Rows, TaskSpec

NAMES = [f"c{number}" for number in range(20)]
PROBLEM = TaskSpec(8, 3)
LEARNER = MLP(PROBLEM, hidden=(32,))
BASE = LEARNER.initial_weights(0)
RNG = np.random.default_rng(0)
ROWS = {
    name: Rows(RNG.standard_normal((30 + index, 8), np.float32), np.arange(30 + index) % 3)
    for index, name in enumerate(NAMES)
}
UPDATES = RoundTrainer(LEARNER, 0, 1).train_clients(BASE, ROWS)
ATTACKERS = Adversary(["noise:0.3"], NAMES, PROBLEM, 0).attackers
HONEST = [name for name in NAMES if name not in ATTACKERS]


def stack_deltas(updates, names, base=BASE):
    return np.array([flatten_weights(updates[name].weights) - flatten_weights(base) for name in names])


def run_round(adversary, round_number=1, base=BASE):
    return adversary.train_clients(RoundTrainer(LEARNER, 0, round_number), base, ROWS)


def compute_deltas(spec):
    """Return the attackers' honest deltas, the attackers' submitted deltas, and the honest clients' deltas."""
    submitted = run_round(Adversary([spec], NAMES, PROBLEM, 0))
    return stack_deltas(UPDATES, ATTACKERS), stack_deltas(submitted, ATTACKERS), stack_deltas(submitted, HONEST)


@pytest.mark.parametrize("kind", BUILTIN_ATTACKS)
def test_attack_changes_only_attackers_and_preserves_dtypes_and_shapes(kind):
    adversary = Adversary([f"{kind}:0.3"], NAMES, PROBLEM, 0)
    run_round(adversary)
    updates = run_round(adversary)
    is_changed = (stack_deltas(updates, NAMES) != stack_deltas(UPDATES, NAMES)).any(axis=1)
    changed = {name for index, name in enumerate(NAMES) if is_changed[index] or updates[name].samples != 30 + index}
    expected = set(ATTACKERS[3:]) if kind == "adaptive-backdoor" else set(ATTACKERS) - set(adversary.sybil_originals)
    assert changed == expected
    for name, rows in adversary.poison_rows(1, ROWS).items():
        assert (rows.features.dtype, rows.labels.dtype) == (np.float32, np.int64)
        for key, tensor in BASE.items():
            assert (updates[name].weights[key].dtype, updates[name].weights[key].shape) == (np.float32, tensor.shape)


def test_integer_tensors_are_not_flattened():
    base = {"w": np.ones((2, 2), np.float32), "steps": np.array(4)}
    assert flatten_weights(base).tolist() == [1] * 4
    assert add_delta(base, np.arange(4.0)).keys() == {"w"}


def test_min_sum_matches_smallest_honest_sum_of_squared_distances():
    _, submitted, honest = compute_deltas("min-sum:0.3")
    bound = np.square(honest[:, None] - honest).sum(axis=(1, 2)).min()
    assert np.square(submitted[0] - honest).sum() == pytest.approx(bound, rel=1e-4)
    assert (submitted[0] <= honest.mean(axis=0) + 1e-6).all()


def test_last_layer_attack_reverses_only_output_layer():
    trained, submitted, _ = compute_deltas("last-layer:0.3:strength=2")
    output_size = BASE["2.weight"].size + BASE["2.bias"].size
    np.testing.assert_allclose(submitted[:, -output_size:], -2 * trained[:, -output_size:], atol=1e-6)
    np.testing.assert_allclose(submitted[:, :-output_size], trained[:, :-output_size], atol=1e-6)


def test_model_replacement_divides_by_attackers_weight():
    attacker_weight = sum(len(ROWS[name]) for name in ATTACKERS) / sum(map(len, ROWS.values()))
    scaled = compute_deltas("model-replacement:0.3")[1]
    np.testing.assert_allclose(attacker_weight * scaled, compute_deltas("backdoor:0.3")[1], atol=1e-6)


def test_neurotoxin_leaves_largest_honest_coordinates_unchanged():
    _, submitted, honest = compute_deltas("neurotoxin:0.3")
    order = np.argsort(-np.abs(honest.mean(axis=0)))
    top_count = len(order) // 20
    assert not submitted[:, order[:top_count]].any()
    assert submitted[:, order[top_count + 1 :]].any(axis=0).all()


@pytest.mark.parametrize(("is_accepted", "final_scale"), [(True, 2), (False, 1.4)])
def test_poisoned_fl_keeps_signs_and_lowers_scale_only_if_filtered(is_accepted, final_scale):
    adversary = Adversary(["poisoned-fl:0.3:strength=2"], NAMES, PROBLEM, 0)
    base = BASE
    deltas = []
    changes = []
    for round_number in range(1, 7):
        updates = run_round(adversary, round_number, base)
        deltas.append(stack_deltas(updates, ATTACKERS, base)[0])
        changes.append(stack_deltas(updates, NAMES if is_accepted else HONEST, base).mean(axis=0))
        base = add_delta(base, changes[-1])
    assert (deltas[1] * deltas[-1] >= 0).all()
    assert np.linalg.norm(deltas[1]) == pytest.approx(2 * np.linalg.norm(changes[0]), rel=1e-3)
    assert np.linalg.norm(deltas[-1]) == pytest.approx(final_scale * np.linalg.norm(changes[-2]), rel=1e-3)


@pytest.mark.parametrize("mask", ["honest", "noise"])
@pytest.mark.parametrize("kind", ["ipm", "min-sum", "label-flip"])
def test_mask_separates_updates_and_preserves_weighted_mean(kind, mask):
    trained, masked, honest = compute_deltas(f"{kind}:0.3:mask={mask}")
    difference = masked - compute_deltas(f"{kind}:0.3")[1]
    weights = [len(ROWS[name]) for name in ATTACKERS]
    np.testing.assert_allclose(np.average(difference, axis=0, weights=weights), 0, atol=1e-6)
    assert np.linalg.norm(masked[0] - masked[1]) > 0.5 * np.linalg.norm(honest[0] - honest[1])
    if mask == "honest":
        np.testing.assert_allclose(masked - masked[0], trained - trained[0], atol=1e-6)


def test_adaptive_backdoor_rotates_authors_and_stays_within_honest_norms():
    adversary = Adversary(["adaptive-backdoor:0.3"], NAMES, PROBLEM, 0)
    triggered = BackdoorAttack().build_triggered_rows(ROWS["c0"])
    for round_number in (1, 2, 3):
        clean = RoundTrainer(LEARNER, 0, round_number).train_clients(BASE, ROWS)
        updates = run_round(adversary, round_number)
        authors = ATTACKERS[3:] if round_number % 2 else ATTACKERS[:3]
        others = [name for name in NAMES if name not in authors]
        assert np.array_equal(stack_deltas(updates, others), stack_deltas(clean, others))
        max_norm = np.linalg.norm(stack_deltas(clean, NAMES), axis=1).max()
        assert np.linalg.norm(stack_deltas(updates, authors), axis=1).max() <= max_norm + 1e-6
        mean_model = add_delta(BASE, stack_deltas(clean, NAMES).mean(axis=0))
        forged_logits, mean_logits = (
            LEARNER.predict(weights, triggered.features)[:, 0] for weights in (updates[authors[0]].weights, mean_model)
        )
        assert forged_logits.mean() > mean_logits.mean()


def test_plus_separates_specs_but_not_names():
    assert split_attack_specs("targeted-flip:0.1:source=C++:target=a+b+noise:.2") == [
        "targeted-flip:0.1:source=C++:target=a+b",
        "noise:.2",
    ]


def test_update_attacks_match_their_definitions():
    trained, submitted, honest = compute_deltas("sign-flip:0.3:strength=2")
    np.testing.assert_allclose(submitted, -2 * trained, atol=1e-6)
    np.testing.assert_allclose(compute_deltas("ipm:0.3")[1][0], -honest.mean(axis=0), atol=1e-6)
    # With 6 attackers of 20, five honest clients of 14 must lie further out: z = 0.3661.
    np.testing.assert_allclose(
        compute_deltas("alie:0.3")[1][0], honest.mean(axis=0) - 0.3661 * honest.std(axis=0), atol=1e-4
    )
    diameter = np.linalg.norm(honest[:, None] - honest, axis=2).max()
    assert np.linalg.norm(compute_deltas("min-max:0.3")[1][0] - honest, axis=1).max() == pytest.approx(
        diameter, rel=1e-4
    )
    first, *clones = compute_deltas("noisy-sybil:0.3")[1]
    assert np.linalg.norm(clones - first, axis=1) / np.linalg.norm(first) == pytest.approx(0.1, abs=0.02)


def test_backdoor_triggers_same_rows_in_every_round():
    adversary = Adversary(["backdoor:0.05"], NAMES, PROBLEM, 0)
    first, later = (adversary.poison_rows(number, ROWS)[adversary.attackers[0]] for number in (1, 9))
    is_triggered = (first.features[:, [2, 4, 6]] == 3).all(axis=1)
    assert 5 < is_triggered.sum() < 25
    assert not first.labels[is_triggered].any()
    assert np.array_equal(first.features, later.features)
    assert BackdoorAttack().build_triggered_rows(ROWS["c0"]).labels.tolist() == [1, 2] * 10


def test_plan_applies_start_on_and_off_options():
    plan = parse_attack_plan("noise:0.1:start=3:on=2:off=1")
    assert [number for number in range(1, 10) if plan.is_active(number)] == [3, 4, 6, 7, 9]


def test_multiple_attacks_use_disjoint_clients_and_skip_absent_ones():
    adversary = Adversary(["noise:0.25", "sybil:0.001"], NAMES, PROBLEM, 0)
    assert len(set(adversary.attackers)) == 6
    assert adversary.train_clients(RoundTrainer(LEARNER, 0, 1), BASE, {}) == {}


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("noise", "KIND:FRACTION"),
        ("noise:15%", "KIND:FRACTION"),
        ("noise:15", "between 0 and 1"),
        ("noise:nan", "between 0 and 1"),
        ("nois:0.1", "Choose from label-flip"),
        ("noise:0.1:begin=2", "no option 'begin'"),
        ("noise:0.1:start=0", "whole number"),
        ("noise:0.1:on=2", "both on= and off="),
        ("noise:0.1:strength=inf", "strength"),
        ("noise:0.1:mask=fog", "one of honest, noise"),
        ("noise:0.1:mask_scale=2", "without mask="),
        ("noise:0.1:target=a", "no option 'target'"),
        ("backdoor:0.1:column=a", "no option 'column'"),
        ("targeted-flip:0.1:source=a", "needs the table"),
        ("no_such_module.Attack:0.1", "Cannot load"),
        ("collections.Counter:0.1", "not an attack"),
        ("noise:0.6", "more than all 20"),
    ],
)
def test_invalid_attack_spec_raises(spec, message):
    with pytest.raises(FedLedgerError, match=message):
        Adversary([spec, spec], NAMES, PROBLEM, 0)
