"""The messages between the strategy and the mod, sent in one record beside the app's, and the encoding of metrics.

Tags and field names are part of the wire format.
"""

import math
from collections import Counter
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated, Any

import msgspec
import numpy as np
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from msgspec import Struct
from numpy.typing import NDArray

from fl_core.model import tensors
from fl_core.model.tensors import ModelLike, Weights
from ledger.errors import DecodeError, FedLedgerError
from ledger.records.encoding import sha256
from ledger.records.metrics import decode_metrics
from ledger.records.parts import Metric
from ledger.records.welcome import Welcome

RECORD_KEY = "fedledger"
_FORMAT = "fedledger/1"
_NAN_SUFFIX = " is NaN"
_MAX_EXACT_INTEGER = 2**53
# A round's checkpoint may store these names, which clients choose.
_RecordName = Annotated[str, msgspec.Meta(max_length=200)]


class CoordinatorHistory(Struct, frozen=True):
    """The records up to the last change of coordinator, and the public keys that verify them."""

    records: list[bytes]
    public_keys: list[bytes]


class SimulationConfig(Struct, frozen=True):
    """The parent directory of the simulated sites, and the genesis for them to pin."""

    sites: str
    welcome: Welcome


class ChallengeRequest(Struct, frozen=True, tag="Challenge"):
    """A request to a node to prove its keys by signing `nonce`."""

    nonce: bytes
    simulation: SimulationConfig | None = None


class SiteSync(Struct, frozen=True, tag="Delivery", kw_only=True):
    """A site's pending receipts and, if it still trusts a previous coordinator, the history."""

    receipts: list[bytes]
    history: CoordinatorHistory | None = None
    simulation: SimulationConfig | None = None


class TaskRequest(Struct, frozen=True, tag="Work"):
    """A signed task. `key` is the digest of the client's current key.

    `config` is the round's config. If it is None, the task signs the result of `encode_task_config`.
    """

    task: bytes
    key: bytes
    weighted_by: str
    delivery: SiteSync
    config: bytes | None = None
    variable_shapes: bool = False


class TaskReply(Struct, frozen=True, tag="Outcome"):
    """A signed update or evaluation, and the names of the app's MetricRecord and ArrayRecord."""

    signed: bytes
    metrics_name: _RecordName
    arrays_name: _RecordName = "arrays"


class KeyProof(Struct, frozen=True):
    """A public key, and in `answer` the `ChallengeResponse` signed with it."""

    public_key: bytes
    answer: bytes


class ChallengeReply(Struct, frozen=True, tag="Identity"):
    """The reply to a `ChallengeRequest`, with one proof per key: two during a key rotation.

    `follows` is the digest of the trusted coordinator's key. `request` is a simulated site's enrollment request.
    `reads_round_config` is whether the site checks `TaskRequest.config`.
    """

    proofs: list[KeyProof]
    follows: bytes
    request: bytes | None = None
    reads_round_config: bool = False


def compute_challenge(nonce: bytes, node_id: int) -> bytes:
    """Return the digest to sign. It includes `node_id`, so that a node cannot relay its challenge to another."""
    return sha256(nonce + node_id.to_bytes(8))


def encode_task_config(message_type: str, content: RecordDict, weighted_by: str) -> bytes:
    """Encode what a task signs besides the model's values: message type, other records and tensor order."""
    records = {
        name: list(record) if isinstance(record, ArrayRecord) else record.deflate()
        for name, record in content.items()
        if name != RECORD_KEY
    }
    return msgspec.msgpack.encode([message_type, weighted_by, records], order="deterministic")


def pack_message(value: object) -> ArrayRecord:
    """Encode `value` as an ArrayRecord, which Flower sends in chunks at any size."""
    data = msgspec.msgpack.encode(value)
    return ArrayRecord({RECORD_KEY: Array("uint8", (len(data),), _FORMAT, data)})


def unpack_message[Payload](message: Message, payload_type: type[Payload] | Any) -> Payload:
    """Decode fedledger's record in `message`. Raise FedLedgerError if it is an error reply or is malformed."""
    if message.has_error():
        raise FedLedgerError(f"The request failed: {(message.error.reason or 'no reason given')[-1000:]}")
    record = message.content.array_records.get(RECORD_KEY)
    if not record or RECORD_KEY not in record:
        raise DecodeError("The message is not signed. The server needs Audited, and the ClientApp signing_mod.")
    if record[RECORD_KEY].stype != _FORMAT:
        raise DecodeError("The message is from another version of fedledger. Install the same one everywhere.")
    try:
        value: Payload = msgspec.msgpack.decode(record[RECORD_KEY].data, type=payload_type)
    except (ValueError, RecursionError) as error:
        raise DecodeError(f"The message cannot be decoded: {error}.") from error
    return value


