"""The cumulative epsilon that `explain` reports."""

import math

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from fedledger.cli.main import main
from ledger.records.privacy import accumulate_epsilon
from tests.support.rounds import create_federation_with_clients, sign_update


def run_round(federation, **metrics):
    """Record one update of client "a", and return its reported epsilon and whether that is a lower bound."""
    with federation.open_round() as round_:
        round_.submit(sign_update(federation.signer("a"), round_, 1, metrics=metrics))
        round_.close()
    history = federation.explain("a")
    return history.epsilon, history.epsilon_is_lower_bound


@pytest.fixture
def federation(tmp_path):
    with create_federation_with_clients(tmp_path / "home", "a")[0] as federation:
        yield federation


def test_total_includes_an_update_that_was_never_recorded(federation):
    assert run_round(federation, epsilon=1, epsilon_total=3) == (3, False)
    assert run_round(federation, epsilon=0.5, epsilon_total=3.5) == (3.5, False)
    federation.rollback(to=0, reason="test")
    assert federation.explain("a", last=0).epsilon == 3.5
    assert federation.verify().ok


def test_sum_of_increments_is_a_lower_bound(federation):
    assert run_round(federation, loss=1) == (None, False)
    assert run_round(federation, epsilon=1) == (1, True)
    assert run_round(federation, epsilon=0.5) == (1.5, True)
    assert run_round(federation, epsilon=0.5, epsilon_total=4) == (4, False)


def test_total_does_not_decrease_when_the_accountant_restarts(federation):
    assert run_round(federation, epsilon=1, epsilon_total=8) == (8, False)
    assert run_round(federation, epsilon=1, epsilon_total=1) == (9, True)
    assert run_round(federation, epsilon=-5, epsilon_total=0) == (9, True)
    assert run_round(federation, loss=1) == (9, True)


def test_audit_client_labels_a_lower_bound(federation):
    arguments = ["audit", "client", "a", "--home", str(federation.ledger.home.path)]
    run_round(federation, epsilon=5.85)
    assert "epsilon at least 5.85. This is a lower bound" in CliRunner().invoke(main, arguments).output
    run_round(federation, epsilon=0.5, epsilon_total=8)
    assert "latest recorded update: epsilon 8\n" in CliRunner().invoke(main, arguments).output


def test_total_without_an_increment_is_reported(federation):
    assert run_round(federation, epsilon_total=2.5) == (2.5, False)


def test_floating_point_error_does_not_make_the_total_a_lower_bound(federation):
    assert 0.1 + 0.2 > 0.3
    run_round(federation, epsilon=0.1, epsilon_total=0.1)
    assert run_round(federation, epsilon=0.2, epsilon_total=0.3) == (0.3, False)


def test_small_metrics_are_reported_exactly(federation):
    metrics = {"delta": 1e-7, "epsilon": 2e-7, "learning_rate": 3e-7}
    assert run_round(federation, **metrics) == (2e-7, True)
    assert federation.explain("a").metrics == metrics


def test_explain_reads_evidence_only_for_the_listed_updates(federation, monkeypatch):
    for number in range(1, 6):
        run_round(federation, epsilon=1, epsilon_total=number)
    evidence = federation.ledger.evidence
    read = evidence.read
    digests = []
    monkeypatch.setattr(evidence, "read", lambda digest: digests.append(digest) or read(digest))
    assert federation.explain("a", last=1).epsilon == 5
    assert len(set(digests)) == 2  # the update's header, and the report that has its round's config


def test_missing_header_gives_a_lower_bound(federation, monkeypatch):
    run_round(federation, epsilon=1, epsilon_total=3)
    monkeypatch.setattr(federation.ledger.evidence, "read", lambda _: None)
    history = federation.explain("a")
    assert (history.epsilon, history.epsilon_is_lower_bound, history.metrics) == (3, True, {})


@given(st.lists(st.dictionaries(st.sampled_from(["epsilon", "epsilon_total"]), st.floats(allow_nan=False))))
def test_accumulated_epsilon_is_finite_and_never_decreases(updates):
    total = 0.0
    for metrics in updates:
        previous_total = total
        total = accumulate_epsilon(previous_total, metrics)
        assert previous_total <= total < math.inf
