"""The calibration rounds that a recovered model needs before it may be released."""

from contextlib import suppress

from fl_core.model.lineage import list_ancestors, load_round_recipe
from ledger.errors import DecodeError, MissingEvidenceError
from ledger.rules.state import LedgerState
from ledger.storage.evidence import EvidenceStore


def count_remaining_calibration_rounds(state: LedgerState, evidence: EvidenceStore, number: int) -> int:
    """Return how many more rounds the last recovery among the ancestors of round `number` requires."""
    for completed_count, ancestor in enumerate(reversed(list_ancestors(state, number))):
        if state.rounds[ancestor].kind == "recovery":
            with suppress(DecodeError, MissingEvidenceError):  # the audit reports it
                if recipe := load_round_recipe(state, evidence, ancestor):
                    return max(0, recipe.calibration_rounds - completed_count)
            break
    return 0
