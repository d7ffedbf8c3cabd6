"""Screening version 2. `signals` lists what is measured, and `scoring` derives an update's score from it."""

from fl_core.screening.v2.scoring import compute_score
from fl_core.screening.v2.signals import SIGNALS, measure_signals
from fl_core.screening.v2.validation_signals import measure_validation_signals

__all__ = ["SIGNALS", "compute_score", "measure_signals", "measure_validation_signals"]
