"""The wall time of examples/flower-pytorch under Flower's simulation, with and without the ledger."""

import shutil
import statistics
import subprocess
import tempfile
from pathlib import Path

import click

from benchmarks.flower_runtime import EXAMPLE_DIRECTORY, NO_RAY_MESSAGE, FlowerRuntime, is_ray_installed
from benchmarks.harness import json_option, measure_seconds, print_results
from fedledger import Federation


def create_plain_example(directory: Path) -> Path:
    """Copy the example to `directory`, and revert the patch that adds fedledger."""
    shutil.copytree(EXAMPLE_DIRECTORY, directory)
    subprocess.run(["patch", "--silent", "--reverse", "-p1", "-i", "from-plain.diff"], cwd=directory, check=True)
    return directory


def time_run(runtime: FlowerRuntime, app: Path, clients: int, config: dict[str, object]) -> float:
    def run_app() -> None:
        runtime.start_run(app, config, clients)
        runtime.wait_for_run()

    return measure_seconds(run_app)


def count_recorded_updates(home: Path) -> int:
    with Federation.open(home) as federation, federation.ledger.open_view() as view:
        return len(view.audit_log.query_updates())


def measure_envelope_overhead(home: Path) -> int:
    """Return the bytes that signing and sealing add to an update of the example's model with one metric."""
    with Federation.open(home) as federation:
        client = federation.enroll("measured")
        with federation.open_round(sealed=True) as round_:
            model = round_.model
            envelope = client.sign(round_.task, base=model, weights=model, samples=1, metrics={"loss": 1})
    return len(envelope) - sum(tensor.nbytes for tensor in model.values())


@click.command(help=__doc__)
@click.option("--clients", type=click.IntRange(2, 500), default=10, show_default=True)
@click.option("--rounds", type=click.IntRange(1), default=10, show_default=True)
@click.option("--pairs", type=click.IntRange(1), default=2, show_default=True, help="Runs of each variant.")
@json_option
def main(clients: int, rounds: int, pairs: int, as_json: bool) -> None:
    if not is_ray_installed():
        raise click.ClickException(NO_RAY_MESSAGE)
    times: dict[str, list[float]] = {"plain": [], "audited": []}
    with (
        tempfile.TemporaryDirectory() as temp_directory,
        FlowerRuntime(Path(temp_directory), simulation=True) as runtime,
    ):
        plain_app = create_plain_example(Path(temp_directory) / "plain")
        runtime.start_superlink()
        # Warm up the SuperLink and the caches. The audited app's imports are a superset of the plain app's.
        time_run(runtime, EXAMPLE_DIRECTORY, clients, {"rounds": 1, "home": str(Path(temp_directory) / "warm-up")})
        for pair in range(pairs):
            home = Path(temp_directory) / f"home-{pair}"
            runs = [("plain", plain_app, {}), ("audited", EXAMPLE_DIRECTORY, {"home": str(home)})]
            for variant, app, config in reversed(runs) if pair % 2 else runs:
                times[variant].append(time_run(runtime, app, clients, {"rounds": rounds, **config}))
                click.echo(f"{variant}: {times[variant][-1]:.1f} s", err=True)
            if (update_count := count_recorded_updates(home)) != clients * rounds:
                raise click.ClickException(f"The ledger has {update_count} updates, expected {clients * rounds}.")
        overhead_bytes = measure_envelope_overhead(home)
    plain_seconds, audited_seconds = (statistics.median(times[variant]) for variant in ("plain", "audited"))
    results = {
        "clients": clients,
        "rounds": rounds,
        "plain_seconds": plain_seconds,
        "audited_seconds": audited_seconds,
        "overhead": audited_seconds / plain_seconds - 1,
        "added_bytes_per_update": overhead_bytes,
        "runs": {variant: [round(value, 2) for value in values] for variant, values in times.items()},
    }
    print_results(results, as_json)


if __name__ == "__main__":
    main()
