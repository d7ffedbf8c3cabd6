"""The cost of an update on the embedded chain, against a baseline that sends one transaction per update.

Both sides verify the same updates with the same library, record each with its score, and read the whitelist.
"""

import json
import os
import random
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import click

from benchmarks.harness import json_option, print_results
from fl_core.model.checkpoints import encode_update_leaf
from fl_core.parallel import map_parallel
from fl_core.policy import Policy
from ledger.crypto.keys import SigningKey
from ledger.crypto.merkle import compute_merkle_root
from ledger.crypto.signatures import check_update
from ledger.evm.embedded import EmbeddedChain
from ledger.genesis import deploy_federation
from ledger.ledger import Ledger
from ledger.records.commands import Batch, Commit, Enroll, Initialize, OpenRound
from ledger.records.encoding import sha256
from ledger.records.messages import UpdateHeader
from ledger.records.parts import MAX_SCORE, UNCLIPPED_SCALE, BatchEntry, Checkpoint, Enrollment, UpdateValidity
from ledger.records.screening_report import ScreeningEntry, ScreeningReport
from ledger.records.signed import create_signed_message, parse_signed_message
from ledger.storage.home import Home

ROUND_COUNT = 5
MODEL_DIGEST = sha256(b"model")
MAX_SAMPLES = 5000


class Upload(NamedTuple):
    client: int
    public_key: bytes
    signed: bytes
    score: int


@dataclass
class CostMeter:
    updates: int = 0
    seconds: float = 0
    cpu_seconds: float = 0
    gas: int = 0

    @contextmanager
    def measure_time(self, update_count: int) -> Iterator[None]:
        start = time.perf_counter()
        cpu_start = time.process_time()
        yield
        self.seconds += time.perf_counter() - start
        self.cpu_seconds += time.process_time() - cpu_start
        self.updates += update_count

    def compute_averages(self) -> dict[str, float]:
        return {
            "ms_per_update": 1000 * self.seconds / self.updates,
            "cpu_ms_per_update": 1000 * self.cpu_seconds / self.updates,
            "gas_per_update": self.gas / self.updates,
        }


class BatchedLedger:
    """The code path of a real round: signed records, rule checks, a durable chain and indexing."""

    def __init__(self, ledger: Ledger, key: SigningKey, clients: Sequence[SigningKey]) -> None:
        self.ledger = ledger
        self.key = key
        self.meter = CostMeter()
        assert isinstance(ledger.chain, EmbeddedChain)
        self.chain = ledger.chain
        ledger.send(Initialize(Checkpoint(0, "initial/1", MODEL_DIGEST)), key)
        enrollments = [Enrollment(f"client-{n}", client.digest, MAX_SAMPLES) for n, client in enumerate(clients)]
        for start in range(0, len(enrollments), self.chain.enrollment_size):
            ledger.send(Enroll(tuple(enrollments[start : start + self.chain.enrollment_size])), key)

    def run_round(self, round_number: int, uploads: Sequence[Upload]) -> list[int]:
        ledger = self.ledger
        key = self.key
        with self.meter.measure_time(len(uploads)):
            ledger.send(OpenRound(round_number), key)
            entries = tuple(map_parallel(lambda upload: self._verify_upload(round_number, upload), uploads))
            screening_report = bytes(ScreeningReport(1, (), None, (ScreeningEntry(),) * len(entries)))
            ledger.send(Batch(round_number, sha256(screening_report), entries), key, blobs=[screening_report])
            with ledger.open_view() as view:
                decisions = view.records.get_decisions(round_number)
                whitelist = view.state.rounds[round_number].whitelist
                updates_root = compute_merkle_root(encode_update_leaf(entry, decision) for entry, decision in decisions)
                ledger.send(
                    Commit(
                        round_number,
                        whitelist,
                        updates_root,
                        view.history,
                        Checkpoint(round_number - 1, "mean/1", MODEL_DIGEST),
                    ),
                    key,
                )
        with self.chain.database.begin_read():
            blocks = self.chain.executor.load_blockchain()
            head = blocks.get_canonical_head()
            self.meter.gas += head.gas_used + sum(block.header.gas_used for block in blocks.get_ancestors(2, head))
        return [entry.client for entry, decision in decisions if decision.weight]

    def _verify_upload(self, round_number: int, upload: Upload) -> BatchEntry:
        update = parse_signed_message(upload.signed, UpdateHeader)
        check_update(update, self.ledger.federation, round_number, MODEL_DIGEST, upload.public_key)
        digest = sha256(upload.signed)
        samples = update.body.samples
        return BatchEntry(
            upload.client, digest, samples, UNCLIPPED_SCALE, upload.score, MAX_SCORE, 0, UpdateValidity.USABLE
        )


