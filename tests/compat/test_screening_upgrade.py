"""A released home moves from screening version 1 to the latest version by vote."""

import pytest

from fedledger import Federation, Policy, upgrade
from tests.compat import scenario

CLIENTS = ["plain", "int8", "top-k", "private", "rotated"]


@pytest.mark.slow
def test_upgraded_home_trains_on_and_verifies(release, working_directory):
    expected = release.extract_fixture("federation", working_directory)
    with Federation.open("home") as federation:
        assert federation.policy.screening_version == 1
        (proposal,) = upgrade(federation).proposals
        assert "screening_version 1 -> 2" in proposal.reason
        assert federation.as_member("south").proposals.approve(proposal.id).executed
        assert federation.policy.screening_version == Policy().screening_version

        numbers = [scenario.run_round(federation, CLIENTS).number for _ in range(2)]
        for update in federation.round(numbers[-1]).updates:
            assert update.score == 1000 and "validation_weight" in update.signals
        verdict = federation.verify(validation=scenario.build_validation())
    assert verdict.ok
    assert verdict.rests_on.recomputed == [*expected["verdicts"]["home"]["recomputed"], *numbers]
