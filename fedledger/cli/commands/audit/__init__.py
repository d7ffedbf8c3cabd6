"""Define the `fedledger audit` commands."""

from fedledger.cli.group import LazyGroup

_COMMAND_MODULES = {
    "alerts": "fedledger.cli.commands.audit.alerts",
    "checkpoint": "fedledger.cli.commands.audit.checkpoint",
    "client": "fedledger.cli.commands.audit.client",
    "cosign": "fedledger.cli.commands.audit.cosign",
    "export": "fedledger.cli.commands.audit.export",
    "log": "fedledger.cli.commands.audit.log",
    "model": "fedledger.cli.commands.audit.model",
    "prove": "fedledger.cli.commands.audit.prove",
    "root": "fedledger.cli.commands.audit.root",
    "round": "fedledger.cli.commands.audit.round",
    "scan": "fedledger.cli.commands.audit.scan",
    "sybils": "fedledger.cli.commands.audit.sybils",
    "trace": "fedledger.cli.commands.audit.trace",
    "verify": "fedledger.cli.commands.audit.verify",
}

command = LazyGroup("audit", modules=_COMMAND_MODULES, help="Read and verify the audit log.")
