"""Sybil detection: clusters of clients that send near-duplicate updates over several rounds."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from fl_core.forensics.stored_round import StoredRound
from fl_core.model.tensors import ReadOnlyWeights
from fl_core.parallel import map_parallel
from fl_core.screening import Baseline, Candidate, summarize_update
from fl_core.screening.v1 import measure_signals
from fl_core.screening.v2.directions import NOT_DUPLICATE, get_original_client
from ledger.records.parts import BatchEntry, UpdateValidity

SignalsByClient = Mapping[int, Mapping[str, int]]


class SybilCluster(NamedTuple):
    """A cluster's `clients` in enrollment order, and the rounds in which some of them sent near-duplicates."""

    clients: list[int]
    duplicate_rounds: list[int]


def recompute_signals(round_: StoredRound) -> SignalsByClient:
    """Measure the recomputable version 1 signals of a round that ran with screening off."""
    base = round_.read_comparable_base()
    baseline = Baseline(base.weights, round_.base_digest)

    def build_candidate(entry: BatchEntry) -> Candidate:
        def load() -> ReadOnlyWeights:
            return baseline.view.project(round_.load_update(base, entry))

        metrics = {metric.name: metric.millionths for metric in round_.read_update_header(entry).metrics}
        return Candidate(entry.client, entry.samples, metrics, summarize_update(baseline, load()), load)

    candidates = list(
        map_parallel(
            build_candidate, (entry for entry, _ in round_.decided_entries if entry.intake == UpdateValidity.USABLE)
        )
    )
    values = measure_signals(baseline, candidates, round_.policy.thresholds).values
    return {candidate.client: row for candidate, row in zip(candidates, values, strict=True)}


def find_sybil_clusters(
    rounds: Iterable[tuple[int, SignalsByClient]], is_related: Callable[[int, int], bool]
) -> list[SybilCluster]:
    """Cluster the clients whose updates were near-duplicates in enough of `rounds`.

    The threshold is lower for pairs that satisfy `is_related`, such as clients that one sponsor enrolled together.
    """
    match_rounds: dict[tuple[int, int], list[int]] = defaultdict(list)
    round_counts: dict[tuple[int, int], int] = defaultdict(int)
    for number, signals in rounds:
        for pair in _find_duplicate_pairs(signals):
            match_rounds[pair].append(number)
        for pair in match_rounds:
            round_counts[pair] += pair[0] in signals and pair[1] in signals
    links = {
        pair: numbers
        for pair, numbers in match_rounds.items()
        if _is_linked(len(numbers), round_counts[pair], is_related(*pair))
    }
    parents: dict[int, int] = {}
    for pair in sorted(links):
        earlier, later = sorted(_find_root(client, parents) for client in pair)
        if earlier != later:
            parents[later] = earlier
    clients: dict[int, set[int]] = defaultdict(set)
    cluster_rounds: dict[int, set[int]] = defaultdict(set)
    for pair, numbers in links.items():
        clients[_find_root(pair[0], parents)].update(pair)
        cluster_rounds[_find_root(pair[0], parents)].update(numbers)
    return [SybilCluster(sorted(clients[root]), sorted(cluster_rounds[root])) for root in sorted(clients)]


def _find_duplicate_pairs(signals: SignalsByClient) -> list[tuple[int, int]]:
    """Return an (original, duplicate) pair for each near-duplicate update."""
    # Screening version 1 stores `twin`, `copy` and `group`, and version 2 `duplicate_of`.
    originals = {
        client: original
        for client, values in signals.items()
        if 0 <= (original := values.get("twin", -1)) < client
        and (values.get("copy") or 1 < values.get("group", 1) == signals.get(original, {}).get("group"))
    }
    for client, values in signals.items():
        if 0 <= (original := get_original_client(values.get("duplicate_of", NOT_DUPLICATE))) < client:
            originals[client] = original
    return [(_find_root(client, originals), client) for client in originals]


def _find_root(client: int, parents: Mapping[int, int]) -> int:
    while client in parents:
        client = parents[client]
    return client


def _is_linked(match_count: int, round_count: int, is_related: bool) -> bool:
    """Return whether a pair is linked. `round_count` starts at its first match, so a late start does not hide it."""
    return (
        match_count >= 2 and 4 * match_count >= round_count
        if is_related
        else match_count >= 3 and 3 * match_count >= round_count
    )
