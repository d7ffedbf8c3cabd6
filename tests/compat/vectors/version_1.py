"""Version 1 of everything that an audit recomputes. The vectors import internal names only from here."""

from fedledger import Policy
from fl_core import screening
from fl_core.aggregation import Contribution, compute_next_model, format_rule_name
from fl_core.model import tensors
from fl_core.model.codecs import UpdateDecoder, encode_update
from fl_core.screening import summarize_update

__all__ = [
    "SIGNALS",
    "Contribution",
    "UpdateDecoder",
    "build_policy",
    "compute_next_model",
    "encode_update",
    "format_rule_name",
    "judge",
    "screen",
    "summarize_update",
    "tensors",
]

_SCREENING = screening.get_screening_version(1)
_VERSIONS = {"screening_version": 1, "aggregation_version": 1, "recovery_version": 1}

SIGNALS = _SCREENING.built_in
judge = _SCREENING.compute_score
screen = _SCREENING.measure_signals


def build_policy(**settings):
    return Policy(**settings, **_VERSIONS)
