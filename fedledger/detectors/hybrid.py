"""Implement the hybrid detector: a frozen tabular Transformer, a frozen XGBoost model, and a fusion network.

Only the Transformer's LoRA adapters (Hu et al., 2022) and the fusion network are trained in rounds. The attribute
names of the torch modules are tensor names in stored models, and must not change.
"""

from collections.abc import Callable
from typing import Self, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import linear, relu

from fedledger.detectors.learner import (
    DetectorLearner,
    Features,
    check_rows,
    load_frozen_tensors,
    read_frozen_tensors,
    select_torch_device,
    train_epoch,
    use_torch_seed,
)
from fedledger.detectors.model_card import ModelCard
from fedledger.detectors.piecewise_encoding import PiecewiseLinearEncoder
from fedledger.extras import require_extra
from fedledger.tables.rows import Rows, TaskSpec
from ledger.errors import DecodeError

with require_extra("detectors"):
    import xgboost

_TOKEN_COUNT = 3
_WIDTH = 48
_LAYER_COUNT = 2
_RANK = 2
_EMBEDDING_RANK = 4


class LoraAdapter(nn.Module):
    """Add a trainable low-rank term, initially zero, to a frozen linear layer."""

    def __init__(self, frozen: nn.Linear, rank: int) -> None:
        super().__init__()
        self.frozen = frozen
        self.down = nn.Parameter(torch.randn(rank, frozen.in_features) / frozen.in_features**0.5)
        self.up = nn.Parameter(torch.zeros(frozen.out_features, rank))

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the frozen layer's output plus the low-rank term."""
        outputs: Tensor = self.frozen(inputs)
        return outputs + linear(linear(inputs, self.down), self.up)


class EncoderBlock(nn.Module):
    """Implement an encoder layer. torch's reads its projection weights directly, which would bypass an adapter."""

    def __init__(self) -> None:
        super().__init__()
        self.before_attention = nn.LayerNorm(_WIDTH)
        self.before_feed = nn.LayerNorm(_WIDTH)
        self.query = nn.Linear(_WIDTH, _WIDTH)
        self.key = nn.Linear(_WIDTH, _WIDTH)
        self.value = nn.Linear(_WIDTH, _WIDTH)
        self.widen = nn.Linear(_WIDTH, 2 * _WIDTH)
        self.narrow = nn.Linear(2 * _WIDTH, _WIDTH)

    def forward(self, tokens: Tensor) -> Tensor:
        """Apply self-attention and the feed-forward layers, each with a residual connection."""
        normalized = self.before_attention(tokens)
        attention = (self.query(normalized) @ self.key(normalized).mT / _WIDTH**0.5).softmax(-1)
        tokens = tokens + attention @ self.value(normalized)
        outputs: Tensor = tokens + self.narrow(relu(self.widen(self.before_feed(tokens))))
        return outputs


class TabularTransformer(nn.Module):
    """Classify rows with a Transformer over a learned projection into tokens."""

    def __init__(self, inputs: int, classes: int) -> None:
        super().__init__()
        self.embed = nn.Linear(inputs, _TOKEN_COUNT * _WIDTH)
        self.blocks = nn.Sequential(*(EncoderBlock() for _ in range(_LAYER_COUNT)))
        self.normalise = nn.LayerNorm(_WIDTH)
        self.classify = nn.Linear(_WIDTH, classes)

    def forward(self, rows: Tensor) -> Tensor:
        """Return the logits for `rows`."""
        tokens = relu(self.embed(rows)).view(len(rows), _TOKEN_COUNT, _WIDTH)
        logits: Tensor = self.classify(self.normalise(self.blocks(tokens).mean(1)))
        return logits

    def freeze_and_add_adapters(self) -> None:
        """Freeze all parameters, and add adapters to the embedding, value and output layers."""
        self.requires_grad_(False)
        self.add_module("embed", LoraAdapter(self.embed, _EMBEDDING_RANK))
        self.add_module("classify", LoraAdapter(self.classify, _RANK))
        for block in self.blocks:
            block.add_module("value", LoraAdapter(cast(EncoderBlock, block).value, _RANK))


_XGBOOST_PARAMETERS = {"eta": 0.08, "max_depth": 8, "colsample_bytree": 0.5, "min_child_weight": 0.3, "nthread": 1}
_TREE_COUNT = 200
_MIN_BOOSTING_ROUNDS = 50


