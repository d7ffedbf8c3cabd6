import pytest

from tests.support.service import ServedFederation


@pytest.fixture
def served(tmp_path):
    """Return a federation whose founder's service is running."""
    with ServedFederation(tmp_path) as federation:
        federation.start_service("north")
        yield federation
