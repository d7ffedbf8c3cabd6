"""Screening reasons. A report stores a code with arguments, so the wording here can change without a new version."""

from collections.abc import Iterable

from msgspec import Struct

_TEMPLATES = {
    "large_norm": "update is {ratio} times the reference norm",
    "noise": "update is unstructured noise, unlike its peers' updates",
    "duplicate": "copies an earlier-enrolled client's update (`audit sybils` names the group)",
    "wrong_labels": "moves validation rows toward a wrong class, as training on wrong labels does",
    "excess_loss": "raises the validation loss far more than its peers do",
    "custom": "flagged by the signal {name}",
    "majority_duplicate": "shares one client's weight with a majority of identical updates",
    "distant": "weight reduced: far from its peers' updates, although its inputs are similar",
    "opposed": "weight reduced: it reverses its peers' updates",
    "colluding": "weight reduced: it responds to an input pattern that only a minority of clients share",
    "harmful": "weight reduced: it worsens the predictions for some validation rows",
    "reweighted": "weight reduced: the aggregate has a lower validation loss with less of this update",
    "clipped": "update clipped to {percent}% of its norm",
}


class _Arguments(dict[str, int | str]):
    def __missing__(self, key: str) -> str:
        return "?"


class Reason(Struct, frozen=True, omit_defaults=True):
    """One reason for an update's score, share or scale."""

    code: str
    arguments: dict[str, int | str] = {}

    def __str__(self) -> str:
        """Return the reason as a phrase. A code that this release does not know is returned as it is."""
        template = _TEMPLATES.get(self.code)
        return template.format_map(_Arguments(self.arguments)) if template else self.code


StoredReason = str | Reason
"""Screening version 1 and decoding errors give text, and later versions give a `Reason`."""


def join_reasons(reasons: Iterable[StoredReason]) -> str:
    """Return `reasons` as one line of text."""
    return "; ".join(map(str, reasons))