class XGBoostClassifier:
    """Wrap a serialized, frozen XGBoost model."""

    def __init__(self, model_bytes: bytes) -> None:
        self.model_bytes = model_bytes  # XGBoost's UBJSON format, which contains no executable code
        try:
            self._booster = xgboost.Booster(model_file=bytearray(model_bytes))
        except xgboost.core.XGBoostError as error:
            raise DecodeError(
                f"XGBoost cannot read the checkpoint's {_XGBOOST_ATTACHMENT}. Upgrade XGBoost."
            ) from error
        self._booster.set_param({"nthread": 1})  # thread pool overhead exceeds the cost of one row

    @classmethod
    def fit(cls, rows: NDArray[np.float32], labels: NDArray[np.int64], classes: int, seed: int) -> XGBoostClassifier:
        """Train a model on `rows` and `labels`."""
        objective: dict[str, object] = {"objective": "multi:softprob", "num_class": classes}
        if classes == 2:
            objective = {"objective": "binary:logistic", "base_score": 0.5}
        settings = {"seed": seed % 2**31} | _XGBOOST_PARAMETERS
        rounds = _TREE_COUNT if classes == 2 else max(_TREE_COUNT // classes, _MIN_BOOSTING_ROUNDS)
        booster = xgboost.train(objective | settings, xgboost.DMatrix(rows, labels, nthread=1), rounds)
        return cls(bytes(booster.save_raw("ubj")))

    def predict_probabilities(self, rows: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return class probabilities (rows, classes)."""
        predicted: NDArray[np.float32] = self._booster.inplace_predict(rows, validate_features=False)
        return predicted if predicted.ndim == 2 else np.stack([1 - predicted, predicted], axis=1)


_XGBOOST_ATTACHMENT = "specialist.ubj"
_PRETRAINING_RATES = (2e-3, 2e-3, 2e-3, 2e-3, 1e-3, 1e-3, 5e-4, 2e-4)  # one per epoch on the reference rows
_FUSION_WIDTH = 16
_INITIAL_XGBOOST_WEIGHT = 0.6
_MIN_PROBABILITY = 1e-5
_WINDOW_STATISTIC_COUNT = 4


class HybridNetwork(nn.Module):
    """Fuse the Transformer's and XGBoost's predictions."""

    def __init__(self, bins: PiecewiseLinearEncoder, transformer: TabularTransformer, classes: int) -> None:
        super().__init__()
        transformer.freeze_and_add_adapters()
        self.classes = classes
        self.bins = bins
        self.transformer = transformer
        output_layer = nn.Linear(_FUSION_WIDTH, classes)
        for (
            parameter
        ) in output_layer.parameters():  # the initial output is then a weighted geometric mean of both models
            nn.init.zeros_(parameter)
        self.fusion = nn.Sequential(nn.Linear(2 * classes, _FUSION_WIDTH), nn.ReLU(), output_layer)

    def forward(self, inputs: Tensor) -> Tensor:
        """Return logits. Each row of `inputs` is the features followed by XGBoost's class probabilities."""
        rows = inputs[:, : -self.classes]
        probabilities = inputs[:, -self.classes :]
        transformer_logits: Tensor = self.transformer(self.bins(rows)).log_softmax(1)
        xgboost_logits = (probabilities + _MIN_PROBABILITY).log()
        correction: Tensor = self.fusion(torch.cat([transformer_logits, xgboost_logits], dim=1) / 4)
        return transformer_logits.lerp(xgboost_logits, _INITIAL_XGBOOST_WEIGHT) + correction


class HybridLearner(DetectorLearner):
    """Train and run the hybrid detector."""

    initial_learning_rate = 1e-2
    network: HybridNetwork

    def __init__(
        self, card: ModelCard, task_spec: TaskSpec, network: HybridNetwork, specialist: XGBoostClassifier
    ) -> None:
        super().__init__(card, task_spec, network)
        self.specialist = specialist

    @classmethod
    def fit(cls, name: str, task_spec: TaskSpec, reference: Rows, seed: int) -> Self:
        """Pretrain the Transformer and train the XGBoost model on `reference`, then freeze both."""
        check_rows(task_spec, reference)
        card = ModelCard.from_reference(name, task_spec, reference)
        rows = Rows(summarize_windows(reference.features), reference.labels)
        bins = PiecewiseLinearEncoder.fit(rows.features)
        with use_torch_seed(seed):
            transformer = TabularTransformer(bins.size, task_spec.classes)
            _pretrain(nn.Sequential(bins, transformer), rows, card, seed)
            network = HybridNetwork(bins, transformer, task_spec.classes)
        return cls(card, task_spec, network, XGBoostClassifier.fit(rows.features, rows.labels, task_spec.classes, seed))

    @classmethod
    def restore(cls, name: str, task_spec: TaskSpec, attachment: Callable[[str], bytes]) -> Self:
        """Restore the frozen parts from a checkpoint's attachments."""
        card = ModelCard.read(name, attachment)
        tensors = read_frozen_tensors(attachment)
        bins = PiecewiseLinearEncoder.from_state_shapes(
            task_spec.features * (_WINDOW_STATISTIC_COUNT if task_spec.window else 1), tensors
        )
        network = _build_hybrid_network(bins, task_spec.classes)
        load_frozen_tensors(network, tensors)
        return cls(card, task_spec, network, XGBoostClassifier(attachment(_XGBOOST_ATTACHMENT)))

    def attachments(self) -> dict[str, bytes]:
        """Return the frozen parts, including the XGBoost model."""
        return super().attachments() | {_XGBOOST_ATTACHMENT: self.specialist.model_bytes}

    def _build_untrained_network(self) -> nn.Module:
        return _build_hybrid_network(self.network.bins, self.task_spec.classes)

    def _build_inputs(self, features: Features) -> Tensor:
        rows = summarize_windows(features)
        return super()._build_inputs(np.concatenate([rows, self.specialist.predict_probabilities(rows)], axis=1))


def _build_hybrid_network(bins: PiecewiseLinearEncoder, classes: int) -> HybridNetwork:
    return HybridNetwork(bins, TabularTransformer(bins.size, classes), classes)


def summarize_windows(features: Features) -> Features:
    """Reduce each window to one row: each sensor's last value, mean, standard deviation and net change."""
    if features.ndim == 2:
        return features
    last = features[:, -1]
    return np.concatenate([last, features.mean(1), features.std(1), last - features[:, 0]], axis=1)


def _pretrain(network: nn.Module, rows: Rows, card: ModelCard, seed: int) -> None:
    device = select_torch_device()
    rng = np.random.default_rng(seed)
    inputs = torch.tensor(rows.features, device=device)
    labels = torch.tensor(rows.labels, device=device)
    for learning_rate in _PRETRAINING_RATES:
        train_epoch(network.to(device), inputs, labels, card.class_balancer, learning_rate, rng)
