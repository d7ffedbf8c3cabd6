"""A malicious coordinator with valid keys. It runs the real round code, and modifies the commands that it sends."""

from contextlib import contextmanager
from unittest.mock import patch

import msgspec
import numpy as np
from msgspec.structs import replace

from fedledger import Federation, FedLedgerError, Policy
from fl_core.model import tensors
from ledger.records.commands import Batch, Commit
from ledger.records.encoding import sha256
from ledger.records.screening_report import ScreeningReport
from ledger.records.signed import Record
from tests.support.record_builder import forge_record

MEMBERS = ("north", "south", "west")
CLIENTS = ("ann", "bob", "cy", "di", "eve")
MODEL_SIZE = 100


def create_federation(home, policy=None, rounds=1, **options):
    model = {"w": np.zeros(MODEL_SIZE, np.float32)}
    federation = Federation.create(
        home, model, policy or Policy(), members=MEMBERS, attachments={"scaler": b"means"}, **options
    )
    federation.enroll_many(dict.fromkeys(CLIENTS, 100))
    for _ in range(rounds):
        run_round(federation)
    return federation


def build_trained_weights(round_, name, step_scale=1.0):
    step = np.random.default_rng([round_.number, CLIENTS.index(name)]).normal(0.5, 1, MODEL_SIZE)
    return {"w": (round_.model["w"] + step_scale * step).astype(np.float32)}


def build_envelope(federation, round_, name, step_scale=1.0, **options):
    weights = build_trained_weights(round_, name, step_scale)
    return federation.signer(name).sign(round_.task, base=round_.model, weights=weights, samples=50, **options)


def run_round(federation, step_scales=None, validation=None, signals=(), codec="plain"):
    """Run a round with every client. `step_scales` maps a client's name to a multiplier of its step."""
    with federation.open_round() as round_:
        for name in CLIENTS:
            round_.submit(build_envelope(federation, round_, name, (step_scales or {}).get(name, 1), codec=codec))
        return round_.close(validation, signals=signals)


def approve_proposal(federation, proposal):
    """Approve `proposal` as south, which completes the quorum of a proposal by north."""
    return federation.as_member("south").proposals.approve(proposal.id)


@contextmanager
def tamper_with_round(federation, *, entries=None, report=None, commit=None):
    """Transform the batch's `entries`, the screening `report` or the `commit` before it is sent.

    Each argument is a function from the honest value to the forged one. `report` may return bytes.
    """
    honest_send = federation.ledger.send

    def send(command, key, *, blobs=(), **options):
        if isinstance(command, Batch):
            if report:
                blobs = [bytes(report(msgspec.json.decode(blobs[0], type=ScreeningReport)))]
            sent_entries = tuple(entries(command.entries)) if entries else command.entries
            command = Batch(command.round, sha256(blobs[0]), sent_entries)
        elif isinstance(command, Commit) and commit:
            command = commit(command)
        return honest_send(command, key, blobs=blobs, **options)

    with patch.object(federation.ledger, "send", send):
        yield


@contextmanager
def intercept_commands(federation, *, forge=(), withhold_evidence=(), drop=()):
    """Change how commands are sent, by their type.

    Those in `forge` get an invalid ML-DSA signature, those in `withhold_evidence` lose their blobs, and those in
    `drop` raise `FedLedgerError`.
    """
    ledger = federation.ledger
    honest_send = ledger.send

    def send(command, key, *, blobs=(), cosigners=()):
        if isinstance(command, drop):
            raise FedLedgerError(f"The {type(command).__name__} command was dropped.")
        if not isinstance(command, (*forge, *withhold_evidence)):
            return honest_send(command, key, blobs=blobs, cosigners=cosigners)
        record = Record.create(command, ledger.federation, key, cosigners)
        if not isinstance(command, withhold_evidence):
            for blob in blobs:
                ledger.evidence.put(blob)
        append_unchecked(federation, forge_record(record, key) if isinstance(command, forge) else record)
        return record

    with patch.object(ledger, "send", send):
        yield


def replace_client_item(items, name, **changes):
    """Return the batch or screening entries `items`, with `changes` applied to the entry of the client `name`."""
    return tuple(replace(item, **changes) if n == CLIENTS.index(name) else item for n, item in enumerate(items))


def build_checkpoint_mutator(**changes):
    return lambda commit: replace(commit, checkpoint=replace(commit.checkpoint, **changes))


def run_forged_model_round(federation, step_scales=None):
    forged_digest = federation.ledger.evidence.put(tensors.encode({"w": np.ones(MODEL_SIZE, np.float32)}))
    with tamper_with_round(federation, commit=build_checkpoint_mutator(model=forged_digest)):
        return run_round(federation, step_scales)


def sign_command(federation, command, member="north"):
    return Record.create(command, federation.ledger.federation, federation.as_member(member).actor.get_signing_key())


def append_unchecked(federation, record):
    """Append `record` directly to the chain, without the home's local rule check."""
    federation.ledger.chain.append(record, federation.ledger.evidence.get)


def get_finding_keys(verdict):
    return {(finding.rule, finding.round, finding.client) for finding in verdict.findings}
