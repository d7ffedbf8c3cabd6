import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared_dir():
    """Return the directory that contains data/ and vectors/, or skip the test."""
    directory = Path(os.environ.get("FEDLEDGER_SHARED", Path(__file__).parents[2] / "shared"))
    if not (directory / "data").is_dir():
        pytest.skip(f"no public data in {directory}: set FEDLEDGER_SHARED")
    return directory
