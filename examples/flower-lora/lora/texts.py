"""Generate each site's text: synthetic maintenance reports in one fixed format."""

import random

from flwr.app import Context

_MACHINES = ("pump", "boiler", "conveyor", "compressor", "turbine", "crane")
_REPAIRS = {
    "worn bearing": "replace the bearing",
    "oil leak": "tighten the seal",
    "blocked filter": "clean the filter",
    "loose belt": "adjust the tension",
    "high temperature": "refill the coolant",
}
REPORT_COUNT = 8


def generate_reports(seed: int) -> list[str]:
    """Return `REPORT_COUNT` reports, which depend only on `seed`."""
    generator = random.Random(seed)
    return [
        f"Machine: {generator.choice(_MACHINES)}. Fault: {fault}. Action: {_REPAIRS[fault]}."
        for fault in generator.choices(list(_REPAIRS), k=REPORT_COUNT)
    ]


def load_server_reports() -> list[str]:
    """Return the server's validation set."""
    return generate_reports(0)


def load_client_reports(context: Context) -> list[str]:
    """Return the node's training set."""
    return generate_reports(1 + context.node_config["partition-id"])
