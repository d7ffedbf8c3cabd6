"""Computes what a round commits from its whitelist, by the policy's rule or by a custom aggregator."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from fl_core.aggregation import Contribution, check_update_count, compute_next_model, custom, format_rule_name
from fl_core.aggregation.errors import AggregationError
from fl_core.model import checkpoints, tensors
from fl_core.model.tensors import Weights
from fl_core.policy import Policy
from ledger.errors import DecodeError
from ledger.records.messages import UpdateHeader


class Aggregate(NamedTuple):
    """A round's model, with the rule name and the attachments of its checkpoint."""

    model: Weights
    rule: str
    attachments: dict[str, bytes]


def compute_rule_aggregate(
    policy: Policy, base: Weights, whitelist: Sequence[Contribution], optimizer_state: bytes | None
) -> Aggregate:
    """Apply the policy's rule and optimizer. Raises `AggregationError` if they give no valid model."""
    check_update_count(policy, len(whitelist))
    model, optimizer_state = compute_next_model(policy, dict(sorted(base.items())), whitelist, optimizer_state)
    try:
        tensors.check_finite(model, base)
    except DecodeError as error:
        raise AggregationError(f"in the aggregate, {error}") from error
    attachments = {checkpoints.OPTIMIZER_ATTACHMENT: optimizer_state} if optimizer_state else {}
    return Aggregate({name: model[name] for name in base}, format_rule_name(policy), attachments)


def compute_custom_aggregate(
    policy: Policy,
    aggregator: custom.Aggregator,
    base: Weights,
    whitelist: Sequence[tuple[str, UpdateHeader, Contribution]],
) -> Aggregate:
    """Run `aggregator` on each client's name, header and update. Raises `AggregationError` if its model is invalid."""
    updates = [custom.load_whitelisted_update(base, *item) for item in whitelist]
    result = aggregator.aggregate(custom.copy_in_base_order(base, base), updates)
    model = custom.validate_result(policy, base, result.model, updates)
    attachments = {checkpoints.AGGREGATOR_ATTACHMENT: result.context} if result.context else {}
    if list(model) != list(base):
        attachments[checkpoints.ORDER_ATTACHMENT] = msgspec.json.encode(list(model))
    return Aggregate(model, custom.format_custom_rule_name(policy, aggregator.identifier), attachments)
