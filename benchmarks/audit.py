"""The time of a full audit, against its lower bound: verifying every ML-DSA signature and hashing all evidence."""

import os
import shutil
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import click
import numpy as np

from benchmarks.harness import json_option, measure_seconds, print_results
from fedledger import Federation
from fedledger.auditing.source import read_source
from fl_core.audit import ReplayedHistory
from fl_core.parallel import WORKER_COUNT
from ledger.crypto.keys import is_valid_signature
from ledger.records.commands import Batch
from ledger.records.encoding import sha256
from ledger.records.messages import UpdateHeader
from ledger.records.signed import parse_signed_message


class HistorySize(NamedTuple):
    clients: int
    parameters: int
    rounds: int


HISTORY_SIZES = {
    "large": HistorySize(100, 1_000_000, 6),
    "wide": HistorySize(1000, 100_000, 6),
    "long": HistorySize(40, 10_000, 50),
}


def build_history(home: Path, size: HistorySize) -> None:
    """Create a federation in `home`, and run honest clients with synthetic updates under the default policy."""
    rng = np.random.default_rng(0)
    with Federation.create(home, {"w": np.zeros(size.parameters, np.float32)}) as federation:
        clients = federation.enroll_many({f"client-{n}": 1000 for n in range(size.clients)})
        for _ in range(size.rounds):
            with federation.open_round() as round_:
                base = round_.model
                for client in clients:
                    trained = {"w": base["w"] + rng.random(size.parameters, np.float32) - np.float32(0.4)}
                    round_.submit(client.sign(round_.task, base=base, weights=trained, samples=500))
                round_.close()


def build_lower_bound_workload(federation: Federation) -> Callable[[], None]:
    """Return the lower-bound workload. Parsing happens here, and each thread gets an equal slice of the checks."""
    source = read_source(federation)
    checks: list[Callable[[], bool]] = []
    history = ReplayedHistory.from_records(source.records)
    get_blob = source.evidence.get
    for record in map(history.get_record, range(len(source.records))):
        entries = record.body.entries if isinstance(record.body, Batch) else ()
        for signed in (record, *(parse_signed_message(get_blob(entry.update), UpdateHeader) for entry in entries)):
            checks.append(
                partial(is_valid_signature, get_blob(signed.header.signer), signed.signatures[0], signed.message)
            )
    files = sorted((federation.ledger.home.path / "evidence").iterdir(), key=lambda path: path.stat().st_size)
    checks += [partial(has_matching_digest, path) for path in files]

    def run_slice(offset: int) -> bool:
        return all(check() for check in checks[offset::WORKER_COUNT])

    def run_checks() -> None:
        with ThreadPoolExecutor(WORKER_COUNT) as pool:
            require_verified(all(pool.map(run_slice, range(WORKER_COUNT))))

    return run_checks


def has_matching_digest(path: Path) -> bool:
    return sha256(path.read_bytes()).hex() == path.name


def require_verified(is_verified: bool) -> None:
    if not is_verified:
        raise click.ClickException("The generated history failed verification.")


def measure_audit(home: Path, size: HistorySize, repeats: int) -> dict[str, object]:
    with Federation.open(home) as federation:
        records = read_source(federation).records
        last_round_start = min(ReplayedHistory.from_records(records).get_round_records(size.rounds))
        previous_root = str(ReplayedHistory.from_records(records[:last_round_start]).root)

        def run_audit(rounds: int, since: str | None = None) -> None:
            verdict = federation.verify(strict=True, since=since)
            require_verified(verdict.ok and len(verdict.rests_on.recomputed) == rounds)

        run_full_audit = partial(run_audit, size.rounds)
        workloads: list[Callable[[], None]] = [
            build_lower_bound_workload(federation),
            run_full_audit,
            partial(run_audit, 1, previous_root),
        ]
        start = time.perf_counter()
        cpu_start = sum(os.times()[:4])
        run_full_audit()
        busy_cores = (sum(os.times()[:4]) - cpu_start) / (time.perf_counter() - start)
        times = [[measure_seconds(workload) for workload in workloads] for _ in range(repeats)]
    floor_seconds, audit_seconds, incremental_seconds = (
        statistics.median(column) for column in zip(*times, strict=True)
    )
    return {
        **size._asdict(),
        "floor_seconds": floor_seconds,
        "audit_seconds": audit_seconds,
        "audit_over_floor": audit_seconds / floor_seconds,
        "cores_busy": busy_cores,
        "last_round_only_seconds": incremental_seconds,
        "last_round_over_audit": incremental_seconds / audit_seconds,
    }


@click.command()
@click.option("--shape", "names", type=click.Choice(list(HISTORY_SIZES)), multiple=True, help="[default: all]")
@click.option("--rounds", type=click.IntRange(1), help="Override each shape's round count.")
@click.option("--repeats", type=click.IntRange(1), default=5, show_default=True)
@click.option(
    "--keep", "cache_directory", type=click.Path(file_okay=False, path_type=Path), help="Cache the histories here."
)
@json_option
def main(names: tuple[str, ...], rounds: int | None, repeats: int, cache_directory: Path | None, as_json: bool) -> None:
    results: dict[str, object] = {"threads": WORKER_COUNT}
    for name in names or HISTORY_SIZES:
        size = HISTORY_SIZES[name]._replace(rounds=rounds or HISTORY_SIZES[name].rounds)
        with TemporaryDirectory() as temp_directory:
            home = (cache_directory or Path(temp_directory)) / f"{name}-{size.rounds}"
            if not home.exists():
                build_history(Path(temp_directory) / "incomplete", size)
                home.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(Path(temp_directory) / "incomplete", home)
            results[name] = measure_audit(home, size, repeats)
    print_results(results, as_json)


if __name__ == "__main__":
    main()
