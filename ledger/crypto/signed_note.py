"""History roots in the C2SP formats signed-note, tlog-checkpoint and tlog-cosignature, with ML-DSA-44 keys."""

import re
from base64 import b64decode, b64encode
from collections.abc import Iterable
from dataclasses import dataclass

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.mldsa import MLDSA44PrivateKey, MLDSA44PublicKey

from ledger.crypto.keys import SigningKey
from ledger.errors import DecodeError
from ledger.records.encoding import sha256
from ledger.records.parts import HistoryRoot

# The topic of the statements in which members publish their cosignatures.
COSIGNATURE_TOPIC = "fedledger.cosignature"

_ORIGIN_PREFIX = "fedledger/"
_MLDSA44_COSIGNATURE_TYPE = b"\x06"
_MESSAGE_LABEL = b"subtree/v1\n\0"
_TIMESTAMP_BYTES = 8
_KEY_ID_BYTES = 4
_CHECKPOINT_PATTERN = re.compile(
    rf"{_ORIGIN_PREFIX}([0-9a-f]{{64}})\n([1-9][0-9]{{0,17}})\n([A-Za-z0-9+/]{{43}}=)\n\n((?:— \S+ \S+\n)+)".encode()
)


def derive_cosigner_key(member_key: SigningKey) -> MLDSA44PrivateKey:
    """Derive a member's cosigner key. tlog-cosignature defines no type for the member's own ML-DSA-65 key."""
    return MLDSA44PrivateKey.from_seed_bytes(member_key.derive_secret(b"fedledger cosigner 1", 32))


def format_origin(federation: bytes) -> str:
    """Return the origin line of the checkpoints of `federation`."""
    return _ORIGIN_PREFIX + federation.hex()


@dataclass(frozen=True)
class Cosigner:
    """The raw ML-DSA-44 `public_key` of the member whose ML-DSA-65 key has the digest `member_key`."""

    federation: bytes
    member_key: bytes
    public_key: bytes

    @property
    def name(self) -> str:
        """Return the key name. A member's own name may contain spaces and plus signs, which a key name cannot."""
        return f"{format_origin(self.federation)}/{self.member_key.hex()}"

    @property
    def key_id(self) -> bytes:
        """Return the 4-byte id that precedes each signature of this key."""
        return sha256(f"{self.name}\n".encode() + _MLDSA44_COSIGNATURE_TYPE + self.public_key)[:_KEY_ID_BYTES]

    def format_verifier_key(self) -> str:
        """Return the key in the vkey format of signed-note."""
        return f"{self.name}+{self.key_id.hex()}+{b64encode(_MLDSA44_COSIGNATURE_TYPE + self.public_key).decode()}"

    def sign_root(self, private_key: MLDSA44PrivateKey, root: HistoryRoot, timestamp: int) -> bytes:
        """Return the cosignature of `root`. A nonzero POSIX `timestamp` asserts that no newer root was known then."""
        encoded_timestamp = timestamp.to_bytes(_TIMESTAMP_BYTES)
        return encoded_timestamp + private_key.sign(self._build_message(root, encoded_timestamp))

    def is_valid_cosignature(self, cosignature: bytes, root: HistoryRoot) -> bool:
        """Return whether `cosignature` is this key's, over `root`."""
        message = self._build_message(root, cosignature[:_TIMESTAMP_BYTES])
        try:
            MLDSA44PublicKey.from_public_bytes(self.public_key).verify(cosignature[_TIMESTAMP_BYTES:], message)
        except InvalidSignature, ValueError:
            return False
        return True

    def _build_message(self, root: HistoryRoot, encoded_timestamp: bytes) -> bytes:
        name = self.name.encode()
        origin = format_origin(self.federation).encode()
        leaf_range = (0).to_bytes(8) + root.count.to_bytes(8)
        return b"".join(
            (
                _MESSAGE_LABEL,
                bytes([len(name)]),
                name,
                encoded_timestamp,
                bytes([len(origin)]),
                origin,
                leaf_range,
                root.root,
            )
        )


def format_checkpoint_note(federation: bytes, root: HistoryRoot, cosignatures: Iterable[tuple[Cosigner, bytes]]) -> str:
    """Return the checkpoint of `root` as a signed note, with one line for each of `cosignatures`."""
    lines = [format_origin(federation), str(root.count), b64encode(root.root).decode(), ""]
    lines += [f"— {signer.name} {b64encode(signer.key_id + signature).decode()}" for signer, signature in cosignatures]
    return "".join(f"{line}\n" for line in lines)


@dataclass(frozen=True)
class CheckpointNote:
    """A parsed checkpoint. `cosignatures` are unverified, and are indexed by key name and key id."""

    federation: bytes
    root: HistoryRoot
    cosignatures: dict[tuple[str, bytes], bytes]


def parse_checkpoint_note(note: bytes) -> CheckpointNote:
    """Parse `note` without verifying its signatures. Raise `DecodeError` if it is not a checkpoint."""
    match = _CHECKPOINT_PATTERN.fullmatch(note)
    if not match:
        raise DecodeError("This is not a C2SP checkpoint of a fedledger history.")
    cosignatures = {}
    try:
        for _, name, encoded in map(bytes.split, match[4].splitlines()):
            signature = b64decode(encoded, validate=True)
            cosignatures[name.decode(), signature[:_KEY_ID_BYTES]] = signature[_KEY_ID_BYTES:]
    except ValueError as error:
        raise DecodeError("A signature line of the checkpoint is malformed.") from error
    root = HistoryRoot(int(match[2]), b64decode(match[3]))
    return CheckpointNote(bytes.fromhex(match[1].decode()), root, cosignatures)
