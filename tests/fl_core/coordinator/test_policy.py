import re

import numpy as np
import pytest

from fedledger import Asserted, FedLedgerError, Policy
from tests.support.rounds import create_federation_with_clients, get_constant_value, run_round_with_updates, sign_update

ZERO_SCORE_FOR_B = [Asserted("test", {1: 1000})]


def test_quarantine_has_hysteresis(tmp_path):
    federation, _ = create_federation_with_clients(tmp_path, "ab", policy=Policy())
    trajectory = []
    for number, is_malformed in enumerate([True] * 4 + [False] * 4, 1):
        result = run_round_with_updates(federation, {"a": number, "b": np.nan if is_malformed else number + 0.3})
        client = federation.client("b")
        trajectory.append((client.reputation, client.status, "b" in result.accepted))
    assert trajectory == [
        (750, "active", False),
        (562, "suspicious", False),
        (421, "suspicious", False),
        (315, "quarantined", False),
        (486, "quarantined", False),
        (614, "quarantined", False),
        (710, "suspicious", True),
        (782, "active", True),
    ]


def test_absence_does_not_reduce_reputation(tmp_path):
    federation, _ = create_federation_with_clients(tmp_path, policy=Policy())
    run_round_with_updates(federation, {"a": 1})
    assert federation.client("b").reputation == 1000


def test_observe_only_records_scores_without_enforcing_them(tmp_path):
    federation, _ = create_federation_with_clients(tmp_path, "ab", policy=Policy(observe_only=True))
    for _ in range(4):
        result = run_round_with_updates(federation, {"a": 1, "b": 999}, signals=ZERO_SCORE_FOR_B)
        assert get_constant_value(result.model) == 500
    history = federation.explain("b")
    assert (history.status, history.reputation, history.would_be) == ("active", 1000, "quarantined")
    assert "would be rejected" in history.updates[-1].reason
    assert federation.verify().ok


def test_observe_only_clipping_is_reported_as_not_applied(tmp_path):
    federation, _ = create_federation_with_clients(tmp_path, "abcd", policy=Policy(observe_only=True))
    run_round_with_updates(federation, {"a": 1, "b": 1.1, "c": 0.9, "d": 4})
    history = federation.explain("d")
    assert "would be rejected" not in history.updates[0].reason
    assert any(re.search(r"clipped .* \(observed only, not applied\)", line) for line in history.explanation)


def test_explanation_groups_reasons_that_differ_only_in_numbers(tmp_path):
    federation, _ = create_federation_with_clients(tmp_path, "abcd", policy=Policy())
    for step in (20, 30, 40):
        base = get_constant_value(federation.model)
        run_round_with_updates(federation, {"a": base + 1, "b": base + 1.1, "c": base + 0.9, "d": base + step})
    assert "In 3 of them, most recently: update is 38 times" in "".join(federation.explain("d").explanation)


def test_would_be_status_is_independent_of_history_length(tmp_path, monkeypatch):
    federation, _ = create_federation_with_clients(tmp_path, "ab", policy=Policy(observe_only=True))
    statuses = set()
    # A score of 500 is between the quarantine and release thresholds, where the status depends on the history.
    for concern in [500] * 3 + [1000] * 3 + [500] * 5 + [0] * 6:
        run_round_with_updates(federation, {"a": 1, "b": 1.5}, signals=[Asserted("test", {1: concern})])
        monkeypatch.setattr("fedledger.queries.clients.DEFAULT_HISTORY_LENGTH", 1000)
        expected = federation.clients()
        monkeypatch.setattr("fedledger.queries.clients.DEFAULT_HISTORY_LENGTH", 1)
        assert federation.clients() == expected
        statuses.add(expected[1].would_be)
    assert statuses == {"active", "suspicious", "quarantined"}


def test_trust_weighting_follows_reputation(tmp_path):
    federation, _ = create_federation_with_clients(tmp_path, "ab", policy=Policy(weighting="trust"))
    run_round_with_updates(federation, {"a": 1, "b": np.nan})
    run_round_with_updates(federation, {"a": 2, "b": 2.5})
    a, b = federation.round(2).updates
    assert (a.weight / 10_000, b.weight / 10_000) == (1000, 812)


def test_claimed_threat_has_bounded_weight(tmp_path):
    federation, clients = create_federation_with_clients(
        tmp_path, "ab", policy=Policy(screening=False, weighting="threat")
    )
    round_ = federation.open_round()
    round_.submit(sign_update(clients["a"], round_, 0))
    round_.submit(sign_update(clients["b"], round_, 5, metrics={"threat": 1e9}))
    assert get_constant_value(round_.close().model) == 3


def test_a_new_policy_applies_from_the_next_round(tmp_path):
    federation, clients = create_federation_with_clients(tmp_path)
    updates = {"a": 1, "b": 2, "c": 9}
    round_ = federation.open_round()
    round_.submit_all(sign_update(clients[name], round_, value) for name, value in updates.items())
    federation.set_policy(Policy(screening=False, rule="median"), reason="x")
    assert get_constant_value(round_.close().model) == 4
    assert get_constant_value(run_round_with_updates(federation, updates).model) == 2
    assert federation.verify().ok


def test_rollback_does_not_reduce_epsilon(tmp_path):
    federation, clients = create_federation_with_clients(tmp_path, "a")
    for value in (1, np.nan, 2):
        round_ = federation.open_round()
        round_.submit(sign_update(clients["a"], round_, value, metrics={"epsilon": 0.5}))
        round_.close()
    federation.rollback(to=0, reason="x")
    assert federation.explain("a").epsilon == 1.5


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rule": "mode"}, "one of mean"),
        ({"release_from": 400}, "exceed"),
        ({"rate": 0}, "rate"),
        ({"trim": 0.5}, "trim"),
        ({"screening": "no"}, "true or false"),
    ],
)
def test_invalid_policy_is_rejected(settings, message):
    with pytest.raises(FedLedgerError, match=message):
        Policy(**settings)


@pytest.mark.parametrize(("text", "message"), [("\n", "is empty"), ('weighting = "TRUST"', "one of samples, trust")])
def test_empty_or_invalid_policy_file_is_rejected(tmp_path, text, message):
    (tmp_path / "policy.toml").write_text(text)
    with pytest.raises(FedLedgerError, match=message):
        Policy.from_file(tmp_path / "policy.toml")
