"""Train the MLP with client-side differential privacy: DP-SGD (Abadi et al., 2016) through Opacus."""

import math
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise

from fedledger.extras import require_extra
from fedledger.models.learner import TrainingResult
from fedledger.models.mlp import MLP
from fedledger.tables.rows import Rows
from fl_core.model.tensors import ReadOnlyWeights
from ledger.errors import FedLedgerError
from ledger.records.metrics import MILLION
from ledger.records.privacy import EPSILON_METRIC, EPSILON_TOTAL_METRIC

with require_extra("privacy"):
    import torch
    from opacus.accountants import RDPAccountant
    from opacus.accountants.utils import get_noise_multiplier
    from opacus.grad_sample import GradSampleModuleFastGradientClipping
    from opacus.optimizers import DPOptimizerFastGradientClipping
    from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping
    from torch import nn

DELTA = 1e-5
_STEPS_PER_ROUND = 5
_SAMPLE_RATE = 1 / _STEPS_PER_ROUND
_MAX_GRADIENT_NORM = 5.0
_LEARNING_RATE = 0.5
_RDP_ORDERS = [1.25, 1.5, 1.75, 2, 2.5, *range(3, 33), 48, 64, 128, 256, 512]


class DpSgdTrainer:
    """Train clients within a privacy budget of `epsilon` each over `rounds` rounds.

    An update reports its client's cumulative epsilon and its own increment. A late or rejected update also counts,
    because the client has released it. Runs add up by basic composition.
    """

    def __init__(self, mlp: MLP, epsilon: float, rounds: int) -> None:
        torch.set_num_threads(1)  # the matrix products are too small to gain from threads
        self._mlp = mlp
        self._noise_multiplier = _compute_noise_multiplier(epsilon, rounds)
        self._cumulative_epsilons = [0.0]
        self._update_counts: Counter[str] = Counter()
        self._initial_totals: dict[str, float] = {}

    def set_initial_totals(self, totals: Mapping[str, float]) -> None:
        """Set the epsilon that each client spent in earlier runs. A client that has trained here is unaffected."""
        self._initial_totals |= {name: total for name, total in totals.items() if name not in self._update_counts}

    def train(self, name: str, base: ReadOnlyWeights, rows: Rows, seed: int) -> TrainingResult:
        """Train client `name` from `base`. Loss and accuracy are omitted: they would leak data outside the budget."""
        self._update_counts[name] += 1
        update_count = self._update_counts[name]
        step_noise = _LEARNING_RATE * self._noise_multiplier * _MAX_GRADIENT_NORM
        return self._run_dp_sgd(base, rows, seed), {
            EPSILON_METRIC: self._compute_total_epsilon(update_count) - self._compute_total_epsilon(update_count - 1),
            EPSILON_TOTAL_METRIC: self._initial_totals.get(name, 0.0) + self._compute_total_epsilon(update_count),
            "delta": DELTA,
            "noise_std": step_noise * math.sqrt(_STEPS_PER_ROUND) / (_SAMPLE_RATE * len(rows)),
        }

    def _compute_total_epsilon(self, update_count: int) -> float:
        while len(self._cumulative_epsilons) <= update_count:
            accountant = RDPAccountant()
            accountant.history = [
                (self._noise_multiplier, _SAMPLE_RATE, _STEPS_PER_ROUND * len(self._cumulative_epsilons))
            ]
            with _suppress_warnings():
                epsilon = accountant.get_epsilon(DELTA, alphas=_RDP_ORDERS)
            # Round up, because screening reports store millionths.
            self._cumulative_epsilons.append(math.ceil(epsilon * MILLION) / MILLION)
        return self._cumulative_epsilons[update_count]

    def _run_dp_sgd(self, base: ReadOnlyWeights, rows: Rows, seed: int) -> ReadOnlyWeights:
        generator = torch.Generator().manual_seed(seed)
        network = self._build_network(base)
        module = GradSampleModuleFastGradientClipping(network, max_grad_norm=_MAX_GRADIENT_NORM, loss_reduction="sum")
        optimizer = DPOptimizerFastGradientClipping(
            torch.optim.SGD(module.parameters(), _LEARNING_RATE / (_SAMPLE_RATE * len(rows))),
            noise_multiplier=self._noise_multiplier,
            max_grad_norm=_MAX_GRADIENT_NORM,
            expected_batch_size=None,
            loss_reduction="sum",
            generator=generator,
        )
        classes = self._mlp.task_spec.classes
        criterion = nn.CrossEntropyLoss(reduction="sum") if classes else nn.HuberLoss(reduction="sum")
        loss = DPLossFastGradientClipping(module, optimizer, criterion, loss_reduction="sum")
        features = torch.tensor(rows.features).flatten(1)
        labels = torch.tensor(rows.labels)
        for _ in range(_STEPS_PER_ROUND):
            is_sampled = torch.rand(len(rows), generator=generator) < _SAMPLE_RATE
            optimizer.zero_grad()
            with _suppress_warnings():
                outputs = module(features[is_sampled])
                loss(outputs if classes else outputs[:, 0], labels[is_sampled]).backward()
            optimizer.step()
        return {name: tensor.numpy() for name, tensor in network.state_dict().items()}

    def _build_network(self, weights: ReadOnlyWeights) -> nn.Sequential:
        layers = [layer for sizes in pairwise(self._mlp.layer_widths) for layer in (nn.Linear(*sizes), nn.ReLU())]
        network = nn.Sequential(*layers[:-1])
        network.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
        return network


def _compute_noise_multiplier(epsilon: float, rounds: int) -> float:
    try:
        with _suppress_warnings():
            return float(
                get_noise_multiplier(
                    target_epsilon=epsilon - 1 / MILLION,
                    target_delta=DELTA,
                    sample_rate=_SAMPLE_RATE,
                    steps=_STEPS_PER_ROUND * rounds,
                    epsilon_tolerance=epsilon / 100,
                    alphas=_RDP_ORDERS,
                )
            )
    except ValueError as error:
        raise FedLedgerError(f"No noise multiplier achieves epsilon {epsilon}. Raise --epsilon.") from error


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    """Suppress Opacus's loose-bound warning and torch's backward-hook warning. Neither affects the guarantee."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Optimal order is the|Full backward hook is firing")
        yield
