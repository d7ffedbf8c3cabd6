"""A round's config: a JSON object with all that the training messages hold besides the model's values.

The task signs its digest, and it is stored with the round. Values that differ between clients are listed by client
under `fedledger.clients`, so every site of the round receives the values of all of them.
"""

import base64
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
from flwr.app import ArrayRecord, Message

from fedledger.flower.wire import RECORD_KEY
from ledger.errors import DecodeError, SignatureError
from ledger.records.encoding import sha256
from ledger.records.json_limits import decode_json

type _Records = dict[str, dict[str, Any]]


class ClientMessage(NamedTuple):
    """The strategy's `message` to the client whose key has the digest `key`."""

    key: bytes
    message: Message


class _ClientConfig(msgspec.Struct):
    key: str
    records: _Records


def encode_round_config(messages: Mapping[str, ClientMessage], weighted_by: str) -> bytes:
    """Encode the config of a round with `messages`, which are keyed by client name."""
    descriptions = {name: _describe_message(item.message, weighted_by) for name, item in messages.items()}
    first, *others = descriptions.values() or [{}]
    shared = {
        name: {
            key: value
            for key, value in record.items()
            if all(key in other[name] and _encode(other[name][key]) == _encode(value) for other in others)
        }
        for name, record in first.items()
        if all(name in other for other in others)
    }
    clients = {
        client: _ClientConfig(messages[client].key.hex(), records)
        for client, description in descriptions.items()
        if (records := _subtract_records(description, shared))
    }
    if clients:
        shared[RECORD_KEY]["clients"] = clients
    return _encode(shared)


def check_round_config(config: bytes, item: ClientMessage, weighted_by: str) -> None:
    """Raise SignatureError unless the message of `item` holds exactly what `config` assigns to its client."""
    try:
        expected = decode_json(config, dict[str, dict[str, Any]])
        clients = msgspec.convert(expected.get(RECORD_KEY, {}).pop("clients", {}), dict[str, _ClientConfig])
    except msgspec.DecodeError as error:
        raise DecodeError(f"The round's config cannot be decoded: {error}.") from error
    for client in clients.values():
        if client.key == item.key.hex():
            expected |= {name: expected.get(name, {}) | record for name, record in client.records.items()}
    if _encode(expected) != _encode(_describe_message(item.message, weighted_by)):
        raise SignatureError("The configuration is not the one that the coordinator signed.")


def _describe_message(message: Message, weighted_by: str) -> _Records:
    content = {name: record for name, record in message.content.items() if name != RECORD_KEY}
    tensor_orders = {
        name: sha256(_encode(list(record))).hex() for name, record in content.items() if isinstance(record, ArrayRecord)
    }
    records = {
        name: {key: _to_json_value(value) for key, value in record.items()}
        for name, record in content.items()
        if name not in tensor_orders
    }
    envelope: dict[str, Any] = {
        "message_type": message.metadata.message_type,
        "weighted_by": weighted_by,
        "tensor_order": tensor_orders,
    }
    if message.content.metric_records:
        envelope["metric_records"] = sorted(message.content.metric_records)
    return records | {RECORD_KEY: envelope}


def _subtract_records(records: _Records, shared: _Records) -> _Records:
    return {
        name: {key: value for key, value in record.items() if key not in shared.get(name, ())}
        for name, record in records.items()
        if name not in shared or record.keys() - shared[name].keys()
    }


def _to_json_value(value: Any) -> Any:
    """JSON has no bytes, NaN or infinity. Flower's records hold no mappings, so these encodings are unambiguous."""
    if isinstance(value, list):
        return [_to_json_value(element) for element in value]
    if isinstance(value, bytes):
        return {"base64": base64.b64encode(value).decode()}
    if isinstance(value, float):  # np.float64 is a subclass, which msgspec does not encode
        return float(value) if math.isfinite(value) else {"float": str(value)}
    return value


def _encode(value: object) -> bytes:
    return msgspec.json.encode(value, order="sorted")
