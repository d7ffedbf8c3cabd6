"""Reconciliation of a host that was restored or offline with the histories of the other members."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from fedledger.continuity.blob_transfer import EvidenceTransfer, copy_required_blobs, open_blob_reader
from fedledger.continuity.histories import (
    Source,
    fetch_histories,
    read_chain_records,
    replay_history,
    resolve_sources,
    select_longest_history,
)
from fedledger.continuity.snapshot import is_chain_host
from fedledger.continuity.takeover_records import check_approvals, find_last_takeover
from fedledger.federation import Federation
from fl_core.audit import ReplayedHistory
from ledger.errors import ChainError, FedLedgerError
from ledger.ledger import Ledger
from ledger.storage.home import StrPath
from ledger.storage.write_block import (
    WriteBlock,
    check_home_writable,
    clear_write_block,
    set_write_block,
)


@dataclass(frozen=True)
class CatchUpResult:
    """The result of `catch_up`: the new root, the number of `appended` records, and the `sources` that were read."""

    history: str
    appended: int
    sources: list[str]
    evidence: EvidenceTransfer


def catch_up(federation: Federation, *, sources: Sequence[StrPath] = ()) -> CatchUpResult:
    """Append the later records of `sources` to the chain that this home hosts, with their evidence.

    `sources` are URLs of services or paths of bundles, by default the known services. Each of them must respond.
    """
    ledger = federation.ledger
    if not is_chain_host(ledger.home, ledger.config):
        raise FedLedgerError("This home does not host the chain, so every command already reads the latest records.")
    if not (resolved := resolve_sources(ledger, sources)):
        raise FedLedgerError("This home knows no other member's service. Name a URL or a bundle with --from.")
    try:
        histories = fetch_histories(ledger, resolved, skip_errors=False)
    except ChainError as error:
        raise ChainError(f"{error} To omit that source, name the others with --from.") from error
    local = _read_own_history(ledger)
    _block_if_replaced(ledger, local, histories)
    check_home_writable(ledger.home, causes=("takeover", "replaced"))
    longest = select_longest_history({ledger.home.path: local} | histories)
    transfer = copy_required_blobs(longest, open_blob_reader(ledger, resolved), ledger.evidence)
    with ledger.hold_lock():
        select_longest_history({ledger.home.path: _read_own_history(ledger), resolved[0]: longest})
        for number in range(local.root.count, longest.root.count):
            ledger.chain.append(longest.get_record(number), ledger.evidence.get)
        with ledger.open_view() as view:
            clear_write_block(ledger.home, "restored")
            appended_count = view.history.count - local.root.count
            return CatchUpResult(str(view.history), appended_count, list(map(str, resolved)), transfer)


def check_host_is_current(ledger: Ledger) -> None:
    """Raise `ChainError` if the home hosts the chain, and was restored, or a known service shows a later takeover."""
    if is_chain_host(ledger.home, ledger.config):
        if histories := fetch_histories(ledger, resolve_sources(ledger), skip_errors=True):
            with suppress(ChainError):  # without its chain, a service starts from its mirror
                _block_if_replaced(ledger, _read_own_history(ledger), histories)
        check_home_writable(ledger.home, causes=("restored", "replaced"))


def _read_own_history(ledger: Ledger) -> ReplayedHistory:
    with ledger.hold_lock():
        return replay_history(read_chain_records(ledger.chain), ledger.federation)


def _block_if_replaced(ledger: Ledger, local: ReplayedHistory, histories: Mapping[Source, ReplayedHistory]) -> None:
    """Block the home if one of `histories` has an authentic takeover that `local` lacks."""
    own = find_last_takeover(local, executed_only=True)
    for source, history in histories.items():
        takeover = find_last_takeover(history, executed_only=True)
        if takeover is None or takeover.id in local.record_numbers or (own and own.id not in history.record_numbers):
            continue
        with suppress(FedLedgerError):
            check_approvals(history, takeover, open_blob_reader(ledger, [source]).get)
            set_write_block(ledger.home, WriteBlock("replaced", url=source if isinstance(source, str) else "URL"))
