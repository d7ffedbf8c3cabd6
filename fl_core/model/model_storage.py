"""Stores a checkpoint's model whole, or as its changed tensors and the digest of an ancestor that is stored whole.

`Checkpoint.model` is the digest of the whole serialized model in both cases.
"""

from typing import NamedTuple

from fl_core.model import tensors
from fl_core.model.tensors import ReadOnlyWeights, TensorLayout
from ledger.errors import DecodeError
from ledger.records.encoding import sha256
from ledger.records.parts import Checkpoint
from ledger.records.references import DELTA_BASE_ATTACHMENT, DELTA_TENSORS_ATTACHMENT, get_delta_digests
from ledger.storage.evidence import EvidenceStore


class ModelDelta(NamedTuple):
    """The serialized tensors, `data`, that replace their namesakes in the model blob with digest `base`."""

    base: bytes
    data: bytes

    def get_attachment_digests(self) -> dict[str, bytes]:
        """Return the attachments of a checkpoint that is stored as this delta."""
        return {DELTA_BASE_ATTACHMENT: self.base, DELTA_TENSORS_ATTACHMENT: sha256(self.data)}


def read_model_bytes(evidence: EvidenceStore, checkpoint: Checkpoint) -> bytes:
    """Return the serialized model whose digest is `checkpoint.model`.

    Raises:
        MissingEvidenceError: A blob is missing or altered.
        DecodeError: The checkpoint's delta does not produce that digest.
    """
    if (digests := get_delta_digests(checkpoint)) is None:
        return evidence.get(checkpoint.model)
    base, delta = map(evidence.get, digests)
    data = tensors.encode(TensorLayout(base).read(base) | tensors.decode(delta))
    if sha256(data) != checkpoint.model:
        raise DecodeError(f"The checkpoint's delta does not produce its model, {checkpoint.model.hex()}.")
    return data


def store_model(
    evidence: EvidenceStore,
    parent: Checkpoint,
    parent_weights: ReadOnlyWeights,
    weights: ReadOnlyWeights,
    as_delta: bool,
) -> tuple[bytes, dict[str, bytes]]:
    """Store `weights` for a child of `parent`, and return the model digest and the attachments that it needs."""
    delta = build_model_delta(evidence, parent, parent_weights, weights) if as_delta else None
    if delta is None:
        return evidence.put(tensors.encode(weights)), {}
    evidence.put(delta.data)
    return tensors.compute_model_digest(weights), delta.get_attachment_digests()


def build_model_delta(
    evidence: EvidenceStore, parent: Checkpoint, parent_weights: ReadOnlyWeights, weights: ReadOnlyWeights
) -> ModelDelta | None:
    """Return the delta that stores `weights` as a child of `parent`, or None if it would save too little."""
    if weights.keys() != parent_weights.keys():
        return None
    base = parent.model
    changed = tensors.find_changed_names(parent_weights, weights)
    if digests := get_delta_digests(parent):
        base, parent_delta = digests
        changed |= tensors.decode(evidence.get(parent_delta)).keys()
    if not tensors.is_sparse_change(weights, changed):
        return None
    return ModelDelta(base, tensors.encode({name: weights[name] for name in changed}))
