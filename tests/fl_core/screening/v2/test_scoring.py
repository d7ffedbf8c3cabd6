"""The score, share, scale and reasons that follow from stored signal values."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fl_core.screening import ScreeningSettings, UpdateScore
from fl_core.screening.v2 import SIGNALS, compute_score
from ledger.records.reasons import Reason
from tests.support.screening import SETTINGS

TYPICAL_SIGNALS = dict.fromkeys(SIGNALS, 0) | {"norm_ratio": 1000, "duplicate_of": -1}


def score_signals(**values):
    return compute_score(TYPICAL_SIGNALS | values, SETTINGS)


def test_typical_signals_and_absent_signals_give_the_full_score():
    assert score_signals() == compute_score({}, SETTINGS) == UpdateScore(1000, 1000, 1_000_000, ())


@pytest.mark.parametrize(
    ("values", "expected_code"),
    [
        ({"peer_distance": 800}, "distant"),
        ({"opposition": 1500}, "opposed"),
        ({"collusion": 3000}, "colluding"),
        ({"validation_harm": SETTINGS.erosion_limit * 3 // 5}, "harmful"),
        ({"validation_weight": -10_000}, "reweighted"),
        ({"duplicate_of": -2}, "majority_duplicate"),
    ],
)
def test_weight_reduction_leaves_the_score_at_1000(values, expected_code):
    result = score_signals(**values)
    assert (result.score, result.reasons) == (1000, (Reason(expected_code),))
    assert 1 <= result.share <= 100


@pytest.mark.parametrize(
    ("values", "expected_reason"),
    [
        ({"norm_ratio": 12_000}, Reason("large_norm", {"ratio": 12})),
        ({"whiteness": 1000, "norm_ratio": 2500}, Reason("noise")),
        ({"whiteness": 1000, "norm_ratio": 10}, Reason("noise")),
        ({"duplicate_of": 0}, Reason("duplicate")),
        ({"validation_harm": 2000}, Reason("wrong_labels")),
        ({"custom.health": 1000}, Reason("custom", {"name": "health"})),
    ],
)
def test_penalty_gives_a_code_with_arguments(values, expected_reason):
    result = score_signals(**values)
    assert (result.score, result.reasons[0]) == (0, expected_reason)
    assert str(expected_reason) != expected_reason.code and "?" not in str(expected_reason)


def test_clipping_is_a_reason_and_no_penalty():
    assert score_signals(norm_ratio=4000) == UpdateScore(1000, 1000, 750_000, (Reason("clipped", {"percent": 75}),))


def test_input_novelty_excuses_distance():
    assert score_signals(input_novelty=2000, peer_distance=800) == score_signals()


@given(
    st.dictionaries(st.sampled_from([*SIGNALS, "custom.x"]), st.integers(-(2**63), 2**63 - 1) | st.integers(-9, 9000)),
    st.dictionaries(st.sampled_from(list(vars(SETTINGS))), st.sampled_from([1, 2, 1000, 10**9])),
)
def test_any_stored_values_and_settings_give_a_result_in_the_contracts_range(values, settings):
    result = compute_score(values, ScreeningSettings(**settings))
    assert 0 <= result.score <= 1000 and 1 <= result.share <= 1000 and 0 <= result.scale <= 1_000_000
