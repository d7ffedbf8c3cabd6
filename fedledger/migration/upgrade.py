"""Bring a federation's contract and policy to the latest versions of this release, by vote."""

from dataclasses import dataclass

from fedledger.federation import Federation
from fedledger.governance.proposal_info import ProposalInfo
from fedledger.governance.upgrade_codes import POLICY_UPGRADE_CODE, append_reason_code
from fedledger.migration.move import move_to_current_contract
from ledger.records.actions import SetPolicy, encode_actions


@dataclass(frozen=True)
class VersionedPart:
    """A part's active `version`, and the `latest_version` that this release implements."""

    name: str
    version: int
    latest_version: int

    @property
    def is_outdated(self) -> bool:
        """Return whether this release implements a later version."""
        return self.version < self.latest_version


@dataclass(frozen=True)
class UpgradeResult:
    """The result of `upgrade`. `done` means that every part now has its latest version.

    `parts` holds the versions before the call, `proposals` those that wait for approvals, and `instructions` the steps
    for the operators of a Fabric channel with older chaincode.
    """

    done: bool
    parts: list[VersionedPart]
    proposals: list[ProposalInfo]
    instructions: str


def list_versioned_parts(federation: Federation) -> list[VersionedPart]:
    """Return the contract or chaincode, unless the home reads a bundle, and the policy's versioned parts."""
    code_version = federation.ledger.chain.code_version
    policy = federation.policy
    latest = policy.upgrade_versions()
    return [
        *([VersionedPart(code_version.kind, code_version.deployed, code_version.current)] if code_version else []),
        VersionedPart("screening", policy.screening_version, latest.screening_version),
        VersionedPart("aggregation", policy.rule_version, latest.rule_version),
        VersionedPart("recovery", policy.recovery_version, latest.recovery_version),
    ]


def upgrade(federation: Federation) -> UpgradeResult:
    """Propose the latest version of each outdated part, and change nothing if there is none.

    Call it again after an interruption, and in every member's home once the quorum has approved a new contract.
    """
    parts = list_versioned_parts(federation)
    proposals = []
    instructions = ""
    # More than one move only for a home that follows several upgrades at once.
    while (code_version := federation.ledger.chain.code_version) and code_version.is_outdated:
        if instructions := code_version.upgrade_instructions:
            break
        if proposal := move_to_current_contract(federation).proposal:
            proposals.append(proposal)
            break
    if (proposal := _propose_policy_versions(federation)) and not proposal.executed:
        proposals.append(proposal)
    return UpgradeResult(not proposals and not instructions, parts, proposals, instructions)


def _propose_policy_versions(federation: Federation) -> ProposalInfo | None:
    """Return the proposal of the latest versions, which may be pending already, or None if they are in force."""
    policy = federation.policy
    if not (changes := policy.describe_outdated_versions()):
        return None
    latest = policy.upgrade_versions()
    actions = encode_actions([SetPolicy(latest.to_on_chain())])
    with federation.ledger.open_view() as view:
        for proposal in federation.proposals.all():
            if proposal.status == "pending" and view.state.proposals[bytes.fromhex(proposal.id)].actions == actions:
                return proposal
    reason = append_reason_code(f"Upgrade the policy: {', '.join(changes)}.", POLICY_UPGRADE_CODE)
    return federation.set_policy(latest, reason=reason)
