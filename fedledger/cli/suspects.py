"""Print the conclusion that `audit scan` and `audit trace` share."""

from shlex import join
from typing import TYPE_CHECKING

from fedledger.cli.output import print_line

if TYPE_CHECKING:
    from fedledger import Scan, Trace


def print_conclusion(result: Scan | Trace) -> None:
    """Print the first bad round and the recovery command, or the caveat of a result with no suspects."""
    if not result.suspects:
        print_line(
            "No client is a significant outlier. That does not prove that all are honest: "
            "see the limits in docs/forensics.md."
        )
        return
    print_line(
        f"The first bad round is {result.first_bad_round}. The last clean checkpoint is {result.last_clean_checkpoint}."
    )
    print_line(f"To rebuild without them: fedledger recover --ban --without {join(result.suspects)}")
