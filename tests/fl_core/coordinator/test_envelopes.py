import json
import random

import numpy as np
import pytest

from fedledger import Client, Federation, FedLedgerError, Policy
from fl_core.model.envelope import pack, seal, unpack
from fl_core.model.tensors import TensorLayout
from ledger.crypto.keys import SigningKey
from ledger.records.encoding import sha256
from ledger.records.messages import Task, UpdateHeader
from ledger.records.signed import SignedMessage, parse_signed_message
from tests.support.rounds import build_constant_model, create_federation_with_clients, get_constant_value, sign_update


@pytest.mark.parametrize("sealed", [False, True])
def test_unauthenticated_envelope_is_rejected_without_reputation_loss(tmp_path, sealed):
    federation, clients = create_federation_with_clients(tmp_path / "ours", "ab", policy=Policy())
    other, _ = create_federation_with_clients(tmp_path / "theirs", "")
    a = clients["a"]
    previous_round = federation.open_round(sealed=sealed)
    stale = sign_update(a, previous_round, 9)
    previous_round.close()
    round_ = federation.open_round(sealed=sealed)
    valid = sign_update(a, round_, 1)
    rng = random.Random(0)
    invalid_envelopes = [
        stale,
        sign_update(Client("a", a.key, other.ledger.federation), round_, 9),
        sign_update(Client("a", SigningKey(), a.federation), round_, 9),
        a.sign(round_.task, base=build_constant_model(5), weights=build_constant_model(9), samples=1, validate=False),
        sign_update(a, round_, {"w": np.zeros(1 << 20, np.float32)}, validate=False),
        valid + b"\0",
        round_.task,
        "text",
        *(valid[:size] for size in (0, 3, 50, 200, len(valid) - 1)),
    ]
    for index in [*range(260), *range(len(valid) - 100, len(valid)), *rng.sample(range(len(valid)), 50)]:
        invalid_envelopes.append(valid[:index] + bytes([valid[index] ^ 1 << rng.randrange(8)]) + valid[index + 1 :])
    for data in invalid_envelopes:
        with pytest.raises(FedLedgerError):
            round_.submit(data)
    round_.submit(valid)
    result = round_.close()
    assert (result.accepted, result.rejected, get_constant_value(result.model)) == (["a"], {}, 1)
    assert federation.client("a").reputation == 1000


def test_signature_of_another_client_is_rejected(tmp_path):
    federation, clients = create_federation_with_clients(tmp_path, "ab")
    round_ = federation.open_round()
    header, tensors = unpack(sign_update(clients["a"], round_, 9))
    forged = SignedMessage(header.header, header.body, header.message, (clients["b"].key.sign(header.message),))
    with pytest.raises(FedLedgerError, match="signature"):
        round_.submit(pack(forged, bytes(tensors)))
    assert round_.close().rejected == {}


def test_only_first_envelope_is_accepted_and_resubmission_is_idempotent(tmp_path):
    federation, clients = create_federation_with_clients(tmp_path, "ab")
    round_ = federation.open_round()
    first = sign_update(clients["a"], round_, 1)
    batch = [first, sign_update(clients["a"], round_, 50), first, b"junk", sign_update(clients["b"], round_, 3)]
    acknowledged, second, repeated, malformed, _ = round_.submit_all(batch)
    assert acknowledged == repeated == round_.submit(first) == round_.submit(sign_update(clients["a"], round_, 1))
    assert "first one counts" in str(second)
    assert isinstance(malformed, FedLedgerError)
    assert get_constant_value(round_.close().model) == 2
    with pytest.raises(FedLedgerError, match="closed"):
        round_.submit(first)


def test_sealing_hides_tensors_and_adds_under_6_kb(tmp_path):
    weights = {"w": np.random.default_rng(0).random(1000, np.float32)}
    federation, clients = create_federation_with_clients(tmp_path, "a", {"w": np.zeros(1000, np.float32)})
    round_ = federation.open_round(sealed=True)
    sealed = sign_update(clients["a"], round_, weights)
    assert weights["w"].tobytes()[:32] not in sealed
    assert len(sealed) - weights["w"].nbytes < 6000


