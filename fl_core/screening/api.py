"""The types that all screening versions share: settings, inputs, the custom signal interface, and results."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Protocol

from fl_core.model.tensors import ReadOnlyWeights
from fl_core.screening.summary import Baseline, UpdateSummary
from ledger.errors import FedLedgerError
from ledger.records.reasons import StoredReason


@dataclass(frozen=True)
class ScreeningSettings:
    """Configure the screening thresholds, as integer thousandths because the on-chain policy stores them.

    A penalty or a weight reduction starts at two thirds of its limit, is half at the limit and is complete at four
    thirds. Higher values are more lenient unless stated otherwise. docs/screening.md has each version's use of them.
    """

    clip: int = 3000
    """An update's norm is clipped to this multiple of the reference norm."""
    size_limit: int = 6000
    """The multiple of the reference norm at which an update is excluded."""
    weight_limit: int = 8000
    """Version 1 only: a client's sample count is capped at this multiple of the upper quartile of sample counts."""
    erosion_limit: int = 600
    """The harm to a classifier's validation predictions at which an update is excluded."""
    harm_limit: int = 800
    """The validation loss above the peer median at which an update is excluded."""
    setback_cut: int = 950
    """The maximum weight reduction for an update that opposes descent. Lower is more lenient."""
    copy_distance: int = 400
    """The maximum distance from an earlier client's update at which a noisy copy is detected. Lower is more lenient."""
    distance_limit: int = 500
    """From version 2: the limit on `peer_distance`."""
    opposition_limit: int = 450
    """From version 2: the limit on `opposition`."""
    collusion_limit: int = 600
    """From version 2: the limit on `collusion`."""

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if type(value) is not int or not 0 < value <= 10**9:
                raise FedLedgerError(f"The screening setting {name} is {value!r}. Give a whole number from 1 to 10^9.")


VERSION_2_SETTINGS = ("distance_limit", "opposition_limit", "collusion_limit")

CUSTOM_SIGNAL_PREFIX = "custom."
"""The name prefix under which a custom signal is stored. Its value is a penalty from 0 to 1000."""

SignalColumns = dict[str, Sequence[int]]
"""For each signal's name, one value per candidate."""


def to_signal_rows(columns: SignalColumns) -> list[dict[str, int]]:
    """Return, for each candidate, its value in each of `columns`."""
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


@dataclass(frozen=True, slots=True)
class Candidate:
    """Describe one authenticated, well-formed update."""

    client: int
    """The enrollment number. A round's candidates are in ascending order of it."""
    samples: int
    metrics: Mapping[str, int]
    """The metrics that the client reported, in millionths."""
    summary: UpdateSummary
    load: Callable[[], ReadOnlyWeights]
    """Loads the full update. Keep one in memory at a time: all of them together may not fit."""
    previous: Mapping[str, int] = field(default_factory=dict)
    """This client's signals in its last scored round."""
    quarantined: bool = False


@dataclass(frozen=True)
class SignalInfo:
    """Describe a signal, and whether an audit can recompute it."""

    name: str
    """The key of this signal's value."""
    version: int
    recomputable: bool
    tolerance: int
    """The maximum difference between an auditor's value and the stored one."""


class Signal(Protocol):
    """Define a custom screening signal. The audit log records it as asserted, under `custom.NAME`."""

    @property
    def name(self) -> str:
        """Return the signal's name: 1 to 48 printable characters."""

    @property
    def version(self) -> int:
        """Return the version number that is stored with the signal."""

    def measure(self, baseline: Baseline, candidates: Sequence[Candidate]) -> Sequence[int]:
        """Return one penalty per candidate, from 0 (none) to 1000. Above 500 the update is excluded."""


@dataclass(frozen=True)
class Asserted:
    """Supply a signal that was measured elsewhere, such as device health."""

    name: str
    concerns: Mapping[int, int]
    """The penalty from 0 to 1000, by enrollment number."""
    version: int = 1

    def measure(self, baseline: Baseline, candidates: Sequence[Candidate]) -> Sequence[int]:
        """Return each candidate's value in `concerns`, or 0 if it has none."""
        return [self.concerns.get(candidate.client, 0) for candidate in candidates]


@dataclass(frozen=True)
class ScreeningResult:
    """Hold the signals that were measured in one round."""

    signals: list[SignalInfo]
    """The signals that ran."""
    values: list[dict[str, int]]
    """For each candidate, the value of every signal that ran."""
    logits: bytes | None = None
    """The encoded validation outputs from which an audit recomputes the validation signals, if the version has them."""


@dataclass(frozen=True)
class UpdateScore:
    """Hold the result of scoring one update."""

    score: int
    """Trust in this update, from 0 to 1000."""
    share: int
    """The fraction of its aggregation weight that the client keeps, in thousandths."""
    scale: int
    """The clipping factor for the update's difference from the base model, in millionths."""
    reasons: tuple[StoredReason, ...]
