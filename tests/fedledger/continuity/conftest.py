import pytest

from tests.support.rounds import create_federation_with_clients, run_round_with_updates
from tests.support.service import ServedFederation, wait_for_peers


@pytest.fixture
def federation(tmp_path):
    """Return a federation with one member and one round, whose model is 2."""
    federation, _ = create_federation_with_clients(tmp_path / "home")
    run_round_with_updates(federation, {"a": 1, "b": 3})
    with federation:
        yield federation


@pytest.fixture
def consortium(tmp_path):
    """Return the members north, south and west, with a quorum of 2. Each runs a service that knows the others."""
    with ServedFederation(tmp_path) as served:
        served.start_service("north")
        for name in ("south", "west"):
            served.add_member(name)
            served.start_service(name)
        wait_for_peers(served)
        yield served
