"""Small federations with constant models, whose expected aggregates can be computed by hand."""

import numpy as np

import fedledger
from fedledger import Federation, Policy, Validation
from fl_core.model import tensors
from ledger.records.encoding import sha256

UNSCREENED = Policy(screening=False)


def build_constant_model(value, dtype=np.float32):
    return {"w": np.full(4, value, dtype)}


def create_federation_with_clients(home, names="abc", model=None, policy=UNSCREENED, **options):
    """Return a new federation in `home`, and its clients by name."""
    federation = Federation.create(
        home, model=build_constant_model(0) if model is None else model, policy=policy, **options
    )
    return federation, {client.name: client for client in federation.enroll_many(dict.fromkeys(names, 100))}


def sign_update(client, round_, weights, samples=10, **options):
    weights = weights if isinstance(weights, dict) else build_constant_model(weights)
    return client.sign(round_.task, base=round_.model, weights=weights, samples=samples, **options)


def run_round_with_updates(federation, updates, validation: Validation | None = None, signals=(), **options):
    """Run one round. `updates` maps a client's name to its weights, or to the value of a constant model."""
    round_ = federation.open_round()
    for name, weights in updates.items():
        round_.submit(sign_update(federation.signer(name), round_, weights, **options))
    return round_.close(validation, signals=signals)


def get_constant_value(model):
    (value,) = set(model["w"].tolist())
    return value


def list_stored_values(federation, values=range(1, 10)):
    """Return each of `values` whose constant model is in the evidence store."""
    return [
        value
        for value in values
        if federation.ledger.evidence.read(sha256(tensors.encode(build_constant_model(value))))
    ]


def admit_member(federation, home):
    """Admit a member with its own home, through a welcome file. The quorum becomes 2."""
    federation.council.admit(fedledger.request_seat(home, "second"), reason="joins")
    welcome_file = home.with_suffix(".welcome")
    welcome_file.write_bytes(bytes(federation.council.welcome()))
    fedledger.join(home, welcome_file)
    return Federation.open(home)
