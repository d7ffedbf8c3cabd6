"""The chaincode over an in-memory world state, called through `FabricChain`."""

from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chaincode.contract import invoke
from chaincode.invocation import Invocation
from ledger.errors import RuleViolationError
from ledger.fabric import protocol
from ledger.fabric.chain import FabricChain
from ledger.records import actions, commands
from ledger.records.encoding import ZERO_DIGEST, sha256
from ledger.records.messages import KeyChange, ReadingsStatement
from ledger.records.parts import Assessment
from ledger.records.signed import Record, create_signed_message
from ledger.rules.replay import RecordReplayer
from tests.support.record_builder import RecordBuilder, flip_last_bit, forge_record


class FakeChannel:
    def __init__(self):
        self.values = {}
        self.events = []
        self.calls = []

    def create_gateway(self, msp_id, members=None):
        def submit(arguments, transient=None):
            return self.submit(msp_id, arguments, transient or {})

        profile = SimpleNamespace(msp_id=msp_id, members=members or {})
        return SimpleNamespace(submit=submit, evaluate=submit, profile=profile)

    def submit(self, msp_id, arguments, transient):
        reads = []

        def read(keys):
            reads.append(keys)
            return [self.values.get(key) for key in keys]

        call = Invocation("channel", "fedledger", msp_id, arguments, transient, read)
        result = invoke(call)
        self.calls.append(SimpleNamespace(call=call, reads=list(reads), writes=result.writes))
        assert invoke(call) == result, "a second endorser must get the same result"
        if result.status != 200:
            assert not result.writes and not result.event
            raise RuleViolationError(result.message)
        self.values.update(result.writes)
        self.events += [result.event] if result.event else []
        return result.answer


class Deployment(RecordBuilder):
    def __init__(self, msp_bindings=None):
        super().__init__(("north", "south"), quorum=2)
        self.channel = FakeChannel()
        self.chain = FabricChain.create(self.channel.create_gateway("Org1", msp_bindings), self.genesis, self.get_blob)

    def connect_as(self, msp_id):
        return FabricChain(self.channel.create_gateway(msp_id), self.chain.identity)

    def append_records(self, *records):
        for record in records:
            self.chain.append(record, self.get_blob)


@pytest.fixture
def open_round():
    deployment = Deployment()
    deployment.append_records(*deployment.build_setup_records(3))
    return deployment


def test_replay_of_the_events_gives_the_world_state(open_round):
    open_round.append_records(open_round.build_batch(open_round.build_entry(0), open_round.build_entry(2, score=0)))
    replayer = RecordReplayer()
    for _, payload in open_round.channel.events:
        _, context = replayer.apply_committed(protocol.decode_event(payload))
    assert [decision.weight > 0 for decision in context.decisions] == [True, False]
    prefix = open_round.chain.identity.hex()
    assert {
        f"{prefix}/{path}": value for path, value in replayer.changed_values.items()
    }.items() <= open_round.channel.values.items()


@pytest.mark.parametrize(
    ("entry", "reason"),
    [
        (lambda builder: builder.build_entry(1, flip_last_bit(builder.build_update(1))), "not its client's"),
        (
            lambda builder: builder.build_entry(1, builder.build_update(1, key=builder.generate_key())),
            "not by the registered key",
        ),
        (lambda builder: builder.build_entry(1, builder.build_update(0)), "not by the registered key"),
        (lambda builder: builder.build_entry(1, builder.build_update(1, round_=2)), "signed for round 2"),
        (lambda builder: builder.build_entry(1, samples=400), "sample count"),
        (lambda builder: builder.build_entry(1, b"not an update"), "not a signed"),
    ],
)
def test_one_invalid_update_rejects_batch(open_round, entry, reason):
    with pytest.raises(RuleViolationError, match=reason):
        open_round.append_records(
            open_round.build_batch(open_round.build_entry(0), entry(open_round), open_round.build_entry(2))
        )


def test_forged_vote_is_rejected(open_round):
    ban = open_round.build_proposal(actions.BanClient(0))
    vote = open_round.build_vote(ban, "south")
    open_round.append_records(ban)
    with pytest.raises(RuleViolationError, match="ML-DSA signature is not south's"):
        open_round.append_records(forge_record(vote, open_round.members["south"]))
    open_round.append_records(vote)
    assert protocol.decode_event(open_round.channel.events[-1][1]).record == bytes(vote)


def test_key_rotations_and_readings_include_their_witnesses(open_round):
    federation = open_round.genesis.id
    client = open_round.generate_key()
    member = open_round.generate_key()
    readings = open_round.store_blob(
        bytes(create_signed_message(ReadingsStatement(sha256(b"file")), federation, open_round.clients[1]))
    )
    change = open_round.store_blob(
        bytes(create_signed_message(KeyChange(client.public_key), federation, open_round.clients[0], [client]))
    )
    before = len(open_round.channel.events)
    open_round.append_records(
        open_round.build_record(commands.Assess("drift", (Assessment(1, 100, 1, readings),))),
        open_round.build_record(commands.RotateClientKey(0, client.digest, change)),
        Record.create(
            commands.RotateMemberKey(member.digest, member.account), federation, open_round.members["south"], [member]
        ),
    )
    assert len(open_round.channel.events) == before + 3


