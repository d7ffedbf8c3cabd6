"""A site's checks of a task before it trains or evaluates, and the state that they need.

The current coordinator is derived from the records alone, so a site follows a change without access to the chain.
"""

import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from ledger.crypto.signatures import EvidenceFetcher, check_author
from ledger.errors import DecodeError, FedLedgerError, RuleViolationError, SignatureError
from ledger.records.commands import Propose, Vote
from ledger.records.encoding import sha256
from ledger.records.json_limits import decode_json
from ledger.records.messages import EvaluationTask, Task
from ledger.records.signed import Record, SignedMessage
from ledger.rules.replay import RecordReplayer
from ledger.storage.files import write_private_file
from ledger.storage.home import Home

if TYPE_CHECKING:
    from fl_core.client.site import Site

_logger = logging.getLogger("fedledger")


class CoordinatorChange(NamedTuple):
    """The record with id `record`, at `position`, made `key` the coordinator's key after round `latest`."""

    position: int
    record: bytes
    key: bytes
    latest: int
    voted: bool


def iter_coordinator_changes(records: Iterable[Record], fetch: EvidenceFetcher) -> Iterator[CoordinatorChange]:
    """Yield the genesis, then each change of the coordinator's key. Raise if a record breaks a signature or rule."""
    replayer = RecordReplayer()
    current_key = b""
    for position, record in enumerate(records):
        check_author(replayer.get_state(), record, fetch)
        replayer.apply(record)
        state = replayer.get_state()
        key = state.members[state.council.coordinator].key
        if key != current_key:
            current_key = key
            latest = state.progress.latest if state.is_initialized else 0
            yield CoordinatorChange(position, record.id, key, latest, isinstance(record.body, Propose | Vote))


class TrustedCoordinator(msgspec.Struct, frozen=True):
    """The content of following.json.

    `coordinator` is a public key. `handovers` are the ids of the records that changed the coordinator, genesis first.
    `reads_tasks` says that the site has called `Site.read_task`, through which it learns of a new coordinator.
    """

    version: Literal[1]
    coordinator: bytes
    handovers: Annotated[tuple[bytes, ...], msgspec.Meta(min_length=1)]
    last_round: int = 0
    reads_tasks: bool = False


class TaskVerifier:
    """Verify tasks for one site. The caller holds `lock`, because a site may serve several runs concurrently."""

    def __init__(self, site: Site) -> None:
        self._welcome = site.welcome
        self._state_path = site.directory / "following.json"
        self.lock = Home(site.directory).create_lock("site")

    @property
    def trusted_coordinator(self) -> TrustedCoordinator:
        """The stored coordinator state, by default that of the pinned genesis."""
        if not self._state_path.exists():
            # The signer of the genesis is the first coordinator. The order of `founders` is not authenticated.
            genesis = Record.parse(self._welcome.genesis)
            founder = next(key for key in self._welcome.founders if sha256(key) == genesis.header.signer)
            return TrustedCoordinator(1, founder, (genesis.id,))
        try:
            return decode_json(self._state_path.read_bytes(), TrustedCoordinator)
        except msgspec.DecodeError as error:
            raise FedLedgerError(f"{self._state_path} is damaged, or from a newer fedledger: {error}.") from error

    def update_coordinator(self, records: Sequence[bytes], public_keys: Sequence[bytes]) -> None:
        """Trust the coordinator that results from `records`, which must include every change that the site has seen."""
        trusted = self.trusted_coordinator
        keys = {sha256(key): key for key in public_keys}
        changes = list(iter_coordinator_changes(map(Record.parse, records), lambda digest: keys.get(digest, b"")))
        if tuple(change.record for change in changes[: len(trusted.handovers)]) != trusted.handovers:
            raise RuleViolationError(
                "The history is of another federation, or lacks a change of coordinator that this site saw."
            )
        if changes[-1].key not in keys:
            raise DecodeError("The history comes without its coordinator's public key.")
        # A coordinator that was voted out may have signed a very high round number to block its successor's tasks.
        voted_rounds = [change.latest for change in changes[len(trusted.handovers) :] if change.voted]
        last_round = min([trusted.last_round, *voted_rounds[-1:]])
        self._save_state(
            replace(
                trusted,
                coordinator=keys[changes[-1].key],
                handovers=tuple(change.record for change in changes),
                last_round=last_round,
            )
        )

    def check_signer(self, message: SignedMessage[object]) -> None:
        """Raise SignatureError unless the trusted coordinator signed `message` for the pinned federation."""
        trusted = self.trusted_coordinator
        if message.header.federation != trusted.handovers[0]:
            raise SignatureError("The message is from another federation than the one that this site has pinned.")
        if not message.is_signed_by(trusted.coordinator):
            raise SignatureError(
                "The message is not signed by the federation's coordinator. If the coordinator has changed, pass "
                "the result of its Federation.export_coordinator_history() as `history` to Site.read_task()."
            )

    def check_origin(self, task: SignedMessage[Task]) -> None:
        """Raise SignatureError unless `task` is from the pinned federation, as far as this site can tell.

        A site that has never called `Site.read_task` may not know of a new coordinator, so it only logs a warning
        for an unknown signer.
        """
        trusted = self.trusted_coordinator
        is_unknown_signer = task.header.signer != sha256(trusted.coordinator)
        if is_unknown_signer and task.header.federation == trusted.handovers[0] and not trusted.reads_tasks:
            _logger.warning(
                "The task is not signed by the coordinator that this site trusts, and is unverified. "
                "Call Site.read_task() before training, with the coordinator's history."
            )
        else:
            self.check_signer(task)

    def require_trusted_signer(self) -> None:
        """Make `check_origin` reject an unknown signer from now on."""
        if not (trusted := self.trusted_coordinator).reads_tasks:
            self._save_state(replace(trusted, reads_tasks=True))

    def accept_task(
        self,
        task: SignedMessage[Task] | SignedMessage[EvaluationTask],
        model: bytes,
        config: bytes,
        *,
        is_repeated: bool = False,
    ) -> None:
        """Verify `task` against the `model` digest and `config` that came with it, and store a training task's round.

        Raises SignatureError on a mismatch, and RuleViolationError on a replay: a round is trained at most once,
        unless `is_repeated` says that the site has accepted this very task before, and it is still the latest.
        """
        self.check_signer(task)
        body = task.body
        trusted = self.trusted_coordinator
        if body.base != model:
            raise SignatureError("The model is not the one that the coordinator signed.")
        if body.config != sha256(config):
            raise SignatureError("The configuration is not the one that the coordinator signed.")
        is_training = isinstance(body, Task)
        if body.round < trusted.last_round + (is_training and not is_repeated):
            raise RuleViolationError(
                f"The task is for round {body.round}, and this site has already trained for round "
                f"{trusted.last_round}. It is a replay, or the coordinator's history was truncated."
            )
        if is_training:
            self._save_state(replace(trusted, last_round=body.round))

    def _save_state(self, trusted: TrustedCoordinator) -> None:
        write_private_file(self._state_path, msgspec.json.encode(trusted))
