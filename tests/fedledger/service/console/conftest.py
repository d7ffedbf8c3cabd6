import shutil

import pytest
from fastapi import FastAPI

from fedledger import Federation
from fedledger.service.console import create_console
from tests.support import malicious_coordinator


@pytest.fixture(scope="session")
def template_home(tmp_path_factory):
    home = tmp_path_factory.mktemp("console") / "home"
    malicious_coordinator.create_federation(home).close()
    return home


@pytest.fixture
def south(template_home, tmp_path):
    """Return the member that the console votes as. The quorum is 2 of north, south and west."""
    with Federation.open(shutil.copytree(template_home, tmp_path / "home"), member="south") as federation:
        yield federation


@pytest.fixture
def token():
    return "login-token"


@pytest.fixture
def app(south, token):
    application = FastAPI()
    application.mount("/console", create_console(south, token=token, is_secure=False))
    return application
