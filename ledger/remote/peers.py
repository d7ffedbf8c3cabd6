"""The file in which a home's service lists its own URL and those of the other members' services."""

from pathlib import Path

import msgspec

from ledger.records.json_limits import decode_json
from ledger.storage.files import create_private_directory, write_private_file
from ledger.storage.home import Home


class PeerList(msgspec.Struct, frozen=True):
    """`announcements` are the signed messages that `peer_urls` were read from, which the service passes on."""

    own_url: str = ""
    peer_urls: tuple[str, ...] = ()
    announcements: tuple[bytes, ...] = ()


def get_service_directory(home: Home) -> Path:
    """Return the directory with the service's files, which may not exist."""
    return home.path / "service"


def read_peer_list(home: Home) -> PeerList:
    """Return the stored list, or an empty one if it is missing or damaged: the service rebuilds it."""
    try:
        return decode_json((get_service_directory(home) / "peers.json").read_bytes(), PeerList)
    except FileNotFoundError, msgspec.DecodeError:
        return PeerList()


def write_peer_list(home: Home, peers: PeerList) -> None:
    """Replace the stored list atomically."""
    directory = create_private_directory(get_service_directory(home))
    write_private_file(directory / "peers.json", msgspec.json.encode(peers))
