"""Anvil, from contracts/node_modules, on a free loopback port. Import the `anvil` fixture to use it."""

import re
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

FOUNDRY_DIRECTORY = Path(__file__).parents[2] / "contracts" / "node_modules" / "@foundry-rs"


@contextmanager
def run_anvil(*options):
    """Start Anvil with the command-line `options`, and yield its URL."""
    # Run the binary directly, because killing npm's launcher would orphan it.
    executable = next(FOUNDRY_DIRECTORY.glob("anvil-*/bin/anvil*"), None)
    if executable is None:
        pytest.skip("Anvil is not installed: npm ci --prefix contracts")
    with TemporaryDirectory() as directory, (Path(directory) / "log").open("w") as log:
        command = [executable, "--host", "127.0.0.1", "--port", "0", "--cache-path", directory, *options]
        with subprocess.Popen(command, stdout=log, stderr=log) as process:
            try:
                yield _wait_for_url(Path(log.name), process)
            finally:
                process.kill()


@pytest.fixture(scope="module")
def anvil():
    """The URL of a plain development node, shared by a module's tests."""
    with run_anvil() as url:
        yield url


def _wait_for_url(log_path, process):
    deadline = time.monotonic() + 60
    while process.poll() is None and time.monotonic() < deadline:
        if match := re.search(r"Listening on (127\.0\.0\.1:\d+)\n", log_path.read_text()):
            return f"http://{match[1]}"
        time.sleep(0.02)
    raise RuntimeError(f"Anvil did not start:\n{log_path.read_text()}")
