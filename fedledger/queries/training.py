"""Queries about how a round was trained: its configuration, and the metrics and digests that each client signed."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from fl_core.round_config import decode_config, read_recorded_config
from ledger.errors import DecodeError, MissingEvidenceError
from ledger.records.commands import Command
from ledger.records.declarations import decode_declaration
from ledger.records.encoding import sha256
from ledger.records.messages import UpdateHeader
from ledger.records.metrics import decode_metrics
from ledger.records.signed import parse_signed_message
from ledger.storage.evidence import EvidenceStore

_MAX_CONFIG_TEXT_LENGTH = 1000


@dataclass(frozen=True)
class ConfigInfo:
    """A round's configuration. `values` is None unless it is a JSON object, and `digest` is that of its bytes."""

    digest: str
    values: dict[str, Any] | None
    byte_count: int

    def __str__(self) -> str:
        if self.values is None:
            return f"{self.byte_count:,} bytes that are not a JSON object"
        text = json.dumps(self.values, ensure_ascii=False)
        return text if len(text) <= _MAX_CONFIG_TEXT_LENGTH else f"{text[:_MAX_CONFIG_TEXT_LENGTH]}..."


@dataclass(frozen=True)
class SignedClaims:
    """What a client signed about its training. `datasets` and `code` are hex digests."""

    metrics: dict[str, float]
    datasets: list[str]
    code: str | None


def read_config(evidence: EvidenceStore, commands: Iterable[Command]) -> ConfigInfo | None:
    """Describe the configuration of a round's `commands`. Return None if there is none, or it is unreadable."""
    try:
        data = read_recorded_config(evidence, commands)
    except MissingEvidenceError, DecodeError:  # the audit reports this; the round stays readable
        return None
    return ConfigInfo(sha256(data).hex(), decode_config(data), len(data)) if data else None


def read_claims(evidence: EvidenceStore, digest: bytes) -> SignedClaims:
    """Return the claims in the update header `digest`, or none if it is unreadable, which an audit reports."""
    try:
        entries = parse_signed_message(evidence.get(digest), UpdateHeader).body.metrics
    except MissingEvidenceError, DecodeError:
        entries = ()
    return SignedClaims(decode_metrics(entries), *decode_declaration(entries))
