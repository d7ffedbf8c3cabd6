"""Converts weights to a PyTorch state_dict."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from fl_core.model.extra_state import restore_extra_states
from fl_core.model.tensors import to_weights
from ledger.errors import FedLedgerError


def to_state_dict(weights: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `weights` for `Module.load_state_dict`, with the same dtypes and with extra state rebuilt."""
    try:
        import torch  # optional, and slow to load
    except ImportError as error:
        raise FedLedgerError('to_state_dict needs PyTorch. In a clone of fedledger: pip install ".[torch]"') from error

    def convert_tensor(array: NDArray[Any]) -> Any:
        # torch.from_numpy rejects bfloat16 and float8, so pass every dtype's bits as a same-sized NumPy type.
        bits = array.view(f"i{array.itemsize}") if array.itemsize <= 2 else array
        return torch.from_numpy(bits.copy()).view(getattr(torch, array.dtype.name))

    return restore_extra_states(to_weights(weights), convert_tensor)
