"""Proposals that raise the policy's versions, in a federation of three members."""

from dataclasses import replace

import pytest

from fedledger import Federation, FedLedgerError, Policy, upgrade

OUTDATED_POLICY = Policy(rule="trimmed-mean", aggregation_version=1)


@pytest.fixture
def federation(tmp_path):
    with Federation.create(tmp_path, policy=OUTDATED_POLICY, members=["north", "south", "west"]) as federation:
        yield federation


def test_stale_upgrade_cannot_revert_later_policy_change(federation):
    south = federation.as_member("south")
    (stale,) = upgrade(federation).proposals
    south.proposals.approve(federation.set_policy(replace(federation.policy, rate=100), reason="slower").id)

    with pytest.raises(FedLedgerError, match="fedledger upgrade"):
        south.proposals.approve(stale.id)
    assert (federation.policy.rate, federation.policy.rule_version) == (100, 1)

    (current,) = upgrade(federation).proposals
    assert south.proposals.approve(current.id).executed
    assert (federation.policy.rate, federation.policy.rule_version) == (100, 3)


def test_reason_without_code_does_not_restrict_policy_change(federation):
    proposal = federation.set_policy(Policy(rate=100), reason="Upgrade the policy: rate 200 -> 100")
    assert federation.as_member("south").proposals.approve(proposal.id).executed


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        (Policy(), "set the default policy"),
        (OUTDATED_POLICY, "set the default policy, but with rule = trimmed-mean, aggregation_version = 1"),
        (Policy(rule="trimmed-mean"), "set the default policy, but with rule = trimmed-mean"),
    ],
)
def test_proposal_shows_selected_aggregation_version(federation, policy, expected):
    assert federation.set_policy(policy, reason="review").actions == [expected]
