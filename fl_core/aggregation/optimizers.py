"""Server momentum (FedAvgM; Hsu et al., 2019), and Adam, Yogi and Adagrad (Reddi et al., 2021), as in Flower.

Their state is attached to the checkpoint, so a rollback restores it.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fl_core.model import tensors
from fl_core.model.tensors import Weights, is_float, is_statistic
from fl_core.policy import Policy

# The square of this bound is finite in float64.
_MAX_DELTA = 2.0**500
_MAX_MOMENT_RATIO = 2.0**10
_DEFAULT_LEARNING_RATES = {"none": 1.0, "momentum": 1.0, "adam": 0.1, "yogi": 0.01, "adagrad": 0.1}


def get_learning_rate(policy: Policy) -> float:
    """Return the policy's `server_learning_rate`, or Flower's default for its optimizer."""
    return policy.server_learning_rate or _DEFAULT_LEARNING_RATES[policy.optimiser]


def is_parameter(name: str, tensor: NDArray[Any]) -> bool:
    """Return whether the optimizer updates this tensor. It skips statistics: a step could make a variance negative."""
    return is_float(tensor) and not is_statistic(name)


def apply_optimizer_step(
    policy: Policy, base: Weights, aggregate: Weights, state: bytes | None
) -> tuple[Weights, bytes | None]:
    """Step from `base` toward the float64 `aggregate`, in place, and return it with the new optimizer state.

    After a change of optimizer, the state starts empty.
    """
    if policy.optimiser == "none":
        return aggregate, None
    old_state = tensors.decode(state) if state else {}
    new_state = dict[str, Any]()
    compute_step = {
        "momentum": _compute_momentum_step,
        "adam": _compute_adam_v1_step if policy.rule_version == 1 else _compute_adam_v2_step,
        "yogi": _compute_yogi_step,
        "adagrad": _compute_adagrad_step,
    }[policy.optimiser]
    for name, tensor in base.items():
        if is_parameter(name, tensor):
            base_values = tensor.astype(np.float64)
            aggregate[name] = np.asarray(
                base_values + compute_step(policy, name, aggregate[name] - base_values, old_state, new_state)
            )
    return aggregate, tensors.encode(new_state)


def _compute_momentum_step(
    policy: Policy, name: str, delta: NDArray[Any], old_state: Weights, new_state: dict[str, Any]
) -> Any:
    velocity = policy.momentum * old_state.get(f"velocity/{name}", 0.0) + delta
    new_state[f"velocity/{name}"] = velocity
    return get_learning_rate(policy) * velocity


def _compute_adam_v1_step(
    policy: Policy, name: str, delta: NDArray[Any], old_state: Weights, new_state: dict[str, Any]
) -> Any:
    betas = np.array([policy.momentum, policy.beta_2])
    # Powers of the betas are stored in the state, because pow() differs in its last bit between machines.
    decay = old_state.get("decay", betas) * betas
    first_moment = betas[0] * old_state.get(f"first/{name}", 0.0) + (1 - betas[0]) * delta
    second_moment = betas[1] * old_state.get(f"second/{name}", 0.0) + (1 - betas[1]) * (delta * delta)
    new_state.update({"decay": decay, f"first/{name}": first_moment, f"second/{name}": second_moment})
    rate = get_learning_rate(policy) * math.sqrt(1 - decay[1]) / (1 - decay[0])
    return rate * first_moment / (np.sqrt(second_moment) + policy.tau)


def _compute_adam_v2_step(
    policy: Policy, name: str, delta: NDArray[Any], old_state: Weights, new_state: dict[str, Any]
) -> Any:
    delta, moments = _bound_moments(policy, delta, old_state, f"first/{name}", f"second/{name}")
    return _compute_adam_v1_step(policy, name, delta, old_state | moments, new_state)


def _compute_yogi_step(
    policy: Policy, name: str, delta: NDArray[Any], old_state: Weights, new_state: dict[str, Any]
) -> Any:
    first_key = f"yogi-first/{name}"
    second_key = f"yogi-second/{name}"
    delta, moments = _bound_moments(policy, delta, old_state, first_key, second_key)
    square = delta * delta
    new_state[first_key] = policy.momentum * moments[first_key] + (1 - policy.momentum) * delta
    new_state[second_key] = moments[second_key] - (1 - policy.beta_2) * square * np.sign(moments[second_key] - square)
    return get_learning_rate(policy) * new_state[first_key] / (np.sqrt(new_state[second_key]) + policy.tau)


def _compute_adagrad_step(
    policy: Policy, name: str, delta: NDArray[Any], old_state: Weights, new_state: dict[str, Any]
) -> Any:
    key = f"adagrad-sum/{name}"
    delta, moments = _bound_moments(policy, delta, old_state, key)
    new_state[key] = moments[key] + delta * delta
    return get_learning_rate(policy) * delta / (np.sqrt(new_state[key]) + policy.tau)


def _bound_moments(policy: Policy, delta: NDArray[Any], old_state: Weights, *keys: str) -> tuple[NDArray[Any], Weights]:
    """Bound `delta`, and reset the moments under `keys` that an extreme update has inflated. The last is the second.

    An element's moments are reset if the root of its second moment is not finite or exceeds `_MAX_MOMENT_RATIO` times
    the sum of `tau` and the tensor's largest delta in this round. The element would otherwise stop moving.
    """
    delta = np.clip(np.nan_to_num(delta), -_MAX_DELTA, _MAX_DELTA)
    limit = _MAX_MOMENT_RATIO * (np.abs(delta).max(initial=0.0) + policy.tau)
    is_valid = np.sqrt(old_state.get(keys[-1], 0.0)) <= limit
    return delta, {key: np.where(is_valid, old_state.get(key, 0.0), 0.0) for key in keys}
