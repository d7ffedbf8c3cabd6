"""Measure screening under simulated attacks, in points lost against FedAvg over the honest clients alone."""

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click
import msgspec
from threadpoolctl import threadpool_limits

from benchmarks.defence_parts import PARTS, Case, Part
from benchmarks.defence_splits import SOURCES, list_splits
from benchmarks.defence_tables import LEGEND, CaseResults, format_part
from benchmarks.defence_trials import Outcome, Trial, run_trial
from benchmarks.harness import json_option, print_results
from fl_core import parallel

_MEMORY_DIRECTORY = Path("/dev/shm")

type CaseTrials = Mapping[Case, Sequence[Trial]]


def plan_part(part: Part, data: Sequence[str], first_seed: int, repetitions: int) -> CaseTrials:
    """Return the trials of each case of `part`, without those of its baselines."""
    return {
        case: [
            trial
            for repetition in range(repetitions)
            for trial in case.iter_trials(list_splits(first_seed, repetition), repetition)
            if trial.split.data in data
        ]
        for case in part.cases
    }


def list_trials(plans: Mapping[str, CaseTrials]) -> list[Trial]:
    """Return the distinct trials of `plans` and their baselines, ordered by split so that workers reuse each split."""
    trials = (
        trial._replace(defence=defence)
        for name, plan in plans.items()
        for case_trials in plan.values()
        for trial in case_trials
        for defence in (trial.defence, *PARTS[name].baselines)
    )
    return sorted(dict.fromkeys(trials), key=lambda trial: trial.split.seed)


def collect_results(part: Part, plan: CaseTrials, outcomes: Mapping[Trial, Outcome]) -> Iterator[CaseResults]:
    """Yield the available outcomes of each case in `plan`."""
    for case, trials in plan.items():
        baselines = {
            name: [outcomes[key] for trial in trials if (key := trial._replace(defence=name)) in outcomes]
            for name in part.baselines
        }
        yield CaseResults(case, {trial: outcomes[trial] for trial in trials if trial in outcomes}, baselines)


def run_trials(trials: Sequence[Trial], worker_count: int, resume: Path | None) -> dict[Trial, Outcome]:
    """Run `trials` in `worker_count` processes, appending each outcome to the file `resume`."""
    outcomes = {}
    with ProcessPoolExecutor(worker_count, initializer=_configure_worker) as executor:
        results = executor.map(run_trial, trials, buffersize=4 * worker_count)
        for trial, outcome in zip(trials, results, strict=True):
            outcomes[trial] = outcome
            label = ", ".join(map(str, (*trial.split, *filter(None, trial[1:]))))
            click.echo(f"{len(outcomes)} of {len(trials)}: {label}: {outcome.loss:z.1f} points lost", err=True)
            if resume:
                with resume.open("ab") as file:
                    file.write(msgspec.json.encode((trial, outcome)) + b"\n")
    return outcomes


def read_outcomes(path: Path | None) -> dict[Trial, Outcome]:
    """Return the outcomes that `run_trials` appended to `path`, if it exists."""
    lines = path.read_bytes().splitlines() if path and path.exists() else []
    try:
        return dict(msgspec.json.decode(line, type=tuple[Trial, Outcome]) for line in lines)
    except msgspec.DecodeError as error:
        raise click.UsageError(f"{path} has a line that is not a trial of this benchmark: {error}") from error


def _configure_worker() -> None:
    """Use one thread, and keep the temporary homes in memory, where `fsync` is free."""
    if _MEMORY_DIRECTORY.is_dir():
        tempfile.tempdir = str(_MEMORY_DIRECTORY)
    threadpool_limits(1)
    parallel.WORKER_COUNT = 1


@click.command(help=__doc__)
@click.option(
    "--part", "parts", type=click.Choice(list(PARTS)), multiple=True, default=list(PARTS), help="[default: all]"
)
@click.option("--data", type=click.Choice(list(SOURCES)), multiple=True, default=list(SOURCES), help="[default: all]")
@click.option("--seeds", type=click.IntRange(1), default=1, show_default=True, help="Repetitions of every split.")
@click.option("--first-seed", type=click.IntRange(0), default=0, show_default=True, help="The first split's seed.")
@click.option("--workers", type=click.IntRange(1), default=os.process_cpu_count(), help="[default: one per CPU]")
@click.option("--resume", type=click.Path(dir_okay=False, path_type=Path), help="Keep trials here; skip those it has.")
@click.option("--report-only", is_flag=True, help="Run nothing, and report what --resume holds.")
@json_option
def main(
    parts: Sequence[str],
    data: Sequence[str],
    seeds: int,
    first_seed: int,
    workers: int,
    resume: Path | None,
    report_only: bool,
    as_json: bool,
) -> None:
    plans = {name: plan_part(PARTS[name], data, first_seed, seeds) for name in parts}
    trials = list_trials(plans)
    outcomes = read_outcomes(resume)
    if not report_only:
        outcomes |= run_trials([trial for trial in trials if trial not in outcomes], workers, resume)
    outcomes = {trial: outcomes[trial] for trial in trials if trial in outcomes}
    cpu_minutes = sum(outcome.cpu_seconds for outcome in outcomes.values()) / 60
    if as_json:
        records = [
            trial._asdict() | {"split": trial.split._asdict()} | msgspec.to_builtins(outcome)
            for trial, outcome in outcomes.items()
        ]
        print_results({"planned": len(trials), "cpu_minutes": cpu_minutes, "trials": records}, as_json)
        return
    click.echo(f"{len(outcomes)} of {len(trials)} trials, {cpu_minutes:.1f} CPU-minutes. {LEGEND}\n")
    for name, plan in plans.items():
        click.echo(format_part(name, list(collect_results(PARTS[name], plan, outcomes)), data))


if __name__ == "__main__":
    main()
