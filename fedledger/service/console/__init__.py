"""The browser console of a member's service. docs/console.md describes it."""

from fedledger.service.console.app import create_console

__all__ = ["create_console"]
