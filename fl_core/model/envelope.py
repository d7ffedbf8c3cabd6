"""The update envelope: a signed header, zero padding to a multiple of 8 bytes, and the tensors. Sealing encrypts it."""

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric import mlkem, x25519

from ledger.errors import DecodeError, SignatureError
from ledger.records.encoding import ByteReader
from ledger.records.messages import Task, UpdateHeader
from ledger.records.signed import SignedMessage, read_signed_message

MAX_HEADER_BYTES = 32 << 10
# AES-GCM in `cryptography` takes at most this many bytes in one call.
MAX_SEALABLE_BYTES = (1 << 31) - 1
_MLKEM_SEED_BYTES = 64
SEALING_SEED_BYTES = _MLKEM_SEED_BYTES + 32
_SEALED_MAGIC = b"fedledger sealed 1\n"
_SUITE = hpke.Suite(hpke.KEM.MLKEM768_X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
_MLKEM_KEY_BYTES = 1184
_HPKE_OVERHEAD_BYTES = 1136  # the encapsulated key and the tag


def compute_max_envelope_bytes(model_bytes: int) -> int:
    """Return the envelope size limit. It admits an update with a wrong dtype, so that the error can name the dtype."""
    return 4 * model_bytes + (1 << 20)


def pack(header: SignedMessage[UpdateHeader], tensors: bytes) -> bytes:
    """Return the envelope of `header` and `tensors`. Raises `DecodeError` if the header exceeds `MAX_HEADER_BYTES`."""
    signed = bytes(header)
    if len(signed) > MAX_HEADER_BYTES:
        raise DecodeError(f"The update has too many metrics: its header may take {MAX_HEADER_BYTES} bytes.")
    # The padding aligns the tensors, so that they can be read without a copy.
    return b"".join([signed, bytes(-len(signed) % 8), tensors])


def unpack(envelope: bytes) -> tuple[SignedMessage[UpdateHeader], memoryview]:
    """Return the unverified header and a view of the tensors. Raises `DecodeError` if `envelope` is malformed."""
    prefix = memoryview(envelope)[:MAX_HEADER_BYTES]
    cursor = ByteReader(prefix)
    header = read_signed_message(cursor, UpdateHeader)
    if any(cursor.read_bytes((len(cursor.remaining) - len(prefix)) % 8)):
        raise DecodeError("The envelope's padding is not zero.")
    return header, memoryview(envelope)[len(prefix) - len(cursor.remaining) :]


def seal(envelope: bytes, task: SignedMessage[Task], sender: bytes) -> bytes:
    """Encrypt `envelope`, of at most `MAX_SEALABLE_BYTES`, to the task's sealing key."""
    _check_sealable_size(len(envelope))
    key = task.body.sealing_key
    try:
        public_key = hpke.MLKEM768X25519PublicKey(
            mlkem.MLKEM768PublicKey.from_public_bytes(key[:_MLKEM_KEY_BYTES]),
            x25519.X25519PublicKey.from_public_bytes(key[_MLKEM_KEY_BYTES:]),
        )
    except ValueError as error:
        raise DecodeError("The task's sealing key is not an ML-KEM-768 + X25519 key.") from error
    return b"".join([_SEALED_MAGIC, sender, _SUITE.encrypt(envelope, public_key, _build_hpke_info(task, sender))])


class SealingKey:
    """The key of one round, from a secret `seed` of `SEALING_SEED_BYTES` bytes."""

    def __init__(self, seed: bytes) -> None:
        mlkem_key = mlkem.MLKEM768PrivateKey.from_seed_bytes(seed[:_MLKEM_SEED_BYTES])
        x25519_key = x25519.X25519PrivateKey.from_private_bytes(seed[_MLKEM_SEED_BYTES:])
        self._private_key = hpke.MLKEM768X25519PrivateKey(mlkem_key, x25519_key)
        self.public = mlkem_key.public_key().public_bytes_raw() + x25519_key.public_key().public_bytes_raw()

    def open(self, sealed: bytes, task: SignedMessage[Task]) -> tuple[SignedMessage[UpdateHeader], memoryview]:
        """Decrypt and unpack `sealed`. Raises `SignatureError` if it is altered or is for another round or sender."""
        cursor = ByteReader(sealed)
        if cursor.read_bytes(len(_SEALED_MAGIC)) != _SEALED_MAGIC:
            raise DecodeError("This round takes only sealed updates.")
        sender = bytes(cursor.read_bytes(32))
        _check_sealable_size(len(cursor.remaining) - _HPKE_OVERHEAD_BYTES)
        try:
            envelope = _SUITE.decrypt(cursor.remaining, self._private_key, _build_hpke_info(task, sender))
        except (InvalidTag, ValueError) as error:
            raise SignatureError("The update is altered, or was sealed for another round or sender.") from error
        header, tensors = unpack(envelope)
        if header.header.signer != sender:
            raise SignatureError("The update was sealed by another sender than the one that signed it.")
        return header, tensors


def _check_sealable_size(byte_count: int) -> None:
    if byte_count > MAX_SEALABLE_BYTES:
        raise DecodeError(
            f"The update has {byte_count:,} bytes, and a sealed update may have at most {MAX_SEALABLE_BYTES:,}. "
            "Use the int8 or top-k codec, or an unsealed round over TLS."
        )


def _build_hpke_info(task: SignedMessage[Task], sender: bytes) -> bytes:
    return _SEALED_MAGIC + task.header.federation + task.body.round.to_bytes(4) + sender
