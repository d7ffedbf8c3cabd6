"""The current interfaces are supersets of each release's: Python names, commands, --json keys and Flower messages."""

from pathlib import Path

import msgspec
import pytest

from fedledger import Federation
from fedledger.cli.main import main
from fedledger.flower import wire
from tests.compat import surface
from tests.compat.flower_messages import compute_signed_inputs


def find_parameter_errors(label, function, released):
    """Yield a line for each way in which a call that fits the `released` parameters fails on `function`."""
    current = surface.describe_parameters(function)
    positional_names = [name for name, kind in current.items() if kind.startswith("positional")]
    for index, (name, kind) in enumerate(released.items()):
        if kind.startswith("var_"):
            if kind not in current.values():
                yield f"{label} no longer takes {kind} arguments"
        elif name not in current or current[name].startswith(("positional_only", "var_")):
            yield f"{label} has no keyword {name}"
        elif kind.startswith("positional") and positional_names[index : index + 1] != [name]:
            yield f"{label} does not take {name} at index {index}"
    for name, kind in current.items():
        is_required = not kind.endswith("?") and not kind.startswith("var_")
        if is_required and released.get(name, "?").endswith("?"):
            yield f"{label} now requires {name}"


def find_member_errors(label, value, released):
    for name, parameters in released.items():
        if name not in surface.list_members(value):
            yield f"{label} has no attribute {name}"
        elif parameters is not None:
            yield from find_parameter_errors(f"{label}.{name}", getattr(value, name), parameters)


@pytest.mark.parametrize(
    ("function", "is_compatible"),
    [
        (lambda first, second=0, added=0, *, third=0: None, True),
        (lambda first=0, second=0, third=0: None, True),
        (lambda renamed, second=0, *, third=0: None, False),
        (lambda first, added=0, second=0, *, third=0: None, False),
        (lambda first, second, *, third=0: None, False),
        (lambda first, second=0, *, third=0, added: None, False),
        (lambda first, *, second=0, third=0: None, False),
    ],
)
def test_parameter_check_detects_incompatible_signature(function, is_compatible):
    released = surface.describe_parameters(lambda first, second=0, *, third=0: None)
    assert (not list(find_parameter_errors("function", function, released))) == is_compatible


def test_documented_imports_keep_attributes_and_parameters(release):
    errors = []
    for path, released in release.read_expected("python_api")["imports"].items():
        value = surface.import_name(path)
        errors += find_member_errors(path, value, released["members"])
        if released["parameters"] is not None:
            errors += find_parameter_errors(path, value, released["parameters"])
    assert errors == []


def test_returned_objects_keep_attributes_and_parameters(release, working_directory):
    release.extract_fixture("federation", working_directory)
    errors = []
    with Federation.open("home") as federation:
        instances = surface.build_instances(federation)
        for name, released in release.read_expected("python_api")["instances"].items():
            errors += find_member_errors(name, instances[name], released)
    assert errors == []


def test_commands_keep_options_and_arguments(release):
    commands = surface.describe_commands(main)
    for path, released_parameters in release.read_expected("commands")["commands"].items():
        for name, released in released_parameters.items():
            assert name in commands[path], path
            current = commands[path][name]
            assert current["flag"] == released["flag"], (path, name)
            assert current["repeatable"] >= released["repeatable"], (path, name)
            is_unrestricted = not current["choices"]
            assert is_unrestricted or set() < set(released["choices"]) <= set(current["choices"]), (path, name)
        for name, current in commands[path].items():
            assert not current["required"] or released_parameters.get(name, {}).get("required"), (path, name)


@pytest.mark.parametrize("session", ["governance", "audit", pytest.param("extras", marks=pytest.mark.slow)])
def test_json_output_keeps_keys(session, release):
    steps = release.read_expected("commands")["json"][session]
    surface.write_command_inputs(release)
    # The keys inside `signals` are those of the screening version.
    Path("version-1.toml").write_text("screening_version = 1\n")
    lines = (step["line"].replace("home deploy", "home deploy --policy version-1.toml") for step in steps)
    # `recover` refuses a model that is less accurate than the head, and then prints no JSON.
    lines = (line.replace("home recover", "home recover --max-drop 100") for line in lines)
    outputs = surface.run_command_lines(lines)
    missing_keys = {step["line"]: set(step["keys"]) - set(keys) for step, keys in zip(steps, outputs, strict=True)}
    assert {line: keys for line, keys in missing_keys.items() if keys} == {}


def select_released_fields(current, released):
    """Return `current` without the fields, at any depth, that `released` lacks."""
    if isinstance(released, dict):
        return {key: select_released_fields(current[key], value) for key, value in released.items()}
    if isinstance(released, list):
        return [select_released_fields(*pair) for pair in zip(current, released, strict=True)]
    return current


def test_flower_messages_keep_tags_and_fields(release):
    message_types = wire.ChallengeRequest | wire.SiteSync | wire.TaskRequest | wire.TaskReply | wire.ChallengeReply
    for tag, released in release.read_expected("flower")["messages"].items():
        data = bytes.fromhex(released["data"])
        array = wire.pack_message(msgspec.msgpack.decode(data, type=message_types))[released["record"]]
        assert array.stype == released["stype"]
        fields = msgspec.msgpack.decode(data)
        assert fields["type"] == tag
        assert select_released_fields(msgspec.msgpack.decode(array.data), fields) == fields


def test_flower_signatures_cover_released_bytes(release):
    assert compute_signed_inputs() == release.read_expected("flower")["signed_inputs"]
