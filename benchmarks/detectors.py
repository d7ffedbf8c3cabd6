"""Detectors trained in signed, screened rounds, compared with centralised gradient boosting on the same split."""

import json
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.metrics import f1_score
from xgboost import XGBClassifier, XGBRegressor

from benchmarks.detector_tasks import TASKS, UNSW, Task, read_dataset_table
from benchmarks.harness import json_option, measure_seconds, print_results
from fedledger import Federation
from fedledger.detectors import REFERENCE_SHARES, build_learner
from fedledger.detectors.detection import AdaptiveThreshold, Detector
from fedledger.detectors.hybrid import HybridLearner, TabularTransformer, summarize_windows
from fedledger.detectors.responses.responders import ResponseCosts, ScoreStream, ThresholdResponder, compute_mean_cost
from fedledger.detectors.responses.training import compare_responders, split_streams
from fedledger.models.inference import LoadedModel
from fedledger.simulation.runner import Simulation
from fedledger.tables.preprocessing import Preprocessing

Metrics = dict[str, float]
Measurement = Callable[[int], Metrics]  # takes a seed

_ROUNDS = {"cnn-lstm": 20, "cnn-lstm-transformer": 20, "hybrid": 10, "life-lstm": 30, "life-transformer": 30}


class DetectorBenchmark:
    """Caches each result in `directory`, so that an interrupted run resumes."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def list_measurements(self) -> dict[str, Measurement]:
        measurements: dict[str, Measurement] = {}
        for task in TASKS:
            for model in ("life-lstm", "life-transformer") if task == "cmapss" else ("cnn-lstm", "hybrid"):
                measurements[f"{task}/{model}"] = partial(self.measure_federated, task, model, "plain")
            measurements[f"{task}/boosting"] = partial(measure_boosting, task)
        measurements["unsw/cnn-lstm-transformer"] = partial(
            self.measure_federated, "unsw", "cnn-lstm-transformer", "plain"
        )
        for codec in ("int8", "top-k"):
            measurements[f"compression/{codec}"] = partial(self.measure_federated, "unsw", "cnn-lstm", codec)
        measurements |= {f"responses/{task}": partial(self.measure_responses, task) for task in ("unsw", "skab")}
        return measurements | {f"speed/{model}": partial(measure_speed, model) for model in ("cnn-lstm", "hybrid")}

    def measure_cached(self, part: str, seed: int) -> Metrics:
        file = self.directory / f"{part.replace('/', '.')}.{seed}.json"
        if not file.exists():
            start = time.process_time()
            metrics = self.list_measurements()[part](seed)
            file.write_text(json.dumps(metrics))
            click.echo(f"{part}, seed {seed}: {time.process_time() - start:.0f} s of CPU", err=True)
        return dict(json.loads(file.read_text()))

    def measure_federated(self, task_name: str, model: str, codec: str, seed: int) -> Metrics:
        task = TASKS[task_name](seed, REFERENCE_SHARES[model])
        learner = build_learner(model, task.spec, task.reference, seed)
        clients = {f"client-{number}": rows for number, rows in enumerate(task.clients)}
        initial_weights = learner.initial_weights(seed)
        with _create_temp_federation(initial_weights, learner.attachments()) as federation:
            # The simulator's per-round test metrics are unused, so it gets the small validation set as its test set.
            simulation = Simulation(
                federation, learner, clients, task.validation, task.validation, task.spec, seed, codec=codec
            )
            result = simulation.run(_ROUNDS[model])
            outputs = learner.predict(federation.model, task.test.features)
            metrics = compute_test_metrics(task, outputs) | {
                "updates_rejected": float(np.mean([len(summary.rejected) / len(clients) for summary in result.rounds])),
            }
            if codec != "plain":
                metrics["recomputed"] = float(federation.verify().ok)
            sign = partial(federation.signer("client-0").sign, federation.open_round().task, samples=1)
            metrics["update_bytes"] = len(sign(base=initial_weights, weights=federation.model, codec=codec))
        if isinstance(learner, HybridLearner):
            full_weights = TabularTransformer(learner.network.bins.size, task.spec.classes).state_dict()
            specialist_outputs = learner.specialist.predict_probabilities(summarize_windows(task.test.features))
            initial_outputs = learner.predict(initial_weights, task.test.features)
            metrics |= {
                "full_transformer_bytes": len(sign(base=full_weights, weights=full_weights)),
                "frozen_bytes": sum(map(len, learner.attachments().values())),
                "accuracy_of_specialist": compute_test_metrics(task, specialist_outputs)["accuracy"],
                "accuracy_before_rounds": compute_test_metrics(task, initial_outputs)["accuracy"],
            }
        np.save(self.directory / f"{task_name}.{model}.{codec}.{seed}.npy", outputs)
        return metrics

    def measure_responses(self, name: str, seed: int) -> Metrics:
        """Train and evaluate responders on disjoint streams of the detector's test rows."""
        self.measure_cached(f"{name}/cnn-lstm", seed)
        task = TASKS[name](seed, REFERENCE_SHARES["cnn-lstm"])
        costs = ResponseCosts()
        logits = torch.from_numpy(np.load(self.directory / f"{name}.cnn-lstm.plain.{seed}.npy"))
        test_stream = ScoreStream(logits.double().softmax(1)[:, 1].numpy(), task.test.labels == 1)
        training, held_out = split_streams(_build_streams(test_stream, task.test_runs, seed))
        result = compare_responders(training, held_out, costs, seed)
        return {
            "dqn": result.dqn_cost,
            "best_rule": result.rule_cost,
            "best_rule_in_hindsight": compute_mean_cost(ThresholdResponder.fit(held_out, costs), held_out, costs),
            "default_rule": compute_mean_cost(ThresholdResponder(), held_out, costs),
            **_measure_thresholds([*training, *held_out]),
        }


