"""The label flipping penalty, on signal values from simulated clients."""

import pytest

from fl_core.screening.v1 import compute_score
from tests.support.screening import SETTINGS

SIGNAL_NAMES = ("harm", "loss_growth", "erosion", "margin_lost", "inversion", "setback")


def score_signals(*values, **extra_signals):
    return compute_score(dict(zip(SIGNAL_NAMES, values, strict=True)) | extra_signals, SETTINGS).score


@pytest.mark.parametrize(
    "values",
    [
        pytest.param((908, 1892, 690, 480, 602, 326), id="distinct distribution"),
        pytest.param((1011, 1900, 1106, 533, 640, -164), id="distinct distribution, after exclusion"),
        pytest.param((31, 52, 887, 367, 1045, 60), id="large single-class client"),
    ],
)
def test_honest_clients_with_margin_drop_are_accepted(values):
    assert score_signals(*values) >= 500


@pytest.mark.parametrize("values", [(1760, 1998, 2497, 946, 1060, 46), (73, 427, 1363, 844, 1100, 17)])
def test_flipped_labels_score_zero(values):
    assert score_signals(*values) == 0


def test_high_inversion_excludes_flipped_labels_despite_low_excess_loss():
    assert score_signals(19, 92, 1551, 547, 1434, 21) == 0
    assert score_signals(19, 92, 1551, 547, 1000, 21) >= 500


def test_weak_label_flip_signals_prevent_release_from_quarantine():
    weak_signals = (14, 60, 1221, 300, 1104, -1)
    assert (score_signals(*weak_signals), score_signals(*weak_signals, in_quarantine=1)) == (1000, 600)
    assert score_signals(0, 0, -200, 5, -50, -10, in_quarantine=1) == 1000


def test_honest_client_that_reduces_overconfidence_scores_above_quarantine_threshold():
    assert score_signals(114, 592, 2482, 381, 1246, 4) == 450
