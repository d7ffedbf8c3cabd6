"""Read access to a committed round's updates in the evidence store."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial

from fl_core.aggregation import SELECTING_RULES, Contribution, run_aggregation_step, select_updates
from fl_core.aggregation.sample_caps import compute_aggregation_weight
from fl_core.aggregation.variable_shapes import create_decoder
from fl_core.coordinator.scoring import build_contribution
from fl_core.model.checkpoints import get_checkpoint
from fl_core.model.codecs import UpdateDecoder
from fl_core.model.lineage import SourceRound
from fl_core.model.model_storage import read_model_bytes
from fl_core.model.tensors import Weights
from fl_core.policy import Policy
from ledger.errors import FedLedgerError
from ledger.records.messages import UpdateHeader
from ledger.records.parts import BatchEntry, Decision
from ledger.records.signed import parse_signed_message
from ledger.rules.state import LedgerState
from ledger.storage.evidence import EvidenceStore

# A round's entries with the contract's decisions, from the index or from an audit's own replay.
DecisionLookup = Callable[[int], Sequence[tuple[BatchEntry, Decision]]]


class StoredRound:
    """Read the round `source`, without the clients that it removes.

    It keeps no reference to `state`, so it stays usable after the home's lock is released.
    """

    def __init__(
        self, state: LedgerState, evidence: EvidenceStore, get_decisions: DecisionLookup, source: SourceRound
    ) -> None:
        self._evidence = evidence
        self._round = state.rounds[source.round]
        self.number = source.round
        self.pruned = self._round.pruned
        self._parent = get_checkpoint(state, self._round.parent)
        self.base_digest = self._parent.model
        self.decided_entries = [
            (entry, decision) for entry, decision in get_decisions(source.round) if entry.client not in source.without
        ]
        self.clients = state.clients.get_many([entry.client for entry, _ in self.decided_entries])

    @cached_property
    def policy(self) -> Policy:
        """Return the policy that was in force in this round."""
        return Policy.from_on_chain(self._round.terms)

    def read_base(self) -> UpdateDecoder:
        """Read the round's base model, as a decoder for its updates."""
        return create_decoder(self.policy, read_model_bytes(self._evidence, self._parent))

    def read_comparable_base(self) -> UpdateDecoder:
        """Like `read_base`, but raise FedLedgerError if the round's updates may have other shapes than the base."""
        if self.policy.variable_shapes:
            raise FedLedgerError(f"Round {self.number} has variable_shapes, so its updates cannot be compared.")
        return self.read_base()

    def read_update_header(self, entry: BatchEntry) -> UpdateHeader:
        """Read the header of the update in `entry`, without verifying its signature."""
        return parse_signed_message(self._evidence.get(entry.update), UpdateHeader).body

    def load_update(self, base: UpdateDecoder, entry: BatchEntry) -> Weights:
        """Read and decode the weights of the update in `entry`."""
        update = self.read_update_header(entry)
        return base.decode(update.codec, self._evidence.get(update.tensors))

    def compute_weights(self) -> dict[int, int]:
        """Return the aggregation weight of each whitelisted client."""
        return {
            entry.client: compute_aggregation_weight(self.policy, client, entry, decision)
            for client, (entry, decision) in zip(self.clients, self.decided_entries, strict=True)
            if decision.weight
        }

    def build_whitelist(self, base: UpdateDecoder) -> dict[int, Contribution]:
        """Return the contributions with a nonzero weight, by client in enrollment order."""
        weights = self.compute_weights()
        return {
            entry.client: build_contribution(
                partial(self.load_update, base, entry), entry, weights[entry.client], self.policy
            )
            for entry, decision in self.decided_entries
            if decision.weight
        }

    def find_aggregated_clients(self) -> set[int]:
        """Return the whitelisted clients that the round's rule did not drop.

        Under Krum or Bulyan this reads every update, and raises `MissingEvidenceError` if one is pruned or lost.
        """
        if self.policy.rule not in SELECTING_RULES:
            return {entry.client for entry, decision in self.decided_entries if decision.weight}
        base = self.read_base()
        whitelist = self.build_whitelist(base)

        def select_clients(
            weights: Weights, updates: Sequence[Contribution], start: Weights
        ) -> tuple[Weights, set[int]]:
            selected = set(select_updates(self.policy, weights, updates))
            return start, {client for client, update in zip(whitelist, updates, strict=True) if update in selected}

        return run_aggregation_step(self.policy, base.weights, list(whitelist.values()), select_clients, base.weights)[
            1
        ]
