"""Atomic and durable writes of files. By default, only their owner can read them."""

import errno
import fcntl
import mmap
import os
import secrets
import threading
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from ledger.errors import DecodeError
from ledger.records.encoding import Buffer

PRIVATE_FILE_MODE = 0o600
_MIN_DIRECT_BYTES = 128 << 10
_DIRECT_BUFFER_BYTES = 2 << 20
_BLOCK_BYTES = 4096
_MAX_SYNC_THREADS = 8
_MIN_FILES_PER_THREAD = 8
_thread_state = threading.local()

# The evidence store passes strings, because constructing thousands of Path objects is slow.
FilePath = str | Path


def create_private_directory(directory: Path) -> Path:
    """Durably create `directory` with mode 700 unless it exists, and return it."""
    if not directory.is_dir():
        directory.parent.mkdir(parents=True, exist_ok=True)
        directory.mkdir(mode=0o700, exist_ok=True)
        _sync_paths(directory.parent)
    return directory


def write_private_file(path: Path, data: Buffer) -> None:
    """Replace `path` atomically and durably with a file of mode 600."""
    _replace_file(path, data, durable=True)
    _sync_paths(path.parent)


def write_file_unsynced(path: Path, data: Buffer, mode: int = PRIVATE_FILE_MODE) -> None:
    """Replace `path` atomically. The file is durable only after `sync_files`."""
    _replace_file(path, data, durable=False, mode=mode)


def write_new_file(path: FilePath, data: Buffer, mode: int = PRIVATE_FILE_MODE) -> None:
    """Create `path`, or raise `FileExistsError`. The write is not atomic: a crash can leave a truncated file."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    view = memoryview(data)
    try:
        if mode != PRIVATE_FILE_MODE:
            with suppress(OSError):  # some network file systems have one mode for the whole mount
                os.fchmod(descriptor, mode)  # overrides the umask
        written_bytes = _write_direct(descriptor, view) if len(view) >= _MIN_DIRECT_BYTES else 0
        while written_bytes < len(view):
            written_bytes += os.write(descriptor, view[written_bytes:])
    except OSError as error:
        # Truncate instead of unlinking: another writer may have replaced `path` with a complete file.
        with suppress(OSError):
            os.ftruncate(descriptor, 0)
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        os.close(descriptor)


def sync_files(paths: Collection[FilePath]) -> None:
    """Flush `paths` and their parent directories to the disk."""
    all_paths = [*paths, *set(map(os.path.dirname, paths))]
    if (thread_count := min(_MAX_SYNC_THREADS, len(all_paths) // _MIN_FILES_PER_THREAD)) < 2:
        _sync_paths(*all_paths)
        return
    # Concurrent fsync() calls share disk flushes.
    with ThreadPoolExecutor(thread_count) as pool:
        list(pool.map(lambda offset: _sync_paths(*all_paths[offset::thread_count]), range(thread_count)))


def sync_file_content(path: FilePath) -> None:
    """Flush the file `path`, whose directory entry is already durable."""
    _sync_paths(path)


def read_file_limited(path: Path, limit: int) -> bytes:
    """Return the content of `path`. Raises `DecodeError` if it is larger than `limit` bytes."""
    if path.stat().st_size > limit:
        raise DecodeError(f"{path} is larger than the {limit} bytes that such a file may be. Is it the right file?")
    return path.read_bytes()


def _replace_file(path: Path, data: Buffer, durable: bool, mode: int = PRIVATE_FILE_MODE) -> None:
    temp_file = path.with_name(f".{secrets.token_hex(8)}.draft")
    try:
        write_new_file(temp_file, data, mode)
        if durable:
            _sync_paths(temp_file)
        temp_file.replace(path)
    except OSError as error:
        temp_file.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from error


def _write_direct(descriptor: int, data: memoryview) -> int:
    """Write whole blocks of `data` with O_DIRECT, where supported, and return the number of bytes written."""
    # With buffered writes, the round of benchmarks/round.py takes 16% longer for 120 clients x 800k parameters.
    import numpy as np  # its copies release the GIL

    if not hasattr(_thread_state, "aligned_buffer"):
        _thread_state.aligned_buffer = np.frombuffer(mmap.mmap(-1, _DIRECT_BUFFER_BYTES, mmap.MAP_PRIVATE), np.uint8)
    aligned_buffer = _thread_state.aligned_buffer
    written_bytes = 0
    # An error other than missing O_DIRECT support, such as a full disk, recurs in the caller's buffered write.
    with suppress(OSError):
        fcntl.fcntl(descriptor, fcntl.F_SETFL, getattr(os, "O_DIRECT", 0))
        while size := min(len(aligned_buffer), (len(data) - written_bytes) // _BLOCK_BYTES * _BLOCK_BYTES):
            aligned_buffer[:size] = np.frombuffer(data, np.uint8, size, written_bytes)
            written_bytes += os.write(descriptor, aligned_buffer[:size])
    fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)
    return written_bytes


def _sync_paths(*paths: FilePath) -> None:
    for path in paths:
        descriptor = os.open(path or ".", os.O_RDONLY)
        try:
            _sync_descriptor(descriptor)
        finally:
            os.close(descriptor)


def _sync_descriptor(descriptor: int) -> None:
    """On macOS, fsync() leaves the data in the drive's cache, and only F_FULLFSYNC flushes that."""
    if (full_sync := getattr(fcntl, "F_FULLFSYNC", None)) is not None:
        try:
            fcntl.fcntl(descriptor, full_sync)
            return
        except OSError as error:
            # Network file systems lack the operation. After an I/O error, fsync() could report a false success.
            if error.errno not in (errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, errno.ENOTTY):
                raise
    os.fsync(descriptor)
