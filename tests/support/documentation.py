"""Parses the documentation's Markdown pages, and runs their code blocks."""

import linecache
import os
import re
import shlex
import subprocess
import sys
from functools import cache
from glob import glob
from pathlib import Path
from unittest.mock import patch

from click.testing import CliRunner
from markdown_it import MarkdownIt

from fedledger.cli.main import main

ROOT = Path(__file__).parents[2]
PAGES = sorted(
    str(path.relative_to(ROOT)) for pattern in ("*.md", "docs/*.md", "examples/*.md") for path in ROOT.glob(pattern)
)
SHELL_LANGUAGES = ("sh", "bash", "console", "")
# Programs that run unmodified in a shell. Lines that run any other program, except fedledger, are skipped.
ALLOWED_PROGRAMS = ("printf", "sha256sum")


@cache
def parse_tokens(page):
    parsed = MarkdownIt("commonmark").enable("table").parse((ROOT / page).read_text("utf-8"))
    return [token for block in parsed for token in (block, *(block.children or ()))]


def list_code_blocks(page):
    """Return the language and text of each code block of `page`."""
    return [(token.info, token.content) for token in parse_tokens(page) if token.type in ("fence", "code_block")]


def split_command_lines(block):
    return [line.strip().removeprefix("$ ") for line in block.replace("\\\n", " ").splitlines() if line.strip()]


def parse_cli_arguments(line):
    """Return the arguments after `fedledger` in `line`, or None if it runs another program."""
    match = re.match(r"(?:\w+=\S+ )*(?:\S*bin/)?fedledger (?![|=])(.*)", line)
    return match and shlex.split(match[1], comments=True)


class CodeBlockRunner:
    """Runs blocks in order, in the current directory. `fedledger` runs in process, to avoid its start-up time.

    `option_limits` caps options such as --rounds, and `extra_arguments` maps a command to arguments to append.
    A line that ends with `&` starts a service in its own process on a free port, until `stop_services`.
    The argument `ID` is replaced by the id of the last pending proposal in the output.
    """

    def __init__(self, namespace=None, option_limits=None, extra_arguments=None):
        self.namespace = dict(namespace or {})
        self.option_limits = option_limits or {}
        self.extra_arguments = extra_arguments or {}
        self.output = {}
        self.executed_count = 0
        self._services = []

    def run_block(self, language, text):
        if language == "python":
            self.run_python(text)
        for line in split_command_lines(text) if language in SHELL_LANGUAGES else ():
            self.run_shell(line)

    def run_python(self, text):
        if file := re.match(r"# (\w+\.py)\n", text):
            with Path(file[1]).open("a") as module:
                module.write(text)
        file_name = f"manual-block-{self.executed_count}.py"
        # As in a file or a notebook, `inspect` can read the source of what the block defines.
        linecache.cache[file_name] = (len(text), None, text.splitlines(keepends=True), file_name)
        exec(compile(text, file_name, "exec"), self.namespace)
        self.executed_count += 1

    def run_shell(self, line):
        if line.split()[0] in ALLOWED_PROGRAMS:
            subprocess.run(["bash", "-ec", line], check=True)
        elif line.endswith("&") and (arguments := parse_cli_arguments(line.removesuffix("&"))):
            self._start_service(arguments)
        elif arguments := parse_cli_arguments(line):
            redirect_path = None
            if ">" in arguments:
                *arguments, _, redirect_path = arguments
            with patch.dict(os.environ, re.findall(r"(\w+)=(\S+)", line.partition("fedledger ")[0])):
                result = CliRunner().invoke(main, self._expand_arguments(arguments), catch_exceptions=False)
            assert result.exit_code == 0, f"{line}\n{result.output}"
            self.output[line] = self.output.pop(line, "") + result.stdout
            self.executed_count += 1
            if redirect_path:
                Path(redirect_path).write_text(result.stdout)

    def stop_services(self):
        for process in self._services:
            process.terminate()
        for process in self._services:
            process.communicate(timeout=60)

    def _start_service(self, arguments):
        command = [sys.executable, "-c", "from fedledger.cli.main import main; main()", *arguments, "--port", "0"]
        self._services.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        assert self._services[-1].stdout.readline().startswith("Serving ")

    def _expand_arguments(self, arguments):
        expanded = []
        for previous, argument in zip(["", *arguments], arguments, strict=False):
            if argument == "ID":
                argument = re.findall(r"Proposal (\w+) is pending", "".join(self.output.values()))[-1]
            elif previous in self.option_limits:
                argument = str(min(int(argument), self.option_limits[previous]))
            expanded += sorted(glob(argument)) if "*" in argument else [argument]  # noqa: PTH207
        return expanded + self.extra_arguments.get(arguments[0], [])