class PerUpdateBaseline:
    """One transaction per update, on an in-memory chain with no gas estimation, fee lookup or receipt polling."""

    def __init__(self, clients: int) -> None:
        # Otherwise eth-keys signs and recovers in pure Python, which would slow only this side.
        os.environ["ECC_BACKEND_CLASS"] = "ledger.evm.secp256k1.Secp256k1Backend"
        from web3 import EthereumTesterProvider, Web3
        from web3.types import TxParams, Wei

        self.web3 = Web3(EthereumTesterProvider())
        self.meter = CostMeter()
        artifact = json.loads(Path(__file__).with_name("PerUpdateLedger.json").read_bytes())
        self.options: TxParams = {
            "from": self.web3.eth.accounts[0],
            "gas": 10_000_000,
            "chainId": self.web3.eth.chain_id,
            "maxFeePerGas": Wei(10**10),
            "maxPriorityFeePerGas": Wei(0),
        }
        factory = self.web3.eth.contract(abi=artifact["abi"], bytecode=artifact["deployment"])
        receipt = self.web3.eth.get_transaction_receipt(factory.constructor().transact(self.options))
        self.functions = factory(address=receipt["contractAddress"]).functions
        for start in range(0, clients, 250):
            self.functions.enrol(min(250, clients - start), MAX_SAMPLES).transact(self.options)

    def record_uploads(self, uploads: Sequence[Upload]) -> None:
        first_block = self.web3.eth.block_number + 1
        with self.meter.measure_time(len(uploads)):
            for upload in uploads:
                update = parse_signed_message(upload.signed, UpdateHeader)
                if not update.is_signed_by(upload.public_key):
                    raise click.ClickException(f"The update of client {upload.client} has an invalid signature.")
                call = self.functions.record(1, upload.client, sha256(upload.signed), update.body.samples, upload.score)
                call.transact(self.options)
        self.meter.gas += sum(self.web3.eth.get_block(first_block + n)["gasUsed"] for n in range(len(uploads)))

    def read_whitelist(self) -> list[int]:
        with self.meter.measure_time(0):
            return [client for client, _ in self.functions.whitelist(1).call()]


def generate_uploads(round_number: int, federation: bytes, clients: Sequence[SigningKey]) -> list[Upload]:
    """Return a signed update per client. Scores vary and 10% are low, so each round writes every reputation page."""
    rng = random.Random(round_number)
    uploads = []
    for client, key in enumerate(clients):
        update = UpdateHeader(round_number, MODEL_DIGEST, "raw", rng.randbytes(32), rng.randint(1, 2 * MAX_SAMPLES), ())
        score = rng.randint(0, 400) if rng.random() < 0.1 else rng.randint(600, MAX_SCORE)
        uploads.append(Upload(client, key.public_key, bytes(create_signed_message(update, federation, key)), score))
    return uploads


def compare_designs(ledger: Ledger, key: SigningKey, clients: Sequence[SigningKey]) -> dict[str, object]:
    batched = BatchedLedger(ledger, key, clients)
    baseline = PerUpdateBaseline(len(clients))
    rounds = [generate_uploads(round_number, ledger.federation, clients) for round_number in range(1, ROUND_COUNT + 1)]
    whitelists = []
    # Interleave slices of the baseline's single round with the batched rounds, so that system load affects both.
    for index, uploads in enumerate(rounds):
        whitelists.append(batched.run_round(index + 1, uploads))
        baseline.record_uploads(rounds[0][index::ROUND_COUNT])
    if sorted(baseline.read_whitelist()) != whitelists[0]:
        raise click.ClickException("The two designs whitelist different clients.")
    batched_costs = batched.meter.compute_averages()
    baseline_costs = baseline.meter.compute_averages()
    return {
        "clients": len(clients),
        "speedup": baseline_costs["ms_per_update"] / batched_costs["ms_per_update"],
        "gas_per_update": batched_costs["gas_per_update"],
        "fedledger": batched_costs,
        "baseline": baseline_costs,
    }


@click.command(help=__doc__)
@click.option("--clients", type=click.IntRange(10, EmbeddedChain.batch_size), default=1000)
@json_option
def main(clients: int, as_json: bool) -> None:
    key = SigningKey()
    locations = {"chain": "embedded", "evidence": "evidence", "index": ""}
    with TemporaryDirectory() as home:
        with deploy_federation(Home(home), {"founder": key}, 1, clients, Policy().to_on_chain(), **locations) as ledger:
            results = compare_designs(ledger, key, [SigningKey() for _ in range(clients)])
        ledger.close()
    print_results(results, as_json)


if __name__ == "__main__":
    main()
