"""Digests of data sets and code, and their encoding in an update header."""

import hashlib
import hmac
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedledger import FedLedgerError, compute_code_digest, compute_dataset_digest
from fl_core import client
from fl_core.round_config import decode_config, encode_config
from ledger.records.declarations import decode_declaration, encode_declaration
from ledger.records.metrics import decode_annotations, decode_metrics, encode_metrics
from ledger.records.parts import Metric


def test_file_digest_is_sha256_and_key_applies_hmac(tmp_path):
    (tmp_path / "rows.csv").write_bytes(b"1,2\r\n")
    digest = hashlib.sha256(b"1,2\r\n").digest()
    assert compute_dataset_digest(tmp_path / "rows.csv") == compute_dataset_digest(b"1,2\r\n") == digest.hex()
    assert compute_dataset_digest(b"1,2\r\n", key=b"key") == hmac.digest(b"key", digest, "sha256").hex()


def test_directory_digest_follows_documented_manifest(tmp_path):
    (tmp_path / "train").mkdir()
    (tmp_path / "train" / "a.png").write_bytes(b"a")
    (tmp_path / ".DS_Store").write_bytes(b"ignored")
    manifest = f'fedledger digest 1\n["directory",[["train/a.png","{hashlib.sha256(b"a").hexdigest()}"]]]'
    assert compute_dataset_digest(tmp_path) == hashlib.sha256(manifest.encode()).hexdigest()


def test_array_digest_covers_values_shape_and_dtype_but_not_memory_layout():
    array = np.arange(6, dtype="<i4").reshape(2, 3)
    assert len(set(map(compute_dataset_digest, [array, np.asfortranarray(array), array.astype(">i4")]))) == 1
    variants = [array, array[::-1], array.reshape(3, 2), array.view("<f4"), array[:0], array.astype("M8[s]")]
    assert len(set(map(compute_dataset_digest, variants))) == len(variants)
    assert compute_dataset_digest(np.array(["a", "b"], object)) == compute_dataset_digest(np.array(["a", "b"], "U9"))


@pytest.mark.slow
def test_tensors_and_data_frames_equal_their_arrays():
    torch = pytest.importorskip("torch")
    pandas = pytest.importorskip("pandas")
    columns = {"x": np.array([1.5, np.nan]), "name": np.array(["a", "b"])}
    assert compute_dataset_digest(torch.tensor(columns["x"], requires_grad=True)) == compute_dataset_digest(
        columns["x"]
    )
    assert compute_dataset_digest(pandas.DataFrame(columns)) == compute_dataset_digest(columns)


def test_invalid_source_raises(tmp_path):
    for sources in ([], [tmp_path], [tmp_path / "missing"], [iter([1])], [[[1], [1, 2]]], [[object()]]):
        with pytest.raises(FedLedgerError):
            compute_dataset_digest(*sources)
    with pytest.raises(FedLedgerError, match="unavailable"):
        compute_code_digest(len)


def test_code_digest_covers_defining_file_or_package(tmp_path):
    source = Path(__file__).read_bytes()
    (tmp_path / "copy.py").write_bytes(source.replace(b"\n", b"\r\n"))
    for code in (test_invalid_source_raises, partial(test_invalid_source_raises, 1), tmp_path / "copy.py"):
        assert compute_code_digest(code) == hashlib.sha256(source).hexdigest()
    assert compute_code_digest(client) == compute_code_digest(Path(client.__file__).parent)


@given(st.dictionaries(st.text(max_size=8), st.binary(max_size=40), max_size=4), st.floats(allow_nan=False))
def test_annotations_round_trip_and_are_not_metrics(annotations, value):
    entries = encode_metrics({"loss": value}, annotations)
    assert decode_annotations(entries) == annotations
    assert decode_metrics(entries) == {"loss": value}


@given(st.lists(st.tuples(st.sampled_from([".", ".bytes:dataset", ".bytes:code", "x"]), st.integers(-40, 70))))
def test_arbitrary_entries_declare_only_whole_digests(pairs):
    datasets, code = decode_declaration([Metric(*pair) for pair in pairs])
    assert all(len(digest) == 64 for digest in filter(None, [*datasets, code]))


def test_declaration_normalizes_digests_and_rejects_other_values():
    annotations = encode_declaration(["B" * 64, f"sha256:{'a' * 64}", "b" * 64], None)
    assert decode_declaration(encode_metrics({}, annotations)) == (["a" * 64, "b" * 64], None)
    for dataset in ("rows.csv", b"a" * 32, [f"{index:064}" for index in range(65)]):
        with pytest.raises(FedLedgerError, match="dataset"):
            encode_declaration(dataset, None)
    with pytest.raises(FedLedgerError, match="reserved"):
        encode_metrics({".bytes:dataset": 1})


@given(st.dictionaries(st.text(max_size=4), st.dictionaries(st.integers(0, 20), st.integers() | st.floats(0, 1))))
def test_decoded_config_encodes_to_same_bytes(config):
    data = encode_config(config)
    assert encode_config(decode_config(data)) == data


@pytest.mark.slow
def test_bfloat16_tensor_has_the_digest_of_its_array():
    import ml_dtypes
    import torch

    digest = compute_dataset_digest(torch.tensor([1, 2], dtype=torch.bfloat16))
    assert digest == compute_dataset_digest(np.array([1, 2], ml_dtypes.bfloat16))
    assert digest != compute_dataset_digest(np.array([1, 3], ml_dtypes.bfloat16))
