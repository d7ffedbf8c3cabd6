"""Passphrase encryption of a stream: Argon2id derives the key, and Cobblestone-256 encrypts and authenticates."""

import io
import os
from collections.abc import Buffer
from typing import IO

from cryptography.cobblestone import Cobblestone256Decryptor, Cobblestone256Encryptor
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.kdf.argon2 import Argon2id

from ledger.errors import DecodeError

# The version fixes the cost of the key derivation, so that a file cannot demand a higher one.
MAGIC = b"fedledger encrypted backup 1\n"
_SALT_BYTES = 16
_READ_BYTES = 1 << 20


class EncryptingWriter(io.RawIOBase):
    """Encrypts what is written to it into `file`. The output is valid only after `finalize`."""

    def __init__(self, file: IO[bytes], passphrase: str) -> None:
        salt = os.urandom(_SALT_BYTES)
        self._file = file
        self._encryptor = Cobblestone256Encryptor(_derive_key(passphrase, salt), MAGIC)
        file.write(MAGIC + salt)

    def write(self, data: Buffer, /) -> int:
        """Encrypt `data`, and return its length."""
        view = memoryview(data)
        self._file.write(self._encryptor.update(view))
        return view.nbytes

    def finalize(self) -> None:
        """Write the last chunk, which authenticates the length."""
        self._file.write(self._encryptor.finalize())


class DecryptingReader(io.RawIOBase):
    """Decrypts `file`, which is positioned after `MAGIC`. Truncation is detected by the read that reaches the end."""

    def __init__(self, file: IO[bytes], passphrase: str) -> None:
        self._file = file
        self._decryptor = Cobblestone256Decryptor(_derive_key(passphrase, file.read(_SALT_BYTES)), MAGIC)
        self._plaintext = io.BytesIO()
        self._is_finalized = False

    def readable(self) -> bool:
        """Return True."""
        return True

    def readinto(self, buffer: Buffer, /) -> int:
        """Read authenticated plaintext into `buffer`, or raise `DecodeError`."""
        while not (size := self._plaintext.readinto(buffer)) and not self._is_finalized:
            ciphertext = self._file.read(_READ_BYTES)
            self._is_finalized = not ciphertext
            try:
                self._plaintext = io.BytesIO(
                    self._decryptor.update(ciphertext) if ciphertext else self._decryptor.finalize()
                )
            except InvalidTag:
                raise DecodeError("The passphrase is wrong, or the backup is truncated or altered.") from None
        return size


def _derive_key(passphrase: str, salt: bytes) -> bytes:
    if len(salt) < _SALT_BYTES:
        raise DecodeError("The backup is truncated.")
    kdf = Argon2id(salt=salt, length=32, iterations=3, lanes=4, memory_cost=64 << 10)
    return kdf.derive(passphrase.encode())