@contextmanager
def _create_temp_federation(weights: Any, attachments: dict[str, bytes]) -> Iterator[Federation]:
    with tempfile.TemporaryDirectory() as home, Federation.create(home, weights, attachments=attachments) as federation:
        yield federation


def compute_test_metrics(task: Task, outputs: NDArray[Any]) -> Metrics:
    """Return test metrics. TPR and FPR treat every attack class as positive. F1 is macro-averaged if multiclass."""
    labels = task.test.labels
    if not task.spec.classes:
        return {"rmse": float(np.sqrt(np.mean((outputs[:, 0] - labels) ** 2)) * task.encoder.target.deviation)}
    predicted = outputs.argmax(axis=1)
    alerts = predicted != task.normal_class
    attacks = labels != task.normal_class
    f1 = f1_score(attacks, alerts) if task.spec.classes == 2 else f1_score(labels, predicted, average="macro")
    return {
        "accuracy": float(np.mean(predicted == labels)),
        "tpr": float(alerts[attacks].mean()),
        "fpr": float(alerts[~attacks].mean()),
        "f1": float(f1),
    }


def measure_boosting(name: str, seed: int) -> Metrics:
    """Return the metrics of default XGBoost, trained on the pooled rows of the clients and the coordinator."""
    task = TASKS[name](seed, 0)
    pooled = [*task.clients, task.reference]
    features = np.concatenate([summarize_windows(rows.features) for rows in pooled])
    labels = np.concatenate([rows.labels for rows in pooled])
    test = summarize_windows(task.test.features)
    if task.spec.classes:
        return compute_test_metrics(task, XGBClassifier(n_jobs=1).fit(features, labels).predict_proba(test))
    return compute_test_metrics(task, XGBRegressor(n_jobs=1).fit(features, labels).predict(test)[:, None])


