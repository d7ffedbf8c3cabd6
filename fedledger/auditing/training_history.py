"""How a checkpoint was trained: the configuration and the signed claims of each round whose updates it contains."""

from dataclasses import dataclass

from fedledger.queries.training import ConfigInfo, read_claims, read_config
from fl_core.audit import ReplayedHistory
from fl_core.model.lineage import SourceRound
from ledger.storage.evidence import EvidenceStore


@dataclass(frozen=True)
class TrainingUpdate:
    """A whitelisted update, with the `metrics` and the digests of `datasets` and `code` that its client signed."""

    client: str
    samples: int
    metrics: dict[str, float]
    datasets: list[str]
    code: str | None


@dataclass(frozen=True)
class TrainingRound:
    """A round whose `updates` are in a model. `config` is None if the round records none."""

    round: int
    config: ConfigInfo | None
    updates: list[TrainingUpdate]


def describe_training_round(history: ReplayedHistory, evidence: EvidenceStore, source: SourceRound) -> TrainingRound:
    """Describe the round `source`, without the updates that it excludes."""
    entries = [
        entry
        for entry, decision in history.get_decisions(source.round)
        if decision.weight and entry.client not in source.without
    ]
    clients = history.get_state().clients.get_many([entry.client for entry in entries])
    commands = (record.body for record in history.get_round_records(source.round).values())
    return TrainingRound(
        source.round,
        read_config(evidence, commands),
        [
            TrainingUpdate(client.name, entry.samples, **vars(read_claims(evidence, entry.update)))
            for client, entry in zip(clients, entries, strict=True)
        ],
    )
