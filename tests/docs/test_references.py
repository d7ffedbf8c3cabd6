"""Every command, option, Python name, script, page and heading that the docs reference exists."""

import ast
import inspect
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

import fedledger
from fedledger.cli.main import main
from tests.support.documentation import (
    PAGES,
    ROOT,
    SHELL_LANGUAGES,
    list_code_blocks,
    parse_cli_arguments,
    parse_tokens,
    split_command_lines,
)

parametrize_pages = pytest.mark.parametrize("page", PAGES)


def find_unknown_arguments(arguments):
    """Return the items of `arguments` that name an unknown subcommand or option."""
    command = main
    context = click.Context(main)
    unknown = []
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        if argument in ("|", "&&", ">") and not isinstance(command, click.Group) and previous.islower():
            break
        if option := re.match(r"\[?(--[a-z-]+)", argument):
            unknown += (
                [] if any(option[1] in parameter.opts for parameter in command.get_params(context)) else [argument]
            )
        elif isinstance(command, click.Group) and previous != "--home" and re.fullmatch("[a-z-]+", argument):
            if (command := command.get_command(context, argument)) is None:
                return [argument]
        elif argument.isupper() and isinstance(command, click.Group) and previous != "--home":
            break
    return unknown


def list_commands(page):
    """Return the arguments of each command in code blocks and in inline code, where `fedledger` is optional."""
    lines = [
        line
        for language, text in list_code_blocks(page)
        if language in SHELL_LANGUAGES
        for line in split_command_lines(text)
    ]
    for span in (token.content for token in parse_tokens(page) if token.type == "code_inline"):
        first, _, rest = span.partition(" ")
        is_abbreviated = first in main.list_commands(None) and re.match(r"[\w-]", rest)
        lines.append(f"fedledger {span}" if is_abbreviated else span)
    return list(filter(None, map(parse_cli_arguments, lines)))


def list_anchors(page):
    tokens = parse_tokens(page)
    titles = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_unknown_command_or_option_is_detected():
    assert find_unknown_arguments(["audit", "verfy"]) == ["verfy"]
    assert find_unknown_arguments(["--home", "north", "audit", "verify", "x.zip", "--trusted", "r"]) == ["--trusted"]


@parametrize_pages
def test_commands_and_options_exist(page):
    assert {
        shlex.join(arguments): unknown
        for arguments in list_commands(page)
        if (unknown := find_unknown_arguments(arguments))
    } == {}


@parametrize_pages
def test_scripts_and_benchmarks_exist(page):
    text = (ROOT / page).read_text("utf-8")
    paths = re.findall(r"\bscripts/[a-z-]+", text)
    paths += [f"benchmarks/{name}.py" for name in re.findall(r"scripts/bench ([a-z_]+)", text)]
    assert [name for name in paths if not (ROOT / name).exists()] == []


@parametrize_pages
def test_links_resolve(page):
    targets = [token.attrs.get("href") or token.attrs.get("src") for token in parse_tokens(page)]
    broken = []
    for target in (target for target in targets if target and "://" not in target):
        name, _, anchor = target.partition("#")
        file = (ROOT / page).parent / name if name else ROOT / page
        if not file.exists() or (anchor and anchor not in list_anchors(file)):
            broken.append(target)
    assert broken == []


@parametrize_pages
def test_python_blocks_parse(page):
    for language, text in list_code_blocks(page):
        assert language != "python" or ast.parse(text).body


def test_cli_reference_is_up_to_date():
    result = CliRunner().invoke(
        runpy.run_path(str(ROOT / "scripts" / "cli-reference"))["update_reference"], ["--check"]
    )
    assert result.exit_code == 0, result.output


def test_every_option_has_help():
    def find_options_without_help(command):
        for name in command.list_commands(None) if isinstance(command, click.Group) else ():
            yield from find_options_without_help(command.get_command(None, name))
        yield from ((command.name, p.name) for p in command.params if isinstance(p, click.Option) and not p.help)

    assert list(find_options_without_help(main)) == []


def test_every_environment_variable_is_listed():
    source = "".join(
        file.read_text("utf-8") for part in ("fedledger", "ledger") for file in (ROOT / part).rglob("*.py")
    )
    # FEDLEDGER_SERVICE is internal: it marks the processes of a local Fabric network.
    used = set(re.findall(r'"(FEDLEDGER_\w+|FABRIC_BIN)"', source)) - {"FEDLEDGER_SERVICE"}
    assert used == set(re.findall(r"^\| `([A-Z_]+)` \|", (ROOT / "docs/cli.md").read_text("utf-8"), re.MULTILINE))


def test_api_reference_matches_public_names_and_signatures(tmp_path):
    text = (ROOT / "docs/api.md").read_text("utf-8")
    assert [name for name in fedledger.__all__ if not re.search(rf"`{name}\b", text)] == []
    with fedledger.Federation.create(tmp_path) as federation:
        for title, body in re.findall(r"^## .*?`(.+)`\n((?:(?!## ).*\n)*)", text, re.MULTILINE):
            owner = eval(title, {"federation": federation, "fedledger": fedledger} | vars(fedledger.api))
            first_cells = "".join(re.findall(r"^\|(.*?)\|", body, re.MULTILINE))
            for name, arguments in re.findall(r"`(\w+)\((.*?)\)`", first_cells):
                actual = [p for p in inspect.signature(getattr(owner, name)).parameters if p != "self"]
                documented = arguments.split(", ") if arguments else []
                assert documented in (actual, [p for p in actual if p != "reason"]), f"{title}.{name}"


@pytest.mark.slow
def test_documented_bash_completion_works():
    (line,) = re.findall(r"`(eval .*bash_source.*?)`", (ROOT / "docs/cli.md").read_text("utf-8"))
    completion_script = (
        'COMP_WORDS=(fedledger audit ve) COMP_CWORD=2; _fedledger_completion fedledger; echo "${COMPREPLY[@]}"'
    )
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    process = subprocess.run(
        ["bash", "-c", f"{line}; {completion_script}"], env=os.environ | {"PATH": path}, capture_output=True
    )
    assert process.stdout == b"verify\n"
