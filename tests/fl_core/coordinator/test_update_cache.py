"""Threads and reused memory change no result."""

import mmap

import pytest

from fedledger import Policy, Validation
from fl_core.coordinator.update_cache import MAX_CACHE_BYTES, UpdateCache
from fl_core.parallel import map_parallel
from tests.support.rounds import create_federation_with_clients, get_constant_value, run_round_with_updates


@pytest.mark.parametrize("count", [0, 1, 2, 3, 500])
@pytest.mark.parametrize("item_bytes", [0, 1 << 20, 1 << 30])
def test_map_parallel_preserves_order(count, item_bytes):
    assert list(map_parallel(str, iter(range(count)), item_bytes=item_bytes)) == list(map(str, range(count)))


def test_map_parallel_bounds_read_ahead_of_large_items():
    items = iter(range(1000))
    assert next(map_parallel(str, items, item_bytes=1 << 30)) == "0" and next(items) < 20


def test_full_cache_stores_nothing():
    cache = UpdateCache()
    assert cache.store_update(b"first", MAX_CACHE_BYTES - 64) == b"first"
    assert cache.store_update(bytes(65), 0) is None


def test_referenced_updates_are_not_overwritten_by_later_rounds(tmp_path):
    federation, _ = create_federation_with_clients(tmp_path, policy=Policy())
    retained = []
    run_round_with_updates(
        federation, {"a": 1, "b": 1.1, "c": 1.2}, Validation(loss=lambda weights: retained.append(weights) or 1.0)
    )
    values = list(map(get_constant_value, retained))
    run_round_with_updates(federation, {"a": 7, "b": 8, "c": 9})
    assert len(set(values)) == 4 and list(map(get_constant_value, retained)) == values


def test_pages_are_reused_without_madv_free(monkeypatch):
    monkeypatch.delattr(mmap, "MADV_FREE", raising=False)
    UpdateCache().store_update(b"first", 0)
    assert UpdateCache()._memory[:5].tobytes() == b"first"
