"""Digests of a client's data set and training code, for `Client.sign`. docs/provenance.md specifies them."""

import hashlib
import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from cryptography.hazmat.primitives import hashes, hmac

from fl_core.model.tensors import convert_torch_tensor
from ledger.errors import FedLedgerError
from ledger.records.encoding import sha256

_MANIFEST_MAGIC = b"fedledger digest 1\n"


def compute_dataset_digest(*sources: Any, key: bytes = b"") -> str:
    """Return the hex digest of a data set. That of one file is its SHA-256.

    Args:
        sources: Paths of files or directories, bytes, arrays, tensors, data frames, or mappings of these. The order
            of `sources` and of the rows is significant.
        key: A secret for HMAC-SHA-256. Without one, anyone who has a candidate data set can test it for equality.

    Raises:
        FedLedgerError: A source cannot be read, or has an unsupported type.
    """
    if not isinstance(key, bytes):
        raise FedLedgerError(f"key must be bytes, got {type(key).__name__}.")
    digest = _hash_sources(sources, _hash_data)
    if not key:
        return digest.hex()
    authenticator = hmac.HMAC(key, hashes.SHA256())
    authenticator.update(digest)
    return authenticator.finalize().hex()


def compute_code_digest(*sources: Any) -> str:
    """Return the hex digest of source code. That of one file is its SHA-256, with CRLF converted to LF.

    Args:
        sources: Paths, packages, modules, classes or functions. A directory or package stands for its `.py` files,
            and a class or function for the whole file that defines it. Imported code is not included.

    Raises:
        FedLedgerError: The source code of a source is unavailable.
    """
    return _hash_sources(sources, _hash_code).hex()


def _hash_sources(sources: tuple[Any, ...], hash_source: Callable[[Any], bytes]) -> bytes:
    if not sources:
        raise FedLedgerError("Give at least one source to compute a digest of.")
    try:
        digests = [hash_source(source) for source in sources]
    except OSError as error:
        raise FedLedgerError(f"Cannot compute the digest: {error}.") from error
    return digests[0] if len(digests) == 1 else _hash_manifest("sequence", [digest.hex() for digest in digests])


def _hash_manifest(kind: str, content: object) -> bytes:
    return sha256(_MANIFEST_MAGIC + msgspec.json.encode([kind, content]))


def _hash_named(kind: str, entries: Iterable[tuple[str, bytes]]) -> bytes:
    return _hash_manifest(kind, sorted((name, digest.hex()) for name, digest in entries))


def _hash_path(path: Path, suffix: str, hash_file: Callable[[Path], bytes]) -> bytes:
    path = path.expanduser()
    if not path.is_dir():
        return hash_file(path)
    files = []
    for directory, directory_names, file_names in path.walk(on_error=_raise_error, follow_symlinks=True):
        directory_names[:] = [name for name in directory_names if not name.startswith(".")]
        files += [directory / name for name in file_names if name.endswith(suffix) and not name.startswith(".")]
    if not files:
        raise FedLedgerError(f"The directory {path} has no {f'{suffix} ' if suffix else ''}files.")
    # Escaping makes a file name that is not UTF-8 encodable.
    names = (os.fsencode(file.relative_to(path)).decode(errors="backslashreplace") for file in files)
    return _hash_named("directory", zip(names, map(hash_file, files), strict=True))


def _raise_error(error: OSError) -> None:
    raise error


def _hash_data_file(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _hash_data(source: Any) -> bytes:
    if isinstance(source, str | os.PathLike):
        return _hash_path(Path(source), "", _hash_data_file)
    if isinstance(source, bytes | bytearray | memoryview):
        return sha256(bytes(source))
    if isinstance(source, Mapping):
        return _hash_named("mapping", ((str(name), _hash_data(value)) for name, value in source.items()))
    if hasattr(source, "columns") and hasattr(source, "to_numpy"):  # a pandas or Polars data frame
        return _hash_named("mapping", ((str(name), _hash_array(source[name])) for name in source.columns))
    return _hash_array(source)


def _hash_array(source: Any) -> bytes:
    if not (hasattr(source, "__array__") or isinstance(source, list | tuple)):
        raise FedLedgerError(
            f"Cannot compute the digest of a {type(source).__name__}. Give its files, or its arrays or tensors."
        )
    try:
        array = np.asarray(convert_torch_tensor(source) if hasattr(source, "detach") else source)
        # The buffer of an object array holds pointers, and that of a string array depends on its padding.
        if array.dtype.hasobject or array.dtype.kind in "SUT":
            return _hash_manifest("values", array.tolist())
    except (TypeError, ValueError, RuntimeError) as error:
        raise FedLedgerError(f"Cannot convert the {type(source).__name__} to an array of values: {error}") from error
    dtype = array.dtype.newbyteorder("<")
    content = np.ascontiguousarray(array, dtype).reshape(-1).view(np.uint8)
    return _hash_manifest("array", [dtype.name, array.shape, sha256(content.data).hex()])


def _hash_code_file(path: Path) -> bytes:
    return sha256(path.read_bytes().replace(b"\r\n", b"\n"))


def _hash_code(source: Any) -> bytes:
    if isinstance(source, str | os.PathLike):
        return _hash_path(Path(source), ".py", _hash_code_file)
    definition = _resolve_definition(source)
    try:
        path = Path(inspect.getfile(definition))
        if inspect.ismodule(definition) and path.name == "__init__.py":
            return _hash_code(path.parent)
        # A notebook cell has source code but no file.
        return _hash_code_file(path) if path.is_file() else sha256(inspect.getsource(definition).encode())
    except (TypeError, OSError) as error:
        raise FedLedgerError(f"The source code of {source!r:.80} is unavailable: {error}. Give its path.") from error


def _resolve_definition(source: Any) -> Any:
    """Return the module, class or function that defines `source`, without decorators and bound arguments."""
    if isinstance(source, partial):
        return _resolve_definition(source.func)
    if inspect.isroutine(source):
        return inspect.unwrap(source)
    return source if inspect.ismodule(source) or inspect.isclass(source) else type(source)
