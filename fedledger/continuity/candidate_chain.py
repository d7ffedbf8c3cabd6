"""The chain that a takeover proposes. It collects the votes outside the home's configuration, until a quorum approves.

So no member's trusted root includes a takeover that may still fail.
"""

import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from itertools import count
from pathlib import Path

from msgspec.structs import replace

from fedledger.continuity.blob_transfer import open_blob_reader
from fedledger.continuity.histories import read_chain_records
from fedledger.continuity.snapshot import copy_database
from fedledger.continuity.takeover_records import Takeover, build_takeover_proposal, find_last_takeover
from fedledger.governance.actor import Actor
from fl_core.audit import ReplayedHistory
from ledger.chains.base import CommittedRecord
from ledger.crypto.signatures import check_author
from ledger.errors import ChainError, EvidenceStoreError, RuleViolationError
from ledger.evm import embedded
from ledger.index.relocations import is_direct_store
from ledger.ledger import connect_chain
from ledger.records.commands import Command, Resume, Vote
from ledger.records.signed import Record
from ledger.rules import apply_record
from ledger.storage.evidence import DEFAULT_STORE_URL
from ledger.storage.files import sync_files
from ledger.storage.trusted_roots import TrustedRoots
from ledger.storage.write_block import WriteBlock, clear_write_block, set_write_block


def sign_command(actor: Actor, history: ReplayedHistory, command: Command) -> Record:
    """Sign `command` with the key that `actor` has in `history`. The home's chain is not read."""
    state = history.get_state()
    key = actor.ledger.home.keys.get(state.members[actor.get_member_number(state)].key)
    return Record.create(command, actor.ledger.federation, key)


class CandidateChain:
    """The embedded chain in the directory `takeover` of `actor`'s home. Each method takes the home's lock."""

    def __init__(self, actor: Actor) -> None:
        self._actor = actor
        self._ledger = actor.ledger
        self._home = actor.ledger.home
        self._directory = self._home.path / "takeover"

    def read_proposal(self) -> tuple[ReplayedHistory, Takeover] | None:
        """Return the candidate's history and its proposal, or None if there is no complete candidate."""
        with self._home.transaction():
            if self._find_file() is None:
                return None
            with self._connect() as chain:
                history = ReplayedHistory.from_records(read_chain_records(chain))
        takeover = find_last_takeover(history)
        return (history, takeover) if takeover else None

    def create(self, base: ReplayedHistory, reason: str) -> None:
        """Deploy a chain, append the records of `base` and this member's proposal, and block the home's writes."""
        with self._home.transaction():
            self.delete()
            # The build directory is renamed when it is complete, and a backup omits it.
            build_directory = self._directory / "build.draft"
            self._directory.mkdir(mode=0o700)
            address = embedded.create("embedded", build_directory, base.get_record(0), self._ledger.evidence.get)
            with closing(embedded.connect(address, build_directory)) as chain:
                for committed in base.committed_records[1:]:
                    chain.submit(committed.record)
                proposal = sign_command(self._actor, base, build_takeover_proposal(base, chain.identity, reason))
                chain.submit(bytes(proposal))
                chain.database.checkpoint_wal()
            path = embedded.resolve_chain_path(address, build_directory)
            set_write_block(self._home, WriteBlock("takeover", proposal.id.hex()))
            sync_files([path.rename(self._directory / path.name), self._directory])

    def add_vote(self, record: Record) -> None:
        """Verify and append a vote for the proposal, and activate the chain if it completes the quorum."""
        with self._home.transaction():
            if (candidate := self.read_proposal()) is None:
                raise RuleViolationError("This member has no pending takeover.")
            history, takeover = candidate
            if not isinstance(record.body, Vote) or record.body.proposal != takeover.id:
                raise RuleViolationError(f"Only a vote for the takeover {takeover.id.hex()[:16]} is accepted.")
            if not takeover.is_executed and record.id not in history.record_numbers:
                self._check_trusted_root(history)
                check_author(history.get_state(), record, open_blob_reader(self._ledger, []).get)
                apply_record(history.get_state(), record)
                with self._connect() as chain:
                    chain.submit(bytes(record))
            self.activate_if_approved()

    def activate_if_approved(self) -> None:
        """If the proposal has executed, make the candidate the home's chain. This is idempotent after a crash."""
        with self._home.transaction():
            if (candidate := self.read_proposal()) is None or not candidate[1].is_executed:
                return
            history = candidate[0]
            with self._connect() as chain:
                if history.get_state().council.closed:
                    resume = bytes(sign_command(self._actor, history, Resume()))
                    chain.submit(resume)
                    history.add_record(CommittedRecord(resume))
                source = chain.database.path
                is_installed = self._read_current_identity() == chain.identity
            if not is_installed:
                self._check_trusted_root(history)
                evidence = self._ledger.config.evidence if self.can_keep_store(history) else DEFAULT_STORE_URL
                self._ledger.close()
                self._install_file(source)
                config = replace(self._home.read_config(), chain=f"embedded:{source.stem}", evidence=evidence)
                self._home.write_config(config)
            with self._ledger.open_view():  # advances the trusted root past the takeover
                clear_write_block(self._home)
            self.delete()

    def can_keep_store(self, history: ReplayedHistory) -> bool:
        """Return whether the home accesses the evidence store directly, and the store has survived the host."""
        with suppress(EvidenceStoreError):
            is_direct = is_direct_store(self._ledger.config.evidence)
            return is_direct and self._ledger.evidence.read(history.get_state().members[0].key) is not None
        return False

    def delete(self) -> None:
        """Delete the candidate, if there is one."""
        with self._home.transaction(), suppress(FileNotFoundError):
            shutil.rmtree(self._directory)

    def _find_file(self) -> Path | None:
        return next(self._directory.glob("*.sqlite"), None)

    @contextmanager
    def _connect(self) -> Iterator[embedded.EmbeddedChain]:
        with closing(embedded.connect(f"embedded:{self._find_file()}", self._directory)) as chain:
            yield chain

    def _check_trusted_root(self, history: ReplayedHistory) -> None:
        if (trusted := TrustedRoots(self._home).get_newest_root()) and not history.has_prefix_root(trusted):
            raise RuleViolationError(
                "The proposer has read later records from the previous host, so its takeover is outdated. It must run "
                "`fedledger takeover cancel`."
            )

    def _read_current_identity(self) -> bytes | None:
        config = self._home.read_config()
        if config.chain.startswith("embedded:"):
            with suppress(ChainError), closing(connect_chain(self._home, config)) as chain:
                return chain.identity
        return None

    def _install_file(self, source: Path) -> None:
        """Copy `source` to the home's chain directory. A chain that the home hosted before is kept as `NAME.N`."""
        self._home.create_directories()
        destination = self._home.chain_directory / source.name
        number = next(n for n in count(1) if not Path(f"{destination}.{n}").exists())
        for suffix in ("", "-wal", "-shm"):
            with suppress(FileNotFoundError):
                Path(f"{destination}{suffix}").rename(f"{destination}.{number}{suffix}")
        temp_file = source.with_suffix(".draft")
        temp_file.unlink(missing_ok=True)
        copy_database(source, temp_file)
        sync_files([temp_file.rename(destination)])
