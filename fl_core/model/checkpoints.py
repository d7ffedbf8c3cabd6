"""Storing and loading a checkpoint's model and attachments."""

import logging
from collections.abc import Mapping
from numbers import Integral

import msgspec
import numpy as np

from fl_core.model import tensors
from fl_core.model.model_storage import read_model_bytes
from fl_core.model.tensors import ModelLike, ReadOnlyWeights, Weights
from ledger.errors import DecodeError, FedLedgerError
from ledger.records.encoding import encode, sha256
from ledger.records.json_limits import decode_json
from ledger.records.parts import Attachment, BatchEntry, Checkpoint, Decision
from ledger.records.references import DELTA_BASE_ATTACHMENT, DELTA_TENSORS_ATTACHMENT
from ledger.rules.state import LedgerState
from ledger.storage.evidence import EvidenceStore

# safetensors sorts its tensors, and some frameworks identify tensors by position.
ORDER_ATTACHMENT = "order"
OPTIMIZER_ATTACHMENT = "optimiser"
QUALITY_ATTACHMENT = "quality"
# The context that a custom aggregator needs to recompute the model.
AGGREGATOR_ATTACHMENT = "fedledger-aggregator"
RECOVERY_ATTACHMENT = "recovery"
# These describe one checkpoint. A child inherits every other attachment from its parent.
NON_INHERITED_ATTACHMENTS = (
    OPTIMIZER_ATTACHMENT,
    QUALITY_ATTACHMENT,
    RECOVERY_ATTACHMENT,
    AGGREGATOR_ATTACHMENT,
    DELTA_BASE_ATTACHMENT,
    DELTA_TENSORS_ATTACHMENT,
)

_log = logging.getLogger("fedledger")


def create_initial_checkpoint(
    evidence: EvidenceStore, model: ModelLike, attachments: Mapping[str, bytes]
) -> Checkpoint:
    """Validate `model` and `attachments`, store them in `evidence`, and return the checkpoint for round 0."""
    checkpoint, blobs = build_standalone_checkpoint(0, "initial/1", model, attachments)
    for blob in blobs:
        evidence.put(blob)
    return checkpoint


def build_standalone_checkpoint(
    parent_round: int, rule: str, model: ModelLike, attachments: Mapping[str, bytes]
) -> tuple[Checkpoint, list[bytes]]:
    """Validate `model` and `attachments`, and return a checkpoint that inherits nothing, with the blobs to store."""
    weights = validate_model(model)
    if nan_names := [name for name, tensor in weights.items() if tensors.is_float(tensor) and np.isnan(tensor).any()]:
        _log.warning("The model's tensor %r holds NaN, which stays until most clients replace it.", nan_names[0])
    if not all(isinstance(name, str) and isinstance(data, bytes) for name, data in attachments.items()):
        raise FedLedgerError("Attachments are a mapping from name to bytes.")
    if reserved := attachments.keys() & {ORDER_ATTACHMENT, *NON_INHERITED_ATTACHMENTS}:
        raise FedLedgerError(f"The attachment name {min(reserved)!r} is reserved. Choose another.")
    attachments = {**attachments, ORDER_ATTACHMENT: msgspec.json.encode(list(weights))}
    digests = {name: sha256(data) for name, data in attachments.items()}
    data = tensors.encode(weights)
    return Checkpoint(parent_round, rule, sha256(data), _build_attachments(digests)), [data, *attachments.values()]


def validate_model(model: ModelLike, parent: ReadOnlyWeights | None = None) -> Weights:
    """Convert `model` to weights. Raises `FedLedgerError` if it is empty, or not finite where `parent` is."""
    weights = tensors.to_weights(model)
    if not weights:
        raise FedLedgerError("The model has no tensors.")
    try:
        check_inherited_tensors(weights, parent or {})
    except DecodeError as error:
        raise FedLedgerError(f"The model's {error}. Correct that tensor.") from error
    return weights


def check_inherited_tensors(weights: ReadOnlyWeights, parent: ReadOnlyWeights) -> None:
    """Raise `DecodeError` if a tensor has a new non-finite value. One that `parent` lacks may hold any values."""
    tensors.check_finite(
        {name: tensor for name, tensor in weights.items() if name in parent and parent[name].shape == tensor.shape},
        parent,
    )


def build_child_checkpoint(
    parent_round: int, parent: Checkpoint, rule: str, model: bytes, attachments: Mapping[str, bytes]
) -> Checkpoint:
    """Return a checkpoint with `attachments` and those inherited from `parent`. `model` and the values are digests."""
    inherited = {
        name: digest
        for name, digest in parent.get_attachment_digests().items()
        if name not in NON_INHERITED_ATTACHMENTS
    }
    return Checkpoint(parent_round, rule, model, _build_attachments({**inherited, **attachments}))


def validate_round_number(state: LedgerState, number: object) -> int:
    """Return `number`, which may be a NumPy integer, as an int. Raises `FedLedgerError` if there is no such round."""
    latest = state.progress.latest
    if not isinstance(number, Integral) or not 0 <= int(number) <= latest:
        raise FedLedgerError(f"There is no round {number!r}: rounds run from 0 to {latest}, as integers.")
    return int(number)


def is_initial_model_repudiated(state: LedgerState) -> bool:
    """Return whether a quorum repudiated the record of checkpoint 0. The rules cannot repudiate round 0 itself."""
    return not state.record_validity[state.rounds[0].commit]


def get_checkpoint(state: LedgerState, number: int | None = None) -> Checkpoint:
    """Return the checkpoint of round `number`, by default the head. Raises `FedLedgerError` if it has none."""
    number = state.progress.head if number is None else validate_round_number(state, number)
    round_ = state.rounds[number]
    if round_.checkpoint is None:
        raise FedLedgerError(f"Round {number} is {round_.phase} and has no model. Choose a committed round.")
    return round_.checkpoint


def load_model(evidence: EvidenceStore, checkpoint: Checkpoint) -> Weights:
    """Return a writable copy of the checkpoint's weights, in the tensor order of the initial model."""
    return restore_tensor_order(evidence, checkpoint, tensors.decode(read_model_bytes(evidence, checkpoint)))


def restore_tensor_order(evidence: EvidenceStore, checkpoint: Checkpoint, weights: Weights) -> Weights:
    """Return `weights` in the tensor order that is attached to `checkpoint`."""
    try:
        order = decode_json(load_attachment(evidence, checkpoint, ORDER_ATTACHMENT) or b"[]", list[str])
    except msgspec.DecodeError as error:
        raise DecodeError(f"The checkpoint's tensor order cannot be read: {error}.") from error
    return {name: weights[name] for name in order if name in weights} | weights


def load_attachment(evidence: EvidenceStore, checkpoint: Checkpoint, name: str) -> bytes | None:
    """Return the content of the attachment `name`, or None if `checkpoint` has no such attachment."""
    digest = checkpoint.get_attachment_digests().get(name)
    return None if digest is None else evidence.get(digest)


def encode_update_leaf(entry: BatchEntry, decision: Decision) -> bytes:
    """Encode one leaf of the Merkle tree whose root is `Commit.updates`."""
    return encode(entry) + encode(decision)


def _build_attachments(digests: Mapping[str, bytes]) -> tuple[Attachment, ...]:
    return tuple(Attachment(name, digest) for name, digest in sorted(digests.items()))
