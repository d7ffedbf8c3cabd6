"""Define the entry point, the table of commands and the exit status.

Exit status: 0 success, 1 a verification failed, 2 could not run, 130 interrupted, 141 broken pipe.
Python exits with 1 on an uncaught exception, and click on an interrupt, a broken pipe and some of its own errors,
so `translate_errors` maps each of those to another status.
"""

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import click

from fedledger.cli.group import LazyGroup
from fedledger.cli.options import root_home_option
from fedledger.errors import FedLedgerError
from fedledger.formatting import escape_unprintable

EXIT_ERROR = 2
# The statuses that a shell reports for SIGINT and SIGPIPE.
EXIT_INTERRUPTED = 130
EXIT_BROKEN_PIPE = 141

_MAX_MESSAGE_CHARACTERS = 400

_COMMAND_MODULES = {
    "accept-restore": "fedledger.cli.commands.accept_restore",
    "attest": "fedledger.cli.commands.attest",
    "audit": "fedledger.cli.commands.audit",
    "backup": "fedledger.cli.commands.backup",
    "catch-up": "fedledger.cli.commands.catch_up",
    "client": "fedledger.cli.commands.client",
    "compare": "fedledger.cli.commands.compare",
    "delete-pruned": "fedledger.cli.commands.delete_pruned",
    "demo": "fedledger.cli.commands.demo",
    "deploy": "fedledger.cli.commands.deploy",
    "detect": "fedledger.cli.commands.detect",
    "evidence": "fedledger.cli.commands.evidence",
    "fabric": "fedledger.cli.commands.fabric",
    "join": "fedledger.cli.commands.join",
    "member": "fedledger.cli.commands.member",
    "model": "fedledger.cli.commands.model",
    "move": "fedledger.cli.commands.move",
    "overrule": "fedledger.cli.commands.overrule",
    "passphrase": "fedledger.cli.commands.passphrase",
    "policy": "fedledger.cli.commands.policy",
    "predict": "fedledger.cli.commands.predict",
    "proposal": "fedledger.cli.commands.proposal",
    "prune": "fedledger.cli.commands.prune",
    "recover": "fedledger.cli.commands.recover",
    "relay": "fedledger.cli.commands.relay",
    "report": "fedledger.cli.commands.report",
    "repudiate": "fedledger.cli.commands.repudiate",
    "responses": "fedledger.cli.commands.responses",
    "restore": "fedledger.cli.commands.restore",
    "rollback": "fedledger.cli.commands.rollback",
    "run": "fedledger.cli.commands.run",
    "serve": "fedledger.cli.commands.serve",
    "sign-readings": "fedledger.cli.commands.sign_readings",
    "status": "fedledger.cli.commands.status",
    "takeover": "fedledger.cli.commands.takeover",
    "telemetry": "fedledger.cli.commands.telemetry",
    "upgrade": "fedledger.cli.commands.upgrade",
}


@contextmanager
def translate_errors() -> Iterator[None]:
    """Print any exception from the block as a message on stderr, and exit with its status."""
    try:
        yield
    except SystemExit, click.exceptions.Exit:
        raise
    except BrokenPipeError:
        _discard_stdout()
        raise SystemExit(EXIT_BROKEN_PIPE) from None
    except KeyboardInterrupt, click.Abort:
        with suppress(OSError):
            click.echo("\nInterrupted.", err=True)
        raise SystemExit(EXIT_INTERRUPTED) from None
    except BaseException as error:  # a panic in a Rust extension is not an Exception
        with suppress(OSError):
            _print_error(error)
        raise SystemExit(EXIT_ERROR) from error


def _print_error(error: BaseException) -> None:
    if isinstance(error, click.ClickException):
        error.show()
        return
    if os.environ.get("FEDLEDGER_TRACEBACK") and not isinstance(error, FedLedgerError):
        traceback.print_exception(error)
    click.ClickException("\n".join(map(escape_unprintable, _describe_error(error).split("\n")))).show()


def _describe_error(error: BaseException) -> str:
    match error:
        case FedLedgerError():
            return str(error)
        case UnicodeEncodeError():
            text = ascii(error.object[max(0, error.start - 40) : error.end])
            return f"{text} is not {error.encoding} text. Rename it, or use a UTF-8 locale."
        case OSError():
            return f"{escape_unprintable(str(error))}. Correct that and run the command again."
        case MemoryError():
            return "Out of memory. Free some, or use a smaller input, and run the command again."
        case _:
            return (
                f"Unexpected {type(error).__name__}: {str(error)[:_MAX_MESSAGE_CHARACTERS]}\n"
                "This is not a verification result. Set FEDLEDGER_TRACEBACK=1 to print the traceback."
            )


def _discard_stdout() -> None:
    """Redirect stdout to the null device, because the flush at exit would fail again on the closed pipe."""
    with suppress(OSError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class RootGroup(LazyGroup):
    """Apply `translate_errors` to every command."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Parse `args`, translating errors."""
        with translate_errors():  # --help and --version run while the arguments are parsed
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        """Run the command, translating errors."""
        with translate_errors():
            return super().invoke(ctx)


@click.group("fedledger", cls=RootGroup, modules=_COMMAND_MODULES)
@click.version_option(package_name="fedledger")
@root_home_option
def main() -> None:
    """Audit and governance for federated learning. Start with `fedledger demo`."""
