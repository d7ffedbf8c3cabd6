"""Converts an app's reply to what its client signs, and the signed values back to the reply that a strategy reads."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np
from flwr.app import ConfigRecord, Message, RecordDict

from fedledger.flower import wire
from fl_core.model.tensors import Weights, has_extension_dtype
from ledger.records.metrics import decode_annotations
from ledger.records.parts import Metric

_CONFIG_RECORDS_ANNOTATION = "records"


class ReplySource(msgspec.Struct, frozen=True):
    """The parts of a reply that its client does not sign: the node, and the names of two of the app's records."""

    node_id: int
    metrics_name: str
    arrays_name: str


def encode_config_records(content: RecordDict) -> dict[str, bytes]:
    """Return the annotations that carry the ConfigRecords of `content` in a signed header."""
    records = {name: dict(record) for name, record in content.config_records.items()}
    return {_CONFIG_RECORDS_ANNOTATION: msgspec.msgpack.encode(records, enc_hook=float)} if records else {}


def build_reply(
    source: ReplySource,
    message_type: str,
    weighted_by: str,
    samples: float,
    metrics: Sequence[Metric],
    weights: Weights | None = None,
) -> Message:
    """Return the reply that the signed `metrics` and `weights` came from, with `samples` under `weighted_by`."""
    content = RecordDict()
    if weights is not None:
        # Flower cannot compute with bfloat16 or float8. float32 represents their values exactly.
        content[source.arrays_name] = wire.to_arrays(
            {name: item.astype(np.float32) if has_extension_dtype(item) else item for name, item in weights.items()}
        )
    content[source.metrics_name] = wire.restore_metrics(samples, metrics, weighted_by)
    # The client chose these bytes. If they are malformed, its reply has no ConfigRecord.
    with suppress(TypeError, ValueError, RecursionError):
        if data := decode_annotations(metrics).get(_CONFIG_RECORDS_ANNOTATION):
            records = msgspec.msgpack.decode(data, type=dict[str, dict[str, Any]])
            content.update({name: ConfigRecord(values) for name, values in records.items() if name not in content})
    return Message(content, reply_to=Message(RecordDict(), source.node_id, message_type))
