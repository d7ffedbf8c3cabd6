"""Define the `fedledger serve` command."""

import logging
import signal
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from fedledger.cli.options import INPUT_FILE, home_option, json_option, open_federation
from fedledger.cli.output import print_json, print_line
from fedledger.cli.signing import member_option
from fedledger.cli.verdicts import aggregator_option

_SECONDS = click.FloatRange(0, min_open=True)


@click.command("serve")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on. Others require TLS.")
@click.option("--port", type=click.IntRange(0, 65535), default=8470, show_default=True, help="0 selects a free port.")
@click.option("--url", default="", metavar="URL", help="The URL for other members.  [default: from --host and --port]")
@click.option("--tls-cert", "tls_certificate", type=INPUT_FILE, help="The certificate chain, in PEM.")
@click.option("--tls-key", type=INPUT_FILE, help="The certificate's private key, in PEM.")
@click.option("--peer", "peer_urls", multiple=True, metavar="URL", help="Another member's service, for evidence.")
@click.option(
    "--webhook",
    "webhook_urls",
    multiple=True,
    metavar="URL",
    envvar="FEDLEDGER_WEBHOOKS",
    help="Send signed events here.  [default: $FEDLEDGER_WEBHOOKS]",
)
@click.option(
    "--round-timeout",
    type=_SECONDS,
    default=86400,
    show_default=True,
    metavar="SECONDS",
    help="Report an event if no round is committed for this long.",
)
@click.option(
    "--poll-interval",
    type=_SECONDS,
    default=0.5,
    show_default=True,
    metavar="SECONDS",
    help="The time between reads of the chain.",
)
@click.option(
    "--max-blob-mib",
    type=click.IntRange(1, 1900),
    default=1024,
    show_default=True,
    metavar="N",
    help="The largest file of evidence that a member may upload.",
)
@click.option("--no-attest", is_flag=True, help="Mirror and serve, but do not audit, attest or cosign.")
@aggregator_option
@member_option
@home_option
@json_option
def command(
    home: Path,
    member: str | None,
    max_blob_mib: int,
    no_attest: bool,
    as_json: bool,
    aggregator_references: tuple[str, ...],
    **options: Any,
) -> None:
    """Run this member's service until it is interrupted.

    It attests each round, mirrors the history and the evidence, serves them to the other members, and sends alerts.
    """
    from fedledger.auditing.aggregators import import_aggregators
    from fedledger.service import ServiceLimits, ServiceSettings, run_service

    settings = ServiceSettings(
        attest=not no_attest,
        aggregators=import_aggregators(aggregator_references),
        limits=ServiceLimits(max_blob_bytes=max_blob_mib << 20),
        **options,
    )
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("fedledger").setLevel(logging.INFO)
    # A shell starts a background job with SIGINT ignored.
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop_signal, signal.default_int_handler)
    with run_service(open_federation(home, member), settings) as node, suppress(KeyboardInterrupt):
        console_url = f"{node.url}/console/"
        token_file = home / "service" / "console.token"
        if as_json:
            print_json(
                {"member": node.member_name, "url": node.url, "console": console_url, "token_file": str(token_file)}
            )
        else:
            print_line(f"Serving {node.member_name} at {node.url}")
            print_line(f"Console: {console_url} (the login token is in {token_file})")
            if settings.webhook_urls:
                print_line(f"The webhooks' signing secret is in {home / 'service' / 'webhook.secret'}.")
        while True:
            signal.pause()
