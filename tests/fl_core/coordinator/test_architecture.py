"""Adoption of a model with other tensors."""

import numpy as np
import pytest
from msgspec.structs import replace

from fedledger import FedLedgerError, Policy
from fedledger.files import read_model
from fl_core.model import checkpoints, tensors
from ledger.records.actions import AdoptCheckpoint
from ledger.records.parts import ARCHITECTURE_RULE, Attachment
from tests.support.cli import run_cli
from tests.support.rounds import create_federation_with_clients, run_round_with_updates

NEW_MODEL = {"z": np.zeros((20, 10), np.float32), "a": np.zeros(20, np.float32)}


def train_round(federation, scale, names="abcd"):
    random = np.random.default_rng(federation.status().rounds)
    model = federation.model
    updates = {
        name: {
            key: (value + scale * (1 + random.random(value.shape))).astype(np.float32) for key, value in model.items()
        }
        for name in names
    }
    return run_round_with_updates(federation, updates)


def read_previous_signals(federation):
    with federation.ledger.open_view() as view:
        version = federation.policy.screening_version
        return view.records.signal_history.read_signals(federation.ledger.evidence, range(4), version)


def test_new_architecture_keeps_clients_and_drops_attachments(tmp_path):
    policy = Policy(optimiser="adam")
    federation, _ = create_federation_with_clients(tmp_path, "abcd", policy=policy, attachments={"old": b"1"})
    train_round(federation, 1)
    federation.ban("d", reason="test")
    clients = federation.clients()
    with pytest.raises(FedLedgerError, match="new_architecture=True"):
        federation.council.adopt(NEW_MODEL, reason="test")

    federation.council.adopt(NEW_MODEL, new_architecture=True, attachments={"new": b"2"}, reason="test")
    assert federation.clients() == clients
    assert federation.attachment(checkpoints.OPTIMIZER_ATTACHMENT) is None
    result = train_round(federation, 1)
    assert result.accepted == ["a", "b", "c"]
    assert list(result.model) == ["z", "a"]
    assert (federation.attachment("old"), federation.attachment("new")) == (None, b"2")
    verdict = federation.verify()
    assert verdict.ok
    assert [(item.topic, item.round) for item in verdict.unchecked] == [("adopted", 2)]


@pytest.mark.slow
@pytest.mark.parametrize("screening_version", [1, 2])
def test_screening_history_restarts_with_each_architecture(tmp_path, screening_version):
    federation, _ = create_federation_with_clients(tmp_path, "abcd", policy=Policy(screening_version=screening_version))
    train_round(federation, 0.001)
    train_round(federation, 0.001)
    federation.rollback(to=1, reason="test")
    assert len(read_previous_signals(federation)) == 4

    federation.council.adopt(NEW_MODEL, new_architecture=True, reason="test")
    assert not read_previous_signals(federation)
    train_round(federation, 10)
    assert [update.score for update in federation.round(4).updates] == [1000] * 4
    assert len(read_previous_signals(federation)) == 4

    federation.rollback(to=1, reason="test")
    assert not read_previous_signals(federation)
    assert list(train_round(federation, 0.001).model) == ["w"]
    assert federation.verify().ok


@pytest.mark.slow
def test_recovery_starts_from_adopted_architecture(tmp_path):
    federation, _ = create_federation_with_clients(tmp_path, "abcd")
    train_round(federation, 1)
    federation.council.adopt(NEW_MODEL, new_architecture=True, reason="test")
    train_round(federation, 1, "abc")
    recovery = federation.forensics.recover("c")
    assert (recovery.parent, recovery.rounds) == (2, [3])
    assert list(federation.model) == ["z", "a"]
    assert federation.forensics.sybils() == []
    assert federation.verify().ok


def test_audit_reports_new_architecture_with_optimizer_state(tmp_path):
    federation, _ = create_federation_with_clients(tmp_path)
    checkpoint, blobs = checkpoints.build_standalone_checkpoint(0, ARCHITECTURE_RULE, NEW_MODEL, {})
    state = Attachment(checkpoints.OPTIMIZER_ATTACHMENT, checkpoint.model)
    forged = replace(checkpoint, attachments=(state, *checkpoint.attachments))
    federation.proposals.propose([AdoptCheckpoint(forged)], "test", blobs=blobs)
    (finding,) = federation.verify().findings
    assert "cannot have the attachment" in finding.detail


def test_adopt_command_takes_new_architecture_and_attachments(tmp_path):
    federation, _ = create_federation_with_clients(tmp_path / "home")
    (tmp_path / "model.safetensors").write_bytes(tensors.encode(NEW_MODEL))
    (tmp_path / "vocabulary").write_bytes(b"a b")
    command = ("model", "adopt", tmp_path / "model.safetensors", "--reason", "test")
    attachment = ("--attach", "vocabulary", tmp_path / "vocabulary")
    assert "--new-architecture" in run_cli(tmp_path / "home", *command, *attachment, status=2).stderr
    run_cli(tmp_path / "home", *command, "--new-architecture", *attachment)
    assert federation.model.keys() == NEW_MODEL.keys()
    assert federation.attachment("vocabulary") == b"a b"


def test_model_file_of_a_list_is_read_in_index_order(tmp_path):
    path = tmp_path / "model.safetensors"
    path.write_bytes(tensors.encode([np.array(index) for index in range(12)]))
    assert list(read_model(path).values()) == list(range(12))