def test_repeated_call_writes_nothing(open_round):
    create = open_round.channel.calls[0].call
    statement = open_round.build_statement()
    open_round.append_records(statement)
    before = (dict(open_round.channel.values), list(open_round.channel.events))
    open_round.append_records(statement)
    assert open_round.channel.submit("Org1", create.arguments, create.transient) == open_round.chain.identity
    assert (open_round.channel.values, open_round.channel.events) == before


def test_state_read_count_is_independent_of_batch_size():
    def count_state_reads(clients):
        deployment = Deployment()
        deployment.append_records(*deployment.build_setup_records(clients))
        deployment.append_records(deployment.build_batch(*map(deployment.build_entry, range(clients))))
        return [len(call.reads) for call in deployment.channel.calls]

    assert count_state_reads(2) == count_state_reads(60)


def test_unrelated_records_share_no_written_key(open_round):
    open_round.append_records(
        open_round.build_statement(1),
        open_round.build_statement(2, signer="south"),
        open_round.build_proposal(actions.BanClient(0)),
    )
    open_round.append_records(open_round.build_batch(open_round.build_entry(0)))
    calls = open_round.channel.calls[-4:]
    for call in calls:
        others = {key for other in calls if other is not call for keys in other.reads for key in keys}
        assert call.writes and not others & set(call.writes)


def test_federations_on_one_channel_are_isolated(open_round):
    other = RecordBuilder()
    chain = FabricChain.create(open_round.channel.create_gateway("Org1"), other.genesis, other.get_blob)
    with pytest.raises(RuleViolationError, match="another federation"):
        chain.append(open_round.build_statement(), open_round.get_blob)
    with pytest.raises(RuleViolationError, match="holds no federation"):
        FabricChain(open_round.channel.create_gateway("Org1"), ZERO_DIGEST).append(
            open_round.build_statement(), open_round.get_blob
        )


def test_msp_can_write_only_while_member_is_bound_to_it():
    deployment = Deployment({"south": "Org2"})
    assert deployment.chain.get_msp_bindings() == {"north": "Org1", "south": "Org2"}
    deployment.connect_as("Org2").append(deployment.build_statement(signer="south"), deployment.get_blob)
    with pytest.raises(RuleViolationError, match="Org3 is not the organization of any member"):
        deployment.connect_as("Org3").append(deployment.build_statement(signer="south"), deployment.get_blob)
    removal = deployment.build_proposal(actions.RemoveMember(1), actions.SetQuorum(1))
    last_vote = deployment.build_vote(removal, "south")
    for record in (removal, last_vote, last_vote):
        deployment.connect_as("Org2").append(record, deployment.get_blob)
    with pytest.raises(RuleViolationError, match="Org2 is not the organization of any member"):
        deployment.connect_as("Org2").append(deployment.build_statement(), deployment.get_blob)


def test_deployer_msp_must_have_a_member():
    with pytest.raises(RuleViolationError, match="Org1 is not the organization of any member"):
        Deployment({"north": "Org2", "south": "Org2"})


def test_binding_requires_member_signature_and_msp_submission(open_round, monkeypatch):
    with pytest.raises(RuleViolationError, match="not the current key of a member"):
        open_round.connect_as("Org2").bind_msp(open_round.clients[0])
    open_round.connect_as("Org2").bind_msp(open_round.members["south"])
    first = open_round.channel.calls[-1].call
    function, identity, binding = first.arguments
    with pytest.raises(RuleViolationError, match="another chain or organization"):
        open_round.channel.submit("Org3", first.arguments, first.transient)
    with pytest.raises(RuleViolationError, match="signature is not south's"):
        open_round.channel.submit("Org2", [function, identity, flip_last_bit(binding)], first.transient)
    monkeypatch.setattr("time.time_ns", lambda: 1 << 62)
    open_round.connect_as("Org3").bind_msp(open_round.members["south"])
    with pytest.raises(RuleViolationError, match="later MSP binding"):
        open_round.channel.submit("Org2", first.arguments, first.transient)
    assert open_round.chain.get_msp_bindings() == {"north": "Org1", "south": "Org3"}


@settings(max_examples=150)
@given(st.sampled_from([b"create", b"append", b"tie", b"ties", b""]), st.lists(st.binary(), max_size=3), st.binary())
def test_arbitrary_arguments_are_rejected_without_crash(function, arguments, witnesses):
    with pytest.raises(RuleViolationError):
        FakeChannel().submit("Org1", [function, *arguments], {"witnesses": witnesses})
