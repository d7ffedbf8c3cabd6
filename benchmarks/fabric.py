"""Verified updates per second on a local Fabric network: batches, against one transaction per update."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import click
import psutil

from benchmarks.harness import json_option, measure_seconds, print_results
from ledger.errors import FedLedgerError
from ledger.fabric.chain import FabricChain
from ledger.fabric.gateway import Gateway
from ledger.fabric.local import processes
from ledger.fabric.local.network import LocalNetwork
from ledger.fabric.profile import load_profile
from ledger.fabric.protocol import pack_witnesses
from ledger.records.commands import OpenRound, VoidRound
from ledger.records.encoding import encode
from ledger.records.parts import BatchEntry
from ledger.rules.replay import RecordReplayer
from tests.support.record_builder import RecordBuilder, read_chain_records


class Throughput(NamedTuple):
    updates_per_second: float
    cpu_ms_per_update: float


def measure_rate(workload: Callable[[], object], update_count: int) -> Throughput:
    cpu_start = _get_cpu_seconds()
    elapsed = measure_seconds(workload)
    return Throughput(update_count / elapsed, 1000 * (_get_cpu_seconds() - cpu_start) / update_count)


def _get_cpu_seconds() -> float:
    """Return the CPU time of this process and of its children, which run the network."""
    parent = psutil.Process()
    return sum(sum(process.cpu_times()[:2]) for process in (parent, *parent.children()))


class FabricBenchmark:
    def __init__(self, gateway: Gateway, clients: int) -> None:
        self.gateway = gateway
        self.builder = RecordBuilder()
        self.round_number = 1
        self.chain = FabricChain.create(gateway, self.builder.genesis, self.builder.get_blob)
        for record in self.builder.build_setup_records(clients):
            self.chain.append(record, self.builder.get_blob)

    def measure_batched(self) -> Throughput:
        entries = self._build_entries()
        batch_size = self.chain.batch_size

        def append_batches() -> None:
            for start in range(0, len(entries), batch_size):
                batch = self.builder.build_batch(*entries[start : start + batch_size], round_=self.round_number)
                self.chain.append(batch, self.builder.get_blob)

        rate = measure_rate(append_batches, len(entries))
        self._check_accepted_count(len(entries))
        self._open_next_round()
        return rate

    def measure_per_update(self, in_flight: int) -> Throughput:
        def submit_entry(entry: BatchEntry) -> None:
            blobs = [self.builder.get_blob(entry.update), self.builder.clients[entry.client].public_key]
            arguments = [b"one-update", self.chain.identity, b"%d" % self.round_number, encode(entry)]
            self.gateway.submit(arguments, pack_witnesses(blobs))

        entries = self._build_entries()
        with ThreadPoolExecutor(in_flight) as pool:
            return measure_rate(lambda: list(pool.map(submit_entry, entries)), len(entries))

    def _build_entries(self) -> list[BatchEntry]:
        """Sign one update per client, outside the timing. A score of 900 changes the reputation, forcing a write."""
        clients = range(len(self.builder.clients))
        return [
            self.builder.build_entry(n, self.builder.build_update(n, self.round_number), score=900) for n in clients
        ]

    def _check_accepted_count(self, expected_count: int) -> None:
        replayer = RecordReplayer()
        for committed in read_chain_records(self.chain):
            replayer.apply_committed(committed)
        accepted_count = replayer.get_state().rounds[self.round_number].accepted
        if accepted_count != expected_count:
            raise click.ClickException(f"The chain accepted {accepted_count} updates, expected {expected_count}.")

    def _open_next_round(self) -> None:
        self.round_number += 1
        for command in (VoidRound(self.round_number - 1, "measured"), OpenRound(self.round_number)):
            self.chain.append(self.builder.build_record(command), self.builder.get_blob)


def measure_rates(profile: Path, clients: int, repeats: int, in_flight: tuple[int, ...]) -> dict[str, object]:
    with closing(Gateway(load_profile(profile))) as gateway:
        benchmark = FabricBenchmark(gateway, clients)
        runs = sorted(benchmark.measure_batched() for _ in range(repeats))
        baseline = {f"{count} in flight": benchmark.measure_per_update(count) for count in in_flight}
    batched = runs[(repeats - 1) // 2]  # the median
    return {
        "fabric": processes.run_program("orderer", "version").split()[2],
        "clients": clients,
        "endorsing_organisations": 2,
        "batched": batched._asdict() | {"slowest": runs[0].updates_per_second, "fastest": runs[-1].updates_per_second},
        "one_transaction_each": {name: rate._asdict() for name, rate in baseline.items()},
        "speedup_over_best_baseline": batched.updates_per_second / max(baseline.values()).updates_per_second,
    }


@click.command()
@click.option("--clients", type=click.IntRange(1, 10_000), default=1000, show_default=True)
@click.option("--repeats", type=click.IntRange(1), default=5, show_default=True)
@click.option("--in-flight", type=click.IntRange(1, 500), multiple=True, default=(50, 100, 200), show_default=True)
@json_option
def main(clients: int, repeats: int, in_flight: tuple[int, ...], as_json: bool) -> None:
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])  # so that the chaincode services find the baseline
    with TemporaryDirectory() as directory:
        network = LocalNetwork(Path(directory), chaincode_module="benchmarks._fabric_baseline")
        try:
            print_results(measure_rates(Path(str(network.start(2).profile)), clients, repeats, in_flight), as_json)
        except FedLedgerError as error:
            raise click.ClickException(str(error)) from error
        finally:
            network.stop()


if __name__ == "__main__":
    main()
