"""Starts a round on the chain and in the journal, or finds the journal of the round that is still open."""

import logging
from collections.abc import Callable

from filelock import BaseFileLock, Timeout

from fl_core.coordinator.journal import RoundJournal, RoundOpening, delete_journals, has_journal
from fl_core.model.checkpoints import get_checkpoint
from fl_core.policy import Policy
from ledger.crypto.keys import SigningKey
from ledger.errors import FedLedgerError
from ledger.ledger import Ledger
from ledger.records.commands import Command, OpenRound, VoidRound
from ledger.records.encoding import sha256
from ledger.records.messages import Task
from ledger.rules.rounds import get_open_round
from ledger.storage.home import Home

# How long to wait for another process's round on the same home.
ROUND_LOCK_TIMEOUT_SECONDS = 30
_logger = logging.getLogger("fedledger")


def acquire_round_lock(home: Home) -> BaseFileLock:
    """Return the acquired round lock. An open round whose lock no process holds was interrupted."""
    lock = home.create_lock("round")
    try:
        lock.acquire(timeout=ROUND_LOCK_TIMEOUT_SECONDS)
    except Timeout as error:
        raise FedLedgerError("Another process is running a round on this home. Wait for it to end.") from error
    return lock


def open_next_round(
    ledger: Ledger, key: SigningKey, send_command: Callable[[Command], None], config: bytes, sealed: bool
) -> RoundJournal:
    """Void any open round, open the next one, and return its journal. The caller holds the round lock."""
    with ledger.open_view() as view:
        latest = view.state.progress.latest
        Policy.from_on_chain(view.state.council.terms)
        if get_open_round(view.state):
            send_command(VoidRound(latest, "the coordinator abandoned the round"))
            if has_journal(ledger.home, latest):
                _logger.warning(
                    "Round %d was still open, and is now void. resume_round() continues such a round.", latest
                )
        send_command(OpenRound(latest + 1))
        with ledger.open_view() as opened:
            round_ = opened.state.rounds[latest + 1]
            base = get_checkpoint(opened.state, round_.parent).model
            clients = opened.state.clients.get_many(range(round_.clients))
    task = Task(latest + 1, base, sha256(config), b"")
    return RoundJournal.create(ledger.home, RoundOpening.create(ledger.federation, key, task, config, clients, sealed))


def find_open_journal(ledger: Ledger) -> RoundJournal | None:
    """Return the journal of the open round, or None if this home has none. The caller holds the round lock."""
    with ledger.open_view() as view:
        round_ = get_open_round(view.state)
        if round_ is None:
            delete_journals(ledger.home)
            return None
        number = view.state.progress.latest
        expected = (ledger.federation, number, get_checkpoint(view.state, round_.parent).model, round_.clients)
    if (journal := RoundJournal.open(ledger.home, number)) is None:
        return None
    task = journal.opening.parse_task()
    # They differ if the home or the chain was restored from a backup, and the round number was used again.
    if (task.header.federation, task.body.round, task.body.base, len(journal.opening.clients)) != expected:
        journal.close(delete=False)
        return None
    return journal
