import numpy as np
import pytest

from fedledger import FedLedgerError
from fedledger.simulation.comparison import DEFENSES, Experiment
from fedledger.tables.dataset import Recipe
from fedledger.tables.table import Table

FAMILIES = np.array(["benign"] * 4 + ["DoS: slow"] * 3 + ["Scan"] * 2 + ["Worm"], object)[np.arange(600) % 10]
CENTERS = np.random.default_rng(0).normal(size=(4, 6))[np.unique(FAMILIES, return_inverse=True)[1]]
FEATURES = CENTERS + np.random.default_rng(1).normal(0, 0.8, (600, 6))
VERDICTS = np.where(FAMILIES == "benign", "allow", "block")
TABLE = Table.from_arrays(dict(zip("abcdef", FEATURES.T, strict=True)) | {"family": FAMILIES, "verdict": VERDICTS})
BINARY = Recipe("verdict", ("family",), keep=tuple("abcdef"))
MULTICLASS = Recipe("family", ("verdict",), keep=tuple("abcdef"))


@pytest.mark.parametrize(
    ("recipe", "options", "family", "target"),
    [
        (BINARY, ":column=Family:source=scan", "Scan", "allow"),
        (BINARY, ":column=family", "DoS: slow", "allow"),
        (BINARY, ":target=block", "benign", "block"),
        (MULTICLASS, ":source=DoS: slow:target=benign", "DoS: slow", "benign"),
        (MULTICLASS, ":target=Worm", "benign", "Worm"),
    ],
)
def test_targeted_flip_relabels_exactly_the_source_rows(recipe, options, family, target):
    experiment = Experiment.from_table(TABLE, recipe, 4, np.inf)
    adversary = experiment.build_adversary(f"targeted-flip:0.25{options}")
    (attacker,) = adversary.attackers
    rows = experiment.clients[attacker]
    labels = adversary.poison_rows(1, experiment.clients)[attacker].labels
    is_flipped = labels != rows.labels
    assert np.array_equal(is_flipped, FAMILIES[rows.table_indices] == family)
    assert set(labels[is_flipped]) == {experiment.dataset.encoder.classes.index(target)}


def test_subgroup_flip_lowers_target_recall():
    experiment = Experiment.from_table(TABLE, BINARY, 4, np.inf)
    attack = "targeted-flip:0.75:column=family:source=Scan"
    attacked, reference = (experiment.run_trial(DEFENSES[name], attack, 4) for name in ("nnm", "honest-only"))
    assert attacked.target_recall < 0.3 < 0.7 < reference.target_recall
    assert attacked.target_recall < attacked.worst_recall < attacked.test["accuracy"]


@pytest.mark.parametrize(
    ("recipe", "attack", "message"),
    [
        (BINARY, "targeted-flip:0.25:source=Scan", "not a value of 'verdict'. Choose from: allow, block"),
        (BINARY, "targeted-flip:0.25:column=famly", "Did you mean 'family'"),
        (BINARY, "targeted-flip:0.25:column=family:source=benign", "already has the target class 'allow'"),
        (BINARY, "backdoor:0.25:target=deny", "not a value of 'verdict'"),
        (Recipe("a", ("family", "verdict"), regression=True), "targeted-flip:0.25", "needs classes"),
    ],
)
def test_invalid_source_or_target_raises(recipe, attack, message):
    with pytest.raises(FedLedgerError, match=message):
        Experiment.from_table(TABLE, recipe, 4, np.inf).build_adversary(attack)
