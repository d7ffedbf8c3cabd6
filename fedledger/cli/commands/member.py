"""Define the `fedledger member` commands."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from fedledger.cli.options import (
    INPUT_FILE,
    NAME,
    OUTPUT_FILE,
    UINT32,
    home_option,
    json_option,
    open_federation,
    prompt_passphrase,
)
from fedledger.cli.output import print_json, print_line, print_table
from fedledger.cli.signing import add_signing_options, print_proposal, print_result, reason_option

if TYPE_CHECKING:
    from fedledger import Federation


command = click.Group("member", help="Admit and remove members, and set quorum, quotas and coordinator.")
_quorum_option = click.option(
    "--quorum", type=UINT32, help="The quorum afterwards. A majority quorum remains a majority."
)


@command.command("list")
@home_option
@json_option
def list_members(home: Path, as_json: bool) -> None:
    """List the members, with their keys' fingerprints."""
    status = open_federation(home).status()
    if as_json:
        print_json({"quorum": status.quorum, "members": status.members})
        return
    print_table(
        ["name", "role", "clients", "key is here", "key"],
        (
            [
                member.name,
                "coordinator" if member.coordinator else "member",
                f"{member.sponsored} of {member.quota}",
                "yes" * member.held_here,
                member.key,
            ]
            for member in status.members
        ),
    )
    print_line(f"A decision needs {status.quorum} of {len(status.members)}.")


@command.command("request")
@click.argument("name")
@click.option("--out", type=OUTPUT_FILE, required=True, help="The request, to send to a member.")
@home_option
@json_option
def write_request(name: str, out: Path, home: Path, as_json: bool) -> None:
    """At a new member: create a key in --home, and a signed membership request."""
    from fedledger.enrollment import write_member_request

    key, account = write_member_request(home, name, prompt_passphrase, out)
    line = f"Send {out} to a member. Those who vote should compare the key {key} and the account {account}."
    print_result(line, as_json, name=name, key=key, account=account)


@command.command("admit")
@click.argument("request", type=INPUT_FILE)
@click.option("--quota", type=UINT32, default=1000, show_default=True, help="How many clients it may sponsor.")
@_quorum_option
@reason_option
@json_option
@add_signing_options
def admit_member(
    federation: Federation, request: Path, quota: int, quorum: int | None, reason: str, as_json: bool
) -> None:
    """Propose to admit the member that signed a request."""
    from fedledger.files import read_request

    print_proposal(federation.council.admit(read_request(request), quota=quota, quorum=quorum, reason=reason), as_json)


@command.command("welcome")
@click.argument("file", type=OUTPUT_FILE)
@home_option
@json_option
def write_welcome(file: Path, home: Path, as_json: bool) -> None:
    """Write the file with which another home connects to this federation."""
    from fedledger.files import write_member_welcome

    federation = open_federation(home)
    write_member_welcome(federation, file)
    line = f"In the other home, run: fedledger join {file.name}"
    if (chain := federation.council.welcome().chain).startswith("service:"):
        line = f"It connects through the service at {chain.removeprefix('service:')}. {line}"
    print_result(line, as_json, federation=federation.id)


@command.command("remove")
@click.argument("name", type=NAME)
@_quorum_option
@reason_option
@json_option
@add_signing_options
def remove_member(federation: Federation, name: str, quorum: int | None, reason: str, as_json: bool) -> None:
    """Propose to remove a member. Its clients stay."""
    print_proposal(federation.council.remove(name, quorum=quorum, reason=reason), as_json)


@command.command("quota")
@click.argument("name", type=NAME)
@click.argument("clients", type=UINT32)
@reason_option
@json_option
@add_signing_options
def set_quota(federation: Federation, name: str, clients: int, reason: str, as_json: bool) -> None:
    """Propose how many clients a member may sponsor."""
    print_proposal(federation.council.set_quota(name, clients, reason=reason), as_json)


@command.command("quorum")
@click.argument("approvals", type=UINT32)
@reason_option
@json_option
@add_signing_options
def set_quorum(federation: Federation, approvals: int, reason: str, as_json: bool) -> None:
    """Propose how many approvals a decision needs."""
    print_proposal(federation.council.set_quorum(approvals, reason=reason), as_json)


@command.command("coordinator")
@click.argument("name", type=NAME)
@reason_option
@json_option
@add_signing_options
def set_coordinator(federation: Federation, name: str, reason: str, as_json: bool) -> None:
    """Propose a new coordinator. An open round becomes void."""
    print_proposal(federation.council.set_coordinator(name, reason=reason), as_json)


@command.command("rotate")
@json_option
@add_signing_options
def rotate_key(federation: Federation, as_json: bool) -> None:
    """Change your own key. The old and the new one both sign."""
    key = federation.council.rotate_own_key().hex()
    print_result(f"Your key is now {key}.", as_json, key=key)


@command.command("replace-key")
@click.argument("name", type=NAME)
@click.argument("request", type=INPUT_FILE)
@reason_option
@json_option
@add_signing_options
def replace_key(federation: Federation, name: str, request: Path, reason: str, as_json: bool) -> None:
    """Propose to replace a lost key with the one in a new request."""
    from fedledger.files import read_request

    print_proposal(federation.council.replace_member_key(name, read_request(request), reason=reason), as_json)
