"""Define the `fedledger audit alerts` command."""

from pathlib import Path

import click

from fedledger.cli.options import format_option, home_option, json_option, open_federation
from fedledger.cli.output import print_csv, print_json, print_progress, print_table

_COLUMNS = ["record", "by", "device", "time", "score", "suspected", "response", "round", "model", "standing"]


@click.command("alerts")
@click.option("--device", metavar="NAME", help="Only this device.")
@click.option("--rolled-back", is_flag=True, help="Only alerts whose model was rolled back.")
@click.option("--last", type=click.IntRange(1, 1 << 31), metavar="N", help="Only the newest N alerts.")
@format_option
@home_option
@json_option
def command(
    device: str | None, rolled_back: bool, last: int | None, output_format: str, home: Path, as_json: bool
) -> None:
    """List recorded alerts, and mark those whose model is disputed or was rolled back.

    The exit status is 1 if a batch is missing from the evidence store. The others are still listed.
    """
    from fedledger.detectors.alerts import read_alerts

    log = read_alerts(open_federation(home))
    alerts = [
        alert
        for alert in log.alerts
        if (device is None or alert.device.casefold() == device.casefold())
        and (alert.standing == "rolled back" or not rolled_back)
    ][-(last or 0) :]
    if as_json or output_format == "json":
        lost = [{"record": batch.record, "by": batch.by, "digest": batch.digest} for batch in log.lost]
        print_json({"alerts": alerts, "unreadable": log.unreadable, "lost": lost, "left_out": log.left_out})
    else:
        rows = (
            [round(alert.score, 4) if name == "score" else getattr(alert, name) for name in _COLUMNS]
            for alert in alerts
        )
        (print_csv if output_format == "csv" else print_table)(_COLUMNS, rows)
    if log.unreadable:
        print_progress(f"Records that hold no readable batch of alerts: {', '.join(map(str, log.unreadable))}.")
    if log.left_out:
        print_progress(
            f"This home reads a bundle that was exported without its alerts. Omitted batches: {len(log.left_out)}. "
            "Ask for a bundle from `fedledger audit export --with-statements`."
        )
    for batch in log.lost:
        print_progress(f"The alerts of record {batch.record}, by {batch.by}, are missing or altered: {batch.digest}.")
    if log.lost:
        print_progress("This list is incomplete. Restore that evidence from a backup or a bundle.")
        raise SystemExit(1)
