"""One party's handle on a federation, which combines its home, the chain, the evidence store and the index."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from ledger import rules
from ledger.chains import bundle
from ledger.chains.base import Chain, get_backend
from ledger.crypto.keys import SigningKey
from ledger.crypto.signatures import check_record
from ledger.errors import ChainError, RuleViolationError
from ledger.index.relocations import check_store_followed, get_approved_store
from ledger.records.commands import Command
from ledger.records.encoding import sha256
from ledger.records.parts import HistoryRoot
from ledger.records.references import list_record_references
from ledger.records.relay_file import RecordWithEvidence
from ledger.records.signed import Record
from ledger.remote.addresses import is_service_address
from ledger.rules.state import LedgerState
from ledger.storage.evidence import EvidenceStore, open_evidence_store
from ledger.storage.home import Home, HomeConfig
from ledger.storage.write_block import check_home_writable

if TYPE_CHECKING:
    from sqlalchemy import Connection

    from ledger.index.indexer import Indexer
    from ledger.index.reader import IndexReader
    from ledger.index.records import VerifiedRecords


@dataclass(frozen=True)
class LedgerView:
    """A snapshot of the ledger, valid until the `open_view` block exits or a record is sent.

    `state`, `records` and `history` are verified. `audit_log` is not verified and is for display only.
    """

    state: LedgerState
    records: VerifiedRecords
    audit_log: IndexReader
    history: HistoryRoot


class Ledger:
    """A handle on a federation. It is thread-safe, and other processes may use the same home concurrently."""

    def __init__(
        self,
        home: Home,
        config: HomeConfig | None = None,
        *,
        chain: Chain | None = None,
        evidence: EvidenceStore | None = None,
    ) -> None:
        """Open `home`. `config` overrides its stored configuration; `chain` and `evidence` override `config`."""
        self.home = home
        self._config_bytes = home.read_config_bytes()
        self.config = config or home.read_config()
        self.federation = bytes.fromhex(self.config.federation)
        self.evidence = evidence if evidence is not None else _open_evidence(home, self.config)
        self._injected_chain = chain
        home.transaction_lock.connection_owners.add(self)
        self._detached_connections: list[object] = []
        self._index: tuple[Connection, Indexer] | None = None
        self._outbox: list[RecordWithEvidence] | None = None

    @cached_property
    def chain(self) -> Chain:
        """Return the chain, connecting on first use."""
        if self._injected_chain is not None:
            return self._injected_chain
        return connect_chain(self.home, self.config)

    @contextmanager
    def hold_lock(self) -> Iterator[None]:
        """Lock the home without opening the index, for a caller that reads the chain directly."""
        with self.home.transaction():
            self._reload_config()
            yield

    @contextmanager
    def open_view(self) -> Iterator[LedgerView]:
        """Lock the home, synchronize the index and yield a view. Hold it for one transaction, never for a whole run."""
        from ledger.index.database import translate_errors
        from ledger.index.reader import IndexReader
        from ledger.index.records import VerifiedRecords

        with self.hold_lock(), translate_errors():
            connection, indexer = self._open_index()
            try:
                indexer.synchronize()
                state = LedgerState(indexer.read_state)
                history = indexer.get_history_root()
                records = VerifiedRecords(state, history.count, indexer.load_records)
                yield LedgerView(state, records, IndexReader(connection), history)
            finally:
                connection.rollback()

    def send(
        self, command: Command, key: SigningKey, *, blobs: Sequence[bytes] = (), cosigners: Sequence[SigningKey] = ()
    ) -> Record:
        """Sign `command` and append it to the chain, after `blobs` and all other new evidence are durable."""
        record = Record.create(command, self.federation, key, cosigners)
        with self.open_view() as view:
            self._check_writable(view, record)
            rules.apply_record(view.state, record, self.chain.identity)
            if self._outbox is None:
                self._append_record(record, blobs)
            else:
                self._outbox.append(RecordWithEvidence(bytes(record), tuple(blobs)))
        return record

    def relay(self, relayed: RecordWithEvidence) -> bool:
        """Verify and append a record that another party signed. Return False if it is already committed."""
        record = Record.parse(relayed.record)
        attached_blobs = {sha256(blob): blob for blob in relayed.blobs}

        def fetch_evidence(digest: bytes) -> bytes:
            return attached_blobs[digest] if digest in attached_blobs else self.evidence.get(digest)

        with self.open_view() as view:
            if record.id in view.state.record_validity:
                return False
            self._check_writable(view, record)
            check_record(view.state, record, fetch_evidence)
            rules.apply_record(view.state, record, self.chain.identity)
            # Require every referenced blob, and store no other: the signature covers only those.
            self._append_record(record, [fetch_evidence(digest) for digest in list_record_references(record)])
        return True

    @contextmanager
    def collect_records(self) -> Iterator[list[RecordWithEvidence]]:
        """Yield a list to which `send` adds its records, instead of appending them to the chain, within the block."""
        self._outbox = []
        try:
            yield self._outbox
        finally:
            self._outbox = None

    def close(self) -> None:
        """Close the index and chain connections. They reopen on next use."""
        with self.home.transaction_lock.exclude_threads():
            if self._index:
                self._index[0].close()
                self._index[0].engine.dispose()
                self._index = None
            if "chain" in self.__dict__:
                self.__dict__.pop("chain").close()

    def detach_connections(self) -> None:
        """Make a forked child open its own connections, and keep the parent's from being finalized."""
        self._detached_connections += [self._index, self.__dict__.pop("chain", None)]
        self._index = None

    def _reload_config(self) -> None:
        """Switch to the chain and the store that the home has been moved to. The home must be locked."""
        config_bytes = self.home.read_config_bytes()
        if config_bytes is None or config_bytes == self._config_bytes:
            return
        config = self.home.read_config()
        is_same_store = config.evidence == self.config.evidence
        # A relocation or a mirror keeps the blobs that were read available after a switch. Another bundle may not.
        can_switch = config.federation == self.config.federation and (
            is_same_store or not self.config.evidence.startswith("bundle:")
        )
        if can_switch and (config.chain != self.config.chain or not is_same_store):
            self.close()
            if not is_same_store:
                self.evidence = _open_evidence(self.home, config)
            self.config = config
        self._config_bytes = config_bytes

    def _check_writable(self, view: LedgerView, record: Record) -> None:
        check_home_writable(self.home)
        check_store_followed(record, self.config.evidence, get_approved_store(view.state, view.records.relocations))

    def _append_record(self, record: Record, blobs: Sequence[bytes]) -> None:
        for blob in blobs:
            self.evidence.put(blob)
        self.evidence.flush()
        try:
            self.chain.append(record, self.evidence.get)
        except RuleViolationError:
            # Another home committed a conflicting record. The rules give a clearer error than the contract's code.
            with self.open_view() as view:
                rules.apply_record(view.state, record, self.chain.identity)
            raise
        with self.open_view() as view:
            if record.id not in view.state.record_validity:
                raise ChainError(
                    f"Record {record.id.hex()} is missing from the chain after it was appended. Run the command again."
                )

    def _open_index(self) -> tuple[Connection, Indexer]:
        from ledger.index.database import connect_index
        from ledger.index.indexer import Indexer

        if self._index is None:
            connection = connect_index(self.home.path, self.config)
            self._index = connection, Indexer(connection, self.home, self.config, lambda: self.chain, self.evidence)
        return self._index


def connect_chain(home: Home, config: HomeConfig) -> Chain:
    """Open a new connection to the chain of `config`. Requests to a service are signed with a key in `home`."""
    if is_service_address(config.chain):
        from ledger.remote.chain import ServiceChain
        from ledger.remote.client import ServiceClient

        return ServiceChain(ServiceClient(config.chain, home.keys, bytes.fromhex(config.federation)))
    return get_backend(config.chain).connect(config.chain, home.chain_directory)


def _open_evidence(home: Home, config: HomeConfig) -> EvidenceStore:
    """Open the evidence store of `config`, which may also be `bundle:FILE` or `service:URL`."""
    if config.evidence.startswith("bundle:"):
        return bundle.connect(config.evidence, home.path).evidence
    if is_service_address(config.evidence):
        from ledger.remote.evidence import open_service_evidence

        return open_service_evidence(config.evidence, home, bytes.fromhex(config.federation))
    return open_evidence_store(config.evidence, home.path)
