"""Detection of Sybil groups in the committed rounds."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

from fedledger.forensics.stored_rounds import load_round
from fedledger.formatting import format_count
from fedledger.queries import to_datetime
from fl_core.forensics.sybils import SignalsByClient, find_sybil_clusters, recompute_signals
from fl_core.model.lineage import SourceRound
from ledger.errors import DecodeError, MissingEvidenceError
from ledger.ledger import Ledger
from ledger.records.commands import Enroll
from ledger.records.screening_report import decode_screening_report
from ledger.rules.state import RoundPhase

_ENROLLMENT_WINDOW_MS = 3_600_000


@dataclass(frozen=True)
class SybilGroup:
    """Clients with near-identical updates.

    `original` enrolled first. It may be an honest client that the `copies` imitate, so `blacklist` never bans it.
    """

    original: str
    copies: list[str]
    rounds: list[int]
    sponsors: list[str]
    first_enrolled: datetime
    last_enrolled: datetime

    @property
    def evidence(self) -> str:
        """Return a one-line summary of the similarity, sponsors and enrollment times."""
        return (
            f"{format_count(len(self.copies), 'client')} sent updates like {self.original}'s "
            f"in {format_count(len(self.rounds), 'round')} "
            f"from {self.rounds[0]} to {self.rounds[-1]}; sponsored by {', '.join(self.sponsors)}; "
            f"enrolled within {(self.last_enrolled - self.first_enrolled).total_seconds():.0f} s"
        )


def find_sybil_groups(ledger: Ledger) -> list[SybilGroup]:
    """Find Sybil groups in all committed rounds, including superseded ones and excluding repudiated ones."""
    with ledger.open_view() as view:
        state = view.state
        clients = state.clients.get_many(range(state.client_count))
        members = state.members.get_many(range(state.council.seats))
        enrollment_times = [
            record.header.time
            for _, _, record in view.records.get_by_command(Enroll)
            if isinstance(record.body, Enroll)
            for _ in record.body.clients
        ]
        rounds = state.rounds.get_many(range(state.progress.latest + 1)) if state.is_initialized else []

    def are_related(first: int, second: int) -> bool:
        is_within_window = abs(enrollment_times[first] - enrollment_times[second]) <= _ENROLLMENT_WINDOW_MS
        return is_within_window and clients[first].sponsor == clients[second].sponsor

    committed_rounds = [
        number for number, round_ in enumerate(rounds) if round_.batches and round_.phase == RoundPhase.COMMITTED
    ]
    return [
        SybilGroup(
            original=clients[group.clients[0]].name,
            copies=[clients[number].name for number in group.clients[1:]],
            rounds=group.duplicate_rounds,
            sponsors=sorted({members[clients[number].sponsor].name for number in group.clients}),
            first_enrolled=to_datetime(min(enrollment_times[number] for number in group.clients)),
            last_enrolled=to_datetime(max(enrollment_times[number] for number in group.clients)),
        )
        for group in find_sybil_clusters(
            ((number, _load_signals(ledger, number)) for number in committed_rounds), are_related
        )
    ]


def _load_signals(ledger: Ledger, number: int) -> SignalsByClient:
    with ledger.open_view() as view:
        batches = view.records.get_batches(number)
        pruned = view.state.rounds[number].pruned
    signals: dict[int, dict[str, int]] = {}
    for batch, _ in batches:
        with suppress(DecodeError, MissingEvidenceError):  # the audit reports it
            screened_entries = decode_screening_report(ledger.evidence.get(batch.notes), len(batch.entries)).entries
            signals |= {
                entry.client: screened.values
                for entry, screened in zip(batch.entries, screened_entries, strict=True)
                if screened.values
            }
    return signals if signals or pruned else recompute_signals(load_round(ledger, SourceRound(number)))
