"""The public names. Import them from `fedledger`."""

from fedledger.auditing import (
    Attestation,
    ModelVerification,
    Releasability,
    attest,
    audit_model,
    export_bundle,
    export_model,
    verify,
    verify_model,
)
from fedledger.continuity.backup import BackupResult, create_backup
from fedledger.continuity.blob_transfer import EvidenceTransfer
from fedledger.continuity.catch_up import CatchUpResult, catch_up
from fedledger.continuity.evidence_import import import_evidence
from fedledger.continuity.relocation import RelocationResult, relocate_evidence
from fedledger.continuity.restore import RestoredHome, restore_backup
from fedledger.continuity.takeover import (
    TakeoverResult,
    approve_takeover,
    cancel_takeover,
    follow_takeover,
    propose_takeover,
)
from fedledger.errors import (
    ChainError,
    ChainForkError,
    DecodeError,
    EvidenceStoreError,
    FedLedgerError,
    MissingEvidenceError,
    RuleViolationError,
    SignatureError,
    UnsupportedVersionError,
)
from fedledger.federation import Federation, open_bundle
from fedledger.forensics import QualityComparison, Recovery, Scan, SybilGroup, Withdrawal
from fedledger.governance.onboarding import join, request_seat
from fedledger.governance.proposal_info import ProposalInfo
from fedledger.governance.registry import DeviceScore
from fedledger.governance.restore import RestoreResult, accept_restore
from fedledger.interoperability.cosigning import HistoryCheckpoint, cosign_history, read_history_checkpoint
from fedledger.interoperability.in_toto import verify_attestations
from fedledger.migration.move import MoveResult, move
from fedledger.migration.upgrade import UpgradeResult, VersionedPart, upgrade
from fedledger.report import write_report
from fl_core.aggregation.custom import Aggregator, WhitelistedUpdate
from fl_core.audit import Dispute, Finding, Unchecked, Verdict
from fl_core.client.digests import compute_code_digest, compute_dataset_digest
from fl_core.client.signer import Client
from fl_core.client.site import Site, TrainingTask
from fl_core.coordinator.round import Round, RoundResult
from fl_core.forensics.attribution import Trace
from fl_core.model.state_dict import to_state_dict
from fl_core.policy import Policy
from fl_core.screening import Asserted, Baseline, Candidate, ScreeningSettings, Signal, Validation
from ledger.records.welcome import Welcome
from ledger.storage.trusted_roots import HistoryRegressionError

__all__ = [
    "Aggregator",
    "Asserted",
    "Attestation",
    "BackupResult",
    "Baseline",
    "Candidate",
    "CatchUpResult",
    "ChainError",
    "ChainForkError",
    "Client",
    "DecodeError",
    "DeviceScore",
    "Dispute",
    "EvidenceStoreError",
    "EvidenceTransfer",
    "FedLedgerError",
    "Federation",
    "Finding",
    "HistoryCheckpoint",
    "HistoryRegressionError",
    "MissingEvidenceError",
    "ModelVerification",
    "MoveResult",
    "Policy",
    "ProposalInfo",
    "QualityComparison",
    "Recovery",
    "Releasability",
    "RelocationResult",
    "RestoreResult",
    "RestoredHome",
    "Round",
    "RoundResult",
    "RuleViolationError",
    "Scan",
    "ScreeningSettings",
    "Signal",
    "SignatureError",
    "Site",
    "SybilGroup",
    "TakeoverResult",
    "Trace",
    "TrainingTask",
    "Unchecked",
    "UnsupportedVersionError",
    "UpgradeResult",
    "Validation",
    "Verdict",
    "VersionedPart",
    "Welcome",
    "WhitelistedUpdate",
    "Withdrawal",
    "accept_restore",
    "approve_takeover",
    "attest",
    "audit_model",
    "cancel_takeover",
    "catch_up",
    "compute_code_digest",
    "compute_dataset_digest",
    "cosign_history",
    "create_backup",
    "export_bundle",
    "export_model",
    "follow_takeover",
    "import_evidence",
    "join",
    "move",
    "open_bundle",
    "propose_takeover",
    "read_history_checkpoint",
    "relocate_evidence",
    "request_seat",
    "restore_backup",
    "to_state_dict",
    "upgrade",
    "verify",
    "verify_attestations",
    "verify_model",
    "write_report",
]
