"""The report of a large history: time to collect and render it, its size, and its latency in Chromium.

The history is synthetic. Its records pass the real rules, but scores are drawn at random and no update exists, so the
audit is left out and the page is given an empty verdict.
"""

import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click
import numpy as np

from benchmarks.harness import json_option, measure_seconds, print_results
from fedledger import Federation, Verdict
from fedledger.auditing.source import AuditSource, read_source
from fedledger.report.contents import read_report_contents
from fedledger.report.rendering import render_report
from fl_core.audit import AuditScope
from fl_core.model.checkpoints import QUALITY_ATTACHMENT
from ledger.chains.memory import open_in_memory_chain
from ledger.records.commands import Batch, Commit, OpenRound
from ledger.records.encoding import ZERO_DIGEST, sha256
from ledger.records.parts import MAX_SCORE, UNCLIPPED_SCALE, Attachment, BatchEntry, Checkpoint
from ledger.records.screening_report import ScreeningEntry, ScreeningReport
from tests.support.browser import launch_chromium, open_page

SIGNALS = dict.fromkeys(("norm", "loss", "margin", "share", "group", "copy"), 0) | {"twin": -1}
HONEST_ENTRY = ScreeningEntry(SIGNALS)
MALICIOUS_ENTRY = ScreeningEntry(SIGNALS, ("raises the validation loss",))


def append_synthetic_round(federation: Federation, number: int, clients: int) -> None:
    """Append the records of round `number`. A tenth of the clients become malicious, in staggered rounds."""
    rng = np.random.default_rng(number)
    send = federation.actor.send
    malicious_flags = [client % 10 == 3 and number > client % 150 for client in range(clients)]
    scores = np.where(malicious_flags, rng.integers(0, 300, clients), rng.integers(600, MAX_SCORE + 1, clients))
    entries = tuple(
        BatchEntry(client, rng.bytes(32), 50 + client * 37 % 900, UNCLIPPED_SCALE, score, MAX_SCORE, 0, 0)
        for client, score in enumerate(scores.tolist())
    )
    screening_report = bytes(
        ScreeningReport(
            1, (), None, tuple(MALICIOUS_ENTRY if is_malicious else HONEST_ENTRY for is_malicious in malicious_flags)
        )
    )
    send(OpenRound(number))
    send(Batch(number, sha256(screening_report), entries), blobs=[screening_report])
    quality = json.dumps({"accuracy": 950_000 - 500_000 // number, "loss": 100_000 + 900_000 // number}).encode()
    with federation.ledger.open_view() as view:
        round_ = view.state.rounds[number]
        root = view.history
    checkpoint = Checkpoint(round_.parent, "mean/1", rng.bytes(32), (Attachment(QUALITY_ATTACHMENT, sha256(quality)),))
    send(Commit(number, round_.whitelist, ZERO_DIGEST, root, checkpoint), blobs=[quality])


@contextmanager
def open_synthetic_history(home: Path, clients: int, rounds: int) -> Iterator[AuditSource]:
    with open_in_memory_chain() as chain, Federation.create(home, {"w": np.zeros(1)}, chain=chain) as federation:
        federation.enroll_many({f"site-{number:04}": 1000 for number in range(clients)})
        for number in range(1, rounds + 1):
            append_synthetic_round(federation, number, clients)
            if number == rounds // 2:
                federation.rollback(to=rounds // 3, ban="site-0003", reason="synthetic")
        yield read_source(federation)


def measure_rendering(source: AuditSource, report_path: Path) -> dict[str, float]:
    start = time.process_time()
    verdict = Verdict(False, AuditScope(), [], [], [])
    contents = read_report_contents(source, verdict)
    gather_end = time.process_time()
    report_path.write_text(render_report(verdict, contents), "utf-8")
    render_end = time.process_time()
    return {
        "gather_cpu_s": gather_end - start,
        "render_cpu_s": render_end - gather_end,
        "page_mb": report_path.stat().st_size / 1e6,
    }


def measure_browser_latency(report_path: Path) -> dict[str, float]:
    def time_click(selector: str, expected_selector: str) -> float:
        return measure_seconds(lambda: (page.click(selector), page.wait_for_selector(expected_selector)))

    with launch_chromium() as browser, open_page(browser, report_path) as page:
        return {
            "load_s": page.evaluate("performance.now()") / 1000,
            "next_page_s": time_click("#reputation button:text('Next')", "#reputation output:text('26 to')"),
            "client_detail_s": time_click("#clients tr:not([hidden]) a", "dialog .js-plotly-plot"),
            "round_detail_s": time_click("dialog td a", "dialog h2:text('Round')"),
        }


@click.command(help=__doc__)
@click.option("--clients", default=2000, show_default=True, type=click.IntRange(50))
@click.option("--rounds", default=200, show_default=True, type=click.IntRange(1))
@click.option("--keep", "output_path", type=click.Path(dir_okay=False, path_type=Path), help="Write the page here.")
@json_option
def main(clients: int, rounds: int, output_path: Path | None, as_json: bool) -> None:
    with tempfile.TemporaryDirectory() as directory:
        report_path = (output_path or Path(directory, "report.html")).absolute()
        with open_synthetic_history(Path(directory, "home"), clients, rounds) as source:
            results = measure_rendering(source, report_path)
        print_results(results | measure_browser_latency(report_path), as_json)


if __name__ == "__main__":
    main()
