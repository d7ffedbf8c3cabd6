"""Loss attribution: rank clients by the loss they added on given rows, and flag those that label skew does not explain.

An honest client that holds mostly one class also shifts every row toward that class. So each round regresses influence
on skew over the clients that are not suspects, and each client is scored by its residual.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fl_core.forensics.influence import RoundInfluence
from fl_core.forensics.label_flips import find_label_flippers
from fl_core.screening.summary import BoolArray, FloatArray

SimilarityFunction = Callable[[BoolArray], Sequence[FloatArray]]
"""Maps a suspect mask to each round's similarities between its updates and the suspects' updates."""

_FALSE_POSITIVE_RATE = 3e-4
_EXCLUDED_FRACTION = 0.4
_PASS_COUNT = 4
_EPSILON = 1e-12


@dataclass(frozen=True)
class ClientAttribution:
    """Hold one client's attribution.

    `harm` is the first-order increase in loss on the rows that the client caused, beyond what its label skew explains.
    `excess` is the z-score of its updates against the other clients', independent of its aggregation weight.
    `flips_labels` makes it a suspect whatever its `excess`.
    """

    client: str
    harm: float
    excess: float
    suspect: bool
    flips_labels: bool = False


@dataclass(frozen=True)
class Trace:
    """Hold the result of a trace.

    `ranking` lists the suspects and then the other clients, each by descending `harm`. `skipped` lists the pruned
    rounds.
    """

    round: int
    suspects: list[str]
    first_bad_round: int | None
    last_clean_checkpoint: int | None
    ranking: list[ClientAttribution]
    skipped: list[int]


class LossAttribution:
    """Attribute the loss over `rounds` to clients. The result arrays are indexed by enrollment number."""

    def __init__(
        self,
        rounds: Sequence[RoundInfluence],
        final_projection: float,
        client_count: int,
        compute_similarity: SimilarityFunction,
    ) -> None:
        self._rounds = rounds
        self._client_count = client_count
        # Once the global model has a backdoor, every update has it. Rounds in which the loss grew are most informative.
        self._round_weights = _compute_round_weights(
            np.diff([*(round_.base_projection for round_ in rounds), final_projection]), uniform_weight=1
        )
        self.participant_mask = self._sum_by_client([np.ones(len(round_.clients)) for round_ in rounds]) > 0
        spread = self._average_by_client([round_.spread for round_ in rounds])
        self._noise = np.sqrt(spread + spread.max() / 100) if spread.any() else np.ones(client_count)
        suspects, self.z_scores = self._find_suspects()
        if suspects.any():
            # Honest training can raise the same loss before any attack, so repeat with rounds weighted by the suspects'
            # influence.
            self._round_weights = _compute_round_weights(
                [self._compute_suspect_influence(suspects, round_) for round_ in rounds], uniform_weight=0.3
            )
            more_suspects, z_scores = self._find_suspects()
            suspects = suspects | more_suspects
            self.z_scores = np.maximum(self.z_scores, z_scores)
        flip_rounds = find_label_flippers(
            (round_.round, int(client), signals)
            for round_ in rounds
            for client, signals in zip(round_.clients, round_.flips, strict=False)
        )
        self.flipper_mask = np.isin(np.arange(client_count), list(flip_rounds))
        suspects = self._add_similar_clients(suspects, compute_similarity)
        self.suspect_mask = suspects | self.flipper_mask
        residuals = [self._compute_residuals(round_, self.suspect_mask) for round_ in rounds]
        self.attributed_loss = self._sum_by_client(
            [
                round_.shares * residual * self._noise[round_.clients]
                for round_, residual in zip(rounds, residuals, strict=True)
            ]
        )
        first_rounds = [self._find_first_bad_round(suspects, residuals), *flip_rounds.values()]
        self.first_bad_round = min((number for number in first_rounds if number is not None), default=None)

    def _find_suspects(self) -> tuple[BoolArray, FloatArray]:
        # Attackers must not bias the fit, so the highest scores are excluded until the rest are homogeneous.
        score = self._average_by_client([round_.influence - round_.skew for round_ in self._rounds])
        is_excluded = np.zeros(self._client_count, bool)
        for step in range(2 * _PASS_COUNT):
            if step < _PASS_COUNT:
                is_excluded = score > np.quantile(score[self.participant_mask], 1 - _EXCLUDED_FRACTION, method="higher")
            score = self._average_by_client([self._compute_residuals(round_, is_excluded) for round_ in self._rounds])
            reference_scores = score[self.participant_mask & ~is_excluded]
            z_scores = _compute_z_scores(score, reference_scores)
            is_excluded = self.participant_mask & (z_scores > _compute_z_threshold(len(reference_scores)))
        return is_excluded, z_scores

    def _compute_suspect_influence(self, suspects: BoolArray, round_: RoundInfluence) -> float:
        is_suspect = suspects[round_.clients]
        return float(self._compute_residuals(round_, suspects)[is_suspect].mean()) if is_suspect.any() else 0

    def _add_similar_clients(self, suspects: BoolArray, compute_similarity: SimilarityFunction) -> BoolArray:
        """Add the clients whose updates resemble the suspects'. Shared skew can cause that, so also require z > 1."""
        for _ in range(_PASS_COUNT):
            others = self.participant_mask & ~suspects
            candidates = others & (self.z_scores > 1)
            if not (suspects.any() and candidates.any()):
                break
            similarity = self._average_by_client(compute_similarity(suspects))
            similarity = _compute_z_scores(similarity, similarity[others])
            # If no other client changes those weights, any change is an outlier, so compare with the suspects too.
            accomplices = candidates & (
                similarity > max(_compute_z_threshold(int(others.sum())), np.median(similarity[suspects]) / 20)
            )
            if not accomplices.any():
                break
            suspects = suspects | accomplices
        return suspects

    def _compute_residuals(self, round_: RoundInfluence, is_excluded: BoolArray) -> FloatArray:
        noise = self._noise[round_.clients]
        is_reference = ~is_excluded[round_.clients]
        design_matrix = np.column_stack([np.ones(len(noise)), round_.skew]) / noise[:, None]
        influence = round_.influence / noise
        if is_reference.sum() < 2 * design_matrix.shape[1] + 2:  # too few clients for a regression
            influence = (round_.influence - round_.skew) / noise
            return np.asarray(influence - (np.median(influence[is_reference]) if is_reference.any() else 0))
        inverse = np.linalg.pinv(design_matrix[is_reference].T @ design_matrix[is_reference], 1e-9)
        leverage = (design_matrix @ inverse * design_matrix).sum(axis=1)
        residual = influence - design_matrix @ inverse @ design_matrix[is_reference].T @ influence[is_reference]
        return np.asarray(residual / np.sqrt(np.where(is_reference, np.maximum(1 - leverage, 0.05), 1 + leverage)))

    def _find_first_bad_round(self, suspects: BoolArray, residuals: Sequence[FloatArray]) -> int | None:
        """Return the first round in which the suspects' z-score exceeds 5, extended backward while it exceeds 1.5."""
        round_z_scores = {}
        for round_, residual in zip(self._rounds, residuals, strict=True):
            if (is_suspect := suspects[round_.clients]).any():
                z_scores = (
                    _compute_z_scores(residual[is_suspect], residual[~is_suspect])
                    if (~is_suspect).any()
                    else np.array([np.inf])
                )
                round_z_scores[round_.round] = float(z_scores.sum() / np.sqrt(len(z_scores)))
        numbers = list(round_z_scores)
        first = next((index for index, number in enumerate(numbers) if round_z_scores[number] > 5), 0)
        while first and round_z_scores[numbers[first - 1]] > 1.5:
            first -= 1
        return numbers[first] if numbers else None

    def _sum_by_client(self, values: Sequence[FloatArray]) -> FloatArray:
        total = np.zeros(self._client_count)
        for round_, row in zip(self._rounds, values, strict=True):
            total[round_.clients] += row
        return total

    def _average_by_client(self, values: Sequence[FloatArray]) -> FloatArray:
        weights = [
            np.full(len(row), round_weight) for row, round_weight in zip(values, self._round_weights, strict=True)
        ]
        return self._sum_by_client([weight * row for weight, row in zip(weights, values, strict=True)]) / (
            self._sum_by_client(weights) + _EPSILON
        )


def _compute_round_weights(amounts: ArrayLike, uniform_weight: float) -> FloatArray:
    """Return round weights: 1 in proportion to the positive `amounts`, plus `uniform_weight` divided equally."""
    positive = np.maximum(amounts, 0)
    return np.asarray(positive / (positive.sum() + _EPSILON) + uniform_weight / len(positive))


def _compute_z_scores(values: FloatArray, reference: FloatArray) -> FloatArray:
    """Return z-scores against `reference`, using its spread below the median, which attackers do not affect."""
    median = np.median(reference)
    below = (reference - median)[reference < median]
    spread = np.sqrt(np.square(below).mean()) if below.size else 0
    return np.asarray((values - median) / (spread + 1e-6 * np.abs(values).max() + _EPSILON))


def _compute_z_threshold(reference_count: int) -> float:
    """Return the z-score threshold from Student's t distribution: the fewer reference clients, the higher it is."""
    from scipy.special import stdtrit

    return float(stdtrit(reference_count - 1, 1 - _FALSE_POSITIVE_RATE)) if reference_count > 1 else np.inf
