"""The error of an aggregation that has no result."""

from ledger.errors import DecodeError


class AggregationError(DecodeError):
    """The whitelist gives no valid model. A coordinator voids the round, and an audit reports a finding."""