def to_arrays(model: ModelLike) -> ArrayRecord:
    """Convert a model to an ArrayRecord. Unlike `ArrayRecord(model)`, it accepts bfloat16, float8 and extra state."""
    return ArrayRecord({name: _to_array(tensor) for name, tensor in tensors.to_weights(model).items()})


def _to_array(tensor: NDArray[Any]) -> Array:
    if not tensors.has_extension_dtype(tensor):
        return Array(tensor)
    # NumPy writes float8_e5m2 with a type code that it cannot read, so all of these types are sent as raw bytes.
    raw = Array(tensor.view(f"V{tensor.itemsize}"))
    return Array(tensor.dtype.name, raw.shape, raw.stype, raw.data)


def to_weights(arrays: ArrayRecord) -> Weights:
    """Convert an ArrayRecord to NumPy weights, including bfloat16 and float8 tensors."""
    return {name: _to_tensor(array) for name, array in arrays.items()}


def _to_tensor(array: Array) -> NDArray[Any]:
    try:
        tensor: NDArray[Any] = array.numpy()
    except (TypeError, ValueError) as error:
        raise DecodeError(
            f"An Array of dtype {array.dtype!r:.40} cannot be read: {error}. Build the ArrayRecord with to_arrays."
        ) from error
    # Flower's encoding keeps bfloat16 and float8 values only as raw bytes, beside the name of their dtype.
    if tensor.dtype.kind == "V" and array.dtype.startswith(("bfloat16", "float8_")):
        return np.asarray(tensor.view(getattr(import_module("ml_dtypes"), array.dtype)))  # slow to load
    return tensor


def flatten_metrics(content: RecordDict, weighted_by: str) -> tuple[int, dict[str, float]]:
    """Return a reply's sample count, which is the metric `weighted_by`, and its other metrics.

    A signed metric is one number, so a list becomes `name[0]`, `name[1]`, and a NaN becomes the flag `name is NaN`.
    """
    metrics: dict[str, float] = {}
    for record in content.metric_records.values():
        for name, value in record.items():
            metrics |= {f"{name}[{i}]": v for i, v in enumerate(value)} if isinstance(value, list) else {name: value}
    samples = metrics.pop(weighted_by, None)
    if samples is None or samples % 1 != 0:
        raise FedLedgerError(f"The reply needs a MetricRecord with an integer sample count under {weighted_by!r}.")
    return int(samples), dict((name + _NAN_SUFFIX, 1) if math.isnan(v) else (name, v) for name, v in metrics.items())


def restore_metrics(samples: float, metrics: Sequence[Metric], weighted_by: str) -> MetricRecord:
    """Rebuild the MetricRecord that `flatten_metrics` was given. A scalar with an integer value becomes an int."""
    values = {
        name.removesuffix(_NAN_SUFFIX): math.nan if name.endswith(_NAN_SUFFIX) else value
        for name, value in decode_metrics(metrics).items()
    }
    lists: dict[str, list[float]] = {name.removesuffix("[0]"): [] for name in values if name.endswith("[0]")}
    for name, elements in lists.items():
        while (element := f"{name}[{len(elements)}]") in values:
            elements.append(values.pop(element))
    numbers = {
        name: int(value) if value.is_integer() and abs(value) <= _MAX_EXACT_INTEGER else value
        for name, value in values.items()
    }
    return MetricRecord({**numbers, **lists, weighted_by: int(samples) if samples.is_integer() else samples})


def filter_by_common_schema(replies: Sequence[Message]) -> list[Message]:
    """Return the replies with the most common metric names and list lengths. Flower's averaging needs one schema."""
    schemas = [_get_schema(reply.content) for reply in replies]
    most_common = max(schemas, key=Counter(schemas).__getitem__, default=None)
    return [reply for reply, schema in zip(replies, schemas, strict=True) if schema == most_common]


def _get_schema(reply: RecordDict) -> frozenset[tuple[str, str, int | None]]:
    return frozenset(
        (record_name, name, len(value) if isinstance(value, list) else None)
        for record_name, record in reply.metric_records.items()
        for name, value in record.items()
    )
