"""Weight factors, which reduce an update's share without lowering its score."""

from fl_core.screening import ScreeningSettings
from fl_core.screening.v1 import compute_score

ASCENT_SIGNALS = {"size": 1000, "harm": 116, "setback": 91, "relief": -317}


def test_negative_opposition_keeps_full_share():
    assert compute_score(ASCENT_SIGNALS | {"opposition": -265}, ScreeningSettings()).share == 1000


def test_high_opposition_reduces_share():
    assert compute_score(ASCENT_SIGNALS | {"opposition": 1093}, ScreeningSettings()).share == 50


def test_high_opposition_reduces_share_with_40_clients():
    sign_flipped = {"size": 900, "harm": 0, "setback": 76, "relief": 127, "opposition": 743}
    assert compute_score(sign_flipped | {"crowd": 40}, ScreeningSettings()).share == 50
    assert compute_score(sign_flipped | {"crowd": 5}, ScreeningSettings()).share == 1000


def test_oversized_descent_step_is_penalized_by_excess_loss():
    scaled = {"size": 2900, "reach": 9000, "margin_lost": 574, "setback": -281, "relief": 600, "harm": 943}
    assert compute_score(scaled, ScreeningSettings()).score < 500
    milder, harmless = (compute_score(scaled | {"harm": harm}, ScreeningSettings()) for harm in (400, 0))
    assert (milder.score, milder.share, harmless.share) == (1000, 50, 1000)
