import hashlib
import json

import numpy as np
import pytest
import safetensors.numpy
from securesystemslib.dsse import Envelope
from securesystemslib.exceptions import VerificationError
from securesystemslib.signer import Key

from fedledger import attest, audit_model, export_bundle, export_model, open_bundle
from tests.support import malicious_coordinator
from tests.support.cli import run_cli, run_cli_json


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.safetensors"


def test_export_has_model_digest_and_statement_that_securesystemslib_verifies(federation, home, file):
    exported = run_cli_json(home, "model", "export", file)
    assert hashlib.sha256(file.read_bytes()).hexdigest() == exported["model"] == federation.head.model
    assert exported["standing"] == "pending"
    public_key = json.loads(file.with_name(file.name + ".key.json").read_text())
    key = Key.from_dict(public_key.pop("keyid"), public_key)
    envelope = Envelope.from_dict(json.loads(file.with_name(file.name + ".intoto.json").read_text()))
    assert list(envelope.verify([key], 1)) == [federation.verify().rests_on.members["north"]]
    statement = json.loads(envelope.payload)
    assert statement["subject"] == [{"name": file.name, "digest": {"sha256": exported["model"]}}]
    assert [client["name"] for client in statement["predicate"]["contributors"]] == list(malicious_coordinator.CLIENTS)
    assert [ancestor["round"] for ancestor in statement["predicate"]["lineage"]] == [0, 1]
    assert statement["predicate"]["policy"]["rule"] == "mean"
    envelope.payload += b" "
    with pytest.raises(VerificationError):
        envelope.verify([key], 1)


def test_exporting_disputed_model_or_descendant_requires_force(federation, home, file):
    malicious_coordinator.run_forged_model_round(federation)
    malicious_coordinator.run_round(federation)
    attest(federation.as_member("south"))
    for options in ([], ["--round", 2]):
        assert "Round 2 is disputed" in run_cli(home, "model", "export", file, *options, status=2).output
    assert "no round 9" in run_cli(home, "model", "export", file, "--round", 9, status=2).output
    assert not file.exists()
    assert run_cli_json(home, "model", "export", file, "--round", 1)["standing"] == "final"
    assert run_cli_json(home, "audit", "model", file)["ok"]
    assert run_cli_json(home, "model", "export", file, "--force")["doubtful"] == [2]
    assert run_cli_json(home, "audit", "model", file, status=1)["verdict"]["findings"][0]["rule"] == "aggregate"


def test_model_audit_reports_checkpoint_contributors_and_decisions(federation, home, file, tmp_path):
    export_model(federation, tmp_path / "old.safetensors")
    malicious_coordinator.approve_proposal(federation, federation.rollback(0, ban="eve", reason="poison"))
    malicious_coordinator.run_round(federation)
    safetensors.numpy.save_file(federation.model, file, metadata={"saved": "again"})
    export_bundle(federation, tmp_path / "bundle.zip")
    audit = run_cli_json(
        tmp_path / "nowhere", "audit", "model", file, "--client", "eve", "--bundle", tmp_path / "bundle.zip"
    )
    assert (audit["checkpoint"]["round"], audit["checkpoint"]["place"], audit["client"]["included"]) == (
        2,
        "head",
        False,
    )
    assert audit["checkpoint"]["decisions"][0]["approved_by"] == ["north", "south"]
    text = run_cli(home, "audit", "model", tmp_path / "old.safetensors", "--client", "eve").stdout
    assert "superseded" in text and "The updates of eve are in it, from rounds 1." in text


def test_unknown_model_fails_and_other_file_is_rejected(home, file):
    safetensors.numpy.save_file({"w": np.ones(3)}, file)
    assert "is not a checkpoint" in run_cli(home, "audit", "model", file, status=1).stdout
    assert "no client named" in run_cli(home, "audit", "model", file, "--client", "zed", status=2).output
    file.write_text("a,b\n")
    assert "Give a safetensors file" in run_cli(home, "audit", "model", file, status=2).output


def test_client_inclusion_is_unknown_for_adopted_model(federation, file):
    adopted = federation.council.adopt(
        {"w": np.ones(malicious_coordinator.MODEL_SIZE, np.float32)}, parent=0, reason="repaired"
    )
    malicious_coordinator.approve_proposal(federation, adopted)
    export_model(federation, file)
    assert audit_model(federation, file, client="eve").client.included is None


def test_export_without_key_writes_no_statement(federation, file, tmp_path):
    export_bundle(federation, tmp_path / "bundle.zip")
    with open_bundle(tmp_path / "bundle.zip") as copy:
        assert export_model(copy, file).statement is None
    assert hashlib.sha256(file.read_bytes()).hexdigest() == federation.head.model


@pytest.mark.slow
def test_torch_file_is_loaded_with_weights_only(federation, home, tmp_path):
    import torch

    path = tmp_path / "model.pt"
    weights = {name: torch.tensor(value) for name, value in federation.model.items()}
    for saved in (weights, {"epoch": 3, "state_dict": weights}):
        torch.save(saved, path)
        assert run_cli_json(home, "audit", "model", path)["checkpoint"]["round"] == 1
    torch.save(torch.nn.Linear(2, 2), path)
    assert "weights alone" in run_cli(home, "audit", "model", path, status=2).output
