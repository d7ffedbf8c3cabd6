"""The default chain: py-evm in this process, stored in one SQLite file that commands share without a server.

Its address is `embedded:ID` for a file in the home directory, or `embedded:/absolute/path` for one that several homes
on a machine share. ID is the federation's id, followed from contract version 2 on by `-vVERSION`.
"""

import re
from collections.abc import Iterator
from contextlib import closing
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from eth_hash.auto import keccak
from filelock import FileLock

from ledger.chains.base import CodeVersion, CommittedRecord, RecordPage
from ledger.crypto.signatures import EvidenceFetcher
from ledger.errors import ChainError, ChainForkError
from ledger.evm import contract
from ledger.evm.contract import ContractArtifact, get_artifacts, get_current_artifact, identify_artifact
from ledger.evm.database import CHAIN_ID, BlockRow, ChainDatabase, DamagedChainError
from ledger.evm.headers import verify_blocks, verify_head
from ledger.records.signed import Record
from ledger.storage.files import create_private_directory, sync_files
from ledger.storage.urls import redact_url

if TYPE_CHECKING:
    from ledger.evm.executor import EvmExecutor

_BLOCKS_PER_PAGE = 64
# Block 1 deploys the contract, and each later one holds one record.
_FIRST_RECORD_BLOCK = 2


class EmbeddedChain:
    """The `Chain` in the SQLite file at `path`."""

    # Both limits keep a record below MAX_MESSAGE_BYTES.
    batch_size = 10_000
    enrollment_size = 4_000

    def __init__(self, path: Path) -> None:
        self.database = ChainDatabase(path)
        try:
            with self.database.begin_read():
                self.contract_address, self._sender_secret = self.database.get_deployment()
                self.artifact = self._identify_contract()
        except ChainError:
            self.database.close()
            raise
        self.identity = contract.compute_chain_identity(CHAIN_ID, self.contract_address)

    @property
    def code_version(self) -> CodeVersion:
        """The version of the contract in the file."""
        return self.artifact.describe_version()

    @cached_property
    def executor(self) -> EvmExecutor:
        """The EVM. It is created on first use, because importing py-evm is slow."""
        from ledger.evm.executor import EvmExecutor

        return EvmExecutor(self.database, self._sender_secret)

    def append(self, record: Record, fetch: EvidenceFetcher) -> None:
        """Commit `record`. `fetch` is unused: the contract needs no evidence."""
        self.submit(bytes(record))

    def submit(self, record: bytes) -> None:
        """Send unvalidated bytes to the contract. If it reverts, raise `RuleViolationError` and add no block."""
        from ledger.evm.executor import ContractRevertError

        try:
            with self.database.begin_write():
                self.executor.mine_transaction(self.contract_address, contract.encode_submit_call(record))
        except ContractRevertError as revert:
            contract.raise_unless_duplicate(revert.output, self.artifact)

    def read(self, cursor: str = "") -> Iterator[RecordPage]:
        """Yield the records after `cursor`, verifying each block against its header."""
        while page := self._read_page(cursor):
            yield page
            cursor = page.cursor

    def close(self) -> None:
        """Close the file."""
        self.database.close()

    def _identify_contract(self) -> ContractArtifact:
        # py-evm stores code under its hash, and the file holds one contract, so a known version needs no EVM.
        for artifact in get_artifacts():
            if self.database.get_node(keccak(artifact.code)) == artifact.code:
                return artifact
        code = self.executor.get_code(self.contract_address)
        if not code or self.database.get_node(keccak(code)) != code:
            raise DamagedChainError(self.database.path, "the contract's code is missing or altered")
        return identify_artifact(code, f"in {self.database.path}")

    def _read_page(self, cursor: str) -> RecordPage | None:
        """Return the page after `cursor`, which is `NUMBER:HASH` of the last block read, or None at the end."""
        prefix = cursor.partition(":")[0]
        last_number = int(prefix) if prefix.isdecimal() else 0
        with self.database.begin_read():
            verify_head(self.database)
            blocks = self.database.get_blocks(last_number, _BLOCKS_PER_PAGE)
            if cursor and not (blocks and _format_cursor(blocks.pop(0)) == cursor):
                raise ChainForkError(f"The chain in {self.database.path} does not contain the last block read.")
            verify_blocks(self.database, blocks, last_number + 1, self.contract_address)
        records = [self._decode_record(block) for block in blocks if block.number >= _FIRST_RECORD_BLOCK]
        return RecordPage(records, _format_cursor(blocks[-1])) if blocks else None

    def _decode_record(self, block: BlockRow) -> CommittedRecord:
        index, committed = contract.decode_recorded_event(block.recorded or b"")
        expected_index = block.number - _FIRST_RECORD_BLOCK
        if not committed.record or index != expected_index:
            raise DamagedChainError(self.database.path, f"block {block.number} does not hold record {expected_index}")
        return committed


