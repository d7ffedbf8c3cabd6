"""Run simulated rounds: every client trains, signs and submits, and the coordinator closes the round."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from fedledger import Client, Federation, Signal, Validation
from fedledger.models.inference import compute_test_metrics
from fedledger.models.learner import Learner, UnsignedUpdate, build_learner_validation
from fedledger.simulation.declarations import compute_client_datasets, compute_trainer_digest, describe_learner
from fedledger.simulation.training import RoundTrainer
from fedledger.tables.rows import Rows, TaskSpec
from fedledger.tables.table import Table
from fl_core.model.codecs import PLAIN_CODEC, encode_update
from fl_core.model.tensors import ReadOnlyWeights
from ledger.errors import FedLedgerError
from ledger.records.messages import UpdateHeader
from ledger.records.metrics import decode_metrics
from ledger.records.privacy import accumulate_epsilon
from ledger.records.signed import parse_signed_message

if TYPE_CHECKING:
    from fedledger.simulation.attacks import Adversary
    from fedledger.simulation.network import NetworkSimulator
    from fedledger.simulation.privacy import DpSgdTrainer


@dataclass(frozen=True)
class RoundSummary:
    """Hold the outcome of one round. The field names are an output format."""

    number: int
    test: dict[str, float]
    accepted: list[str]
    rejected: dict[str, str]
    late: list[str]
    quarantined: list[str]  # after the round
    void: str | None  # the reason, if the round is void


@dataclass(frozen=True)
class SimulationResult:
    """Hold the outcome of `Simulation.run`."""

    test: dict[str, float]
    attackers: list[str]
    excluded: list[str]  # quarantined or banned at the end
    rounds: list[RoundSummary]
    epsilon: float | None  # the maximum cumulative epsilon of any client, over all runs


@dataclass
class Simulation:
    """Run rounds on `federation`, which must already have its initial model and policy."""

    federation: Federation
    learner: Learner
    clients: Mapping[str, Rows]
    test: Rows
    validation: Rows | None
    task_spec: TaskSpec
    seed: int = 0
    adversary: Adversary | None = None
    network: NetworkSimulator | None = None
    codec: str = PLAIN_CODEC
    privacy: DpSgdTrainer | None = None
    unit: float = 1.0  # the regression target's standard deviation, for reporting errors in its original units
    signals: Sequence[Signal] = ()
    table: Table | None = None  # the source of the clients' rows, whose files they declare

    def run(self, rounds: int, on_round: Callable[[RoundSummary], None] = lambda _: None) -> SimulationResult:
        """Enroll any new clients and run `rounds` rounds, calling `on_round` after each."""
        self.enroll_clients()
        if self.privacy:
            self.privacy.set_initial_totals(self._read_epsilons())
        summaries = []
        for _ in range(rounds):
            summaries.append(self._run_round())
            on_round(summaries[-1])
        return SimulationResult(
            test=summaries[-1].test if summaries else self.evaluate_weights(self.federation.model),
            attackers=list(self.adversary.attackers) if self.adversary else [],
            excluded=self._list_clients_with_status("quarantined", "banned"),
            rounds=summaries,
            epsilon=max(self._read_epsilons().values()) if self.privacy else None,
        )

    def enroll_clients(self) -> None:
        """Enroll the clients that the federation does not have yet."""
        enrolled = self._read_statuses()
        # A common cap bounds an inflated sample count without identifying the client that inflates it.
        max_samples = max(map(len, self.clients.values()))
        if new_clients := {name: max_samples for name in self.clients if name not in enrolled}:
            self.federation.enroll_many(new_clients)

    def evaluate_weights(self, weights: ReadOnlyWeights) -> dict[str, float]:
        """Return the metrics of `weights` on the test rows."""
        return compute_test_metrics(self.learner.predict(weights, self.test.features), self.test.labels, self.unit)

    def _read_epsilons(self) -> dict[str, float]:
        """Return each client's cumulative epsilon from its signed headers. Clients sign this, so it is verified."""
        ledger = self.federation.ledger
        totals = dict.fromkeys(self.clients, 0.0)
        with ledger.open_view() as view:
            for round_number in range(view.state.progress.latest + 1):
                for entry, _ in view.records.get_decisions(round_number):
                    if (name := view.state.clients[entry.client].name) in totals:
                        header = parse_signed_message(ledger.evidence.get(entry.update), UpdateHeader)
                        totals[name] = accumulate_epsilon(totals[name], decode_metrics(header.body.metrics))
        return totals

    def _list_clients_with_status(self, *statuses: str) -> list[str]:
        return [name for name, status in self._read_statuses().items() if status in statuses and name in self.clients]

    def _read_statuses(self) -> dict[str, str]:
        """Read statuses from the state. `federation.clients()` would replay all scores under an observe-only policy."""
        with self.federation.ledger.open_view() as view:
            return {
                client.name: client.effective_status
                for client in view.state.clients.get_many(range(view.state.client_count))
            }

    def _run_round(self) -> RoundSummary:
        # Quarantined clients still participate, so that their reputation can recover.
        blocked = set(self._list_clients_with_status("banned", "suspended"))
        participants = {name: rows for name, rows in self.clients.items() if name not in blocked}
        if not participants:
            raise FedLedgerError("Every client is banned or suspended. Add new ones with a larger --clients.")
        # The seed determines the simulated DP noise, so a private run does not publish it here.
        config = {**describe_learner(self.learner), "codec": self.codec}
        config |= {"dp_sgd": True} if self.privacy else {"seed": self.seed}
        with self.federation.open_round(config=config) as round_:
            base = round_.model
            updates = self._train_clients(round_.number, base, participants)
            envelopes = {name: self._sign_update(name, round_.task, base, update) for name, update in updates.items()}
            arrived = self._simulate_arrivals(round_.number, base, updates, envelopes)
            responses = zip(arrived, round_.submit_all([envelopes[name] for name in arrived]), strict=True)
            submit_errors = {
                name: str(response) for name, response in responses if isinstance(response, FedLedgerError)
            }
            result = round_.close(validation=self._validation, signals=self.signals)
        return RoundSummary(
            number=result.number,
            test=self.evaluate_weights(result.model),
            accepted=result.accepted,
            rejected=result.rejected | submit_errors,
            late=sorted(envelopes.keys() - set(arrived)),
            quarantined=self._list_clients_with_status("quarantined"),
            void=result.void,
        )

    def _train_clients(
        self, round_number: int, base: ReadOnlyWeights, clients: dict[str, Rows]
    ) -> dict[str, UnsignedUpdate]:
        trainer = RoundTrainer(self.learner, self.seed, round_number, self.privacy)
        if self.adversary:
            return self.adversary.train_clients(trainer, base, clients)
        return trainer.train_clients(base, clients)

    def _sign_update(self, name: str, task: bytes, base: ReadOnlyWeights, update: UnsignedUpdate) -> bytes:
        return self._signers[name].sign(
            task,
            base=base,
            weights=update.weights,
            samples=update.samples,
            metrics=update.metrics,
            codec=self.codec,
            dataset=self._datasets.get(name),
            code=self._code_digest,
        )

    def _simulate_arrivals(
        self, round_number: int, base: ReadOnlyWeights, updates: dict[str, UnsignedUpdate], envelopes: dict[str, bytes]
    ) -> list[str]:
        if not self.network:
            return list(envelopes)
        model = dict(base)
        uploads = {
            name: (
                len(envelopes[name]),
                len(encode_update(self.codec, model, dict(update.weights))),
                len(self.clients[name]),
            )
            for name, update in updates.items()
        }
        return self.network.simulate_round(round_number, len(encode_update(PLAIN_CODEC, model, model)), uploads)

    @cached_property
    def _datasets(self) -> dict[str, list[str]]:
        # A digest is an exact function of the data, which the privacy budget does not cover.
        return {} if self.privacy else compute_client_datasets(self.clients, self.table)

    @cached_property
    def _code_digest(self) -> str | None:
        return compute_trainer_digest(self.learner, self.privacy)

    @cached_property
    def _signers(self) -> dict[str, Client]:
        return {name: self.federation.signer(name) for name in self.clients}

    @cached_property
    def _validation(self) -> Validation | None:
        return build_learner_validation(self.learner, self.validation, self.task_spec)
