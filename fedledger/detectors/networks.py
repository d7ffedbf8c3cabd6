"""Define the fully trainable networks: CNN-LSTM classifiers and remaining-life regressors.

Each first converts an example to a short token sequence, which keeps the recurrent and attention layers cheap enough
for a gateway's CPU at any column or reading count. Module attribute names are tensor names in stored models.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import relu

from fedledger.detectors.piecewise_encoding import PiecewiseLinearEncoder
from fedledger.tables.rows import TaskSpec

_WIDTH = 32
_FLOW_TOKEN_COUNT = 4
_WINDOW_TOKEN_COUNT = 6
_CLIP = 8.0  # in standard deviations


class FlowTokenizer(nn.Module):
    """Tokenize a flow by a learned projection of all its columns, which have no order to convolve over."""

    count = _FLOW_TOKEN_COUNT

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.Linear(inputs, self.count * _WIDTH), nn.LayerNorm(self.count * _WIDTH))

    def forward(self, rows: Tensor) -> Tensor:
        """Return tokens (rows, count, width)."""
        return relu(self.project(rows)).view(len(rows), self.count, _WIDTH)


class WindowTokenizer(nn.Module):
    """Tokenize each segment of a window by its mean, mean absolute deviation and offset from the window mean."""

    def __init__(self, task_spec: TaskSpec) -> None:
        super().__init__()
        self.count = min(task_spec.window, _WINDOW_TOKEN_COUNT)
        self.project = nn.Linear(3 * task_spec.features, _WIDTH)

    def forward(self, windows: Tensor) -> Tensor:
        """Return tokens (windows, count, width)."""
        segment_indices = torch.arange(windows.shape[1], device=windows.device) * self.count // windows.shape[1]
        segments = torch.eye(self.count, device=windows.device)[:, segment_indices]
        averaging_matrix = segments / segments.sum(1, keepdim=True)
        readings = windows.clamp(-_CLIP, _CLIP)
        means = averaging_matrix @ readings
        deviations = averaging_matrix @ (readings - segments.T @ means).abs()
        return relu(self.project(torch.cat([means, deviations, 2 * (means - means.mean(1, keepdim=True))], dim=2)))


class ConvolutionBlock(nn.Module):
    """Apply a one-dimensional convolution with a residual connection."""

    def __init__(self) -> None:
        super().__init__()
        self.convolve = nn.Conv1d(_WIDTH, _WIDTH, kernel_size=3, padding=1)

    def forward(self, tokens: Tensor) -> Tensor:
        """Return `tokens` plus their convolution."""
        return tokens + relu(self.convolve(tokens.transpose(1, 2))).transpose(1, 2)


class LstmBlock(nn.Module):
    """Apply an LSTM with a residual connection."""

    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(_WIDTH, _WIDTH, batch_first=True)

    def forward(self, tokens: Tensor) -> Tensor:
        """Return `tokens` plus the LSTM's hidden states."""
        states: Tensor = self.lstm(tokens)[0]
        return tokens + states


class AttentionBlock(nn.Module):
    """Apply a Transformer encoder layer with learned position embeddings."""

    def __init__(self, token_count: int) -> None:
        super().__init__()
        self.positions = nn.Parameter(0.1 * torch.randn(token_count, _WIDTH))
        self.encode = nn.TransformerEncoderLayer(_WIDTH, 2, 2 * _WIDTH, dropout=0, batch_first=True, norm_first=True)

    def forward(self, tokens: Tensor) -> Tensor:
        """Return the encoded `tokens`."""
        encoded: Tensor = self.encode(tokens + self.positions)
        return encoded


def build_network(name: str, task_spec: TaskSpec, bins: PiecewiseLinearEncoder) -> nn.Module:
    """Build a tokenizer, the blocks that `name` lists, and an output head. `bins` is used only without a window."""
    network = nn.Sequential()
    tokenizer = WindowTokenizer(task_spec) if task_spec.window else FlowTokenizer(bins.size)
    if not task_spec.window:
        network.add_module("bins", bins)
    network.add_module("tokens", tokenizer)
    if "cnn" in name:
        network.add_module("convolution", ConvolutionBlock())
    if "lstm" in name:
        network.add_module("recurrence", LstmBlock())
    if "transformer" in name:
        network.add_module("attention", AttentionBlock(tokenizer.count))
    head = nn.Sequential(
        nn.Flatten(), nn.Linear(tokenizer.count * _WIDTH, 64), nn.ReLU(), nn.Linear(64, task_spec.output_count)
    )
    network.add_module("head", head)
    return network