def create(location: str, directory: Path, genesis: Record, fetch: EvidenceFetcher) -> str:
    """Create the chain for `genesis` unless it exists, and return its address.

    `location` is `embedded` for a file in `directory`, or `embedded:DIRECTORY` for one outside the home.
    """
    version = get_current_artifact().version
    name = genesis.id.hex() + (f"-v{version}" if version > 1 else "")
    address = build_address(location, name)
    path = resolve_chain_path(address, directory)
    create_private_directory(path.parent)
    if not path.exists():
        _create_chain_file(path, genesis)
    return address


def build_address(location: str, name: str) -> str:
    """Return the address of the chain called `name` at `location`, which is `embedded` or `embedded:DIRECTORY`."""
    directory = location.partition(":")[2]
    return f"embedded:{_build_path(name, Path(directory).expanduser().resolve()) if directory else name}"


def connect(address: str, directory: Path) -> EmbeddedChain:
    """Open the chain at `address`. `directory` holds the home's own chain files."""
    path = resolve_chain_path(address, directory)
    if not path.is_file():
        raise ChainError(f"There is no chain at {path}. If the file was moved or deleted, restore it.")
    return EmbeddedChain(path)


def resolve_chain_path(address: str, directory: Path) -> Path:
    """Return the path of the chain's file. Another home on this machine connects to it as `embedded:PATH`."""
    name = address.partition(":")[2]
    if re.fullmatch(r"[0-9a-f]{64}(-v\d+)?", name):
        return _build_path(name, directory.resolve())
    if not Path(name).is_absolute():
        raise ChainError(
            f"{redact_url(address)!r} is not an embedded chain address. Use embedded: and an absolute path."
        )
    return Path(name)


def get_location(address: str, home_directory: Path) -> str:
    """Return the argument for `create` that puts a chain in the same directory as the one at `address`."""
    directory = resolve_chain_path(address, home_directory).parent
    return "embedded" if directory == home_directory.resolve() else f"embedded:{directory}"


def _create_chain_file(path: Path, genesis: Record) -> None:
    """Create the file atomically, without replacing an existing one."""
    from ledger.evm.executor import EvmExecutor

    with TemporaryDirectory(dir=path.parent, prefix=".", suffix=".draft") as temp_directory:
        temp_path = Path(temp_directory) / path.name
        with closing(ChainDatabase.create(temp_path)) as database, database.begin_write():
            EvmExecutor.deploy(database, genesis.id)
        with closing(EmbeddedChain(temp_path)) as chain:
            chain.submit(bytes(genesis))
            chain.database.checkpoint_wal()
        with FileLock(path.with_suffix(".lock"), mode=0o600):
            if not path.exists():
                temp_path.rename(path)
    sync_files([path])


def _build_path(name: str, directory: Path) -> Path:
    return directory / f"{name}.sqlite"


def _format_cursor(block: BlockRow) -> str:
    return f"{block.number}:{block.hash.hex()}"
