"""The screening versions. The on-chain policy selects one, for the coordinator and the auditor alike."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

from fl_core.screening import v1, v2
from fl_core.screening.api import ScreeningResult, ScreeningSettings, SignalColumns, SignalInfo, UpdateScore


@dataclass(frozen=True)
class ScreeningVersion:
    """Hold one version: its `built_in` signals, their measurement in a round, and the scoring of one update."""

    built_in: Mapping[str, SignalInfo]
    measure_signals: Callable[..., ScreeningResult]
    compute_score: Callable[[Mapping[str, int], ScreeningSettings], UpdateScore]
    measure_from_outputs: Callable[..., SignalColumns] | None = None
    """Measures the validation signals from stored validation outputs. None if the version stores none."""

    @cached_property
    def tolerances(self) -> dict[str, int]:
        """Return the maximum difference from the stored value that an audit allows, for each recomputable signal."""
        return {name: signal.tolerance for name, signal in self.built_in.items() if signal.recomputable}


# A release appends to this table and never changes an entry.
SCREENING_VERSIONS = {
    1: ScreeningVersion(v1.BUILT_IN_SIGNALS, v1.measure_signals, v1.compute_score),
    2: ScreeningVersion(v2.SIGNALS, v2.measure_signals, v2.compute_score, v2.measure_validation_signals),
}


def get_screening_version(version: int) -> ScreeningVersion:
    """Return the implementation of a `Policy.screening_version`, which the policy has validated."""
    return SCREENING_VERSIONS[version]
