"""The URL of a member's service, and the address `service:URL` under which a home stores it."""

import ipaddress
import re
from urllib.parse import urlsplit

from ledger.errors import FedLedgerError
from ledger.storage.urls import redact_url

SERVICE_PREFIX = "service:"
_DEFAULT_PORTS = {"http": 80, "https": 443}
_SERVICE_URL = re.compile(r"https?://([a-z0-9_.-]+|\[[0-9a-f:.]+\])(:\d{1,5})?")


def is_service_address(address: str) -> bool:
    """Return whether the chain or evidence `address` names a member's service."""
    return address.startswith(SERVICE_PREFIX)


def build_service_address(url: str) -> str:
    """Return the chain and evidence address of the service at `url`."""
    return SERVICE_PREFIX + parse_service_url(url)


def parse_service_url(text: str) -> str:
    """Return the URL or address `text` as SCHEME://HOST[:PORT], in lower case and without a default port.

    Raises:
        FedLedgerError: `text` has another form, or uses plain HTTP for a host other than loopback.
    """
    url = text.strip().removeprefix(SERVICE_PREFIX).removesuffix("/").lower()
    try:
        parts = urlsplit(url)
        if not _SERVICE_URL.fullmatch(url) or parts.port == 0:
            raise ValueError(url)
    except ValueError:
        raise FedLedgerError(
            f"{redact_url(text.removeprefix(SERVICE_PREFIX))!r} is not the URL of a service. "
            "Use https://HOST:PORT, or http://127.0.0.1:PORT on this machine, with no path or user name."
        ) from None
    if parts.scheme == "http" and not is_loopback_url(url):
        raise FedLedgerError(f"{url} is not on this machine, so it requires TLS. Use https://{parts.netloc}.")
    return url.removesuffix(f":{_DEFAULT_PORTS[parts.scheme]}")


def is_loopback_host(host: str) -> bool:
    """Return whether `host` is `localhost` or a loopback IP address. No name is resolved."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def is_loopback_url(url: str) -> bool:
    """Return whether the host of `url` is this machine."""
    return is_loopback_host(urlsplit(url).hostname or "")
