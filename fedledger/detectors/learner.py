"""Train and run a detector on named arrays, the format that rounds, Flower and the simulator exchange.

Frozen parts are never trained in rounds. Checkpoint 0 stores them as attachments.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import ceil
from typing import Self

import msgspec
import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss

from fedledger.detectors.class_balance import ClassBalancer
from fedledger.detectors.model_card import MODEL_CARD_ATTACHMENT, ModelCard
from fedledger.detectors.networks import build_network
from fedledger.detectors.piecewise_encoding import PiecewiseLinearEncoder
from fedledger.tables.rows import Rows, TaskSpec
from fl_core.model.tensors import ReadOnlyWeights
from ledger.errors import DecodeError, FedLedgerError

Features = NDArray[np.float32]

_TENSORS_ATTACHMENT = "detector.safetensors"
_PREDICTION_BATCH_SIZE = 2048
_METRIC_SAMPLE_SIZE = 256
_MAX_BATCH_SIZE = 256
_MIN_STEPS = 6
_MIN_BATCH_SIZE = 8


def select_torch_device() -> torch.device:
    """Return the available accelerator, or else the CPU."""
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def get_trainable_parameters(network: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters of `network` that require gradients, by name."""
    return {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}


def train_epoch(
    network: nn.Module,
    inputs: Tensor,
    labels: Tensor,
    balancer: ClassBalancer | None,
    learning_rate: float,
    rng: np.random.Generator,
) -> None:
    """Train for one epoch with a new Adam optimizer, so that a client keeps no state between rounds.

    `balancer` is None for regression.
    """
    if balancer:
        classes = labels.cpu().numpy()
        order = balancer.resample(classes, rng)
        learning_rate = learning_rate * balancer.compute_learning_rate_scale(classes)
        loss = _build_classification_loss(balancer, classes[order], labels.device)
    else:
        order = rng.permutation(len(labels))
        loss = _compute_regression_loss
    steps = max(ceil(len(order) / _MAX_BATCH_SIZE), min(_MIN_STEPS, ceil(len(order) / _MIN_BATCH_SIZE)))
    optimizer = torch.optim.Adam(
        get_trainable_parameters(network).values(), learning_rate, betas=(0.8, 0.99), fused=True
    )
    network.train()
    for batch in torch.as_tensor(order, device=labels.device).tensor_split(steps):
        optimizer.zero_grad()
        torch.autograd.backward(loss(network(inputs[batch]), labels[batch]))
        optimizer.step()


def compute_training_metrics(outputs: Tensor, labels: Tensor) -> dict[str, float]:
    """Return the loss, and for classification the accuracy."""
    if labels.is_floating_point():
        return {"loss": _compute_regression_loss(outputs, labels).item()}
    return {
        "loss": cross_entropy(outputs, labels).item(),
        "accuracy": (outputs.argmax(1) == labels).float().mean().item(),
    }


def _compute_regression_loss(outputs: Tensor, targets: Tensor) -> Tensor:
    return mse_loss(outputs[:, 0], targets)


def _build_classification_loss(
    balancer: ClassBalancer, labels: NDArray[np.int64], device: torch.device
) -> Callable[[Tensor, Tensor], Tensor]:
    offsets = torch.as_tensor(balancer.compute_logit_offsets(labels), dtype=torch.float32, device=device)
    weights = torch.as_tensor(balancer.class_weights, dtype=torch.float32, device=device)
    return lambda logits, batch_labels: cross_entropy(logits + offsets, batch_labels, weights)


def build_frozen_attachments(card: ModelCard, network: nn.Module) -> dict[str, bytes]:
    """Serialize `card` and the frozen tensors of `network` as checkpoint attachments."""
    return {
        MODEL_CARD_ATTACHMENT: msgspec.json.encode(card),
        _TENSORS_ATTACHMENT: safetensors.torch.save(_get_frozen_state(network)),
    }


def read_frozen_tensors(attachment: Callable[[str], bytes]) -> dict[str, Tensor]:
    """Decode the frozen tensors from a checkpoint's attachments. Raise DecodeError if they are malformed."""
    try:
        return safetensors.torch.load(attachment(_TENSORS_ATTACHMENT))
    except safetensors.SafetensorError as error:
        raise DecodeError(f"The checkpoint's {_TENSORS_ATTACHMENT} cannot be read ({error}).") from error


