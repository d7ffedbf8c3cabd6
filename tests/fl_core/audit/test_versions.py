"""The on-chain policy selects the version of everything that an audit recomputes."""

import json
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import msgspec
import pytest

from fedledger import FedLedgerError, Policy, attest
from fl_core import policy as policy_module
from fl_core.audit.history import decode_policy
from fl_core.screening import SCREENING_VERSIONS
from ledger.errors import UnsupportedVersionError
from tests.support import malicious_coordinator, rounds

OUTLIER_UPDATES = {"a": 1, "b": 2, "c": 3, "d": 1000}
LATEST_VERSIONS = {
    "screening_version": Policy().screening_version,
    "aggregation_version": Policy().rule_version,
    "recovery_version": Policy().recovery_version,
}
LATEST_SCREENING = SCREENING_VERSIONS[LATEST_VERSIONS["screening_version"]]
LATER_SCREENING = LATEST_VERSIONS["screening_version"] + 1


def compute_score_with_extra_reason(values, settings):
    score = LATEST_SCREENING.compute_score(values, settings)
    return replace(score, reasons=(*score.reasons, "screened by a later version"))


@contextmanager
def install_later_release():
    """Add one more version of screening, aggregation and recovery."""
    later_recovery = LATEST_VERSIONS["recovery_version"] + 1
    decode_policy.cache_clear()
    with (
        patch.dict(
            SCREENING_VERSIONS,
            {LATER_SCREENING: replace(LATEST_SCREENING, compute_score=compute_score_with_extra_reason)},
        ),
        patch.object(policy_module, "_AGGREGATION_VERSION", LATEST_VERSIONS["aggregation_version"] + 1),
        patch.object(policy_module, "_RECOVERY_VERSION", later_recovery),
    ):
        yield
    decode_policy.cache_clear()


def set_policy(federation, **settings):
    malicious_coordinator.approve_proposal(federation, federation.set_policy(Policy(**settings), reason="versions"))


def test_version_1_is_not_stored_and_an_absent_version_reads_as_1():
    on_chain_policy = Policy(**dict.fromkeys(LATEST_VERSIONS, 1)).to_on_chain()
    assert not [name for name in json.loads(on_chain_policy.settings) if name.endswith("_version")]
    policy = Policy.from_on_chain(on_chain_policy)
    assert (policy.screening_version, policy.rule_version, policy.recovery_version) == (1, 1, 1)


def test_coordinator_and_auditor_use_each_rounds_own_screening_version(federation):
    with install_later_release():
        set_policy(federation, screening_version=LATER_SCREENING)
        malicious_coordinator.run_round(federation)
        verdict = federation.verify(strict=True)
        reasons = [federation.round(number).updates[0].reason for number in (1, 2)]
    assert verdict.ok and verdict.rests_on.recomputed == [1, 2]
    assert reasons == ["", "screened by a later version"]


@pytest.mark.parametrize("name", ["screening_version", "aggregation_version", "recovery_version"])
def test_unknown_version_is_unchecked_and_never_disputed(federation, name):
    with install_later_release():
        set_policy(federation, **LATEST_VERSIONS | {name: LATEST_VERSIONS[name] + 1})
        malicious_coordinator.run_round(federation)
        malicious_coordinator.approve_proposal(federation, federation.forensics.recover("ann").proposal)
    with pytest.raises(UnsupportedVersionError, match="Upgrade fedledger"):
        federation.open_round()
    set_policy(federation)
    malicious_coordinator.run_round(federation)

    verdict = federation.verify()
    assert verdict.ok and verdict.rests_on.recomputed == [1, 4]
    assert [(item.topic, item.round) for item in verdict.unchecked] == [("version", 2), ("version", 3)]
    assert not federation.verify(strict=True).ok
    results = {result.round: result for result in attest(federation.as_member("west"))}
    assert [results[number].outcome for number in (1, 2, 3, 4)] == ["co-signed", "skipped", "skipped", "co-signed"]
    assert "Upgrade fedledger" in results[2].reason


def test_signatures_are_checked_under_an_unknown_version(federation):
    with install_later_release():
        set_policy(federation, screening_version=LATER_SCREENING)
        with malicious_coordinator.tamper_with_round(
            federation, entries=lambda entries: malicious_coordinator.replace_client_item(entries, "bob", samples=99)
        ):
            malicious_coordinator.run_round(federation)
    assert malicious_coordinator.get_finding_keys(federation.verify()) == {("update", 2, "bob")}


def test_later_version_may_have_unknown_settings():
    on_chain_policy = Policy().to_on_chain()
    settings = json.loads(on_chain_policy.settings) | {
        "screening_version": LATER_SCREENING,
        "thresholds": {"tail_loss": 3},
    }
    with pytest.raises(UnsupportedVersionError):
        Policy.from_on_chain(msgspec.structs.replace(on_chain_policy, settings=json.dumps(settings)))


@pytest.mark.parametrize("version", [0, -1, 1.0, True, "1"])
def test_version_must_be_positive_integer(version):
    with pytest.raises(FedLedgerError, match="integer from 1"):
        Policy(screening_version=version)


@pytest.mark.parametrize(("rule", "expected"), [("trimmed-mean", 2.5), ("multi-krum", 2.0)])
def test_robust_rule_trims_one_of_four_updates_from_version_2(tmp_path, rule, expected):
    policy = Policy(screening=False, rule=rule, aggregation_version=1)
    federation, _ = rounds.create_federation_with_clients(tmp_path, "abcd", policy=policy)
    with federation:
        assert rounds.get_constant_value(rounds.run_round_with_updates(federation, OUTLIER_UPDATES).model) == 251.5
        assert federation.policy.describe_outdated_versions() == ["aggregation_version 1 -> 3"]
        federation.set_policy(federation.policy.upgrade_versions(), reason="upgrade")
        assert rounds.get_constant_value(rounds.run_round_with_updates(federation, OUTLIER_UPDATES).model) == expected
        assert federation.policy.describe_outdated_versions() == []
        assert [federation.round(number).rule for number in (1, 2)] == [f"{rule}/1", f"{rule}/3"]
        assert federation.verify(strict=True).rests_on.recomputed == [1, 2]


def test_changing_the_rule_of_a_stored_policy_selects_the_latest_version():
    stored = Policy.from_on_chain(Policy().to_on_chain())
    assert replace(stored, rule="trimmed-mean").rule_version == 3
    assert Policy.from_dict(stored.to_dict() | {"rule": "multi-krum"}).rule_version == 3


@pytest.mark.parametrize(
    ("name", "text"),
    [("dotted.toml", "a." * 30_000 + "a = 1"), ("nested.json", '{"trim": ' + "[" * 950 + "]" * 950 + "}")],
)
def test_policy_file_over_limit_is_rejected(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(FedLedgerError, match="more than"):
        Policy.from_file(tmp_path / name)


def test_only_new_rechecks_a_round_whose_version_was_unknown(federation):
    assert federation.verify().ok
    with install_later_release():
        set_policy(federation, screening_version=LATER_SCREENING)
        malicious_coordinator.run_forged_model_round(federation)
    assert federation.verify().ok
    assert not federation.verify(only_new=True, strict=True).ok
    with install_later_release():
        assert malicious_coordinator.get_finding_keys(federation.verify(only_new=True)) == {("aggregate", 2, None)}
