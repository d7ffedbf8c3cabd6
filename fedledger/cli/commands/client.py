"""Define the `fedledger client` commands."""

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
from fedledger.cli.recovery import (
    RecoveryContext,
    add_recovery_options,
    calibration_rounds_option,
    print_recovery,
    simulate_calibration,
)
from fedledger.cli.signing import add_signing_options, print_proposal, print_result, reason_option
from fedledger.formatting import format_sample_cap

if TYPE_CHECKING:
    from fedledger import Federation


command = click.Group("client", help="Enroll, list, suspend, ban and withdraw clients.")
_welcome_option = click.option("--welcome", type=OUTPUT_FILE, help="Write the file that the clients then `join`.")


@command.command("list")
@home_option
@json_option
def list_clients(home: Path, as_json: bool) -> None:
    """List the clients, with status and reputation."""
    clients = open_federation(home).clients()
    if as_json:
        print_json({"clients": clients})
        return
    print_table(
        ["name", "status", "reputation", "sponsor", "max samples", "key"],
        (
            [
                client.name,
                client.status + f" (would be {client.would_be})" * bool(client.would_be),
                client.reputation,
                client.sponsor,
                format_sample_cap(client.max_samples),
                client.key[:16],
            ]
            for client in clients
        ),
    )


@command.command("request")
@click.argument("name")
@click.option("--max-samples", type=UINT32, help="The sample cap to request.  [default: no cap]")
@click.option("--out", type=OUTPUT_FILE, required=True, help="The request, to send to a member.")
@home_option
@json_option
def write_request(name: str, max_samples: int | None, out: Path, home: Path, as_json: bool) -> None:
    """At a client's site: create a key in --home, and a signed enrollment request."""
    from fedledger import Site

    site = Site(home, prompt_passphrase)
    out.write_bytes(site.request(name, max_samples))
    key = site.profile.key.hex()
    print_result(f"Send {out} to a member. The key's fingerprint is {key}.", as_json, name=name, key=key)


@command.command("enroll")
@click.argument("requests", nargs=-1, type=INPUT_FILE)
@click.option("--local", "names", multiple=True, metavar="NAME", help="Create this client's key in this home instead.")
@click.option("--max-samples", type=UINT32, help="The maximum sample count.  [default: as requested, or no cap]")
@_welcome_option
@json_option
@add_signing_options
def enroll_clients(
    federation: Federation,
    requests: tuple[Path, ...],
    names: tuple[str, ...],
    max_samples: int | None,
    welcome: Path | None,
    as_json: bool,
) -> None:
    """Sponsor the clients that signed these request files."""
    from fedledger.enrollment import enroll_from_files, enroll_local_clients

    if bool(requests) == bool(names):
        raise click.UsageError("Give either request files, or --local NAME.")
    if names:
        enrolled = enroll_local_clients(federation, names, max_samples)
    else:
        enrolled = enroll_from_files(federation, requests, max_samples)
    if welcome:
        welcome.write_bytes(bytes(federation.registry.welcome([client.key_digest for client in enrolled])))
    rows = [(client.name, client.max_samples, client.key_digest.hex()) for client in enrolled]
    if as_json:
        print_json({"enrolled": [{"name": name, "max_samples": cap, "key": key} for name, cap, key in rows]})
    else:
        print_table(
            ["enrolled", "max samples", "key"], [(name, format_sample_cap(cap), key) for name, cap, key in rows]
        )


@command.command("cap")
@click.argument("name", type=NAME)
@click.option("--max-samples", type=UINT32, help="The most samples that count toward the client's weight.")
@click.option("--remove", is_flag=True, help="Count all of the client's samples.")
@reason_option
@json_option
@add_signing_options
def set_sample_cap(
    federation: Federation, name: str, max_samples: int | None, remove: bool, reason: str, as_json: bool
) -> None:
    """Propose to change a client's sample cap. It applies from the next round."""
    if remove == (max_samples is not None):
        raise click.UsageError("Give either --max-samples or --remove.")
    print_proposal(federation.council.set_sample_cap(name, max_samples, reason=reason), as_json)


@command.command("ban")
@click.argument("names", type=NAME, nargs=-1, required=True)
@reason_option
@json_option
@add_signing_options
def ban_clients(federation: Federation, names: tuple[str, ...], reason: str, as_json: bool) -> None:
    """Propose to ban clients."""
    print_proposal(federation.ban(*names, reason=reason), as_json)