def load_frozen_tensors(network: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Load `tensors` into `network`. All must match: an omitted one would stay random and differ between sites."""
    expected = {name: tensor.shape for name, tensor in _get_frozen_state(network).items()}
    if {name: tensor.shape for name, tensor in tensors.items()} != expected:
        raise DecodeError(f"The checkpoint's {_TENSORS_ATTACHMENT} does not match this task's features or classes.")
    network.load_state_dict(tensors, strict=False)


def _get_frozen_state(network: nn.Module) -> dict[str, Tensor]:
    trainable = get_trainable_parameters(network)
    return {name: tensor.cpu() for name, tensor in network.state_dict().items() if name not in trainable}


class DetectorLearner:
    """Train and run a detector. Weights are the trainable parameters; frozen parts are sent once, as attachments."""

    initial_learning_rate = 3e-3

    def __init__(self, card: ModelCard, task_spec: TaskSpec, network: nn.Module) -> None:
        self.card = card
        self.task_spec = task_spec
        self.device = select_torch_device()
        self.network = network.to(self.device)

    @classmethod
    def fit(cls, name: str, task_spec: TaskSpec, reference: Rows, seed: int) -> Self:
        """Build the detector `name`, fitting its frozen parts on `reference`."""
        check_rows(task_spec, reference)
        card = ModelCard.from_reference(name, task_spec, reference)
        bins = (
            PiecewiseLinearEncoder(task_spec.features, 0)
            if task_spec.window
            else PiecewiseLinearEncoder.fit(reference.features)
        )
        return cls(card, task_spec, build_network(name, task_spec, bins))

    @classmethod
    def restore(cls, name: str, task_spec: TaskSpec, attachment: Callable[[str], bytes]) -> Self:
        """Restore the detector `name` from a checkpoint's attachments."""
        card = ModelCard.read(name, attachment)
        tensors = read_frozen_tensors(attachment)
        network = build_network(name, task_spec, PiecewiseLinearEncoder.from_state_shapes(task_spec.features, tensors))
        load_frozen_tensors(network, tensors)
        return cls(card, task_spec, network)

    def attachments(self) -> dict[str, bytes]:
        """Return the frozen parts as checkpoint attachments."""
        return build_frozen_attachments(self.card, self.network)

    def initial_weights(self, seed: int) -> ReadOnlyWeights:
        """Return the initial weights for `seed`."""
        with use_torch_seed(seed):
            return _extract_weights(self._build_untrained_network())

    def train(
        self, base: ReadOnlyWeights, clients: Sequence[Rows], seeds: Sequence[int], round_number: int = 1
    ) -> list[tuple[ReadOnlyWeights, dict[str, float]]]:
        """Return each client's weights after one epoch from `base`, with its metrics on a sample of its rows."""
        learning_rate = self.initial_learning_rate * max(0.1, 1 / (1 + (round_number / 18) ** 3))
        return [self._train_client(base, rows, seed, learning_rate) for rows, seed in zip(clients, seeds, strict=True)]

    def predict(self, weights: ReadOnlyWeights, features: Features) -> Features:
        """Return logits (rows, classes), or for regression the standardized targets (rows, 1)."""
        return self._compute_outputs(_load_weights(self.network, weights), features)

    def build_predictor(self, weights: ReadOnlyWeights) -> Callable[[Features], Features]:
        """Return a `predict` function with `weights` loaded once, for scoring rows as they arrive."""
        network = _load_weights(copy.deepcopy(self.network), weights)
        return lambda features: self._compute_outputs(network, features)

    def _build_untrained_network(self) -> nn.Module:
        bins = getattr(self.network, "bins", PiecewiseLinearEncoder(self.task_spec.features, 0))
        return build_network(self.card.model, self.task_spec, bins)

    def _build_inputs(self, features: Features) -> Tensor:
        return torch.tensor(features, dtype=torch.float32, device=self.device)

    def _train_client(
        self, base: ReadOnlyWeights, rows: Rows, seed: int, learning_rate: float
    ) -> tuple[ReadOnlyWeights, dict[str, float]]:
        if not len(rows):
            raise FedLedgerError("A client needs at least one row to train.")
        check_rows(self.task_spec, rows)
        rng = np.random.default_rng(seed)
        inputs = self._build_inputs(rows.features)
        labels = torch.tensor(rows.labels, device=self.device)
        train_epoch(_load_weights(self.network, base), inputs, labels, self.card.class_balancer, learning_rate, rng)
        sample = torch.as_tensor(rng.permutation(len(rows))[:_METRIC_SAMPLE_SIZE], device=self.device)
        with torch.no_grad():
            metrics = compute_training_metrics(self.network.eval()(inputs[sample]), labels[sample])
        return _extract_weights(self.network), metrics

    def _compute_outputs(self, network: nn.Module, features: Features) -> Features:
        _check_features(self.task_spec, features)
        outputs = np.empty((len(features), self.task_spec.output_count), np.float32)
        with torch.inference_mode():
            for start in range(0, len(features), _PREDICTION_BATCH_SIZE):
                batch = slice(start, start + _PREDICTION_BATCH_SIZE)
                outputs[batch] = network(self._build_inputs(features[batch])).cpu().numpy()
        return outputs


@contextmanager
def use_torch_seed(seed: int) -> Iterator[None]:
    """Seed torch's generator inside the block, and restore the caller's random state afterward."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def check_rows(task_spec: TaskSpec, rows: Rows) -> None:
    """Raise FedLedgerError if the dtypes, shapes or labels of `rows` do not match `task_spec`."""
    _check_features(task_spec, rows.features)
    expected_dtype = np.dtype(np.int64 if task_spec.classes else np.float32)
    if rows.labels.dtype != expected_dtype or rows.labels.shape != rows.features.shape[:1]:
        raise FedLedgerError(
            f"Give one {expected_dtype} label for each row, not {rows.labels.dtype} {rows.labels.shape}."
        )
    if task_spec.classes and not np.isin(rows.labels, range(task_spec.classes)).all():
        raise FedLedgerError(f"Labels must be class numbers from 0 to {task_spec.classes - 1}.")


def _check_features(task_spec: TaskSpec, features: Features) -> None:
    shape = (task_spec.window, task_spec.features) if task_spec.window else (task_spec.features,)
    if features.dtype != np.float32 or features.shape[1:] != shape:
        raise FedLedgerError(f"Each example must be float32 {shape}, not {features.dtype} {features.shape[1:]}.")


def _extract_weights(network: nn.Module) -> ReadOnlyWeights:
    return {
        name: parameter.detach().cpu().numpy().copy() for name, parameter in get_trainable_parameters(network).items()
    }


def _load_weights(network: nn.Module, weights: ReadOnlyWeights) -> nn.Module:
    parameters = get_trainable_parameters(network)
    if {name: value.shape for name, value in weights.items()} != {name: p.shape for name, p in parameters.items()}:
        raise FedLedgerError("These weights belong to another model: their tensors' names or shapes differ.")
    with torch.no_grad():
        for name, parameter in parameters.items():
            parameter.copy_(torch.tensor(weights[name]))
    return network.eval()
