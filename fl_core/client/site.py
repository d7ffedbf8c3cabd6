"""A remote client's directory: its private key, which is never sent, its pinned genesis and its receipts.

Receipts are messages that the coordinator signed. `fedledger audit verify --receipt` checks the history against them.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import replace

from fl_core.aggregation.sample_caps import encode_sample_cap
from fl_core.client.coordinator_history import CoordinatorHistory
from fl_core.client.signer import Client, parse_task
from fl_core.client.task_verifier import TaskVerifier
from fl_core.model.tensors import ModelLike, compute_model_digest
from fl_core.policy import supports_partial_updates
from fl_core.round_config import RoundConfig, decode_config, encode_config
from ledger.crypto.keyring import Passphrase
from ledger.crypto.keys import SigningKey
from ledger.errors import FedLedgerError
from ledger.records.commands import Genesis
from ledger.records.encoding import ZERO_DIGEST
from ledger.records.json_limits import decode_json
from ledger.records.messages import Acknowledgement, ClientRequest, KeyChange, Task
from ledger.records.names import check_name
from ledger.records.signed import Record, SignedMessage, create_signed_message
from ledger.records.welcome import Welcome
from ledger.storage.files import create_private_directory, write_private_file
from ledger.storage.home import Home, StrPath

_KeyDigest = Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]


class SiteProfile(msgspec.Struct, frozen=True):
    """The content of site.json. `key` and `next_key` are digests. `next_key` is pending until it is recorded."""

    version: Literal[1]
    name: str
    key: _KeyDigest
    next_key: _KeyDigest | None = None
    welcome: Welcome | None = None


@dataclass(frozen=True)
class TrainingTask:
    """A verified task. `config` is None unless `config_bytes` is empty or a JSON object."""

    round: int
    config: dict[str, Any] | None
    config_bytes: bytes
    sealed: bool


class Site:
    """A remote client's directory at the path `folder`. `passphrase` encrypts its private keys."""

    def __init__(self, folder: StrPath, passphrase: Passphrase = None) -> None:
        home = Home(folder, passphrase)
        self.directory = home.path
        self.keys = home.keys
        self._profile_path = self.directory / "site.json"

    @property
    def exists(self) -> bool:
        """Whether the directory contains a site.json."""
        return self._profile_path.exists()

    @property
    def profile(self) -> SiteProfile:
        """The content of site.json. Raises FedLedgerError if it is missing or invalid."""
        if not self.exists:
            raise FedLedgerError(
                f"{self.directory} is not a site directory. Create one with `fedledger client request`."
            )
        try:
            return decode_json(self._profile_path.read_bytes(), SiteProfile)
        except msgspec.DecodeError as error:
            raise FedLedgerError(f"{self._profile_path} is damaged, or from a newer fedledger: {error}.") from error

    @property
    def welcome(self) -> Welcome:
        """The pinned welcome. Raises FedLedgerError if the site has not joined a federation."""
        if (welcome := self.profile.welcome) is None:
            raise FedLedgerError(
                f"{self.directory} has pinned no federation. Run `fedledger join` on the welcome file."
            )
        return welcome

    def client(self) -> Client:
        """Return the signer for the current key."""
        return self.clients()[0]

    def clients(self) -> list[Client]:
        """Return the signer for the current key and, during a key rotation, the signer for the next key."""
        profile = self.profile
        genesis = Record.parse(self.welcome.genesis)  # verified when it was pinned
        prefer_partial = supports_partial_updates(genesis.body.terms) if isinstance(genesis.body, Genesis) else False
        keys = filter(None, (profile.key, profile.next_key))
        check_task = TaskVerifier(self).check_origin
        return [Client(profile.name, self.keys.get(key), genesis.id, prefer_partial, check_task) for key in keys]

    def read_task(
        self, task: bytes, *, model: ModelLike, config: RoundConfig = b"", history: bytes | None = None
    ) -> TrainingTask:
        """Verify a task before training, store it as a receipt, and return its content.

        The latest task may be read again, so that a site can restart its training.

        Args:
            task: The round's signed task.
            model: The weights that came with it.
            config: The config that came with it.
            history: The result of `Federation.export_coordinator_history`, needed after the coordinator's key changes.

        Raises:
            SignatureError: The pinned federation's coordinator did not sign `task` for this `model` and `config`.
            RuleViolationError: The site has already read another task for this round or a later one.
        """
        signed_task = parse_task(task)
        config = encode_config(config)
        model_digest = compute_model_digest(model)
        verifier = TaskVerifier(self)
        with verifier.lock:
            if history is not None:
                decoded = CoordinatorHistory.from_bytes(history)
                verifier.update_coordinator(decoded.records, decoded.public_keys)
            is_repeated = _get_receipt_path(self, signed_task).exists()
            verifier.accept_task(signed_task, model_digest, config, is_repeated=is_repeated)
            verifier.require_trusted_signer()
            store_receipt(self, signed_task)
        body = signed_task.body
        return TrainingTask(body.round, decode_config(config), config, bool(body.sealing_key))

    def request(self, name: str, max_samples: int | None = None) -> bytes:
        """Return a signed enrollment request, by default for no sample cap. Repeated calls use the same key."""
        check_name(name)
        profile = self.profile if self.exists else None
        if profile and profile.welcome and profile.name != name:
            raise FedLedgerError(f"{self.directory} belongs to the client {profile.name!r}. Use another directory.")
        key = self.keys.get(profile.key) if profile else SigningKey()
        cap = encode_sample_cap(max_samples)
        request = bytes(create_signed_message(ClientRequest(name, key.public_key, cap), ZERO_DIGEST, key))
        create_private_directory(self.directory)
        if not profile:
            self.keys.add([key])
        self._save_profile(replace(profile, name=name) if profile else SiteProfile(1, name, key.digest))
        return request

    def rotate(self) -> bytes:
        """Return a key rotation request, signed by the current key and the next key."""
        profile = self.profile
        client = self.client()
        next_key = self.keys.get(profile.next_key) if profile.next_key else SigningKey()
        if not profile.next_key:
            self.keys.add([next_key])
            self._save_profile(replace(profile, next_key=next_key.digest))
        return sign_key_change(client.federation, client.key, next_key)

    def join(self, welcome: Welcome) -> bytes:
        """Pin the genesis, and return the federation id. Switch to the next key if `welcome` lists it as enrolled."""
        profile = self.profile
        federation = welcome.federation()
        if profile.welcome and profile.welcome.federation() != federation:
            raise FedLedgerError(f"{self.directory} has pinned another federation. Use a new directory for this one.")
        if profile.next_key and profile.next_key in welcome.enrolled:
            profile = replace(profile, key=profile.next_key, next_key=None)
        self._save_profile(replace(profile, welcome=Welcome(1, welcome.genesis, welcome.founders)))
        return federation

    def _save_profile(self, profile: SiteProfile) -> None:
        write_private_file(self._profile_path, msgspec.json.encode(profile))


def sign_key_change(federation: bytes, old: SigningKey, new: SigningKey) -> bytes:
    """Return a request to replace the key `old` with `new`, signed by both."""
    return bytes(create_signed_message(KeyChange(new.public_key), federation, old, [new]))


def store_receipt(site: Site, receipt: SignedMessage[Task] | SignedMessage[Acknowledgement]) -> None:
    """Store `receipt`, whose signature the caller has verified. The file name includes its id, so it is unique."""
    path = _get_receipt_path(site, receipt)
    create_private_directory(path.parent)
    write_private_file(path, bytes(receipt))


def _get_receipt_path(site: Site, receipt: SignedMessage[Task] | SignedMessage[Acknowledgement]) -> Path:
    suffix = "task" if isinstance(receipt.body, Task) else "acknowledgement"
    return site.directory / "receipts" / f"{receipt.body.round:06}-{receipt.id.hex()[:16]}.{suffix}"
