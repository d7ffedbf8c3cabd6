"""`Federation`, the entry point of the Python API."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, Self

from fedledger.auditing.verification import verify
from fedledger.forensics import Forensics
from fedledger.governance.actor import Actor, get_client_number
from fedledger.governance.council import MULTI_MEMBER_QUOTA, SINGLE_MEMBER_QUOTA, Council
from fedledger.governance.onboarding import join_from_bundle
from fedledger.governance.proposal_info import ProposalInfo
from fedledger.governance.proposals import Proposals
from fedledger.governance.pruning import delete_pruned_tensors, resume_pruning
from fedledger.governance.registry import Registry
from fedledger.queries import to_datetime
from fedledger.queries.clients import (
    DEFAULT_HISTORY_LENGTH,
    ClientHistory,
    ClientInfo,
    read_client,
    read_client_history,
    read_clients,
)
from fedledger.queries.log import LogEntry, read_log
from fedledger.queries.rounds import RoundInfo, read_round
from fedledger.queries.status import FederationStatus, HeadInfo, read_head, read_status
from fl_core.audit import Verdict
from fl_core.client.coordinator_history import CoordinatorHistory
from fl_core.client.signer import Client
from fl_core.coordinator.round import Round
from fl_core.model import checkpoints
from fl_core.model.pruned_models import require_stored_model
from fl_core.model.tensors import ModelLike, Weights
from fl_core.policy import Policy, to_on_chain_policy
from fl_core.round_config import RoundConfig, encode_config
from fl_core.screening import Validation
from ledger.crypto.keyring import Passphrase
from ledger.crypto.keys import SigningKey
from ledger.errors import FedLedgerError, MissingEvidenceError
from ledger.genesis import deploy_federation
from ledger.ledger import Ledger
from ledger.records.commands import Initialize, Publish
from ledger.records.encoding import sha256
from ledger.records.parts import Checkpoint
from ledger.remedy.settings import compute_majority
from ledger.storage.home import Home, StrPath


class Statement(NamedTuple):
    """A published statement. `payload` is None if the blob with `digest` is missing or altered in the store."""

    record: int
    time: datetime
    by: str
    digest: str
    payload: bytes | None


class Federation:
    """A federation, accessed through one home. Every query reflects the current state of the chain.

    `registry` has the operations of a single sponsor, `council` those that require a quorum, `proposals` the voting,
    and `forensics` the detection of Sybils and poisoners and the recovery from them.
    """

    def __init__(self, ledger: Ledger, member: str | None = None) -> None:
        self.ledger = ledger
        self.actor = Actor(ledger, member)
        self.registry = Registry(self.actor)
        self.council = Council(self.actor)
        self.proposals = Proposals(self.actor)
        self.forensics = Forensics(self.actor)

    @classmethod
    def create(
        cls,
        home: StrPath,
        model: ModelLike | None = None,
        policy: Policy | None = None,
        *,
        attachments: Mapping[str, bytes] | None = None,
        members: Sequence[str] = ("founder",),
        quorum: int | None = None,
        quota: int | None = None,
        chain: str = "embedded",
        evidence: str = "evidence",
        index: str = "",
        passphrase: Passphrase = None,
    ) -> Self:
        """Deploy a new federation. The keys of all `members` are generated in `home`; the first is the coordinator."""
        if isinstance(members, str) or not members or len(set(members)) < len(members):
            raise FedLedgerError("members must be a list of one or more different names.")
        weights = None if model is None else checkpoints.validate_model(model)
        with deploy_federation(
            Home(home, passphrase),
            {name: SigningKey() for name in members},
            compute_majority(len(members)) if quorum is None else quorum,
            (SINGLE_MEMBER_QUOTA if len(members) == 1 else MULTI_MEMBER_QUOTA) if quota is None else quota,
            to_on_chain_policy(Policy() if policy is None else policy),
            chain=chain,
            evidence=evidence,
            index=index,
        ) as ledger:
            federation = cls(ledger)
            if weights is not None:
                federation.initialise(weights, attachments)
        return federation

    @classmethod
    def open(cls, home: StrPath, *, member: str | None = None, passphrase: Passphrase = None) -> Self:
        """Open an existing `home` as `member`, by default the coordinator or the first member whose key it holds."""
        federation = cls(Ledger(Home(home, passphrase)), member)
        resume_pruning(federation.ledger)
        return federation

    def as_member(self, name: str) -> Self:
        """Return a handle on the same home that acts as the member `name`, whose key the home must hold."""
        return type(self)(self.ledger, name)

    def close(self) -> None:
        """Close the connections to the index and the chain."""
        self.ledger.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # Training

    def initialise(self, model: ModelLike, attachments: Mapping[str, bytes] | None = None) -> None:
        """Commit checkpoint 0. Every later checkpoint inherits its attachments."""
        self.actor.send(
            Initialize(checkpoints.create_initial_checkpoint(self.ledger.evidence, model, attachments or {}))
        )

    def enroll(self, name: str, max_samples: int | None = None) -> Client:
        """Enroll a client whose key is generated and stored in this home. By default it has no sample cap."""
        return self.registry.enroll_local({name: max_samples})[0]

    def enroll_many(self, max_samples: Mapping[str, int | None]) -> list[Client]:
        """Enroll several local clients. `max_samples` maps each name to its sample cap, or to None."""
        return self.registry.enroll_local(max_samples)

    def signer(self, name: str) -> Client:
        """Return the enrolled client `name`, whose key must be in this home."""
        return self.registry.signer(name)

    def open_round(self, *, config: RoundConfig = b"", sealed: bool = False) -> Round:
        """Void any open round, and open the next. With `sealed`, clients encrypt their updates.

        `config` is bytes or a JSON mapping. The task signs its digest, and it is stored with the round and in bundles.
        """
        config = encode_config(config)
        delete_pruned_tensors(self.ledger)
        # The round may be the last that a withdrawal's deletion waits for.
        on_end = partial(resume_pruning, self.ledger)
        round_ = Round(self.ledger, self.actor.get_signing_key(), config=config, sealed=sealed, on_end=on_end)
        round_.load_default_validation = self._load_stored_validation
        return round_

    def resume_round(self) -> Round | None:
        """Return the round that this home left open, with every acknowledged update, or None if there is none."""
        if round_ := Round.resume(self.ledger, partial(resume_pruning, self.ledger)):
            round_.load_default_validation = self._load_stored_validation
        return round_

    def _load_stored_validation(self) -> Validation | None:
        if not self.ledger.home.validation_rows_path.exists():
            return None
        from fedledger.detectors.validation_rows import load_validation  # imports the table libraries

        return load_validation(self.ledger.home, self.attachment)

    def export_coordinator_history(self) -> bytes:
        """Return the records with which `Site.read_task` verifies a change of the coordinator or of its key."""
        with self.ledger.open_view() as view:
            records = [row.record for row in view.records.get_all()]
        return bytes(CoordinatorHistory.from_records(records, self.ledger.evidence.get))

    def publish(self, topic: str, payload: bytes) -> None:
        """Append a signed statement with `payload` under `topic`."""
        if not isinstance(payload, bytes):
            raise FedLedgerError(
                f"A statement's payload must be bytes, not {type(payload).__name__}. Encode it, as JSON for example."
            )
        self.actor.send(Publish(topic, sha256(payload)), blobs=[payload])

    # Shortcuts to `council`

    def ban(self, *names: str, reason: str) -> ProposalInfo:
        """Propose to ban the clients in `names`."""
        return self.council.ban(*names, reason=reason)

    def rollback(
        self, to: int | None = None, *, before: Sequence[str] | str = (), ban: Sequence[str] | str = (), reason: str
    ) -> ProposalInfo:
        """Propose a rollback. See `Council.rollback`."""
        return self.council.rollback(to, before=before, ban=ban, reason=reason)

    def set_policy(self, policy: Policy, *, reason: str) -> ProposalInfo:
        """Propose to replace the policy."""
        return self.council.set_policy(policy, reason=reason)

    # Queries

    @property
    def id(self) -> str:
        """Return the federation's id, in hex."""
        return self.ledger.config.federation

    @property
    def initialised(self) -> bool:
        """Return whether checkpoint 0 is committed."""
        with self.ledger.open_view() as view:
            return view.state.is_initialized

    @property
    def policy(self) -> Policy:
        """Return the current policy."""
        with self.ledger.open_view() as view:
            return Policy.from_on_chain(view.state.council.terms)

    @property
    def head(self) -> HeadInfo:
        """Return the current checkpoint's round, digest and status."""
        with self.ledger.open_view() as view:
            return read_head(view, self.ledger.evidence)

    @property
    def model(self) -> Weights:
        """Return a copy of the head's weights."""
        return self.model_at(None)

    def model_at(self, round: int | None) -> Weights:
        """Return the weights of `round`, or of the head if it is None."""
        if round is not None:
            with self.ledger.open_view() as view:
                require_stored_model(view.state, self.ledger.evidence, view.records.prune_orders, round)
        return checkpoints.load_model(self.ledger.evidence, self._get_checkpoint(round))

    def attachment(self, name: str, round: int | None = None) -> bytes | None:
        """Return the attachment `name` of `round`, by default the head, or None if it has no such attachment."""
        return checkpoints.load_attachment(self.ledger.evidence, self._get_checkpoint(round), name)

    def status(self) -> FederationStatus:
        """Return a summary of the head, members, clients and pending proposals."""
        with self.ledger.open_view() as view:
            return read_status(self.ledger, view)

    def client(self, name: str) -> ClientInfo:
        """Return the status and reputation of the client `name`."""
        with self.ledger.open_view() as view:
            return read_client(view, get_client_number(view.state, name))

    def clients(self) -> list[ClientInfo]:
        """Return all clients, in enrollment order."""
        with self.ledger.open_view() as view:
            return read_clients(view)

    def explain(self, name: str, *, last: int | None = DEFAULT_HISTORY_LENGTH) -> ClientHistory:
        """Explain the status of the client `name`, with its `last` updates and events."""
        with self.ledger.open_view() as view:
            return read_client_history(view, get_client_number(view.state, name), last, self.ledger.evidence)

    def round(self, number: int) -> RoundInfo:
        """Return round `number` with the outcome of each update."""
        with self.ledger.open_view() as view:
            return read_round(view, self.ledger.evidence, number)

    def log(
        self,
        *,
        round: int | None = None,
        client: str | None = None,
        kinds: Collection[str] = (),
        since: datetime | None = None,
        until: datetime | None = None,
        last: int | None = None,
    ) -> list[LogEntry]:
        """Return the `last` log entries that match all given filters, oldest first."""
        with self.ledger.open_view() as view:
            return read_log(view, round=round, client=client, kinds=kinds, since=since, until=until, last=last)

    def statements(self, topic: str) -> list[Statement]:
        """Return the valid statements under `topic`, oldest first."""
        with self.ledger.open_view() as view:
            return [
                Statement(
                    number,
                    to_datetime(record.header.time),
                    view.state.members[actor].name,
                    record.body.payload.hex(),
                    self._read_intact_blob(record.body.payload),
                )
                for number, actor, record in view.records.get_by_command(Publish)
                if isinstance(record.body, Publish)
                and record.body.topic == topic
                and view.state.record_validity[record.id]
            ]

    def verify(self, **options: Any) -> Verdict:
        """Audit the history from the chain and the evidence alone. The options are those of `fedledger.verify`."""
        return verify(self, **options)

    def _read_intact_blob(self, digest: bytes) -> bytes | None:
        try:
            return self.ledger.evidence.get(digest)
        except MissingEvidenceError:
            return None

    def _get_checkpoint(self, number: int | None) -> Checkpoint:
        with self.ledger.open_view() as view:
            return checkpoints.get_checkpoint(view.state, number)


@contextmanager
def open_bundle(file: StrPath) -> Iterator[Federation]:
    """Open the bundle `file` as a read-only federation in a temporary home. Call `verify` to audit it."""
    with TemporaryDirectory(prefix="fedledger-") as directory:
        join_from_bundle(Home(directory), Path(file))
        with Federation.open(directory) as federation:
            yield federation
