"""Define the `fedledger telemetry` command."""

from collections import Counter
from pathlib import Path
from typing import Any

import click

from fedledger.cli.options import INPUT_FILE, home_option, json_option, open_federation
from fedledger.cli.output import print_json, print_line, print_progress, print_table

_MAX_SENSORS_SHOWN = 3


@click.command("telemetry")
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=INPUT_FILE)
@click.option("--device-column", metavar="COL", help="The column of device names.  [default: one device per file]")
@click.option("--time-column", metavar="COL", help="Orders the rows.  [default: the first column of times]")
@click.option("--no-header", is_flag=True, help="The files have no header: columns are named 1, 2, ...")
@click.option("--drop", metavar="COL", multiple=True, help="A column that is not a sensor.")
@click.option(
    "--baseline", metavar="FRACTION", type=float, help="The leading fraction known to be clean.  [default: 0.25]"
)
@click.option("--wavelet", metavar="NAME", help="A continuous wavelet of PyWavelets.  [default: mexh]")
@click.option("--prune-below", metavar="TRUST", type=float, help="[default: 0.5]")
@click.option("--readmit-above", metavar="TRUST", type=float, help="[default: 0.8]")
@click.option(
    "--record", is_flag=True, help="Send the scores of signed files to the ledger, where they update reputation."
)
@click.option("--frames", "include_frames", is_flag=True, help="With --json, add each device's trust in every frame.")
@home_option
@json_option
def command(
    files: tuple[Path, ...],
    device_column: str | None,
    time_column: str | None,
    no_header: bool,
    drop: tuple[str, ...],
    record: bool,
    include_frames: bool,
    home: Path,
    as_json: bool,
    **trust_options: Any,
) -> None:
    """Score how far each device's sensor readings can be trusted."""
    from fedledger import telemetry

    settings = telemetry.TrustSettings(**{name: value for name, value in trust_options.items() if value is not None})
    columns = telemetry.Columns(device_column, time_column, drop, header=not no_header)
    if record:
        federation = open_federation(home)
        recorded = telemetry.record_trust(federation, files, settings, columns, print_progress)
        report = recorded.report
    else:
        report = telemetry.score_fleet(telemetry.read_fleet(files, columns, print_progress), settings)
    devices = {name: device.to_dict(include_frames) for name, device in report.devices.items()}
    if record:
        assessed = set(recorded.assessed)
        for client in federation.clients():
            if client.name in devices:
                devices[client.name] |= {
                    "recorded": client.name in assessed,
                    "reputation": client.reputation,
                    "status": client.status,
                }
    if as_json:
        print_json({"devices": devices, "skipped": report.skipped})
    else:
        _print_devices(devices, report.skipped, record)


def _print_devices(devices: dict[str, dict[str, Any]], skipped: dict[str, str], record: bool) -> None:
    def build_row(name: str, device: dict[str, Any]) -> list[object]:
        cells = [name, f"{device['trust']:.2f}", f"{device['lowest_trust']:.2f}", device["frames"]]
        cells += [f"{device['coverage']:.0%}", _format_verdict(device)]
        if record:
            cells += ["now" if device["recorded"] else "not now", device["reputation"], device["status"]]
        return cells

    header = ["device", "trust", "lowest", "frames", "coverage", "verdict"]
    header += ["recorded", "reputation", "status"] * record
    print_table(header, (build_row(*item) for item in sorted(devices.items(), key=lambda item: item[1]["trust"])))
    for name, reason in skipped.items():
        print_line(f"{name} was not scored: {reason}.")
    counts = Counter(device["verdict"] for device in devices.values())
    incomplete = f", {counts['incomplete']} incomplete" if counts["incomplete"] else ""
    print_line(f"{counts['pruned']} of {len(devices)} devices pruned{incomplete}.")


def _format_verdict(device: dict[str, Any]) -> str:
    if device["pruned"]:
        return f"pruned since frame {device['pruned_since']}"
    if device["missing_sensors"]:
        return f"incomplete: readings missing from {_format_sensors(device['missing_sensors'])}"
    if device["unjudged_sensors"]:
        return f"trusted; too few baseline readings to score {_format_sensors(device['unjudged_sensors'])}"
    return "trusted"


def _format_sensors(names: list[str]) -> str:
    return ", ".join(names) if len(names) <= _MAX_SENSORS_SHOWN else f"{len(names)} sensors"