def test_sealing_limit_is_exact_on_both_sides(tmp_path, monkeypatch):
    federation, clients = create_federation_with_clients(tmp_path, "a")
    with federation.open_round() as round_:
        size = len(sign_update(clients["a"], round_, 1))
    round_ = federation.open_round(sealed=True)
    monkeypatch.setattr("fl_core.model.envelope.MAX_SEALABLE_BYTES", size)
    sealed = sign_update(clients["a"], round_, 1)
    round_.submit(sealed)
    monkeypatch.setattr("fl_core.model.envelope.MAX_SEALABLE_BYTES", size - 1)
    with pytest.raises(FedLedgerError, match="a sealed update may have at most"):
        sign_update(clients["a"], round_, 1)
    with pytest.raises(FedLedgerError, match="a sealed update may have at most"):
        round_.submit(sealed)


def test_sealing_2_gib_states_the_limit(tmp_path):
    federation, clients = create_federation_with_clients(tmp_path, "a")
    task = parse_signed_message(federation.open_round(sealed=True).task, Task)
    with pytest.raises(FedLedgerError, match="at most 2,147,483,647"):
        seal(np.broadcast_to(np.uint8(0), 1 << 31), task, clients["a"].key.digest)


def test_missing_public_key_rejects_only_that_clients_envelope(tmp_path):
    federation, clients = create_federation_with_clients(tmp_path, "abc")
    federation.close()
    (key_file,) = (tmp_path / "evidence").rglob(clients["b"].key.digest.hex())
    key_file.unlink()
    with Federation.open(tmp_path) as federation:
        round_ = federation.open_round()
        results = round_.submit_all([sign_update(client, round_, 1) for client in clients.values()])
        assert "public key of client b" in str(results[1])
        assert isinstance(results[0], bytes) and isinstance(results[2], bytes)
        assert round_.close().accepted == ["a", "c"]


def test_deeply_nested_model_header_is_rejected():
    header = b'{"w":{"dtype":' + b"[" * 60_000 + b"]" * 60_000 + b"}}"
    with pytest.raises(FedLedgerError, match="nested more than"):
        TensorLayout(len(header).to_bytes(8, "little") + header)


@pytest.mark.parametrize(
    "shapes",
    [[["x", 1 << 40]], [[-1]], [[1 << 62] * 100_000], [[8], [8]]],
    ids=["text", "negative", "too many dimensions", "overlap"],
)
def test_model_header_with_invalid_shapes_is_rejected(shapes):
    entries = {
        str(index): {"dtype": "U8", "shape": shape, "data_offsets": [0, 8]} for index, shape in enumerate(shapes)
    }
    header = json.dumps(entries).encode()
    with pytest.raises(FedLedgerError, match="not readable safetensors"):
        TensorLayout(len(header).to_bytes(8, "little") + header + bytes(8))


def test_client_enrolled_during_round_cannot_submit_to_it(tmp_path):
    federation, _ = create_federation_with_clients(tmp_path, "a")
    round_ = federation.open_round()
    with pytest.raises(FedLedgerError, match="before this round opened"):
        round_.submit(sign_update(federation.enroll("late"), round_, 1))


@pytest.mark.parametrize("codec", ["plain", "int8"])
def test_rejection_reason_length_is_bounded(tmp_path, codec):
    federation, clients = create_federation_with_clients(tmp_path, "a")
    layout = json.dumps({"w": {"dtype": "X" * 100_000, "shape": [4], "data_offsets": [0, 0]}}).encode()
    data = len(layout).to_bytes(8, "little") + layout
    round_ = federation.open_round()
    update = UpdateHeader(round_.number, bytes.fromhex(federation.head.model), codec, sha256(data), 5, ())
    round_.submit(pack(clients["a"].sign_message(update), data))
    reason = round_.close().rejected["a"]
    assert "not readable" in reason
    assert len(reason) <= 400
