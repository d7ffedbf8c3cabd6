"""Decoding of updates under the policy setting `variable_shapes`, for models that grow."""

from fl_core.model import tensors
from fl_core.model.codecs import PLAIN_CODEC, UpdateDecoder
from fl_core.model.tensors import Weights
from fl_core.policy import Policy
from ledger.records.encoding import Buffer


class VariableShapeDecoder(UpdateDecoder):
    """A decoder that accepts an uncompressed update with any tensor names, dtypes and shapes."""

    max_growth_bytes = 64 << 20

    def decode(self, codec: str, data: Buffer) -> Weights:
        """Return the weights in `data`. Raises `DecodeError` if they are malformed."""
        return tensors.decode(data) if codec == PLAIN_CODEC else super().decode(codec, data)


def create_decoder(policy: Policy, base: bytes) -> UpdateDecoder:
    """Return the decoder of a round under `policy`, whose serialized base model is `base`."""
    return VariableShapeDecoder(base) if policy.variable_shapes else UpdateDecoder(base)
