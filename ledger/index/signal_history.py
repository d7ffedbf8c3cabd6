"""Each client's previous screening signals. The coordinator and the auditor both read them here, from the evidence."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple

import msgspec

from ledger.errors import DecodeError, MissingEvidenceError
from ledger.records.commands import Batch
from ledger.records.json_limits import decode_json
from ledger.records.parts import ARCHITECTURE_RULE, OnChainPolicy, UpdateValidity
from ledger.records.screening_report import decode_screening_report
from ledger.rules.context import RuleContext
from ledger.rules.state import LedgerState, StateTable
from ledger.storage.evidence import EvidenceStore

_REPUDIATED_RANGES = "repudiated-ranges"
_ARCHITECTURE = "architecture"


class _ScreeningSettings(msgspec.Struct, frozen=True):
    """The part of the on-chain policy that determines whether a round stores signals, and of which version."""

    screening: bool = True
    screening_version: int = 1


class _SignalSource(NamedTuple):
    """The location of a client's signals: entry `entry_index` of the screening report whose digest is `notes`."""

    round: int
    screening_version: int
    notes: bytes
    entry_count: int
    entry_index: int


class _Architecture(NamedTuple):
    """The head's architecture was adopted in round `origin`, and has been current since round `since` ended."""

    origin: int = 0
    since: int = 0


class SignalHistory:
    """Track each client's last screened update of a committed round, in tables of `state`."""

    def __init__(self, state: LedgerState) -> None:
        self._state = state
        self._sources = StateTable[int, _SignalSource](state, "signal-source", _SignalSource)

    def add_round(self, policy: OnChainPolicy, batches: Iterable[Batch]) -> None:
        """Register the batches of a committed round that ran under `policy`."""
        try:
            settings = decode_json(policy.settings, _ScreeningSettings)
        except msgspec.DecodeError:  # the audit reports an unreadable policy
            return
        for batch in batches if settings.screening else ():
            for index, entry in enumerate(batch.entries):
                if entry.intake == UpdateValidity.USABLE:
                    source = _SignalSource(
                        batch.round, settings.screening_version, batch.notes, len(batch.entries), index
                    )
                    self._sources[entry.client] = source

    def add_repudiations(self, context: RuleContext) -> None:
        """Register the rounds that an applied record repudiated, and any change of architecture that it made.

        Signals are moving averages, so those of every round from the repudiated one to the latest are invalid.
        """
        if any(event.kind in ("recovery", "rollback") for event in context.events):
            self._update_architecture(context.state)
        for event in context.events:
            if event.kind == "repudiate" and event.round is not None and context.state.rounds[event.round].batches:
                invalid_range = (event.round, context.state.progress.latest)
                self._state.write(_REPUDIATED_RANGES, [*self._get_invalid_ranges(), invalid_range])

    def find_invalidated(self, clients: Sequence[int]) -> set[int]:
        """Return those of `clients` whose previous signals derive from a repudiated round."""
        ranges = self._get_invalid_ranges()
        return {
            client
            for client, source in self._get_sources(clients if ranges else ()).items()
            if any(first <= source.round <= last for first, last in ranges)
        }

    def read_signals(
        self, evidence: EvidenceStore, clients: Sequence[int], screening_version: int
    ) -> dict[int, Mapping[str, int]]:
        """Return the previous signals of those of `clients` that have any under `screening_version`.

        Raises:
            MissingEvidenceError: a screening report that contains them is missing or altered.
            DecodeError: such a report cannot be decoded, or lacks a client's signals.
        """
        read_batch_signals = cache(partial(_read_batch_signals, evidence))
        signals: dict[int, Mapping[str, int]] = {}
        for client, source in self._get_sources(clients).items():
            if source.screening_version == screening_version:
                signals[client] = read_batch_signals(source.round, source.notes, source.entry_count)[source.entry_index]
                if not signals[client]:
                    raise DecodeError(f"The notes of round {source.round} hold no signals for client {client}.")
        return signals

    def _get_sources(self, clients: Sequence[int]) -> dict[int, _SignalSource]:
        self._sources.prefetch(clients)
        # Norms and losses are not comparable between architectures.
        since = self._get_architecture().since
        return {client: source for client in clients if (source := self._sources.get(client)) and source.round > since}

    def _update_architecture(self, state: LedgerState) -> None:
        origin = _find_architecture_origin(state, state.progress.head)
        if origin != self._get_architecture().origin:
            self._state.write(_ARCHITECTURE, _Architecture(origin, state.progress.latest))

    def _get_architecture(self) -> _Architecture:
        return self._state.read(_ARCHITECTURE, _Architecture) or _Architecture()

    def _get_invalid_ranges(self) -> list[tuple[int, int]]:
        return self._state.read(_REPUDIATED_RANGES, list[tuple[int, int]]) or []


def _find_architecture_origin(state: LedgerState, number: int) -> int:
    """Return the last ancestor of round `number`, itself included, that adopted a new architecture, or else 0."""
    state.rounds.prefetch(range(number + 1))
    while number:
        round_ = state.rounds[number]
        if round_.kind == "recovery" and round_.checkpoint and round_.checkpoint.rule == ARCHITECTURE_RULE:
            break
        number = round_.parent
    return number


def _read_batch_signals(
    evidence: EvidenceStore, round_number: int, digest: bytes, entry_count: int
) -> list[dict[str, int]]:
    try:
        return [entry.values for entry in decode_screening_report(evidence.get(digest), entry_count).entries]
    except (DecodeError, MissingEvidenceError) as error:
        raise type(error)(f"Screening needs the notes of round {round_number}. {error}") from error
