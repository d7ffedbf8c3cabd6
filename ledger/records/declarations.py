"""The digests of the data sets and the training code that a client declares in its signed update."""

import re
from collections.abc import Sequence
from itertools import batched
from typing import NamedTuple

from ledger.errors import FedLedgerError
from ledger.records.metrics import decode_annotations
from ledger.records.parts import Metric

DATASET_ANNOTATION = "dataset"
CODE_ANNOTATION = "code"
MAX_DATASETS = 64
_DIGEST_BYTES = 32
_HEX_DIGEST = re.compile(r"(?:sha256:)?([0-9a-f]{64})", re.IGNORECASE)


class Declaration(NamedTuple):
    """The hex digests that an update declares. The client asserts them: no audit can check them against its data."""

    datasets: list[str]
    code: str | None


def parse_digest(value: object, parameter: str) -> bytes:
    """Return the SHA-256 digest that `value` spells in hex. Raises `FedLedgerError`, naming `parameter`, otherwise."""
    if not (isinstance(value, str) and (match := _HEX_DIGEST.fullmatch(value.strip()))):
        raise FedLedgerError(f"{parameter} must be a SHA-256 digest of 64 hexadecimal digits, got {value!r:.80}.")
    return bytes.fromhex(match[1])


def encode_declaration(dataset: str | Sequence[str] | None, code: str | None) -> dict[str, bytes]:
    """Return the annotations that declare the digest or digests in `dataset`, and the digest `code`."""
    annotations = {}
    if dataset is not None:
        values = dataset if isinstance(dataset, list | tuple) else [dataset]
        digests = sorted({parse_digest(value, "dataset") for value in values})
        if len(digests) > MAX_DATASETS:
            raise FedLedgerError(
                f"dataset has {len(digests)} digests, and the limit is {MAX_DATASETS}. "
                "Combine them with compute_dataset_digest()."
            )
        if digests:
            annotations[DATASET_ANNOTATION] = b"".join(digests)
    if code is not None:
        annotations[CODE_ANNOTATION] = parse_digest(code, "code")
    return annotations


def decode_declaration(entries: Sequence[Metric]) -> Declaration:
    """Return the digests in an update header's `entries`. An annotation of an invalid length declares nothing."""
    annotations = decode_annotations(entries)
    datasets = annotations.get(DATASET_ANNOTATION, b"")
    code = annotations.get(CODE_ANNOTATION, b"")
    digests = () if len(datasets) % _DIGEST_BYTES else batched(datasets, _DIGEST_BYTES, strict=True)
    return Declaration([bytes(digest).hex() for digest in digests], code.hex() if len(code) == _DIGEST_BYTES else None)
