"""A client's sample cap. The contract keeps the enrolled cap for ever, so the policy's `sample_caps` replaces it."""

from fl_core.policy import Policy
from ledger.records.parts import BatchEntry, Decision
from ledger.rules.clients import MAX_SAMPLES
from ledger.rules.state import ClientState


def encode_sample_cap(max_samples: int | None) -> int:
    """Return `max_samples` as the contract stores it. None, which means no cap, becomes the greatest cap."""
    return MAX_SAMPLES if max_samples is None else max_samples


def get_sample_cap(policy: Policy, client: ClientState) -> int:
    """Return the greatest sample count that counts toward the weight of `client` under `policy`."""
    return policy.sample_caps.get(client.name, client.max_samples)


def is_sample_cap_binding(policy: Policy, client: ClientState, entry: BatchEntry) -> bool:
    """Return whether the sample cap of `client` reduces the weight of its update `entry`."""
    return policy.weighting != "threat" and entry.samples > get_sample_cap(policy, client)


def compute_aggregation_weight(policy: Policy, client: ClientState, entry: BatchEntry, decision: Decision) -> int:
    """Return the contract's weight for `entry`, with the policy's cap for `client` instead of the enrolled one."""
    if not decision.weight or client.name not in policy.sample_caps or policy.weighting == "threat":
        return decision.weight
    # The capped sample count is a factor of the contract's weight, so the division is exact.
    weight_per_sample = decision.weight // min(entry.samples, client.max_samples)
    return weight_per_sample * min(entry.samples, policy.sample_caps[client.name])
