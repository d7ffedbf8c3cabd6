"""Errors that a user can cause or act on. Each message names the cause and what to do next.

- Bad input: `SignatureError` (not authentic) and `DecodeError` (malformed). A retry fails in the same way.
- Refused by a rule: `RuleViolationError`. A retry fails until the command or the ledger state changes.
- Outage: `ChainError` and `EvidenceStoreError`. A retry can succeed once the service is available.
- Lost or inconsistent data: `MissingEvidenceError` and `ChainForkError`. An operator must investigate.
- Outdated installation: `UnsupportedVersionError`.
"""


class FedLedgerError(Exception):
    """Base class of fedledger's errors. The message names the cause and what to do next.

    It is raised directly if no subclass applies, such as for an invalid argument or a wrong passphrase.
    """


class DecodeError(FedLedgerError):
    """Data is malformed or exceeds a limit, or a value cannot be encoded.

    It implies nothing about the validity of a signature. A retry with the same data fails again.
    """


class SignatureError(FedLedgerError):
    """A message is not authentic: a signature is invalid or missing, or it covers other content.

    This includes a valid signature for another federation, round or model. Reject the message: a retry fails again.
    """


class MissingEvidenceError(FedLedgerError):
    """A blob is absent from the evidence store, or its content does not match its digest.

    Unlike `EvidenceStoreError`, this is not an outage: the store responded. Restore the blob from a backup or a bundle.
    """

    absent_digest: bytes | None = None
    """The blob's digest, if it is absent and not altered."""


class EvidenceStoreError(FedLedgerError):
    """The evidence store is unavailable: a request failed, or its location is absent or is not this federation's.

    This is an outage, and does not imply that a blob is missing or invalid. Retry once the store is available.
    """


class ChainError(FedLedgerError):
    """The chain is unreachable or failed a request, or its history is inconsistent with the home or the rules.

    This is neither a bad signature nor a refusal by a rule. After an outage, retry once the chain is available, but
    first check whether the interrupted command was committed. A retry does not resolve an inconsistent history.
    """


class RuleViolationError(FedLedgerError):
    """The federation's rules refuse a command or a policy. The ledger is unchanged.

    For example, the signer lacks the required role, a quota is exhausted, or the round is not open. A retry fails until
    the command or the ledger state changes.
    """


class ChainForkError(ChainError):
    """The chain no longer contains a block that was already read: it was reorganized, reset or replaced.

    This is not an outage. Catch it before `ChainError`, its base class, to distinguish the two.
    """


class UnsupportedVersionError(FedLedgerError):
    """Data has a version that only a later release implements. Upgrade fedledger.

    The data is not necessarily invalid, so an audit reports it as unchecked, not as a finding.
    """
