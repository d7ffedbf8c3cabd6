"""Run the scan's tests over sliding windows of rounds, and then find every client and round with a detected pattern."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from fl_core.forensics.backdoors.change_test import find_changes
from fl_core.forensics.backdoors.detection import Detection
from fl_core.forensics.backdoors.peer_test import EARLY_UPDATE_COUNT, find_outlier_groups
from fl_core.forensics.backdoors.subspace import EPSILON, DeltaBatch

type RoundReader = Callable[[], Iterable[Mapping[str, DeltaBatch]]]
"""Returns each round's sketches by tensor name, oldest first."""

_WINDOW_ROUND_COUNT = 10
_LOOKAHEAD_ROUND_COUNT = 3
_VISIBLE_RATIO = 10.0
# A client has a detected direction if its energy reaches the detected energy to this power. The reference's is 1.
_ONSET_EXPONENT = 0.5
_LATER_EXPONENT = 0.8  # in other rounds than a change's own, which offer more chances of a false positive


class Suspect(NamedTuple):
    """Hold a client whose updates to `tensor` have the direction of `detection` in `rounds`.

    `onset` is the round in which the direction appeared, or None if the client's updates may always have had it.
    """

    client: int
    tensor: str
    detection: Detection
    rounds: list[int]
    onset: int | None


def find_suspects(read_rounds: RoundReader, is_convolutional: bool) -> list[Suspect]:
    """Return the suspects in enrollment order. `read_rounds` is called a second time if a test detects anything."""
    scanners: dict[str, _LayerScanner] = defaultdict(lambda: _LayerScanner(is_convolutional))
    for batches in read_rounds():
        for tensor, batch in batches.items():
            scanners[tensor].add_round(batch)
    profiles = [
        _EnergyProfile(tensor, detection) for tensor, scanner in scanners.items() for detection in scanner.finish_scan()
    ]
    scanners.clear()
    for batches in read_rounds() if profiles else ():
        for profile in profiles:
            if profile.tensor in batches:
                profile.add_round(batches[profile.tensor])
    suspects_by_client: dict[int, list[Suspect]] = defaultdict(list)
    for profile in profiles:
        for suspect in profile.list_suspects():
            suspects_by_client[suspect.client].append(suspect)
    return [_merge_suspects(suspects) for _, suspects in sorted(suspects_by_client.items())]


def _merge_suspects(suspects: list[Suspect]) -> Suspect:
    """Merge the results for one client: keep the strongest detection, the earliest onset and every round."""
    strongest = max(suspects, key=lambda suspect: suspect.detection.ratio)
    rounds = sorted({number for suspect in suspects for number in suspect.rounds})
    onset = min((suspect.onset for suspect in suspects if suspect.onset is not None), default=None)
    # A pattern that was visible before the change means that the attack began earlier, at an unknown round.
    return strongest._replace(rounds=rounds, onset=onset if onset == rounds[0] else None)


class _LayerScanner:
    """Run both tests on one tensor, with at most `_WINDOW_ROUND_COUNT` rounds in memory."""

    def __init__(self, is_convolutional: bool) -> None:
        self._is_convolutional = is_convolutional
        self._window: deque[DeltaBatch] = deque(maxlen=_WINDOW_ROUND_COUNT)
        self._update_counts: Counter[int] = Counter()
        self._pending_change_count = 0
        self._pending_peer_count = 0
        self._detections: list[Detection] = []

    def add_round(self, batch: DeltaBatch) -> None:
        if self._window and self._window[-1].deltas.shape[1:] != batch.deltas.shape[1:]:
            self.finish_scan()  # an adopted model changed the tensor's shape
            self._window.clear()
        self._window.append(batch)
        self._pending_change_count += 1
        self._pending_peer_count += 1
        if self._pending_change_count > _LOOKAHEAD_ROUND_COUNT:
            self._run_change_test()
        if self._pending_peer_count == _WINDOW_ROUND_COUNT:
            self._run_peer_test()

    def finish_scan(self) -> list[Detection]:
        while self._pending_change_count:
            self._run_change_test()
        if self._pending_peer_count:
            self._run_peer_test()
        return self._detections

    def _run_change_test(self) -> None:
        batches = list(self._window)
        index = len(batches) - self._pending_change_count
        self._detections += find_changes(batches[:index], batches[index], batches[index + 1 :])
        self._pending_change_count -= 1

    def _run_peer_test(self) -> None:
        """Test the whole window, so that the last one overlaps the one before it instead of being short."""
        window = DeltaBatch.concatenate(self._window)
        pending_clients = window.clients[window.rounds >= self._window[-self._pending_peer_count].rounds[0]].tolist()
        new_clients = {client for client in pending_clients if self._update_counts[client] < EARLY_UPDATE_COUNT}
        self._update_counts.update(pending_clients)
        self._detections += find_outlier_groups(window, new_clients, self._is_convolutional)
        self._pending_peer_count = 0


class _EnergyProfile:
    """Collect every update's energy along a detected direction."""

    def __init__(self, tensor: str, detection: Detection) -> None:
        self.tensor = tensor
        self._detection = detection
        self._energies: dict[int, dict[int, float]] = defaultdict(dict)
        self._medians: dict[int, float] = {}

    def add_round(self, batch: DeltaBatch) -> None:
        direction = self._detection.excess.direction
        if batch.deltas.shape[-1] != len(direction):
            return
        number = int(batch.rounds[0])
        energies = batch.compute_energies(direction)
        peer_energies = energies[~np.isin(batch.clients, self._detection.clients)]
        self._medians[number] = float(np.median(peer_energies)) + EPSILON if peer_energies.size else 1.0
        for client, energy in zip(batch.clients.tolist(), energies.tolist(), strict=True):
            self._energies[client][number] = energy

    def list_suspects(self) -> list[Suspect]:
        suspects = []
        for client, energies in self._energies.items():
            onset = self._find_onset(energies)
            is_detected = client in self._detection.clients
            if is_detected and self._detection.test == "change":
                onset = self._detection.round
            if is_detected or onset is not None:
                rounds = [
                    number for number, energy in energies.items() if number == onset or self._is_visible(number, energy)
                ] or [max(energies, key=energies.__getitem__)]
                # A client's first stored update has no earlier one to differ from.
                onset = None if onset == next(iter(energies)) else onset
                suspects.append(Suspect(client, self.tensor, self._detection, rounds, onset))
        return suspects

    def _is_visible(self, number: int, energy: float) -> bool:
        return bool(energy >= max(_VISIBLE_RATIO * self._medians[number], self._detection.energy**_ONSET_EXPONENT))

    def _find_onset(self, energies: Mapping[int, float]) -> int | None:
        """Return the first round in which a client's `energies` rise abruptly to near the detected energy."""
        detection = self._detection
        previous_energy = 0.0
        for number, energy in energies.items():
            is_simultaneous = detection.test == "change" and number == detection.round
            min_energy = detection.energy ** (_ONSET_EXPONENT if is_simultaneous else _LATER_EXPONENT)
            if energy >= max(min_energy, _VISIBLE_RATIO * max(previous_energy, self._medians[number])):
                return number
            previous_energy = max(previous_energy, energy)
        return None
