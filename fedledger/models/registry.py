"""Look up the models that `run --model` accepts. Torch is imported only for a detector."""

from collections.abc import Callable

from fedledger import detectors
from fedledger.models.learner import Learner
from fedledger.models.mlp import MLP
from fedledger.tables.rows import Rows, TaskSpec
from ledger.errors import FedLedgerError

MLP_NAME = "mlp"
_REFERENCE_SHARES = {MLP_NAME: 0.0, **detectors.REFERENCE_SHARES}


def get_reference_share(name: str) -> float:
    """Return the fraction of training rows that the coordinator reserves to fit the frozen parts of model `name`."""
    if name not in _REFERENCE_SHARES:
        raise FedLedgerError(f"There is no model '{name}'. Choose from: {', '.join(_REFERENCE_SHARES)}.")
    return _REFERENCE_SHARES[name]


def build_learner(name: str, task_spec: TaskSpec, reference: Rows, seed: int) -> Learner:
    """Build a new learner for model `name`, fitting any frozen parts on `reference`."""
    return MLP(task_spec) if name == MLP_NAME else detectors.build_learner(name, task_spec, reference, seed)


def restore_learner(name: str, task_spec: TaskSpec, attachment: Callable[[str], bytes | None]) -> Learner:
    """Restore the learner for model `name`. `attachment` returns a checkpoint attachment by name."""
    return MLP(task_spec) if name == MLP_NAME else detectors.restore_learner(name, task_spec, attachment)
