"""A consistent copy of a home's files, other than its evidence."""

import shutil
import sqlite3
from contextlib import closing, suppress
from pathlib import Path, PurePosixPath

from ledger.errors import FedLedgerError
from ledger.evm import embedded
from ledger.storage.evidence import DEFAULT_STORE_URL
from ledger.storage.files import PRIVATE_FILE_MODE
from ledger.storage.home import Home, HomeConfig

FABRIC_DIRECTORY = "fabric"
# The caches are rebuilt. With the coordinator's key, a round's journal decrypts that round's recorded traffic.
_EXCLUDED_ROOT_PATTERNS = ("index.sqlite", "index.digest", "pruned", "round-*.journal", FABRIC_DIRECTORY)
_EXCLUDED_PATTERNS = ("*.lock", "*.draft", "*.sqlite-wal", "*.sqlite-shm", "*.sqlite-journal")


def is_backed_up(path: PurePosixPath) -> bool:
    """Return whether a backup includes `path`, which is relative to the home."""
    root = PurePosixPath(path.parts[0])
    return not any(map(root.match, _EXCLUDED_ROOT_PATTERNS)) and not any(map(path.match, _EXCLUDED_PATTERNS))


def is_chain_host(home: Home, config: HomeConfig) -> bool:
    """Return whether the chain of `config` is an embedded chain in `home`."""
    is_embedded = config.chain.startswith("embedded:")
    return is_embedded and embedded.get_location(config.chain, home.chain_directory) == "embedded"


def copy_home_state(home: Home, destination: Path) -> None:
    """Copy the files of `home`, except its evidence, to the new directory `destination`. The caller holds the lock."""

    def list_ignored(directory: str, names: list[str]) -> list[str]:
        parent = PurePosixPath(directory).relative_to(home.path)
        return [name for name in names if str(parent / name) == DEFAULT_STORE_URL or not is_backed_up(parent / name)]

    shutil.copytree(home.path, destination, ignore=list_ignored, copy_function=_copy_file)


def copy_database(source: Path, destination: Path) -> None:
    """Copy one committed state of the SQLite file `source`, which other connections may be writing."""
    destination.touch(PRIVATE_FILE_MODE)
    try:
        with (
            closing(sqlite3.connect(f"{source.absolute().as_uri()}?mode=rw", uri=True)) as reader,
            closing(sqlite3.connect(destination)) as writer,
        ):
            reader.backup(writer)
    except sqlite3.Error as error:
        raise FedLedgerError(f"The database {source} cannot be copied: {error}.") from error


def _copy_file(source: str, destination: str) -> None:
    if not Path(source).is_file():
        return
    if source.endswith(".sqlite"):
        copy_database(Path(source), Path(destination))
        return
    with suppress(FileNotFoundError):  # a service deletes its files without the home's lock
        shutil.copyfile(source, destination)
