"""Files of format version 1 stay readable, and docs/formats.md is enough to read them.

The stored home has no private keys and no index. Round 1 is a plain mean.
"""

import hashlib
import io
import json
import re
import shutil
import struct
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.mldsa import MLDSA65PublicKey
from msgspec import Struct

from fedledger import Federation, verify
from ledger.records import actions, commands, messages, parts
from tests.support.documentation import ROOT

FIXTURE_DIRECTORY = ROOT / "tests/audit/version-1"
FORMATS_PAGE = (ROOT / "docs/formats.md").read_text()


def test_version_1_home_and_bundle_open_and_verify(tmp_path):
    from_bundle = verify(FIXTURE_DIRECTORY / "bundle.zip", strict=True)
    assert from_bundle.ok and from_bundle.rests_on.recomputed == [1, 2]
    with Federation.open(shutil.copytree(FIXTURE_DIRECTORY / "home", tmp_path / "home")) as federation:
        verdict = federation.verify(strict=True)
        assert replace(verdict, rests_on=replace(verdict.rests_on, trusted=[])) == from_bundle
        assert (federation.head.round, federation.head.standing, list(federation.model)) == (
            2,
            "final",
            ["weight", "bias"],
        )


@pytest.mark.parametrize("module", [parts, commands, actions, messages])
def test_formats_page_lists_every_struct_with_tag_and_fields(module):
    for struct_type in vars(module).values():
        if (
            isinstance(struct_type, type)
            and issubclass(struct_type, Struct)
            and struct_type.__module__ == module.__name__
        ):
            tag = struct_type.__struct_config__.tag
            row = re.search(
                rf"^{f'[|] {tag} ' if tag else ''}[|] {struct_type.__name__} [|](.*)", FORMATS_PAGE, re.MULTILINE
            )
            assert row and tuple(re.findall(r"`(\w+)`", row[1])) == struct_type.__struct_fields__, struct_type.__name__


def compute_digest(data):
    return hashlib.sha256(data).digest()


def read_length_prefixed(stream):
    return stream.read(int.from_bytes(stream.read(4)))


def compute_tree_root(leaves):
    if len(leaves) == 1:
        return compute_digest(b"\0" + leaves[0])
    split = 1 << (len(leaves) - 1).bit_length() - 1
    return compute_digest(b"\1" + compute_tree_root(leaves[:split]) + compute_tree_root(leaves[split:]))


def test_independent_reader_recomputes_round_1_from_formats_page():
    with zipfile.ZipFile(FIXTURE_DIRECTORY / "bundle.zip") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    blobs = {compute_digest(data): data for data in members.values()}

    def verify_message(signed):
        stream = io.BytesIO(signed)
        message = read_length_prefixed(stream)
        assert message[:10] == b"fedledger\1"
        MLDSA65PublicKey.from_public_bytes(blobs[message[42:74]]).verify(stream.read(4 + 3309)[4:], message)
        return message

    stream = io.BytesIO(members["records"])
    records = []
    while raw := read_length_prefixed(stream):
        records.append((raw, verify_message(raw), read_length_prefixed(stream)))
    manifest = json.loads(members["fedledger-bundle.json"])
    assert manifest["history"] == f"{len(records)}:{compute_tree_root([raw for raw, _, _ in records]).hex()}"
    assert manifest["federation"] == compute_digest(records[0][1]).hex()

    batch, decisions = next((message, decided) for _, message, decided in records if message[90] == 8)
    commit = next(message for _, message, _ in records if message[90] == 9)[91:]
    entries = [batch[start : start + 51] for start in range(131, len(batch), 51)]
    assert commit[4:36] == compute_digest(bytes(32) + compute_digest(batch) + decisions)
    assert commit[36:68] == compute_tree_root(
        [entry + decisions[15 * index : 15 * index + 15] for index, entry in enumerate(entries)]
    )

    weights = [weight for _, weight, _, _ in struct.iter_unpack(">IQHB", decisions)]
    unit = 2.0 ** -sum(weights).bit_length()
    total = 0
    for entry, weight in zip(entries, weights, strict=True):
        assert weight == int.from_bytes(entry[36:40]) * 1000 * 1000
        update = io.BytesIO(verify_message(blobs[entry[4:36]])[91 + 4 + 32 :])
        assert read_length_prefixed(update) == b"plain"
        tensors = blobs[update.read(32)]
        start = 8 + int.from_bytes(tensors[:8], "little")
        total = total + np.frombuffer(tensors, "<f4", offset=start).astype(float) * (weight * unit)
    checkpoint = io.BytesIO(commit[68 + 40 + 4 :])
    assert read_length_prefixed(checkpoint) == b"mean/1"
    assert checkpoint.read(32) == compute_digest(
        tensors[:start] + (total / (sum(weights) * unit)).astype("<f4").tobytes()
    )
