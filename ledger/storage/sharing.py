"""The permissions of an evidence directory that several accounts share. The directory's mode determines its files'."""

import stat
from contextlib import suppress
from pathlib import Path

from ledger.storage.files import PRIVATE_FILE_MODE, sync_files


def create_shared_directory(directory: Path) -> None:
    """Durably create `directory` with the permissions of its parent, which the user has named.

    A missing parent gets the group permissions that the umask allows, and none for other accounts. Under a parent with
    the sticky bit, such as /tmp, the same applies to `directory`.
    """
    if directory.is_dir():
        return
    directory.parent.mkdir(mode=0o770, parents=True, exist_ok=True)
    directory.mkdir(mode=0o770, exist_ok=True)
    parent_mode = stat.S_IMODE(directory.parent.stat().st_mode)
    if not parent_mode & stat.S_ISVTX and stat.S_IMODE(directory.stat().st_mode) != parent_mode:
        with suppress(PermissionError):  # some network file systems have one mode for the whole mount
            directory.chmod(parent_mode | stat.S_IRWXU)
    sync_files([directory, directory.parent])


def compute_blob_mode(directory: Path) -> int:
    """Return the file mode that lets each account that may read `directory` read the file."""
    return PRIVATE_FILE_MODE | directory.stat().st_mode & (stat.S_IRGRP | stat.S_IROTH)
