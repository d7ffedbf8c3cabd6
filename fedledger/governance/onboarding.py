"""Onboarding: the signed requests of new members and clients, and the welcome files that answer them."""

import re
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from msgspec.structs import replace

from fl_core.client.site import Site
from ledger.chains.base import Chain, check_node_url, replace_endpoint
from ledger.chains.bundle import compute_records_root
from ledger.chains.bundle import connect as connect_bundle
from ledger.crypto.keyring import Passphrase
from ledger.crypto.keys import SigningKey
from ledger.errors import ChainError, DecodeError, FedLedgerError, SignatureError
from ledger.evm.embedded import resolve_chain_path
from ledger.ledger import Ledger
from ledger.records.commands import Genesis
from ledger.records.encoding import ZERO_DIGEST
from ledger.records.messages import ClientRequest, MemberRequest
from ledger.records.names import check_name
from ledger.records.parts import HistoryRoot
from ledger.records.signed import Record, create_signed_message, parse_signed_message
from ledger.records.welcome import Welcome
from ledger.remote.addresses import SERVICE_PREFIX, build_service_address, is_service_address
from ledger.remote.peers import read_peer_list
from ledger.storage.evidence import FileEvidenceStore
from ledger.storage.home import Home, HomeConfig, StrPath
from ledger.storage.trusted_roots import TrustedRoots
from ledger.storage.urls import redact_url, strip_credentials


def parse_request[Request: (ClientRequest, MemberRequest)](data: bytes, request_type: type[Request]) -> Request:
    """Decode a signed request of `request_type`. Raise `DecodeError` or `SignatureError` if it is invalid."""
    try:
        request = parse_signed_message(data, request_type)
    except DecodeError as error:
        role = "client" if request_type is ClientRequest else "member"
        raise DecodeError(f"This is not a file that `fedledger {role} request` wrote. {error}") from error
    if not request.is_signed_by(request.body.public_key):
        raise SignatureError(f"The request for {request.body.name!r} is altered. Ask for a new one.")
    return request.body


def request_seat(home: StrPath, name: str, passphrase: Passphrase = None) -> bytes:
    """Generate and store a key in `home`, and return the signed membership request for `name`."""
    check_name(name)
    local_home = Home(home, passphrase)
    key = SigningKey()
    request = bytes(create_signed_message(MemberRequest(name, key.public_key, key.account), ZERO_DIGEST, key))
    local_home.create_directories()
    local_home.keys.add([key])
    return request


def build_client_welcome(ledger: Ledger, keys: Sequence[bytes] = ()) -> Welcome:
    """Return a welcome with the genesis, the founders' public keys and the enrolled key digests `keys`."""
    with ledger.open_view() as view:
        genesis = view.records.get_by_command(Genesis)[0].record
    assert isinstance(genesis.body, Genesis)
    founders = tuple(ledger.evidence.get(founder.key) for founder in genesis.body.founders)
    return Welcome(1, bytes(genesis), founders, tuple(keys))


def build_member_welcome(ledger: Ledger) -> Welcome:
    """Return a welcome with the chain and evidence locations, made absolute and without credentials.

    If this home has run a service, its URL replaces each location that is a file.
    """
    client_welcome = build_client_welcome(ledger)
    chain = ledger.config.chain
    evidence = ledger.config.evidence
    if chain.startswith("bundle:"):
        raise FedLedgerError("This home only reads a bundle. Pass that on, or ask a member that reaches the chain.")
    service_url = read_peer_list(ledger.home).own_url
    service = build_service_address(service_url) if service_url else ""
    if chain.startswith("embedded:"):
        chain = service or f"embedded:{resolve_chain_path(chain, ledger.home.chain_directory)}"
    if isinstance(ledger.evidence, FileEvidenceStore) and not is_service_address(evidence):
        evidence = service or str(ledger.evidence.directory)
    chain = strip_credentials(chain) if chain.startswith("http") else chain
    return Welcome(
        1, client_welcome.genesis, client_welcome.founders, chain=chain, evidence=strip_credentials(evidence)
    )


def join(home: StrPath, file: StrPath, *, index: str = "", chain: str = "", passphrase: Passphrase = None) -> str:
    """Pin a federation in the `home` of a member, client or auditor, and return its id.

    `file` is a welcome file, a bundle, or the URL of a member's service. `chain` overrides the endpoint in a welcome,
    or adds one to a bundle: this member's own node or Fabric profile, or the URL of a service. `passphrase` unlocks the
    member's key, which signs the requests to a service.
    """
    local_home = Home(home, passphrase)
    if isinstance(file, str) and re.match(r"(service:)?https?://", file, re.IGNORECASE):
        if chain:
            raise FedLedgerError("The URL of a service already names the chain. Omit --chain.")
        return _join_service(local_home, file, None, index).hex()
    with Path(file).open("rb") as stream:
        is_bundle = stream.read(2) == b"PK"
    if is_bundle:
        if chain:
            return _join_service_from_bundle(local_home, Path(file), chain, index).hex()
        return join_from_bundle(local_home, Path(file), index).hex()
    welcome = Welcome.read(Path(file))
    site = Site(home)
    if site.exists:
        federation = site.join(welcome)
        # One directory may be both a client's site and a member's home. It then has more keys than the client's.
        if not welcome.chain or set(site.keys.list_digests()) <= {site.profile.key, site.profile.next_key}:
            return federation.hex()
    if not welcome.chain:
        raise FedLedgerError(
            f"This welcome is for clients, and {site.directory} holds no client's key. "
            "Name the directory of `fedledger client request` with --home, or ask for `fedledger member welcome`."
        )
    federation = welcome.federation()
    _configure_home(local_home, federation, *_resolve_locations(welcome, chain), index)
    return federation.hex()


