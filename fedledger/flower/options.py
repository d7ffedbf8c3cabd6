"""The ledger's options for a Flower run."""

import os
from dataclasses import dataclass

from fl_core.policy import Policy
from fl_core.screening import Validation
from ledger.errors import FedLedgerError
from ledger.storage.home import StrPath


@dataclass(frozen=True)
class RunOptions:
    """The arguments that `Audited` documents."""

    home: StrPath | None
    validation: Validation | None
    policy: Policy | None
    min_updates: int | None
    sealed: bool

    def __post_init__(self) -> None:
        if not isinstance(self.home, str | os.PathLike | None):
            raise FedLedgerError(f"home must be a directory, got {self.home!r}. Pass FedAvg's options by name.")
        if not isinstance(self.validation, Validation | None):
            raise FedLedgerError("validation must be Validation(predict, labels) or Validation(loss=function).")
        if not isinstance(self.policy, Policy | None):
            raise FedLedgerError(f"policy must be a Policy, got {type(self.policy).__name__}.")
