"""Shared benchmark utilities: timing, the data directory and result output."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import click

CLI_EXECUTABLE = Path(sys.executable).with_name("fedledger")

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")


def get_data_directory() -> Path:
    directory = Path(os.environ.get("FEDLEDGER_SHARED", Path(__file__).parents[2] / "shared")) / "data"
    if not directory.is_dir():
        raise click.UsageError(f"The public data sets are not in {directory}. Set FEDLEDGER_SHARED to its parent.")
    return directory


def measure_seconds(workload: Callable[[], object]) -> float:
    start = time.perf_counter()
    workload()
    return time.perf_counter() - start


def build_command_runner(*command: object) -> Callable[[], object]:
    return lambda: subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)


def print_results(results: Mapping[str, object], as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps(results, indent=2))
    else:
        _print_nested(results, "")


def _print_nested(results: Mapping[str, object], indent: str) -> None:
    for name, value in results.items():
        if isinstance(value, Mapping):
            click.echo(f"{indent}{name}")
            _print_nested(value, indent + "  ")
        else:
            click.echo(f"{indent}{name}: {value:.5g}" if isinstance(value, float) else f"{indent}{name}: {value}")
