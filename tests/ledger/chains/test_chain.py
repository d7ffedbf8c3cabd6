"""The behavior that `ledger.chains.base.Chain` specifies."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from ledger.chains.base import get_backend
from ledger.errors import ChainForkError, RuleViolationError
from ledger.records import actions, commands
from ledger.records.encoding import ZERO_DIGEST
from ledger.records.parts import Checkpoint, HistoryRoot
from ledger.records.signed import Record
from ledger.rules.replay import RecordReplayer
from tests.support.record_builder import MODEL_DIGEST, RecordBuilder, read_chain_records


class Deployment(RecordBuilder):
    def __init__(self, url, directory, stack):
        super().__init__(("north", "south"), quorum=2)
        self._backend = get_backend(url)
        self._directory = directory
        self._stack = stack
        self._address = self._backend.create(url, directory, self.genesis, self.get_blob)
        self.chain = self.connect()

    def connect(self):
        return self._stack.enter_context(closing(self._backend.connect(self._address, self._directory)))

    def append_records(self, *records):
        for record in records:
            self.chain.append(record, self.get_blob)

    def replay_records(self):
        """Replay the chain's records, which also checks each of the contract's decisions against the rules."""
        replayer = RecordReplayer()
        for committed in read_chain_records(self.connect()):
            replayer.apply_committed(committed)
        return replayer


@pytest.fixture
def deploy(chain_url, tmp_path):
    with ExitStack() as stack:
        yield lambda: Deployment(chain_url, tmp_path, stack)


def test_records_are_read_in_order_and_append_is_idempotent(deploy):
    deployment = deploy()
    first = deployment.build_statement(1)
    second = deployment.build_statement(2, signer="south")
    deployment.append_records(first, second, first)
    assert [committed.record for committed in read_chain_records(deployment.connect())] == list(
        map(bytes, (deployment.genesis, first, second))
    )


def test_read_resumes_from_cursor_and_rejects_unknown_cursor(deploy):
    deployment = deploy()
    cursor = list(deployment.chain.read())[-1].cursor
    statement = deployment.build_statement()
    assert read_chain_records(deployment.chain, cursor) == []
    deployment.append_records(statement)
    assert [committed.record for committed in read_chain_records(deployment.connect(), cursor)] == [bytes(statement)]
    with pytest.raises(ChainForkError):
        read_chain_records(deployment.chain, cursor[:-1] + ("1" if cursor.endswith("0") else "0"))


def test_federations_are_isolated(deploy):
    one = deploy()
    other = deploy()
    one.append_records(one.build_statement())
    with pytest.raises(RuleViolationError):
        other.chain.append(one.build_statement(), one.get_blob)
    assert one.chain.identity != other.chain.identity
    assert (len(read_chain_records(one.chain)), len(read_chain_records(other.chain))) == (2, 1)


def test_contract_rejects_rule_violations(deploy):
    deployment = deploy()
    ban = deployment.build_proposal(actions.BanClient(0))
    deployment.append_records(
        *deployment.build_setup_records(3), deployment.build_batch(deployment.build_entry(1)), ban
    )
    wrong_whitelist = commands.Commit(
        1, ZERO_DIGEST, ZERO_DIGEST, HistoryRoot(0, ZERO_DIGEST), Checkpoint(0, "mean/1", MODEL_DIGEST)
    )
    forbidden = [
        Record.create(commands.Publish("note", ZERO_DIGEST), deployment.genesis.id, deployment.generate_key()),
        deployment.build_record(commands.VoidRound(1, "not the coordinator"), signer="south"),
        deployment.build_record(commands.OpenRound(2)),
        deployment.build_batch(deployment.build_entry(1)),
        deployment.build_record(wrong_whitelist),
        deployment.build_vote(ban, "north"),
        deployment.build_record(commands.Resume()),
    ]
    for record in forbidden:
        with pytest.raises(RuleViolationError):
            deployment.append_records(record)
    assert deployment.replay_records().frontier.count == 6


def test_contract_updates_reputations_and_executes_ban_at_quorum(deploy):
    deployment = deploy()
    deployment.append_records(
        *deployment.build_setup_records(3),
        deployment.build_batch(deployment.build_entry(0), deployment.build_entry(1, score=0)),
    )
    ban = deployment.build_proposal(actions.BanClient(2))
    deployment.append_records(
        ban, deployment.build_vote(ban, "south"), deployment.build_batch(deployment.build_entry(2))
    )
    state = deployment.replay_records().get_state()
    assert state.rounds[1].accepted == 1
    assert [state.clients[number].reputation for number in (0, 1)] == [1000, 700]
    assert state.clients[2].banned


def test_concurrent_writers_append_each_record_once(deploy):
    deployment = deploy()
    statements = [deployment.build_statement(number) for number in range(20)]
    chains = [deployment.connect() for _ in range(4)]

    def append_statements(writer_index):
        for statement in [*statements[writer_index::4], statements[0]]:
            chains[writer_index].append(statement, deployment.get_blob)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(append_statements, range(4)))
    assert sorted(committed.record for committed in read_chain_records(deployment.chain)[1:]) == sorted(
        map(bytes, statements)
    )


def test_migrated_chain_rejects_new_records(deploy):
    deployment = deploy()
    move = deployment.build_proposal(actions.MigrateChain(deployment.chain.identity, ZERO_DIGEST))
    deployment.append_records(move, deployment.build_vote(move, "south"))
    for record in (deployment.build_statement(), deployment.build_record(commands.Resume())):
        with pytest.raises(RuleViolationError):
            deployment.append_records(record)