def _resolve_locations(welcome: Welcome, endpoint: str) -> tuple[str, str]:
    """Return the chain and evidence addresses of `welcome`, with the joining member's own `endpoint` if it has one."""
    # Only a contract on a node or on Fabric has a `#`. Any other chain is reached through a service.
    if is_service_address(endpoint) or (endpoint.lower().startswith("http") and "#" not in welcome.chain):
        service = build_service_address(endpoint)
        is_object_store = "://" in welcome.evidence and not welcome.evidence.startswith((SERVICE_PREFIX, "file://"))
        return service, welcome.evidence if is_object_store else service
    address = replace_endpoint(endpoint, welcome.chain) if endpoint else welcome.chain
    if address.lower().startswith("http"):
        check_node_url(address.rpartition("#")[0])
    return address, welcome.evidence


def _join_service(home: Home, url: str, federation: bytes | None, index: str) -> bytes:
    """Point `home` at the service at `url`. Without `federation`, pin the one whose genesis the service sends."""
    from ledger.remote.chain import ServiceChain
    from ledger.remote.client import ServiceClient

    address = build_service_address(url)
    if federation is None:
        with closing(ServiceChain(ServiceClient(address, home.keys))) as chain:
            federation = _read_federation_id(chain)
    _configure_home(home, federation, address, address, index)
    return federation


def _join_service_from_bundle(home: Home, bundle: Path, url: str, index: str) -> bytes:
    """Pin the federation of `bundle`, and connect to the service at `url`, whose history must extend the bundle's."""
    if "#" in url or not url.lower().startswith(("http", SERVICE_PREFIX)):
        raise FedLedgerError(
            "A bundle names no contract and no evidence store, so --chain must be the URL of a member's service. "
            "For a node or a Fabric profile, join the file from `fedledger member welcome`."
        )
    address = build_service_address(url)
    with closing(connect_bundle(f"bundle:{bundle.absolute()}", home.path)) as chain:
        federation = _read_federation_id(chain)
        root = compute_records_root(chain.records)
    _configure_home(home, federation, address, address, index, root)
    return federation


def _read_federation_id(chain: Chain) -> bytes:
    for page in chain.read():
        return Record.parse(page.records[0].record).id
    raise ChainError("The chain has no genesis record. Check its address.")


def _configure_home(
    home: Home, federation: bytes, chain: str, evidence: str, index: str = "", prefix: HistoryRoot | None = None
) -> None:
    """Write the config of `home`. A deployed home keeps its federation, and may change only the locations.

    If `prefix` is given, the chain's history must extend it.
    """
    config = HomeConfig(federation=federation.hex(), chain=chain, evidence=evidence, index=index)
    if home.is_deployed:
        previous = home.read_config()
        _check_rejoining(home, previous, config)
        config = replace(config, name=previous.name, index=index or previous.index)
        if strip_credentials(previous.evidence) == evidence:  # a welcome file has no credentials, so keep this home's
            config = replace(config, evidence=previous.evidence)
    home.create_directories()
    if not home.is_deployed:
        TrustedRoots(home).clear()  # a failed join may have left the roots of another federation
    with closing(Ledger(home, config)) as ledger, ledger.open_view() as view:
        if prefix:
            records = [committed for page in ledger.chain.read() for committed in page.records]
            if compute_records_root(records[: prefix.count]) != prefix:
                raise ChainError(f"The history at {chain} does not extend the bundle's, {prefix}. Check the URL.")
        # Without its evidence, a member would dispute every honest round.
        if ledger.evidence.read(view.state.members[0].key) is None:
            raise FedLedgerError(
                f"This machine reaches the chain, but finds no evidence in {redact_url(evidence)}. Make it reachable "
                "here, or join a bundle from `fedledger audit export --with-updates`."
            )
        home.write_config(config)


def _check_rejoining(home: Home, previous: HomeConfig, new: HomeConfig) -> None:
    if previous.federation != new.federation:
        raise FedLedgerError(f"{home.path} belongs to another federation. Name a new directory with --home.")
    if previous.evidence == "evidence":
        raise FedLedgerError(f"{home.path} is this federation's deployment home, so it need not join.")
    # The home may have the only copy of the contract's address.
    if new.chain.startswith("bundle:") and not previous.chain.startswith("bundle:"):
        raise FedLedgerError(
            f"{home.path} is connected to the chain, and a bundle would replace that connection. To read the bundle, "
            "name a new directory with --home."
        )


def join_from_bundle(home: Home, bundle: Path, index: str = "") -> bytes:
    """Configure `home` to read the history from `bundle` instead of a chain. Return the federation's id."""
    address = f"bundle:{bundle.absolute()}"
    with closing(connect_bundle(address, home.path)) as chain:
        federation = _read_federation_id(chain)
    _configure_home(home, federation, address, address, index)
    return federation
