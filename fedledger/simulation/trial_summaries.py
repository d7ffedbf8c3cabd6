"""Summarize the trials of a comparison over their seeds, and plot the summaries."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from fedledger.simulation.comparison import TrialResult


@dataclass(frozen=True)
class TrialSummary:
    """Summarize one defense against one attack: counts are summed over seeds, and the test metrics are averaged."""

    attack: str
    defence: str
    trials: int
    measure: str
    mean: float
    lowest: float
    highest: float
    attackers: int
    caught: int
    honest: int
    wronged: int
    trigger: float | None
    triggered_accuracy: float | None
    worst_recall: float | None
    target_recall: float | None


def summarize_trials(trials: Iterable[TrialResult]) -> list[TrialSummary]:
    """Return one summary for each pair of attack and defense."""
    groups: dict[tuple[str, str], list[TrialResult]] = {}
    for trial in trials:
        groups.setdefault((trial.attack, trial.defence), []).append(trial)
    return [_summarize_group(group) for group in groups.values()]


def _summarize_group(trials: Sequence[TrialResult]) -> TrialSummary:
    first = trials[0]
    measure = "accuracy" if "accuracy" in first.test else "rmse"
    values = [trial.test[measure] for trial in trials]
    counts = {
        name: sum(getattr(trial, name) for trial in trials) for name in ("attackers", "caught", "honest", "wronged")
    }
    rates: dict[str, Any] = {
        name: _average_present([getattr(trial, name) for trial in trials])
        for name in ("trigger", "triggered_accuracy", "worst_recall", "target_recall")
    }
    return TrialSummary(
        first.attack, first.defence, len(trials), measure, fmean(values), min(values), max(values), **counts, **rates
    )


def _average_present(values: Sequence[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return fmean(present) if present else None


def plot_summaries(summaries: Sequence[TrialSummary], path: Path) -> None:
    """Save a plot to `path` with a band per attack and, in it, each defense's mean and range over the seeds."""
    from matplotlib.figure import Figure

    attacks = list(dict.fromkeys(summary.attack for summary in summaries))
    defenses = list(dict.fromkeys(summary.defence for summary in summaries))
    figure = Figure(figsize=(9, 1.6 + len(attacks) * (0.25 + 0.1 * len(defenses))), layout="constrained")
    axes = figure.subplots()
    points = []
    for index, defense in enumerate(defenses):
        defense_summaries = [summary for summary in summaries if summary.defence == defense]
        y_positions = [
            attacks.index(summary.attack) + 0.8 * (index + 0.5) / len(defenses) - 0.4 for summary in defense_summaries
        ]
        ranges = [
            [max(0, summary.mean - summary.lowest) for summary in defense_summaries],
            [max(0, summary.highest - summary.mean) for summary in defense_summaries],
        ]
        means = [summary.mean for summary in defense_summaries]
        points.append(axes.errorbar(means, y_positions, xerr=ranges, fmt="osD^vPX"[index % 7]).lines[0])
    for band in range(0, len(attacks), 2):
        axes.axhspan(band - 0.5, band + 0.5, color="0.94", zorder=0)
    axes.set_yticks(range(len(attacks)), attacks, parse_math=False)
    axes.set_ylim(len(attacks) - 0.5, -0.5)
    axes.set_xlabel(f"Test {summaries[0].measure} under simulated attacks: mean and range over seeds")
    axes.grid(axis="x", color="0.85")
    for text in figure.legend(points, defenses, loc="outside upper center", ncols=4, frameon=False).get_texts():
        text.set_parse_math(False)
    figure.savefig(path, dpi=150)
