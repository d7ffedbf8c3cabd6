"""The copies of a history that exist without its chain: in this home, at other members' services and in bundles."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path

from fl_core.audit import ReplayedHistory
from ledger.chains.base import Chain, CommittedRecord
from ledger.chains.bundle import MAX_MEMBER_BYTES, Bundle
from ledger.crypto.signatures import has_account_signature
from ledger.errors import ChainError, ChainForkError, FedLedgerError
from ledger.ledger import Ledger
from ledger.remote.addresses import is_service_address, parse_service_url
from ledger.remote.client import ServiceClient
from ledger.remote.peers import read_peer_list
from ledger.storage.home import Home, StrPath
from ledger.storage.record_log import RecordLog, decode_records

_logger = logging.getLogger("fedledger")

type Source = str | Path
"""The URL of a member's service, or the path of a bundle."""


def resolve_sources(ledger: Ledger, sources: Sequence[StrPath] = ()) -> list[Source]:
    """Return `sources` as URLs and paths. By default they are the services that the home knows, except its host's."""
    if isinstance(sources, str | Path):
        sources = [sources]
    if sources:
        return [parse_service_url(str(source)) if "://" in str(source) else Path(source) for source in sources]
    host_url = parse_service_url(ledger.config.chain) if is_service_address(ledger.config.chain) else ""
    return [url for url in read_peer_list(ledger.home).peer_urls if url != host_url]


def read_chain_records(chain: Chain) -> list[CommittedRecord]:
    """Return all records of `chain`."""
    return [committed for page in chain.read() for committed in page.records]


def replay_history(records: Iterable[CommittedRecord], federation: bytes) -> ReplayedHistory:
    """Replay `records` with the checks that a home's index applies, or raise `FedLedgerError`."""
    history = ReplayedHistory()
    for committed in records:
        step = history.add_record(committed)
        if not has_account_signature(step.before, step.record):
            raise ChainError(f"Record {step.number} is not signed by its member's account.")
    if history.record_numbers.get(federation) != 0:
        raise ChainError(f"The history is empty, or is not that of federation {federation.hex()}.")
    return history


def read_local_records(home: Home) -> list[CommittedRecord]:
    """Return the unverified records of the mirror or of the index, whichever has more. This takes no lock.

    The index is ahead if a command read records that the service had not polled yet.
    """
    from sqlalchemy import select
    from sqlalchemy.exc import SQLAlchemyError

    from ledger.index import schema
    from ledger.index.database import connect_index

    mirrored = RecordLog(home).read_records()
    indexed = []
    columns = schema.records.c
    with suppress(SQLAlchemyError, FedLedgerError), connect_index(home.path, home.read_config()) as connection:
        connection.detach()  # otherwise the engine's pool would keep it open
        rows = connection.execute(select(columns.raw, columns.decisions).order_by(columns.number))
        indexed = [CommittedRecord(*row) for row in rows if all(isinstance(value, bytes) for value in row)]
    return max(indexed, mirrored, key=len)


def fetch_history(ledger: Ledger, source: Source, *, proposed: bool = False) -> ReplayedHistory:
    """Read and replay the history of `source`. With `proposed`, a service sends that of its pending takeover."""
    if isinstance(source, Path):
        return replay_history(Bundle(source).records, ledger.federation)
    with closing(ServiceClient(source, ledger.home.keys, ledger.federation)) as client:
        data = client.request("GET", "/v1/takeover/history" + "?proposed=true" * proposed, max_bytes=MAX_MEMBER_BYTES)
    return replay_history(decode_records(data), ledger.federation)


def fetch_histories(ledger: Ledger, sources: Sequence[Source], *, skip_errors: bool) -> dict[Source, ReplayedHistory]:
    """Return the history of each of `sources`. With `skip_errors`, a source that fails is logged and omitted."""
    histories = {}
    for source in sources:
        try:
            histories[source] = fetch_history(ledger, source)
        except FedLedgerError as error:
            if not skip_errors:
                raise
            _logger.warning("The history of %s is not available. %s", source, error)
    return histories


def select_longest_history(histories: Mapping[Source, ReplayedHistory]) -> ReplayedHistory:
    """Return the history that extends all others. Raises `ChainForkError` if there is none."""
    longest_source = max(histories, key=lambda source: histories[source].root.count)
    longest = histories[longest_source]
    for source, history in histories.items():
        if not longest.has_prefix_root(history.root):
            raise ChainForkError(
                f"The history of {longest_source}, {longest.root}, does not extend that of {source}, {history.root}. "
                "Agree with the other members on which one continues, and name its sources with --from."
            )
    return longest
