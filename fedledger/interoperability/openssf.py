"""OpenSSF model signatures, made with a key by the `model-signing` library. No Sigstore service is contacted."""

import secrets
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast

import model_signing
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from ledger.crypto.keys import SigningKey
from ledger.storage.files import write_private_file

_CURVE = ec.SECP384R1()
# FIPS 186-5, A.2.1: 64 bits beyond the group order make the bias of the reduction negligible.
_SECRET_BYTES = 48 + 8


def write_model_signature(model_path: Path, member_key: SigningKey) -> tuple[Path, Path]:
    """Sign the file at `model_path`, and return the paths of the signature and of the PEM public key."""
    private_key = _derive_private_key(member_key)
    signature_path = Path(f"{model_path}.sig")
    key_path = Path(f"{model_path}.pub")
    # The library reads a key only from a file. The password of that file never leaves this process.
    password = secrets.token_hex().encode()
    encryption = serialization.BestAvailableEncryption(password)
    with TemporaryDirectory(prefix="fedledger-") as directory:
        temp_key = Path(directory, "key.pem")
        temp_signature = Path(directory, "model.sig")
        temp_key.write_bytes(
            private_key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption)
        )
        # `password` is annotated as str, but is passed to `load_pem_private_key`, which takes only bytes.
        config = model_signing.signing.Config().use_elliptic_key_signer(  # type: ignore[no-untyped-call]
            private_key=temp_key, password=cast(str, password)
        )
        config.sign(model_path, temp_signature)
        write_private_file(signature_path, temp_signature.read_bytes())
    public_key = private_key.public_key()
    write_private_file(
        key_path, public_key.public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
    )
    return signature_path, key_path


def _derive_private_key(member_key: SigningKey) -> ec.EllipticCurvePrivateKey:
    """The library supports only NIST curves, so it cannot sign with `member_key` itself."""
    secret = int.from_bytes(member_key.derive_secret(b"fedledger model signature 1", _SECRET_BYTES))
    return ec.derive_private_key(secret % (_CURVE.group_order - 1) + 1, _CURVE)
