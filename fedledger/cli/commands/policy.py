"""Define the `fedledger policy` commands."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

import click

from fedledger.cli.options import INPUT_FILE, home_option, json_option, open_federation
from fedledger.cli.output import print_json, print_line
from fedledger.cli.signing import add_signing_options, print_proposal, reason_option

if TYPE_CHECKING:
    from fedledger import Federation


command = click.Group("policy", help="Show and change how updates are screened and aggregated.")


@command.command("show")
@home_option
@json_option
def show_policy(home: Path, as_json: bool) -> None:
    """Print the policy, as a file that `policy set` reads."""
    settings = open_federation(home).policy.to_dict()
    if as_json:
        print_json(settings)
        return
    thresholds = {f"thresholds.{name}": value for name, value in settings.pop("thresholds").items()}
    caps = {
        f"sample_caps.{json.dumps(name, ensure_ascii=False)}": cap for name, cap in settings.pop("sample_caps").items()
    }
    for name, value in (settings | thresholds | caps).items():
        if value is not None:
            print_line(f"{name} = {json.dumps(value)}")


@command.command("set")
@click.argument("file", type=INPUT_FILE)
@reason_option
@json_option
@add_signing_options
def set_policy(federation: Federation, file: Path, reason: str, as_json: bool) -> None:
    """Propose the policy in a TOML or JSON file. It applies from the next round."""
    from fedledger import Policy

    print_proposal(federation.set_policy(Policy.from_file(file), reason=reason), as_json)
