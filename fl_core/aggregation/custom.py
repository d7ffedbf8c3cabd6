"""Aggregation by the coordinator's own code, under the policy rule `custom`.

The checkpoint names the code and its source digest. An audit can recompute the round only if it is given that code.
"""

import inspect
import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fl_core.aggregation.contribution import Contribution, clip_values, to_dtype
from fl_core.aggregation.errors import AggregationError
from fl_core.model import tensors
from fl_core.model.finite_view import to_real
from fl_core.model.tensors import Weights
from fl_core.policy import AGGREGATOR_PATTERN, Policy
from ledger.errors import FedLedgerError
from ledger.records.encoding import sha256
from ledger.records.messages import UpdateHeader
from ledger.records.metrics import decode_metrics
from ledger.records.parts import MAX_SCORE, UNCLIPPED_SCALE


@dataclass(frozen=True)
class WhitelistedUpdate:
    """An update that the contract whitelisted. `weights` are clipped as screening decided.

    `weight` is the contract's weight, scaled so that it equals the capped sample count unless screening or the
    policy's `weighting` changes it. `header` is the update header that the client signed.
    """

    client: str
    weights: Weights
    weight: float
    header: UpdateHeader

    @property
    def metrics(self) -> dict[str, float]:
        """The metrics that the client signed."""
        return decode_metrics(self.header.metrics)


type AggregationFunction = Callable[[Weights, Sequence[WhitelistedUpdate]], Mapping[str, Any]]


class AggregationResult(NamedTuple):
    """A new model. `context` is stored with its checkpoint, and is passed to `Aggregator.recompute`."""

    model: Mapping[str, Any]
    context: bytes = b""


class Aggregator:
    """Aggregation code with a name and a source digest.

    `function(base, updates)` returns the new model. `name` and `source` default to those of `function`, or of its
    class if it is a callable object.
    """

    def __init__(self, function: AggregationFunction, *, name: str | None = None, source: str | None = None) -> None:
        if not callable(function) or inspect.isclass(function):
            raise FedLedgerError(f"An aggregator must be a function of (base, updates), got {function!r:.100}.")
        self._function = function
        self.is_stateful = not inspect.isfunction(function)
        definition: Any = type(function) if self.is_stateful else function
        self.name = definition.__name__.strip("<>") if name is None else name
        self.digest = sha256((read_source(definition) if source is None else source).encode()).hex()
        if not re.fullmatch(AGGREGATOR_PATTERN, self.identifier):
            raise FedLedgerError(
                f"An aggregator's name has 1 to 100 ASCII letters, digits, dots, hyphens or underscores, got "
                f"{self.name!r}. Pass Aggregator(function, name=...)."
            )

    @property
    def identifier(self) -> str:
        """NAME@DIGEST, as in the checkpoint's rule and the policy's `aggregator`."""
        return f"{self.name}@{self.digest}"

    def aggregate(self, base: Weights, updates: Sequence[WhitelistedUpdate]) -> AggregationResult:
        """Compute the model of an open round."""
        return AggregationResult(self._function(base, updates))

    def recompute(self, base: Weights, updates: Sequence[WhitelistedUpdate], context: bytes) -> Mapping[str, Any]:
        """Compute the model of a committed round again. An audit calls this in round order."""
        return self._function(base, updates)


def read_source(definition: Any) -> str:
    """Return the source text of the function or class `definition`, without its common indentation."""
    try:
        return textwrap.dedent(inspect.getsource(definition))
    except (OSError, TypeError) as error:
        raise FedLedgerError(
            f"The source of {definition!r} cannot be read ({error}). Define it in a file, "
            "or pass Aggregator(function, source=...)."
        ) from error


def check_aggregator(policy: Policy, aggregator: Aggregator | None) -> None:
    """Raise FedLedgerError unless `policy` permits a round that `aggregator` computes, or its own rule if None."""
    if aggregator is None:
        if policy.rule == "custom":
            raise FedLedgerError("The policy's rule is 'custom', so pass the aggregation code as aggregator=.")
    elif policy.rule != "custom":
        raise FedLedgerError(
            f"The policy's rule is {policy.rule!r}, so {aggregator.name} may not compute the model. The members "
            'permit that with `fedledger policy set` and the setting rule = "custom".'
        )
    elif policy.aggregator not in (None, aggregator.identifier):
        raise FedLedgerError(
            f"The policy's aggregator is {policy.aggregator}, and this code is {aggregator.identifier}. "
            "Run that code, or propose this one with `fedledger policy set`."
        )


def format_custom_rule_name(policy: Policy, identifier: str) -> str:
    """Return the value of `Checkpoint.rule` for a round that the aggregator `identifier` computed."""
    return f"custom:{identifier}/{policy.rule_version}"


def parse_custom_rule_name(policy: Policy, rule: str) -> str | None:
    """Return the aggregator's identifier in `rule`, or None if `format_custom_rule_name` does not return `rule`."""
    match = re.fullmatch(format_custom_rule_name(policy, f"({AGGREGATOR_PATTERN})"), rule)
    return match[1] if match else None


