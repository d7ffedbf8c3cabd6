"""The reason codes with which a proposal deletes evidence other than the update tensors of whole rounds.

The contract has no action for these deletions, so a code is the last word of the proposal's reason. The codes and
their meaning are a stored format: a change needs a new version, the number after the slash.
"""

import re
from typing import NamedTuple

_NUMBER = "([0-9]{1,10})"
_WITHDRAWAL_PATTERN = re.compile(f"prune:banned-clients/1:calibration-rounds={_NUMBER}")
_RETENTION_PATTERN = re.compile(f"prune:models/1:through={_NUMBER},superseded=([01]),keep-every=([1-9][0-9]{{0,9}})")


class WithdrawalRule(NamedTuple):
    """Delete the update tensors of the clients that the proposal bans, once `calibration_rounds` rounds commit."""

    calibration_rounds: int

    def format_code(self) -> str:
        """Return the reason code of this rule."""
        return f"prune:banned-clients/1:calibration-rounds={self.calibration_rounds}"


class RetentionRule(NamedTuple):
    """Delete models of the rounds up to `through`.

    Of the head's ancestors, those whose round number is a multiple of `keep_every` are kept. The models that the head
    does not descend from are deleted if `superseded` is true.
    """

    through: int
    superseded: bool
    keep_every: int

    def format_code(self) -> str:
        """Return the reason code of this rule."""
        return f"prune:models/1:through={self.through},superseded={self.superseded:d},keep-every={self.keep_every}"


def parse_prune_code(reason: str) -> WithdrawalRule | RetentionRule | None:
    """Return the rule whose code is the last word of `reason`, or None if that word is no such code."""
    code = reason.rpartition(" ")[2]
    if match := _WITHDRAWAL_PATTERN.fullmatch(code):
        return WithdrawalRule(int(match[1]))
    if match := _RETENTION_PATTERN.fullmatch(code):
        return RetentionRule(int(match[1]), match[2] == "1", int(match[3]))
    return None
