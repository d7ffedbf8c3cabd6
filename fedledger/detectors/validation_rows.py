"""The validation rows that a detector's coordinator keeps in its home. They are in no checkpoint and no bundle."""

import logging
from collections.abc import Callable

import numpy as np

from fedledger.detectors import get_detector_name, restore_learner
from fedledger.models.learner import build_learner_validation
from fedledger.tables.preprocessing import PREPROCESSING_ATTACHMENT, Preprocessing
from fedledger.tables.rows import Rows
from fl_core.model import tensors
from fl_core.screening import Validation
from ledger.errors import DecodeError
from ledger.records.encoding import sha256
from ledger.storage.files import write_private_file
from ledger.storage.home import Home

AttachmentReader = Callable[[str], bytes | None]

_log = logging.getLogger("fedledger")


def write_validation_rows(home: Home, rows: Rows, attachment: AttachmentReader) -> None:
    """Store `rows` with the digest of the preprocessing that encoded them."""
    digest = np.frombuffer(_get_preprocessing_digest(attachment), np.uint8)
    data = tensors.encode({"features": rows.features, "labels": rows.labels, "preprocessing": digest})
    write_private_file(home.validation_rows_path, data)


def load_validation(home: Home, attachment: AttachmentReader) -> Validation | None:
    """Return the stored rows as the validation set of the checkpoint's detector, or None if they do not fit it."""
    path = home.validation_rows_path
    try:
        stored = tensors.decode(path.read_bytes())
        rows = Rows(stored["features"], stored["labels"])
        digest = stored["preprocessing"].tobytes()
    except (DecodeError, KeyError) as error:
        raise DecodeError(f"{path} is damaged. Restore it, or delete it to train without validation.") from error
    name = get_detector_name(attachment)
    if name is None or digest != _get_preprocessing_digest(attachment):
        _log.warning("The rows in %s belong to another model, so this round has no validation set.", path)
        return None
    task_spec = Preprocessing.restore(attachment).problem
    return build_learner_validation(restore_learner(name, task_spec, attachment), rows, task_spec)


def _get_preprocessing_digest(attachment: AttachmentReader) -> bytes:
    return sha256(attachment(PREPROCESSING_ATTACHMENT) or b"")
