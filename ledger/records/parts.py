"""Structures that several kinds of record share."""

from enum import IntEnum

from msgspec import Struct

from ledger.records.encoding import I64, U8, U16, U32, U64, Account, Digest, Name, Text

# Scores, shares, reputation and threat intensity run from 0 to MAX_SCORE, and scales from 0 to UNCLIPPED_SCALE.
MAX_SCORE = 1000
UNCLIPPED_SCALE = 1_000_000
# The `Checkpoint.rule` of an adopted model whose tensors and attachments are independent of its parent's.
ARCHITECTURE_RULE = "architecture/1"


class ClientStatus(IntEnum):
    """The status that a client's reputation implies. Bans and suspensions are stored separately."""

    ACTIVE = 0
    SUSPICIOUS = 1
    QUARANTINED = 2


class Weighting(IntEnum):
    """The basis of an update's weight: sample count, sample count times reputation, or threat times reputation."""

    SAMPLES = 0
    TRUST = 1
    THREAT = 2


class UpdateValidity(IntEnum):
    """The coordinator's classification of an authentic update."""

    USABLE = 0
    MALFORMED = 1
    BARRED = 2


class OnChainPolicy(Struct, frozen=True):
    """The policy as the contract stores it. `settings` is JSON that only screening and aggregation read."""

    enforce: bool
    weighting: U8
    rate: U16
    accept_from: U16
    suspicious_below: U16
    quarantine_below: U16
    release_from: U16
    threat_cap: U16
    settings: Text


class MemberRecord(Struct, frozen=True):
    """A member's data at admission. `quota` is the number of clients that it may sponsor."""

    name: Name
    key: Digest
    account: Account
    quota: U32


class Enrollment(Struct, frozen=True):
    """A new client. `max_samples` caps the sample count in its weight."""

    name: Name
    key: Digest
    max_samples: U32


class Attachment(Struct, frozen=True):
    """A named evidence blob that belongs to a checkpoint."""

    name: Name
    digest: Digest


class Checkpoint(Struct, frozen=True):
    """A model digest and its provenance. `rule` is an aggregation rule and its version, such as "mean/1"."""

    parent: U32
    rule: Name
    model: Digest
    attachments: tuple[Attachment, ...] = ()

    def get_attachment_digests(self) -> dict[str, bytes]:
        """Return the digest of each attachment, by name."""
        return {attachment.name: attachment.digest for attachment in self.attachments}


class HistoryRoot(Struct, frozen=True):
    """The RFC 9162 root over the first `count` records."""

    count: U64
    root: Digest

    def __str__(self) -> str:
        return f"{self.count}:{self.root.hex()}"


class BatchEntry(Struct, frozen=True, gc=False):
    """One screened update. `update` is the evidence digest of its signed header."""

    client: U32
    update: Digest
    samples: U32
    scale: U32
    score: U16
    share: U16
    threat: U16
    intake: U8


class Decision(Struct, frozen=True, gc=False):
    """The contract's result for a batch entry. The whitelist is the clients whose `weight` is above 0."""

    client: U32
    weight: U64
    reputation: U16
    status: U8


class Assessment(Struct, frozen=True):
    """A score asserted from a device's signed readings. It is applied to the reputation `steps` times."""

    client: U32
    score: U16
    steps: U8
    readings: Digest


class Metric(Struct, frozen=True):
    """A named fixed-point value. `ledger.records.metrics` converts it to and from a float."""

    name: Name
    millionths: I64
