"""The head as a strategy sees it, and the checks that a run trains, evaluates and returns no other model."""

from flwr.app import Array, ArrayRecord, Message

from fedledger.federation import Federation
from fedledger.flower import wire
from fl_core.model import checkpoints
from ledger.errors import FedLedgerError


class HeadModel:
    """Gives out the federation's head as ArrayRecords. `digest` is that of the model that was loaded last."""

    def __init__(self, federation: Federation) -> None:
        self._ledger = federation.ledger
        self.digest = b""
        self._arrays = ArrayRecord()
        self._handed_out: list[tuple[str, bytes]] = []

    def load_arrays(self) -> ArrayRecord:
        """Return the current head, in a new record that the caller may modify."""
        with self._ledger.open_view() as view:
            checkpoint = checkpoints.get_checkpoint(view.state)
        if checkpoint.model != self.digest:
            self._arrays = wire.to_arrays(checkpoints.load_model(self._ledger.evidence, checkpoint))
            self.digest = checkpoint.model
        return ArrayRecord(
            {name: Array(array.dtype, array.shape, array.stype, array.data) for name, array in self._arrays.items()}
        )

    def hand_out(self) -> ArrayRecord:
        """Return the current head as the model that the `start` loop continues with."""
        arrays = self.load_arrays()
        self._handed_out = _list_contents(arrays)
        return arrays

    def is_unchanged(self, arrays: ArrayRecord) -> bool:
        """Return whether `arrays` is the latest result of `hand_out`. A rollback may have moved the head since."""
        return _list_contents(arrays) == self._handed_out

    def check_unchanged(self, arrays: ArrayRecord, description: str) -> None:
        """Raise FedLedgerError unless `arrays` is the latest result of `hand_out`."""
        if not self.is_unchanged(arrays):
            raise FedLedgerError(
                f"The model that {description} is not the committed one. "
                "Change the model in aggregate_train, whose result is committed."
            )

    def check_message(self, message: Message, method: str) -> None:
        """Raise FedLedgerError unless the only ArrayRecord of `message` is the latest result of `load_arrays`."""
        if list(map(_list_contents, message.content.array_records.values())) != [_list_contents(self._arrays)]:
            raise FedLedgerError(
                f"A message from {method} must hold exactly one ArrayRecord, the model that {method} was given. "
                "Change the model in aggregate_train, and send other values in a ConfigRecord."
            )


def _list_contents(arrays: ArrayRecord) -> list[tuple[str, bytes]]:
    return [(name, array.data) for name, array in arrays.items()]
