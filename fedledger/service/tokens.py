"""The secrets that a service generates on first use and keeps in its home."""

import secrets
from base64 import b64encode

from ledger.errors import FedLedgerError
from ledger.remote.peers import get_service_directory
from ledger.storage.files import create_private_directory, write_private_file
from ledger.storage.home import Home

METRICS_TOKEN_FILE = "metrics.token"
WEBHOOK_SECRET_FILE = "webhook.secret"
CONSOLE_TOKEN_FILE = "console.token"
_MIN_SECRET_LENGTH = 24


def load_token(home: Home, file_name: str) -> str:
    """Return the bearer token in the service's file `file_name`, which is generated if it is missing."""
    return _load_secret(home, file_name, secrets.token_urlsafe(32))


def load_webhook_secret(home: Home) -> str:
    """Return the signing secret in the format of Standard Webhooks, which is generated if it is missing."""
    return _load_secret(home, WEBHOOK_SECRET_FILE, f"whsec_{b64encode(secrets.token_bytes(32)).decode()}")


def _load_secret(home: Home, file_name: str, initial_value: str) -> str:
    path = create_private_directory(get_service_directory(home)) / file_name
    if not path.exists():
        write_private_file(path, f"{initial_value}\n".encode())
    secret = path.read_text("utf-8-sig", "replace").strip()
    if len(secret) < _MIN_SECRET_LENGTH or not (secret.isascii() and secret.isprintable()):
        raise FedLedgerError(
            f"{path} must hold one line of at least {_MIN_SECRET_LENGTH} ASCII characters. Delete it to generate one."
        )
    return secret
