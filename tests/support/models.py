"""Rounds over arbitrary models, for the tests of tensor types and partial updates."""

import numpy as np

from fedledger import Federation
from fl_core.model.tensors import is_identical


def run_training_round(federation, train, validation=None, **options):
    """Run a round in which `train(model, index)` returns each client's weights. Assert that all are accepted."""
    with federation.open_round() as round_:
        for index, info in enumerate(federation.clients()):
            client = federation.signer(info.name)
            weights = train(round_.model, index)
            round_.submit(client.sign(round_.task, base=round_.model, weights=weights, samples=10, **options))
        result = round_.close(validation)
    assert (result.void, result.rejected) == (None, {})
    return result


def create_federation(home, model, policy=None, client_count=3):
    federation = Federation.create(home, model, policy)
    for index in range(client_count):
        federation.enroll(f"site-{index}")
    return federation


def add_noise(tensor, seed, scale=0.01):
    return (tensor + scale * np.random.default_rng(seed).standard_normal(tensor.shape)).astype(tensor.dtype)


def list_changed_names(base, model):
    assert list(base) == list(model)
    return [name for name in base if not is_identical(base[name], model[name])]


def measure_evidence_bytes(federation):
    return sum(path.stat().st_size for path in federation.ledger.evidence.directory.iterdir())
