"""The ML-BOM and the model signature, each verified by its own library."""

import hashlib
import json
import socket
import sys
from base64 import b64decode
from pathlib import Path

import numpy as np
import pytest

from fedledger import FedLedgerError, Validation, export_bundle, export_model, open_bundle
from tests.support import malicious_coordinator
from tests.support.cli import run_cli, run_cli_json

pytestmark = pytest.mark.slow


@pytest.fixture
def file(tmp_path):
    (tmp_path / "release").mkdir()
    return tmp_path / "release" / "model.safetensors"


def test_ml_bom_is_valid_and_describes_model(federation, home, file):
    from cyclonedx.model.bom import Bom
    from cyclonedx.schema import SchemaVersion
    from cyclonedx.validation.json import JsonStrictValidator

    labels = np.arange(20) % 2
    malicious_coordinator.run_round(federation, validation=Validation(lambda weights: np.eye(2)[labels], labels))
    text = Path(run_cli_json(home, "model", "export", file, "--ml-bom")["ml_bom"]).read_text()
    assert JsonStrictValidator(SchemaVersion.V1_7).validate_str(text) is None
    bom = Bom.from_json(json.loads(text))
    model = bom.metadata.component
    assert (model.type.value, model.version) == ("machine-learning-model", "2")
    assert model.hashes[0].content == hashlib.sha256(file.read_bytes()).hexdigest()
    assert [ancestor.version for ancestor in model.pedigree.ancestors] == ["0", "1"]
    metrics = model.model_card.quantitative_analysis.performance_metrics
    assert {metric.type: float(metric.value) for metric in metrics} == federation.round(2).quality
    assert "[pending]" in model.model_card.considerations.technical_limitations[0]
    assert [item.name for item in bom.components if item.type.value == "data"] == list(malicious_coordinator.CLIENTS)
    assert "scaler" in [item.name for item in bom.components]


def test_model_signing_verifies_signature_offline(federation, file, monkeypatch):
    import model_signing

    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("a connection was attempted"))
    south_key = Path(export_model(federation.as_member("south"), file, signature=True).signature_key).read_bytes()
    first_key = Path(export_model(federation, file, round=0, signature=True).signature_key).read_bytes()
    result = export_model(federation, file, ml_bom=True, signature=True)
    assert south_key != first_key == Path(result.signature_key).read_bytes()

    config = model_signing.verifying.Config().use_elliptic_key_verifier(public_key=result.signature_key)
    config.verify(file, result.signature)
    predicate = json.loads(b64decode(json.loads(Path(result.statement).read_text())["payload"]))["predicate"]
    assert predicate["related_files"] == {
        path.name: hashlib.sha256(path.read_bytes()).hexdigest()
        for path in map(Path, (result.ml_bom, result.signature_key))
    }
    file.write_bytes(file.read_bytes() + b" ")
    with pytest.raises(ValueError, match="mismatch"):
        config.verify(file, result.signature)


def test_home_without_key_writes_bom_but_refuses_signature(federation, file, tmp_path):
    export_bundle(federation, tmp_path / "history.zip")
    with open_bundle(tmp_path / "history.zip") as reader:
        with pytest.raises(FedLedgerError, match="no member's key"):
            export_model(reader, file, signature=True)
        assert not list(file.parent.iterdir())
        assert Path(export_model(reader, file, round=0, ml_bom=True).ml_bom).exists()


def test_missing_extra_is_named_before_any_file_is_written(home, file, monkeypatch):
    monkeypatch.delitem(sys.modules, "fedledger.interoperability.openssf", raising=False)
    monkeypatch.setitem(sys.modules, "model_signing", None)
    assert ".[supply-chain]" in run_cli(home, "model", "export", file, "--signature", status=2).stderr
    assert not list(file.parent.iterdir())
