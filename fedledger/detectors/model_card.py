"""Define the attachment that identifies a checkpoint's detector. Reading it does not require torch."""

import hashlib
from collections.abc import Callable

import msgspec
import numpy as np

from fedledger.detectors.class_balance import ClassBalancer
from fedledger.models.attachments import decode_versioned_attachment
from fedledger.tables.rows import Rows, TaskSpec
from ledger.errors import FedLedgerError

MODEL_CARD_ATTACHMENT = "detector.json"
_VERSION = 1


class ModelCard(msgspec.Struct, frozen=True):
    """Identify a detector and the rows that its frozen parts were fitted on. The field names are a stored format."""

    model: str
    fitted_on: str
    rows: int
    rows_sha256: str
    class_shares: list[float]
    version: int = _VERSION

    @classmethod
    def from_reference(cls, name: str, task_spec: TaskSpec, reference: Rows) -> ModelCard:
        """Build the card for the detector `name` fitted on `reference`."""
        if task_spec.classes and not len(reference):
            raise FedLedgerError(f"{name} fits its frozen parts on the coordinator's rows, and there are none.")
        digest = hashlib.sha256(reference.features.tobytes() + reference.labels.tobytes()).hexdigest()
        shares = ClassBalancer.fit(reference.labels, task_spec.classes).shares.tolist() if task_spec.classes else []
        return cls(name, "the coordinator's own reference rows", len(reference), digest, shares)

    @classmethod
    def parse(cls, stored: bytes) -> ModelCard:
        """Decode a card from its attachment bytes."""
        return decode_versioned_attachment(stored, cls, _VERSION, MODEL_CARD_ATTACHMENT)

    @classmethod
    def read(cls, name: str, attachment: Callable[[str], bytes]) -> ModelCard:
        """Read a checkpoint's card. Raise FedLedgerError if its detector is not `name`."""
        card = cls.parse(attachment(MODEL_CARD_ATTACHMENT))
        if card.model != name:
            raise FedLedgerError(f"This checkpoint holds {card.model}, not {name}.")
        return card

    @property
    def class_balancer(self) -> ClassBalancer | None:
        """Return a balancer for the reference class frequencies, or None for regression."""
        return ClassBalancer(np.array(self.class_shares)) if self.class_shares else None