def copy_in_base_order(base: Weights, weights: Weights) -> Weights:
    """Return writable copies of `weights`, in the order of `base`. Other names follow, by length and then by text."""
    other_names = sorted(weights.keys() - base.keys(), key=lambda name: (len(name), name))
    return {name: weights[name].copy() for name in (*base, *other_names) if name in weights}


def load_whitelisted_update(
    base: Weights, client: str, header: UpdateHeader, contribution: Contribution
) -> WhitelistedUpdate:
    """Load and clip the weights of `contribution`, as an aggregator receives them."""
    weights = copy_in_base_order(base, contribution.load())
    if contribution.scale != UNCLIPPED_SCALE:
        for name in tensors.find_changed_names(base, weights):
            if tensors.is_float(tensor := to_real(weights[name])):
                base_tensor = to_real(base[name])
                with np.errstate(all="ignore"):
                    clipped = to_dtype(np.asarray(clip_values(tensor, base_tensor, contribution.scale)), tensor)
                np.copyto(tensor, clipped, where=(tensor != base_tensor) & np.isfinite(base_tensor))
    return WhitelistedUpdate(client, weights, contribution.weight / MAX_SCORE**2, header)


def validate_result(
    policy: Policy, base: Weights, model: Mapping[str, Any], updates: Sequence[WhitelistedUpdate] = ()
) -> Weights:
    """Return an aggregator's `model` as the weights to commit. Raises `AggregationError` if it is invalid.

    Unless `policy.variable_shapes` is set, it must have the tensors of `base`, and is rounded to their dtypes. A tensor
    that none of `updates` changes then keeps its bits, unless the aggregator changes it by more than rounding.
    """
    try:
        weights = tensors.to_weights(model)
        if not weights:
            raise FedLedgerError("it has no tensors")
        if not policy.variable_shapes:
            weights = _conform_result(base, weights, updates)
        tensors.check_finite(weights, base)
    except AggregationError:
        raise
    except FedLedgerError as error:
        raise AggregationError(f"the aggregator's model is invalid: {error}") from error
    return weights


def _conform_result(base: Weights, weights: Weights, updates: Sequence[WhitelistedUpdate]) -> Weights:
    for name in sorted(base.keys() | weights.keys()):
        if name not in base or name not in weights or weights[name].shape != base[name].shape:
            raise AggregationError(
                f"the aggregator adds, removes or reshapes the tensor {name!r:.200}, "
                "which needs the policy setting variable_shapes"
            )
    model = {name: _round_to_base_dtype(name, weights[name], tensor) for name, tensor in base.items()}
    for name, tensor in base.items():
        is_frozen = updates and all(tensors.is_identical(update.weights[name], tensor) for update in updates)
        if is_frozen and _is_mean_of_copies(model[name], tensor, len(updates)):
            model[name] = tensor.copy()
    return model


@np.errstate(all="ignore")
def _round_to_base_dtype(name: str, tensor: NDArray[Any], base: NDArray[Any]) -> NDArray[Any]:
    """Round `tensor` to the dtype of `base`. Non-finite elements stay non-finite."""
    if tensor.dtype == base.dtype:
        return tensor
    if (tensor.dtype.kind == "c") != (base.dtype.kind == "c"):
        raise FedLedgerError(f"tensor {name!r} has dtype {tensor.dtype}, not {base.dtype}")
    if not tensors.is_float(base):
        tensors.check_finite({name: tensor})
        return to_dtype(tensor.astype(np.float64), base)
    values = to_real(tensor).astype(np.float64)
    template = to_real(base)
    rounded = np.where(np.isfinite(values), to_dtype(values.copy(), template), values.astype(template.dtype))
    return rounded.view(base.dtype).reshape(base.shape)


@np.errstate(all="ignore")
def _is_mean_of_copies(tensor: NDArray[Any], base: NDArray[Any], copy_count: int) -> bool:
    """Return whether `tensor` is within the rounding error of a weighted mean of `copy_count` copies of `base`.

    It may hold NaN where `base` is not finite, because that is the result of a delta between infinities.
    """
    actual = to_real(tensor).astype(np.float64)
    expected = to_real(base).astype(np.float64)
    tolerance: Any = 0
    if np.issubdtype(base.dtype, np.inexact):
        limits = np.finfo(base.dtype)
        tolerance = (copy_count + 1) * (np.abs(expected) * limits.eps + limits.smallest_subnormal)
    is_equal = np.where(np.isfinite(expected), np.abs(actual - expected) <= tolerance, ~np.isfinite(actual))
    return bool(is_equal.all())


def is_close(actual: NDArray[Any], expected: NDArray[Any], tolerance: float) -> bool:
    """Return whether no two elements differ by more than `tolerance` times the greatest magnitude in `expected`."""
    actual = actual.astype(np.float64)
    expected = expected.astype(np.float64)
    magnitude = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    return np.allclose(actual, expected, rtol=0, atol=tolerance * magnitude, equal_nan=True)
