"""Format the defence benchmark's outcomes as the Markdown tables of docs/benchmarks.md."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from statistics import fmean

from benchmarks.defence_parts import PARTS, Case
from benchmarks.defence_trials import Outcome, Trial
from fedledger.simulation.comparison import NO_ATTACK

LEGEND = "Cells give the points lost against FedAvg over the honest clients alone: mean / worst trial."

type TableRow = dict[str, str]


@dataclass(frozen=True)
class CaseResults:
    """Hold the outcomes of one case, and those of the baselines on the same splits."""

    case: Case
    outcomes: Mapping[Trial, Outcome]
    baselines: Mapping[str, Sequence[Outcome]]


def format_part(name: str, results: Sequence[CaseResults], data: Sequence[str]) -> str:
    """Return the title and table of the part `name`, with a column for each data set in `data`."""
    results = [result for result in results if result.outcomes]
    if name == "ablation":
        rows = _build_ablation_rows(results)
    elif name == "quarantine":
        rows = [row for result in results for row in _build_quarantine_rows(result, data)]
    else:
        rows = [_build_loss_row(result, data) for result in results]
    return f"### {PARTS[name].title}\n\n{_format_table(rows) if rows else 'No trial has run.'}\n"


def _build_loss_row(results: CaseResults, data: Sequence[str]) -> TableRow:
    case = results.case
    outcomes = list(results.outcomes.values())
    is_attacked = case.attack != NO_ATTACK
    row = {"Attack": f"`{case.attack}`"} if is_attacked else {"Sites": case.layout or "Dirichlet"}
    row |= {"Defence": case.defence, "Trials": str(len(outcomes))}
    row |= _format_by_data(results, data, _format_losses)
    if not is_attacked:
        row["At any round"] = _format_losses(outcomes, "worst_round_loss")
    row["Reference"] = f"{fmean(outcome.reference_percent for outcome in outcomes):.1f}%"
    if is_attacked:
        row["Attackers quarantined"] = _format_caught(outcomes)
    row["Honest ever quarantined"] = _format_ratio(outcomes, "result.wronged", "result.honest")
    return row | {name: _format_losses(baseline) for name, baseline in results.baselines.items()}


def _build_quarantine_rows(results: CaseResults, data: Sequence[str]) -> list[TableRow]:
    def format_heavy_flippers(outcomes: Sequence[Outcome]) -> str:
        return _format_ratio(outcomes, "heavy_flippers_caught", "heavy_flippers")

    title = f"`{results.case.attack}`"
    formatters = {title: _format_caught}
    if any(outcome.heavy_flippers for outcome in results.outcomes.values()):
        formatters[f"{title}, a tenth of their rows or more"] = format_heavy_flippers
    return [
        {"Quarantined at the end": label} | _format_by_data(results, data, formatter)
        for label, formatter in formatters.items()
    ]


def _build_ablation_rows(results: Sequence[CaseResults]) -> list[TableRow]:
    rows = []
    for signal in dict.fromkeys(result.case.disabled_signal for result in results):
        selected = [result for result in results if result.case.disabled_signal == signal]
        row = {"Signal dropped": f"`{signal}`" if signal else "None"}
        for result in selected:
            outcomes = list(result.outcomes.values())
            title = result.case.layout or f"`{result.case.attack}`, {result.case.defence}"
            caught = _format_caught(outcomes)
            row[title] = _format_losses(outcomes) + (f" ({caught})" if caught else "")
        pooled = [outcome for result in selected for outcome in result.outcomes.values()]
        rows.append(row | {"Honest ever quarantined": _format_ratio(pooled, "result.wronged", "result.honest")})
    return rows


def _format_by_data(
    results: CaseResults, data: Sequence[str], formatter: Callable[[Sequence[Outcome]], str]
) -> TableRow:
    row = {
        name: formatter([outcome for trial, outcome in results.outcomes.items() if trial.split.data == name])
        for name in data
    }
    return row | {"All": formatter(list(results.outcomes.values()))}


def _format_losses(outcomes: Sequence[Outcome], field: str = "loss") -> str:
    losses = [getattr(outcome, field) for outcome in outcomes]
    return f"{fmean(losses):z.1f} / {max(losses):z.1f}" if losses else ""


def _format_caught(outcomes: Sequence[Outcome]) -> str:
    return _format_ratio(outcomes, "result.caught", "result.attackers")


def _format_ratio(outcomes: Sequence[Outcome], numerator: str, denominator: str) -> str:
    total = sum(map(attrgetter(denominator), outcomes))
    return f"{sum(map(attrgetter(numerator), outcomes))} of {total}" if total else ""


def _format_table(rows: Sequence[TableRow]) -> str:
    def format_line(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |"

    header = list(dict.fromkeys(title for row in rows for title in row))
    lines = (format_line(row.get(title, "") for title in header) for row in rows)
    return "\n".join([format_line(header), "|---" * len(header) + "|", *lines])
