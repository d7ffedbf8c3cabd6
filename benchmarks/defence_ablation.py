"""Disable one signal of screening version 2. No policy can do this, so the benchmark patches its own process."""

from contextlib import AbstractContextManager
from unittest.mock import patch

from fl_core.screening.api import SignalColumns, to_signal_rows
from fl_core.screening.v2 import signals
from fl_core.screening.v2.directions import NOT_DUPLICATE

# The value at which a signal has no effect, where that is not 0. `reference_norm` is a logarithm, in thousandths.
_NEUTRAL_VALUES = {"norm_ratio": 1000, "reference_norm": -100_000, "duplicate_of": NOT_DUPLICATE}


def disable_signal(name: str) -> AbstractContextManager[object]:
    """Return a context in which version 2 reports the neutral value of the signal `name` for every update."""

    def to_neutralized_rows(columns: SignalColumns) -> object:
        neutral = {name: [_NEUTRAL_VALUES.get(name, 0)] * len(columns[name])} if name in columns else {}
        return to_signal_rows({**columns, **neutral})

    return patch.object(signals, "to_signal_rows", to_neutralized_rows)
