"""Describes the public interface as JSON values, in the same way for a release and for the current code."""

import inspect
import re
import shlex
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import click

import fedledger
from fedledger import auditing
from fedledger.auditing.proofs import compute_history_root
from ledger.records.commands import Attest
from tests.compat import scenario
from tests.compat.generate.tables import write_table
from tests.compat.observations import run_command
from tests.support.telemetry import generate_honest_values, write_csv

# An annotation may name a type that only a type checker imports. 0.1.0 is described under Python 3.11, without this.
_SIGNATURE_OPTIONS = (
    {"annotation_format": import_module("annotationlib").Format.STRING} if find_spec("annotationlib") else {}
)


def import_name(path):
    module_name, _, name = path.rpartition(".")
    return getattr(import_module(module_name), name)


def describe_parameters(function):
    """Map each parameter, in order, to its kind. A trailing "?" marks one that has a default."""
    return {
        name: parameter.kind.name.lower() + "?" * (parameter.default is not parameter.empty)
        for name, parameter in inspect.signature(function, **_SIGNATURE_OPTIONS).parameters.items()
        if name != "self"
    }


def build_instances(federation):
    """Return objects that programs receive and never import. `federation` is the home of the `federation` fixture."""
    verdict = fedledger.verify("with-updates.zip")
    model_audit = fedledger.audit_model("with-updates.zip", "model.safetensors", client="plain")
    round_ = federation.open_round()
    return {
        "federation": federation,
        **{name: getattr(federation, name) for name in ("registry", "council", "proposals", "forensics", "head")},
        "status": federation.status(),
        "member": federation.status().members[0],
        "client": federation.client("plain"),
        "explanation": federation.explain("plain"),
        "round": federation.round(3),
        "update": federation.round(3).updates[0],
        "log_entry": federation.log()[0],
        "statement": federation.statements("notice")[0],
        "proposal": federation.proposals.all()[0],
        "verdict": verdict,
        "rests_on": verdict.rests_on,
        "model_audit": model_audit,
        "model_audit_client": model_audit.client,
        "inclusion": auditing.check_proof(Path("inclusion.json").read_bytes()),
        "open_round": round_,
        "round_result": round_.close(),
    }


def list_members(value):
    """Return the public attribute names of a class or an instance, with the fields of a dataclass."""
    names = {*dir(value), *getattr(value, "__dataclass_fields__", ())}
    return sorted(name for name in names if not name.startswith("_"))


def describe_commands(command, path="fedledger"):
    """Map each command's path to its options and arguments."""
    context = click.Context(command)
    parameters = {}
    for index, parameter in enumerate(command.params):
        is_option = isinstance(parameter, click.Option)
        position = sum(isinstance(previous, click.Argument) for previous in command.params[:index])
        for name in [*parameter.opts, *parameter.secondary_opts] if is_option else [f"argument {position}"]:
            parameters[name] = {
                "required": parameter.required,
                "flag": is_option and parameter.is_flag,
                "repeatable": parameter.multiple or parameter.nargs == -1,
                "choices": list(getattr(parameter.type, "choices", ())),
            }
    commands = {path: parameters}
    for name in command.list_commands(context) if isinstance(command, click.Group) else ():
        commands |= describe_commands(command.get_command(context, name), f"{path} {name}")
    return commands


def collect_key_paths(value, prefix=""):
    """Return the path of every key in a JSON document. A key that is data, such as a client's name, becomes "*"."""
    if isinstance(value, list):
        return {path for item in value for path in collect_key_paths(item, f"{prefix}[]")}
    paths = set()
    for key, child in value.items() if isinstance(value, dict) else ():
        path = f"{prefix}.{key if re.fullmatch('[a-z][a-z0-9_]*', key) else '*'}"
        paths |= {path, *collect_key_paths(child, path)}
    return paths


def write_command_inputs(release):
    """Write the files that the command lines of a `--json` snapshot read."""
    release.extract_fixture("federation", Path("fixture"))
    write_table("train.csv", 600, seed=0)
    write_table("new.csv", 90, seed=1)
    Path("policy.toml").write_text('weighting = "trust"\n')
    for seed in range(3):
        write_csv(Path(f"Pump-{seed}.csv"), generate_honest_values(seed, rows=600))
    write_sybil_home()


def write_sybil_home():
    """Write a home in which two clients copy a third, and a member disputes round 3."""
    with fedledger.Federation.create("sybil", scenario.build_model(), members=("North", "South")) as federation:
        clients = federation.enroll_many({f"Client-{index}": 1000 for index in range(7)})
        for _ in range(3):
            with federation.open_round() as round_:
                for index, client in enumerate(clients):
                    weights = scenario.train_client(clients[min(index, 4)].name, round_.model, round_.number)
                    round_.submit(client.sign(round_.task, base=round_.model, weights=weights, samples=10))
                round_.close()
        with federation.ledger.open_view() as view:
            commit = view.state.rounds[3].commit
        federation.as_member("South").actor.send(Attest(3, commit, False, compute_history_root(federation), "test"))


def run_command_lines(lines):
    """Run each "HOME ARGUMENT..." line with --json, and yield its key paths. ID is the last proposal's id."""
    proposal_id = None
    for line in lines:
        document = run_command(*(proposal_id if argument == "ID" else argument for argument in shlex.split(line)))
        if isinstance(document, dict) and "approved_by" in document:
            proposal_id = document["id"]
        yield sorted(collect_key_paths(document))