@command.command("withdraw")
@click.argument("name", type=NAME)
@click.option("--reason", default="", help="The reason, recorded in the audit log.")
@calibration_rounds_option
@json_option
@add_signing_options
@add_recovery_options
def withdraw_client(context: RecoveryContext, name: str, reason: str, round_count: int | None, as_json: bool) -> None:
    """Propose to ban a client, remove it from the model, and delete its update tensors.

    The remaining clients calibrate the rebuilt model, and the tensors of final rounds are deleted after that. In a
    home that `run` made, the calibration rounds are simulated as soon as the proposal executes.
    """
    federation = context.federation
    with federation.ledger.open_view() as view:
        last_round = view.state.progress.latest if view.state.is_initialized else 0
    withdrawal = federation.forensics.withdraw_client(
        name,
        reason=reason,
        validation=context.validation,
        max_drop=context.max_drop,
        calibration_rounds="auto" if round_count is None else round_count,
    )
    calibration = simulate_calibration(context, withdrawal.recovery)
    if as_json:
        commands = withdrawal.proposal.build_approval_commands()
        print_json(vars(withdrawal) | {"commands": commands, "calibration": calibration, "head": federation.head})
        return
    if withdrawal.recovery:
        print_recovery(context, withdrawal.recovery, calibration)
    else:
        print_line(f"No update from {withdrawal.client} is in the current model, so the head stays.")
        print_proposal(withdrawal.proposal)
    print_line("A round that is not final keeps the tensors until members attest it.")
    print_line(
        "Earlier models keep the client's influence. To delete them afterwards, with every client's tensors of those "
        f"rounds: fedledger prune --through {last_round} --superseded --reason withdrawal"
    )


@command.command("reinstate")
@click.argument("names", type=NAME, nargs=-1, required=True)
@reason_option
@json_option
@add_signing_options
def reinstate_clients(federation: Federation, names: tuple[str, ...], reason: str, as_json: bool) -> None:
    """Propose to lift a ban or a quarantine."""
    print_proposal(federation.council.reinstate(*names, reason=reason), as_json)


@command.command("suspend")
@click.argument("name", type=NAME)
@reason_option
@json_option
@add_signing_options
def suspend_client(federation: Federation, name: str, reason: str, as_json: bool) -> None:
    """Suspend a client that you sponsor, immediately and without a vote."""
    name = federation.client(name).name
    federation.registry.suspend(name, reason=reason)
    print_result(f"{name} is suspended. `fedledger client resume` undoes that.", as_json, name=name, suspended=True)


@command.command("resume")
@click.argument("name", type=NAME)
@reason_option
@json_option
@add_signing_options
def resume_client(federation: Federation, name: str, reason: str, as_json: bool) -> None:
    """End a suspension."""
    name = federation.client(name).name
    federation.registry.resume(name, reason=reason)
    print_result(f"{name} is no longer suspended.", as_json, name=name, suspended=False)


@command.command("new-key")
@click.option("--out", type=OUTPUT_FILE, required=True, help="The key change, to send to the sponsor.")
@home_option
@json_option
def create_next_key(out: Path, home: Path, as_json: bool) -> None:
    """At a client's site: create the next key, and sign the change with both keys."""
    from fedledger import Site

    site = Site(home, prompt_passphrase)
    out.write_bytes(site.rotate())
    print_result(f"Send {out} to the sponsor, then `join` the welcome file that it returns.", as_json, file=str(out))


@command.command("rotate")
@click.argument("change", type=INPUT_FILE, required=False)
@click.option("--local", "name", type=NAME, metavar="NAME", help="Rotate a key that is in this home instead.")
@_welcome_option
@json_option
@add_signing_options
def rotate_key(
    federation: Federation, change: Path | None, name: str | None, welcome: Path | None, as_json: bool
) -> None:
    """Record the key change that a client of yours signed."""
    from fedledger.files import read_request

    if change and not name:
        name, key = federation.registry.accept_key_change(read_request(change))
    elif name and not change:
        client = federation.registry.rotate_local(name)
        name = client.name
        key = client.key.digest
    else:
        raise click.UsageError("Give either the file from `fedledger client new-key`, or --local NAME.")
    if welcome:
        welcome.write_bytes(bytes(federation.registry.welcome([key])))
    print_result(f"From the next round, {name} signs with {key.hex()}.", as_json, name=name, key=key.hex())


@command.command("replace-key")
@click.argument("name", type=NAME)
@click.argument("request", type=INPUT_FILE)
@reason_option
@json_option
@add_signing_options
def replace_key(federation: Federation, name: str, request: Path, reason: str, as_json: bool) -> None:
    """Propose to replace a lost key with the one in a new request."""
    from fedledger.files import read_request

    print_proposal(federation.council.replace_client_key(name, read_request(request), reason=reason), as_json)


@command.command("welcome")
@click.argument("file", type=OUTPUT_FILE)
@home_option
@json_option
def write_welcome(file: Path, home: Path, as_json: bool) -> None:
    """Write the file with which clients pin this federation."""
    federation = open_federation(home)
    keys = [bytes.fromhex(client.key) for client in federation.clients()]
    file.write_bytes(bytes(federation.registry.welcome(keys)))
    print_result(f"At each site, run: fedledger join {file.name}", as_json, federation=federation.id)
