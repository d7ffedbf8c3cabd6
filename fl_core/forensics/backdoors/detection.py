"""The result type that the change test and the peer test share."""

from typing import Literal, NamedTuple

from fl_core.forensics.backdoors.subspace import ExcessDirection

type ScanTest = Literal["change", "peers"]


class Detection(NamedTuple):
    """Hold an input direction in which the updates of `clients` have an excess of energy from `round` on.

    `energy` is their mean energy along it, and `ratio` that energy divided by the test's baseline.
    """

    test: ScanTest
    clients: list[int]
    round: int
    excess: ExcessDirection
    energy: float
    ratio: float