def measure_speed(model: str, seed: int) -> Metrics:
    """Time detection from raw values to response. The model is untrained, since latency is independent of weights."""
    task = TASKS["unsw"](seed, REFERENCE_SHARES[model])
    table = read_dataset_table(UNSW)
    learner = build_learner(model, task.spec, task.reference, seed)
    detector = Detector(LoadedModel(0, "", Preprocessing(task.encoder), learner, learner.initial_weights(seed)))
    indices = np.random.default_rng(seed).choice(len(table), 2000)
    rows = [{column: table.columns[column][index] for column in task.encoder.columns} for index in indices]
    median, p99 = np.quantile([1000 * measure_seconds(partial(detector.observe, row)) for row in rows], [0.5, 0.99])
    rows_per_second = len(table) / measure_seconds(partial(detector.scan, table))
    return {"row_ms_median": float(median), "row_ms_p99": float(p99), "rows_per_second": rows_per_second}


def _build_streams(test_stream: ScoreStream, runs: NDArray[np.intp] | None, seed: int) -> list[ScoreStream]:
    """Return one stream per run. If `runs` is None, simulate 12 devices with disjoint rows."""
    rng = np.random.default_rng(seed)
    if runs is None:
        groups = [
            _sample_bursts(rows, test_stream.attacks, rng)
            for rows in np.array_split(rng.permutation(len(test_stream)), 12)
        ]
    else:
        groups = [np.flatnonzero(runs == run) for run in rng.permutation(np.unique(runs))]
    return [ScoreStream(test_stream.scores[rows], test_stream.attacks[rows]) for rows in groups]


def _sample_bursts(rows: NDArray[np.intp], attacks: NDArray[np.bool_], rng: np.random.Generator) -> NDArray[np.intp]:
    """Sample 2,000 of `rows` in alternating normal and attack segments, with mean lengths of 80 and 20."""
    segment_lengths = rng.geometric([1 / 80, 1 / 20], (200, 2)).ravel()
    is_attack = np.repeat(np.arange(len(segment_lengths)) % 2, segment_lengths)[:2000]
    attack_rows, normal_rows = (rng.choice(rows[attacks[rows] == label], len(is_attack)) for label in (True, False))
    return np.where(is_attack, attack_rows, normal_rows)


def _measure_thresholds(streams: list[ScoreStream]) -> Metrics:
    adaptive_alerts = []
    for stream in streams:
        threshold = AdaptiveThreshold()
        for score in stream.scores:
            adaptive_alerts.append(score > threshold.value)
            threshold.update(score)
    attacks = np.concatenate([stream.attacks for stream in streams])
    alerts = {
        "adaptive": np.array(adaptive_alerts),
        "fixed": np.concatenate([stream.scores for stream in streams]) > 0.5,
    }
    masks = {"tpr": attacks, "fpr": ~attacks}
    return {f"{method}_{rate}": float(alerts[method][masks[rate]].mean()) for method in alerts for rate in masks}


def _summarize_seeds(runs: list[Metrics]) -> dict[str, object]:
    """Return the mean of each metric over `runs`, and the first metric's value for each seed."""
    means = {name: float(np.mean([run[name] for run in runs])) for name in runs[0]}
    primary_metric = next(iter(means))
    return {**means, f"{primary_metric}_by_seed": [round(run[primary_metric], 4) for run in runs]}


@click.command()
@click.option("--part", "requested", multiple=True, help="Such as unsw, unsw/hybrid, compression, responses or speed.")
@click.option("--seeds", type=click.IntRange(1), default=3, show_default=True)
@click.option(
    "--keep",
    "cache_directory",
    type=click.Path(file_okay=False, path_type=Path),
    help="Cache results here, and resume.",
)
@json_option
def main(requested: tuple[str, ...], seeds: int, cache_directory: Path | None, as_json: bool) -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as temp_directory:
        benchmark = DetectorBenchmark(cache_directory or Path(temp_directory))
        benchmark.directory.mkdir(parents=True, exist_ok=True)
        available = list(benchmark.list_measurements())
        matches = {name: [part for part in available if name in (part, part.split("/")[0])] for name in requested}
        if not all(matches.values()):
            raise click.BadParameter(f"Choose from: {', '.join(available)}.", param_hint="--part")
        parts = [part for matching_parts in matches.values() for part in matching_parts] or available
        print_results(
            {part: _summarize_seeds([benchmark.measure_cached(part, seed) for seed in range(seeds)]) for part in parts},
            as_json,
        )


if __name__ == "__main__":
    main()
