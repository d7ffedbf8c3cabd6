"""A home: the directory with one party's keys and the addresses of its federation's chain, evidence and index."""

import os
import secrets
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated

import msgspec
from filelock import BaseFileLock

from ledger.crypto.keyring import Keyring, Passphrase
from ledger.errors import FedLedgerError
from ledger.records.json_limits import decode_json
from ledger.storage.files import create_private_directory, write_private_file
from ledger.storage.locking import create_file_lock, get_transaction_lock

CONFIG_VERSION = 1

StrPath = str | os.PathLike[str]
_Address = Annotated[str, msgspec.Meta(pattern=r"\A[^\x00]*\Z")]


class HomeConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The content of home.json.

    `federation` is the genesis record's id, in hex. An empty `index` selects SQLite in the home. `name` identifies the
    home's schema on a PostgreSQL server.
    """

    version: int = CONFIG_VERSION
    federation: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]
    chain: _Address
    evidence: _Address = "evidence"
    index: _Address = ""
    name: str = msgspec.field(default_factory=lambda: secrets.token_hex(8))


class Home:
    """Access the files and locks of the home directory `path`."""

    def __init__(self, path: StrPath, passphrase: Passphrase = None) -> None:
        self.path = Path(path).expanduser().absolute()
        self.keys = Keyring(self.path / "keys", passphrase)
        self.chain_directory = self.path / "chain"
        self.pruning_marker = self.path / "pruned"
        self.transaction_lock = get_transaction_lock(self.path / "home.lock")
        self._config_file = self.path / "home.json"

    def create_directories(self) -> None:
        """Create the home and its chain directory, unless they exist."""
        create_private_directory(self.path)
        create_private_directory(self.chain_directory)

    @property
    def is_deployed(self) -> bool:
        """Return whether the home has a configuration file."""
        return self._config_file.exists()

    @property
    def validation_rows_path(self) -> Path:
        """The file in which a detector's coordinator keeps its validation rows."""
        return self.path / "validation-rows.safetensors"

    def read_config(self) -> HomeConfig:
        """Return the configuration. Raises `FedLedgerError` if it is missing, corrupt or of another version."""
        if not self.is_deployed:
            raise FedLedgerError(
                f"There is no federation in {self.path}. Run `fedledger deploy`, or name another directory with --home."
            )
        try:
            fields = decode_json(self._config_file.read_bytes(), dict)
            if fields.get("version") != CONFIG_VERSION:
                raise FedLedgerError(f"{self.path} has format version {fields.get('version')}. Upgrade fedledger.")
            return msgspec.convert(fields, HomeConfig)
        except msgspec.DecodeError as error:
            raise FedLedgerError(f"{self._config_file} is damaged ({error}). Restore it from a backup.") from error

    def read_config_bytes(self) -> bytes | None:
        """Return the undecoded configuration, or None if there is none."""
        return self._config_file.read_bytes() if self.is_deployed else None

    def write_config(self, config: HomeConfig) -> None:
        """Replace the configuration atomically and durably."""
        write_private_file(self._config_file, msgspec.json.format(msgspec.json.encode(config)) + b"\n")

    def create_lock(self, name: str) -> BaseFileLock:
        """Return the inter-process lock `name`, which is released on exit. All holders within a process share it."""
        return create_file_lock(self.path / f"{name}.lock")

    def transaction(self) -> AbstractContextManager[None]:
        """Exclude other threads and processes from this home's chain, index and trusted roots."""
        return self.transaction_lock.hold()
