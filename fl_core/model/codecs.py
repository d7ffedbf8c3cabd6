"""Codecs between a client's weights and an envelope's tensors. The update header names the codec."""

from typing import NamedTuple

from fl_core.model import compression, tensors
from fl_core.model.extra_state import is_structure
from fl_core.model.partial_updates import CodecFunction, decode_partial, encode_partial, is_compressible
from fl_core.model.tensors import TensorLayout, Weights
from ledger.errors import DecodeError, FedLedgerError
from ledger.records.encoding import Buffer
from ledger.records.messages import UpdateHeader

PLAIN_CODEC = "plain"
# "partial-plain", "partial-int8" and "partial-top-k" encode some tensors. The others equal the base model's.
PARTIAL_PREFIX = "partial-"
_MAX_REASON_LENGTH = 400


class CompressionCodec(NamedTuple):
    """A pair of functions whose first argument is the base model."""

    encode: CodecFunction
    decode: CodecFunction


COMPRESSION_CODECS = {
    "int8": CompressionCodec(compression.encode_int8, compression.decode_int8),
    "top-k": CompressionCodec(compression.encode_top_k, compression.decode_top_k),
}


def select_codec(codec: str, base: Weights, weights: Weights, *, prefer_partial: bool = True) -> str:
    """Return the partial variant of `codec` if `weights` requires it or, with `prefer_partial`, is smaller in it."""
    if codec != PLAIN_CODEC and codec not in COMPRESSION_CODECS:
        return codec
    is_required = weights.keys() != base.keys() or (
        codec != PLAIN_CODEC
        and not all(is_compressible(tensor) for tensor in base.values() if tensors.is_float(tensor))
    )
    if is_required or (prefer_partial and tensors.is_sparse_change(base, tensors.find_changed_names(base, weights))):
        return PARTIAL_PREFIX + codec
    return codec


def encode_update(codec: str, base: Weights, weights: Weights) -> bytes:
    """Serialize `weights` with `codec`. A compression codec encodes their difference from `base`."""
    encoding = codec.removeprefix(PARTIAL_PREFIX)
    if encoding != PLAIN_CODEC and encoding not in COMPRESSION_CODECS:
        raise FedLedgerError(
            f"There is no codec {codec!r}. Choose from: {', '.join([PLAIN_CODEC, *COMPRESSION_CODECS])}."
        )
    if codec != encoding:
        weights = {name: weights[name] for name in tensors.find_changed_names(base, weights)}
    if encoding == PLAIN_CODEC:
        return tensors.encode(weights)
    encode = COMPRESSION_CODECS[encoding].encode
    return tensors.encode(encode(base, weights) if codec == encoding else encode_partial(encode, base, weights))


class UpdateDecoder:
    """Decodes a round's updates against its serialized base model, `data`."""

    # By how much an update may exceed the size limit that follows from the base model.
    max_growth_bytes = 0

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.layout = TensorLayout(data)
        self.weights = self.layout.read(data)
        self._structure_names = list(filter(is_structure, self.weights))

    def decode(self, codec: str, data: Buffer) -> Weights:
        """Return the whole model that `data` encodes. It shares the tensors that a partial update omits with the base.

        Raises `DecodeError` if `codec` is unknown or the tensors do not match the model.
        """
        if codec == PLAIN_CODEC:
            return self.layout.read(data)
        encoding = codec.removeprefix(PARTIAL_PREFIX)
        if encoding != PLAIN_CODEC and encoding not in COMPRESSION_CODECS:
            raise DecodeError(f"unknown codec {codec!r}")
        if codec == encoding and any(tensor.dtype.kind == "c" for tensor in self.weights.values()):
            raise DecodeError(f"the codec {codec!r} does not support complex tensors")
        try:
            weights = tensors.decode(data)
            if encoding != PLAIN_CODEC:
                decode = COMPRESSION_CODECS[encoding].decode
                weights = (
                    decode(self.weights, weights)
                    if codec == encoding
                    else decode_partial(decode, self.weights, weights)
                )
            return self.layout.validate_weights(self.weights | weights)
        except FedLedgerError as error:
            raise DecodeError(str(error)) from error

    def decode_and_validate(self, update: UpdateHeader, data: Buffer) -> Weights:
        """Decode an authentic update. Raises `DecodeError`, with the reason to log, if it cannot be aggregated."""
        if update.samples <= 0:
            raise DecodeError(f"the sample count is {update.samples}, and must be above 0")
        try:
            weights = self.decode(update.codec, data)
            tensors.check_finite(weights, self.weights)
            for name in self._structure_names:
                if name in weights and not tensors.is_identical(weights[name], self.weights[name]):
                    raise DecodeError(f"tensor {name!r} differs from the model's, and is constant")
        except DecodeError as error:
            # A reason can quote the client's bytes, and is stored permanently in the audit log.
            raise DecodeError(str(error)[:_MAX_REASON_LENGTH]) from error
        return weights
