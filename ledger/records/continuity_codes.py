"""The reason codes with which a proposal relocates the evidence store, or takes over a chain whose host is lost.

The contract has no action for either, so a code is the last word of the proposal's reason. The codes and their meaning
are a stored format: a change needs a new version, the number after the slash.
"""

import re
from urllib.parse import quote, unquote

from ledger.records.parts import HistoryRoot

_RELOCATION_PATTERN = re.compile(r"evidence:relocate/1:(\S+)")
_TAKEOVER_PATTERN = re.compile("chain:takeover/1:([0-9]{1,18}):([0-9a-f]{64})")


def format_relocation_code(url: str) -> str:
    """Return the code that makes `url` the evidence store."""
    return f"evidence:relocate/1:{quote(url, safe='/:')}"


def parse_relocation_code(reason: str) -> str | None:
    """Return the store's URL, or None if the last word of `reason` is not a relocation code."""
    match = _RELOCATION_PATTERN.fullmatch(reason.rpartition(" ")[2])
    return unquote(match[1]) if match else None


def format_takeover_code(base: HistoryRoot) -> str:
    """Return the code that continues the history `base` on a new chain."""
    return f"chain:takeover/1:{base}"


def parse_takeover_code(reason: str) -> HistoryRoot | None:
    """Return the base history's root, or None if the last word of `reason` is not a takeover code."""
    match = _TAKEOVER_PATTERN.fullmatch(reason.rpartition(" ")[2])
    return HistoryRoot(int(match[1]), bytes.fromhex(match[2])) if match else None
