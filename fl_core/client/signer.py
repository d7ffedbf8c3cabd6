"""Signs a client's updates and messages. It needs only the client's key."""

import logging
import operator
from collections.abc import Callable, Mapping, Sequence

from fl_core.client.conformance import conform_weights, strip_wrapper_names
from fl_core.model import envelope, tensors
from fl_core.model.codecs import PLAIN_CODEC, encode_update, select_codec
from fl_core.model.snapshot import ModelCopy
from fl_core.model.tensors import ModelLike, Weights
from ledger.crypto.keys import SigningKey
from ledger.errors import FedLedgerError
from ledger.records.declarations import encode_declaration
from ledger.records.encoding import sha256
from ledger.records.messages import Task, UpdateHeader
from ledger.records.metrics import encode_metrics
from ledger.records.signed import SignedMessage, create_signed_message, parse_signed_message

_log = logging.getLogger("fedledger")


class Client:
    """The signer for one client of one federation.

    Without `prefer_partial`, `sign` also sends the unchanged tensors that it is given, as release 0.1.0 requires.
    `check_task` raises for a task that `sign` must refuse.
    """

    def __init__(
        self,
        name: str,
        key: SigningKey,
        federation: bytes,
        prefer_partial: bool = True,
        check_task: Callable[[SignedMessage[Task]], None] | None = None,
    ) -> None:
        self._check_task = check_task
        self._prefer_partial = prefer_partial
        self.name = name
        self.key = key
        self.federation = federation

    def sign(
        self,
        task: bytes,
        *,
        base: ModelLike,
        weights: ModelLike,
        samples: int,
        metrics: Mapping[str, float] | None = None,
        codec: str = PLAIN_CODEC,
        dataset: str | Sequence[str] | None = None,
        code: str | None = None,
        annotations: Mapping[str, bytes] | None = None,
        validate: bool = True,
    ) -> bytes:
        """Return the signed envelope of `weights`, sealed if `task` requires it.

        Args:
            task: The round's signed task.
            base: The whole model that training started from.
            weights: The trained tensors. An omitted tensor keeps its value in `base`.
            samples: The number of training samples.
            metrics: Numbers to sign with the update.
            codec: "plain", "int8" or "top-k".
            dataset: The hex digest of the training data, or a list of digests. See `compute_dataset_digest`.
            code: The hex digest of the training code. See `compute_code_digest`.
            annotations: Other bytes to sign with the update, by name.
            validate: Whether to check `base` against `task`, and to convert `weights` to its names and dtypes.

        Raises:
            FedLedgerError: `base` is not the task's model, or `weights` does not fit it.
            SignatureError: This is a site's client, and `task` is not from the site's federation.
        """
        is_model_copy = isinstance(weights, ModelCopy) and weights is not base
        signed_task = parse_task(task)
        if self._check_task:
            self._check_task(signed_task)
        metric_entries = encode_metrics(metrics or {}, {**(annotations or {}), **encode_declaration(dataset, code)})
        weights = tensors.to_weights(weights)
        if validate:
            base_digest = signed_task.body.base
            base = _verify_base(base, base_digest)
            weights = conform_weights(base, weights)
            if is_model_copy and not tensors.find_changed_names(base, weights):
                _log.warning("weights is an untrained copy of Round.model, which returns a new copy on each read.")
            codec = select_codec(codec, base, weights, prefer_partial=self._prefer_partial)
        else:
            base = tensors.to_weights(base)
            base_digest = tensors.compute_model_digest(base)
        data = encode_update(codec, base, weights)
        update = UpdateHeader(
            signed_task.body.round,
            base_digest,
            codec,
            sha256(data),
            _clamp_to_int64(samples),
            metric_entries,
        )
        packed = envelope.pack(self.sign_message(update), data)
        return envelope.seal(packed, signed_task, self.key.digest) if signed_task.body.sealing_key else packed

    def sign_message[Body](self, body: Body) -> SignedMessage[Body]:
        """Sign `body` with the client's key, for its federation."""
        return create_signed_message(body, self.federation, self.key)


def parse_task(task: bytes) -> SignedMessage[Task]:
    """Parse `task` without verifying it. Raises `FedLedgerError` if it is not the bytes of a signed task."""
    if not isinstance(task, bytes | bytearray | memoryview):
        raise FedLedgerError(f"task must be the bytes of a round's `task`, got {type(task).__name__}.")
    return parse_signed_message(task, Task)


def _verify_base(base: ModelLike, expected_digest: bytes) -> Weights:
    """Return the model with `expected_digest`. Raises `FedLedgerError` if `base` does not provide it."""
    if isinstance(base, ModelCopy) and base.snapshot.digest == expected_digest:
        return base.snapshot.weights
    weights = tensors.to_weights(base)
    if tensors.compute_model_digest(weights) == expected_digest:
        return weights
    unwrapped = {strip_wrapper_names(name): tensor for name, tensor in weights.items()}
    if tensors.compute_model_digest(unwrapped) == expected_digest:
        return unwrapped
    raise FedLedgerError(
        "base is not the model that the task names: it is another round's, incomplete, converted, or was trained in "
        "place (a state_dict() shares memory with its module). Pass the round's model as it was received."
    )


def _clamp_to_int64(samples: int) -> int:
    try:
        return min(max(operator.index(samples), -(1 << 63)), (1 << 63) - 1)
    except TypeError as error:
        raise FedLedgerError(f"samples must be an integer, got {samples!r}.") from error
