"""Starts and stops Flower's processes on loopback, for the benchmark and the tests."""

import json
import os
import socket
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Self

import psutil

EXAMPLE_DIRECTORY = Path(__file__).parents[1] / "examples" / "flower-pytorch"
TIMEOUT_SECONDS = 900
NO_RAY_MESSAGE = "Flower's simulation needs Ray, which is not installed. Ray has no build for Python 3.15."

_OFFLINE_ENVIRONMENT = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, this keeps Ray on loopback on every system.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Ray counts each /dev/accel* or /dev/vfio/N device as a TPU, and then queries Google's metadata server.
    "TPU_VISIBLE_CHIPS": "",
}


def is_ray_installed() -> bool:
    """Return whether a simulation can run. Flower's `simulation` extra omits Ray where it has no build."""
    return find_spec("ray") is not None


class FlowerRuntime:
    """A SuperLink, with either simulated nodes or SuperNodes. Logs go to `directory`."""

    def __init__(self, directory: Path, *, simulation: bool) -> None:
        self.directory = directory
        self._simulation = simulation
        self._port = _find_free_port()
        self._processes: dict[str, psutil.Popen] = {}
        (directory / ".flwr").mkdir(parents=True, exist_ok=True)
        (directory / ".flwr" / "config.toml").write_text(
            f'[superlink]\ndefault = "here"\n[superlink.here]\naddress = "127.0.0.1:{self._port}"\ninsecure = true\n'
        )
        # Without this file, Ray queries cloud metadata endpoints, even with usage statistics disabled.
        (directory / "ray_bootstrap_config.yaml").write_text("{}\n")
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self._environment = {**os.environ, **_OFFLINE_ENVIRONMENT, "PATH": path, "HOME": str(directory)}
        self._environment |= {"FLWR_HOME": str(directory / ".flwr"), "OMP_NUM_THREADS": "1"}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for name in list(self._processes):
            self.kill_process(name)

    def start_superlink(self) -> None:
        options = ["--simulation"] if self._simulation else [f"--database={self.directory / 'link.db'}"]
        self._start_process(
            "link", "flower-superlink", "--insecure", "--host=127.0.0.1", f"--port={self._port}", *options
        )
        self.wait_until(self._is_superlink_listening)

    def start_supernode(self, name: str, config: Mapping[str, object]) -> None:
        addresses = f"--superlink=127.0.0.1:{self._port}", "--host=127.0.0.1", f"--port={_find_free_port()}"
        self._start_process(
            name, "flower-supernode", "--insecure", *addresses, "--node-config", _format_settings(config)
        )

    def start_run(self, app: Path, config: Mapping[str, object], nodes: int | None = None) -> None:
        """Start `app` with the run configuration `config`. `nodes` is the number of simulated SuperNodes."""
        simulation_options = (
            ["--federation-config", f"num-supernodes={nodes} client-resources-num-cpus=1"] if nodes else []
        )
        self._start_process(
            "run", "flwr", "run", str(app), "--stream", "--run-config", _format_settings(config), *simulation_options
        )

    def wait_for_run(self) -> str:
        """Wait for the run, and return its log."""
        self._processes["run"].wait(TIMEOUT_SECONDS)
        del self._processes["run"]
        log = self.read_log("run")
        if "Strategy execution finished" not in log or "Traceback" in log:
            raise RuntimeError(f"The Flower run failed:\n{log[-6000:]}")
        return log

    def read_log(self, name: str) -> str:
        return (self.directory / f"{name}.log").read_text()

    def kill_process(self, name: str) -> None:
        """Send SIGKILL to the process `name` and all its descendants."""
        process = self._processes.pop(name)
        process_tree = [process]
        with suppress(psutil.NoSuchProcess):
            process.suspend()
            process_tree += process.children(recursive=True)
        # An orphaned process is no longer a descendant, but keeps its session id.
        process_tree += [other for other in psutil.process_iter() if _get_session_id(other) == process.pid]
        for target in process_tree:
            with suppress(psutil.NoSuchProcess):
                target.kill()
        process.wait()

    def wait_until(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not condition():
            for name, process in self._processes.items():
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"Process {name!r} exited or timed out. Its log:\n{self.read_log(name)[-6000:]}")
            time.sleep(0.5)

    def _start_process(self, name: str, *command: str) -> None:
        with (self.directory / f"{name}.log").open("w") as log:
            self._processes[name] = psutil.Popen(
                command, cwd=self.directory, env=self._environment, stdout=log, stderr=log, start_new_session=True
            )

    def _is_superlink_listening(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self._port)) == 0


def _get_session_id(process: psutil.Process) -> int | None:
    try:
        return os.getsid(process.pid)
    except OSError:
        return None


def _find_free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return int(listener.getsockname()[1])


def _format_settings(config: Mapping[str, object]) -> str:
    return " ".join(f"{name}={json.dumps(value)}" for name, value in config.items())
