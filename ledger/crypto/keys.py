"""ML-DSA-65 signing keys, and the secp256k1 account that is derived from each key."""

from functools import cached_property
from typing import TYPE_CHECKING

from btclib_secp256k1 import recovery
from btclib_secp256k1.keys import pubkey_from_prvkey
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric.mldsa import MLDSA65PrivateKey, MLDSA65PublicKey
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from eth_hash.auto import keccak

from ledger.errors import FedLedgerError
from ledger.records.encoding import sha256

if TYPE_CHECKING:
    from ledger.crypto.pkcs8 import KeyCipher

PUBLIC_KEY_BYTES = 1952
SIGNATURE_BYTES = 3309
ACCOUNT_SIGNATURE_BYTES = 65
SECP256K1_ORDER = 0xFFFFFFFF_FFFFFFFF_FFFFFFFF_FFFFFFFE_BAAEDCE6_AF48A03B_BFD25E8C_D0364141


class SigningKey:
    """A private key, generated unless one is given. Its identifier `digest` is the SHA-256 of its public key."""

    def __init__(self, private_key: MLDSA65PrivateKey | None = None) -> None:
        private_key = private_key or MLDSA65PrivateKey.generate()
        # Only the seed is kept: an expanded key takes tens of kilobytes, and a home may hold thousands.
        self._seed = private_key.private_bytes_raw()
        self.public_key = private_key.public_key().public_bytes_raw()
        self.digest = sha256(self.public_key)

    @property
    def _private_key(self) -> MLDSA65PrivateKey:
        return MLDSA65PrivateKey.from_seed_bytes(self._seed)

    @classmethod
    def from_pem(cls, pem: bytes, cipher: KeyCipher | None = None) -> SigningKey:
        """Read a PKCS#8 file. An encrypted one needs the `cipher` of its passphrase."""
        try:
            private_key = cipher.decrypt_key(pem) if cipher else serialization.load_pem_private_key(pem, None)
        except (ValueError, TypeError, UnsupportedAlgorithm) as error:
            raise FedLedgerError("Cannot load the key: the passphrase is wrong, or the file is damaged.") from error
        if not isinstance(private_key, MLDSA65PrivateKey):
            raise FedLedgerError("The key is not an ML-DSA-65 key.")
        return cls(private_key)

    def to_pem(self, cipher: KeyCipher | None = None) -> bytes:
        """Return the key as PKCS#8, encrypted if there is a `cipher`."""
        if cipher:
            return cipher.encrypt_key(self._private_key)
        return self._private_key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )

    def sign(self, message: bytes) -> bytes:
        """Return the ML-DSA-65 signature of `message`."""
        # The context stays empty: the domain tag is in the message.
        return self._private_key.sign(message)

    def sign_as_account(self, digest: bytes) -> bytes:
        """Return the secp256k1 signature of `digest`: r, s and a recovery id of 0 or 1."""
        signature, recovery_id = recovery.sign(digest, self._account_secret)
        return signature + bytes([recovery_id])

    @cached_property
    def account(self) -> bytes:
        """Return the 20-byte address of the derived secp256k1 account."""
        return _compute_address(pubkey_from_prvkey(self._account_secret, compressed=False))

    @cached_property
    def _account_secret(self) -> bytes:
        return self.derive_secret(b"fedledger account 1", 32)

    def derive_secret(self, label: bytes, length: int) -> bytes:
        """Return `length` secret bytes for the key named `label`, so that one file and one rotation cover all keys."""
        return HKDF(hashes.SHA256(), length, None, label).derive(self._seed)


def is_valid_signature(public_key: bytes, signature: bytes, message: bytes) -> bool:
    """Return whether `signature` is a valid ML-DSA-65 signature of `message` under `public_key`."""
    try:
        MLDSA65PublicKey.from_public_bytes(public_key).verify(signature, message)
    except InvalidSignature, ValueError:
        return False
    return True


def recover_account(signature: bytes, digest: bytes) -> bytes | None:
    """Return the address that signed `digest`, or None if `signature` is invalid.

    Like the contract, this accepts only a low `s` and a recovery id of 0 or 1, so that signatures are not malleable.
    """
    if signature[64] > 1 or 2 * int.from_bytes(signature[32:64]) > SECP256K1_ORDER:
        return None
    try:
        return _compute_address(recovery.recover(digest, signature[:64], signature[64], compressed=False))
    except ValueError:
        return None


def _compute_address(uncompressed_point: bytes) -> bytes:
    return keccak(uncompressed_point[1:])[12:]
