"""Builds signed records, for tests that append to a chain directly, without a coordinator."""

from ledger.crypto.keys import SigningKey
from ledger.errors import MissingEvidenceError
from ledger.records import commands
from ledger.records.actions import encode_actions
from ledger.records.encoding import ZERO_DIGEST, sha256
from ledger.records.messages import UpdateHeader
from ledger.records.parts import (
    MAX_SCORE,
    UNCLIPPED_SCALE,
    BatchEntry,
    Checkpoint,
    Enrollment,
    MemberRecord,
    OnChainPolicy,
)
from ledger.records.signed import Record, create_signed_message

ON_CHAIN_POLICY = OnChainPolicy(True, 0, 300, 500, 700, 400, 800, 0, "{}")
MODEL_DIGEST = sha256(b"initial model")


class RecordBuilder:
    """Holds every key and blob of one federation."""

    def __init__(self, members=("north",), quorum=1):
        self.blobs = {}
        self.clients = []
        self.members = {name: self.generate_key() for name in members}
        first_key, *cosigners = self.members.values()
        member_records = tuple(
            MemberRecord(name, key.digest, key.account, 10_000) for name, key in self.members.items()
        )
        self.genesis = Record.create(
            commands.Genesis(member_records, quorum, ON_CHAIN_POLICY), ZERO_DIGEST, first_key, cosigners
        )

    def store_blob(self, blob):
        self.blobs[sha256(blob)] = blob
        return sha256(blob)

    def get_blob(self, digest):
        if digest not in self.blobs:
            raise MissingEvidenceError(digest.hex())
        return self.blobs[digest]

    def generate_key(self):
        key = SigningKey()
        self.store_blob(key.public_key)
        return key

    def build_record(self, command, signer="north"):
        return Record.create(command, self.genesis.id, self.members[signer])

    def build_statement(self, number=0, signer="north"):
        return self.build_record(commands.Publish("note", sha256(bytes(number))), signer)

    def build_proposal(self, *actions, signer="north", epoch=0):
        return self.build_record(commands.Propose(epoch, "a reason", encode_actions(actions)), signer)

    def build_vote(self, proposal, signer):
        return self.build_record(commands.Vote(proposal.id, proposal.body.epoch, proposal.body.actions), signer)

    def build_enrollment(self, count=1):
        first_index = len(self.clients)
        self.clients += [self.generate_key() for _ in range(count)]
        new_clients = list(enumerate(self.clients))[first_index:]
        return self.build_record(commands.Enroll(tuple(Enrollment(f"c{n}", key.digest, 500) for n, key in new_clients)))

    def build_setup_records(self, clients):
        """Return the records that initialise the model, enrol `clients` clients and open round 1."""
        initialization = self.build_record(commands.Initialize(Checkpoint(0, "initial/1", MODEL_DIGEST)))
        return [initialization, self.build_enrollment(clients), self.build_record(commands.OpenRound(1))]

    def build_update(self, client, round_=1, key=None):
        body = UpdateHeader(round_, MODEL_DIGEST, "raw", sha256(bytes(client)), 100, ())
        return bytes(create_signed_message(body, self.genesis.id, key or self.clients[client]))

    def build_entry(self, client, update=None, score=MAX_SCORE, samples=100):
        return BatchEntry(
            client,
            self.store_blob(update or self.build_update(client)),
            samples,
            UNCLIPPED_SCALE,
            score,
            MAX_SCORE,
            0,
            0,
        )

    def build_batch(self, *entries, round_=1):
        return self.build_record(commands.Batch(round_, ZERO_DIGEST, entries))


def flip_last_bit(signed):
    return signed[:-1] + bytes([signed[-1] ^ 1])


def forge_record(record, key):
    """Return `record` with an invalid ML-DSA signature and a valid account signature, as a quantum attacker could."""
    signatures = (flip_last_bit(record.signatures[0]),)
    unsigned = Record(record.header, record.body, record.message, signatures, b"")
    return Record(record.header, record.body, record.message, signatures, key.sign_as_account(unsigned.account_digest))


def read_chain_records(chain, cursor=""):
    return [committed for page in chain.read(cursor) for committed in page.records]
