import itertools
import shutil

import ml_dtypes
import numpy as np
import pytest
import torch

from fedledger import Federation, FedLedgerError, Policy, Validation
from fl_core.coordinator.update_cache import UpdateCache
from tests.support.rounds import (
    build_constant_model,
    create_federation_with_clients,
    get_constant_value,
    run_round_with_updates,
    sign_update,
)


def test_banned_client_is_excluded_after_restart(tmp_path):
    federation, _ = create_federation_with_clients(tmp_path, "abcd")
    federation.ban("d", reason="poison")
    for _ in range(2):
        result = run_round_with_updates(federation, {"a": 1, "b": 2, "c": 3, "d": 1000})
        assert (get_constant_value(result.model), result.accepted, result.rejected) == (
            2,
            ["a", "b", "c"],
            {"d": "banned"},
        )
        federation.close()
        federation = Federation.open(tmp_path)
    assert federation.client("d").status == "banned"
    assert federation.verify().ok


def test_malformed_update_is_rejected_with_reason_in_audit_log(tmp_path):
    federation, _ = create_federation_with_clients(tmp_path)
    malformed_updates = {
        "NaN": build_constant_model(np.nan),
        "infinity": build_constant_model(-np.inf),
        "shape": {"w": np.ones(5, np.float32)},
        "dtype": build_constant_model(1, np.float64),
        "name": {"v": np.ones(4, np.float32)},
        "missing": {},
    }
    for expected_text, weights in malformed_updates.items():
        result = run_round_with_updates(federation, {"a": 1, "b": 3, "c": weights}, validate=False)
        assert get_constant_value(result.model) == 2
        (entry,) = federation.log(round=result.number, kinds=["reject"])
        assert entry.client == "c"
        assert expected_text in entry.detail
        assert result.rejected == {"c": entry.detail}
    assert federation.verify().ok


def test_sample_counts_are_positive_and_capped(tmp_path):
    federation, clients = create_federation_with_clients(tmp_path, "abcd")
    round_ = federation.open_round()
    for name, value, samples in [("a", 0, 10**12), ("b", 3, 50), ("c", 9, 0), ("d", 9, -5)]:
        round_.submit(sign_update(clients[name], round_, value, samples))
    result = round_.close()
    assert get_constant_value(result.model) == 1
    assert sorted(result.rejected) == ["c", "d"]
    assert "sample count" in result.rejected["d"]


def test_round_without_usable_update_is_void_and_changes_no_state(tmp_path):
    federation, _ = create_federation_with_clients(tmp_path, policy=Policy())
    for updates in ({}, {"a": np.nan}):
        result = run_round_with_updates(federation, updates)
        assert (result.void, result.accepted, get_constant_value(result.model)) == ("no usable update", [], 0)
    assert "NaN" in result.rejected["a"]
    assert (federation.head.round, federation.client("a").reputation) == (0, 1000)
    assert run_round_with_updates(federation, {"a": 1}).number == 3


def test_arrival_order_does_not_change_the_digest(tmp_path):
    federation, _ = create_federation_with_clients(tmp_path)
    digests = set()
    for order in itertools.permutations({"a": 1e17, "b": 1, "c": -1e17}.items()):
        run_round_with_updates(federation, dict(order))
        digests.add(federation.head.model)
    assert len(digests) == 1


def test_result_is_independent_of_batch_size_and_cache(tmp_path, monkeypatch):
    federation, _ = create_federation_with_clients(tmp_path / "whole", "abcde", policy=Policy(weighting="trust"))
    federation.close()
    shutil.copytree(tmp_path / "whole", tmp_path / "split")
    updates = {"a": 1, "b": 1.1, "c": np.nan, "d": 0.9, "e": 500}

    def run_and_summarize(home):
        federation = Federation.open(home)
        run_round_with_updates(federation, updates)
        assert federation.verify().ok
        return federation.head.model, [(u.client, u.weight, u.reputation) for u in federation.round(1).updates]

    expected = run_and_summarize(tmp_path / "whole")
    monkeypatch.setattr(type(Federation.open(tmp_path / "split").ledger.chain), "batch_size", 2)
    monkeypatch.setattr(UpdateCache, "store_update", lambda *_: None)
    assert run_and_summarize(tmp_path / "split") == expected


def build_edge_case_model():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 3))
    model[2].weight = model[0].weight
    model.register_buffer("float16_buffer", torch.rand(2, 3).half())
    model.register_buffer("bfloat16_buffer", torch.rand(3).bfloat16())
    model.register_buffer("transposed", torch.rand(3, 2).t())
    model.register_buffer("empty", torch.zeros(0, 2))
    model.register_buffer("mask", torch.tensor([True, False]))
    model.register_buffer("seed", torch.tensor(2**62 + 1))
    return model


def test_torch_state_dict_round_trips(tmp_path):
    torch.manual_seed(0)
    model = build_edge_case_model()
    federation, _ = create_federation_with_clients(tmp_path, "ab", model.state_dict())
    model(torch.rand(5, 3))
    sent = model.state_dict()
    merged = run_round_with_updates(federation, {"a": sent, "b": sent}).model
    assert list(merged) == list(federation.model) == list(sent)
    counter = merged["1.num_batches_tracked"]
    assert (counter.shape, counter.dtype, int(counter)) == ((), np.int64, 1)
    assert merged["bfloat16_buffer"].dtype == ml_dtypes.bfloat16
    merged["bfloat16_buffer"] = merged["bfloat16_buffer"].astype(np.float32)
    restored = build_edge_case_model()
    restored.load_state_dict({name: torch.from_numpy(tensor) for name, tensor in merged.items()})
    assert all(torch.equal(tensor, sent[name]) for name, tensor in restored.state_dict().items())


def test_non_contiguous_arrays_keep_their_values(tmp_path):
    transposed = np.arange(6, dtype=">f4").reshape(2, 3).T
    federation, _ = create_federation_with_clients(tmp_path, "a", {"w": transposed})
    assert (
        run_round_with_updates(federation, {"a": {"w": transposed[::-1]}}).model["w"].tolist()
        == transposed[::-1].tolist()
    )


def test_close_can_be_retried_after_validation_error(tmp_path):
    federation, clients = create_federation_with_clients(tmp_path, "a", policy=Policy())
    round_ = federation.open_round()
    round_.submit(sign_update(clients["a"], round_, 5))
    with pytest.raises(ZeroDivisionError):
        round_.close(Validation(loss=lambda weights: 1 / 0))
    assert get_constant_value(round_.close().model) == 5


def test_opening_a_round_voids_an_abandoned_one(tmp_path):
    federation, clients = create_federation_with_clients(tmp_path)
    abandoned = federation.open_round()
    abandoned.submit(sign_update(clients["a"], abandoned, 7))
    assert run_round_with_updates(Federation.open(tmp_path), {"a": 1}).number == 2
    result = abandoned.close()
    assert (result.accepted, get_constant_value(result.model)) == ([], 1)
    assert "abandoned" in result.void


@pytest.mark.parametrize("model", [{}, np.ones(2), {"w": ["text"]}, {"_extra_state": {1}}, {"w": [[1], [2, 3]]}])
def test_invalid_initial_model_creates_no_home(tmp_path, model):
    with pytest.raises(FedLedgerError):
        Federation.create(tmp_path / "home", model=model)
    assert not (tmp_path / "home").exists()
