"""A Flower run calibrates a recovered model with ordinary rounds."""

import pytest


@pytest.mark.slow
def test_next_run_calibrates_and_completes_a_withdrawal(deploy):
    deployment = deploy()
    federation = deployment.federation
    deployment.run(4)
    assert federation.forensics.withdraw_client("site-2").recovery.calibration_rounds == 1
    assert not federation.head.releasability.releasable

    deployment.run(federation.forensics.count_calibration_rounds())

    assert deployment.list_accepted_clients(6) == ["site-0", "site-1"]
    assert federation.head.releasability.releasable
    verdict = federation.verify()
    assert (verdict.ok, verdict.rests_on.recomputed) == (True, [5, 6])
