"""The reason codes of upgrade and sample cap proposals, and the check that these revert no other policy change."""

from fl_core.policy import Policy
from ledger.errors import FedLedgerError
from ledger.records.actions import SetPolicy
from ledger.records.encoding import encode, sha256
from ledger.records.parts import OnChainPolicy
from ledger.records.references import decode_proposed_actions
from ledger.rules.state import ProposalState

# A proposal has no field for these codes, so one is the last word of its reason. They are a stored format.
POLICY_UPGRADE_CODE = "upgrade:policy"
CONTRACT_UPGRADE_PREFIX = "upgrade:contract:"
_BASE_POLICY_PREFIX = "base-policy:"


def append_reason_code(text: str, code: str) -> str:
    """Return a proposal reason that consists of the display `text` and `code`."""
    return f"{text} {code}"


def get_reason_code(reason: str) -> str:
    """Return the code that `append_reason_code` added to `reason`. For any other reason, this is its last word."""
    return reason.rpartition(" ")[2]


def format_base_policy_code(policy: OnChainPolicy) -> str:
    """Return the code of a proposal that may be approved only while `policy` is in force."""
    return _BASE_POLICY_PREFIX + sha256(encode(policy)).hex()[:16]


def check_policy_upgrade(proposal: ProposalState, current_policy: OnChainPolicy) -> None:
    """Raise if `proposal` is a policy upgrade or a sample cap change that does not derive from `current_policy`.

    `SetPolicy` replaces the whole policy, so approving such a proposal would revert a later policy change.
    """
    code = get_reason_code(proposal.reason)
    if code.startswith(_BASE_POLICY_PREFIX) and code != format_base_policy_code(current_policy):
        raise FedLedgerError(
            "The policy has changed since this was proposed, and approving it would revert that change. "
            "Have its proposer withdraw it, and propose it again."
        )
    if code != POLICY_UPGRADE_CODE:
        return
    for action in decode_proposed_actions(proposal.actions):
        if isinstance(action, SetPolicy) and Policy.from_on_chain(action.terms) != Policy.from_on_chain(current_policy):
            raise FedLedgerError(
                "This upgrade's settings differ from the policy in force, so it would change more than versions. "
                "Have its proposer withdraw it, and run `fedledger upgrade` for a new proposal."
            )
