"""A bundle omits statement payloads by default, and the export lists what it discloses."""

import pytest

import fedledger
from fedledger import Federation, FedLedgerError, export_bundle, verify
from fedledger.detectors.alerts import Alert, record_alerts
from ledger.chains import bundle as bundles
from tests.support.cli import run_cli, run_cli_json
from tests.support.rounds import build_constant_model, create_federation_with_clients, run_round_with_updates

ALERT = Alert("192.0.2.7", "2027-01-02T03:04:05", 0.987, 0.5, "scan", "block", "capture.csv", 3)


@pytest.fixture(scope="module")
def alert_home(tmp_path_factory):
    """Round 1 follows two alert batches, and awaits the attestation of the member in the sibling home `remote`."""
    directory = tmp_path_factory.mktemp("disclosure")
    federation, _ = create_federation_with_clients(directory / "home", attachments={"columns": b"medians"})
    federation.council.admit(fedledger.request_seat(directory / "remote", "remote"), reason="joins")
    for alerts in ([ALERT], [ALERT, ALERT]):
        record_alerts(federation, alerts, 0)
    run_round_with_updates(federation, {"a": 1})
    return directory / "home"


@pytest.mark.parametrize("options", [[], ["--with-updates"]])
def test_bundle_omits_alerts_and_passes_the_audit(alert_home, tmp_path, options):
    path = tmp_path / "bundle"
    run_cli(alert_home, "audit", "export", path, *options)
    assert not any(text.encode() in path.read_bytes() for text in (ALERT.device, ALERT.time, ALERT.source))
    verdict = verify(path)
    assert verdict.ok
    assert [item.topic for item in verdict.unchecked if item.round is None] == ["left-out"]
    assert "statement payloads" in run_cli(tmp_path, "audit", "verify", path).stdout
    assert bundles.Bundle(path).manifest.version == 2


def test_with_statements_adds_alerts_in_format_version_1(alert_home, tmp_path):
    path = tmp_path / "bundle"
    exported = run_cli_json(alert_home, "audit", "export", path, "--with-updates", "--with-statements")
    assert exported["omits"] == []
    assert "each alert's device" in exported["discloses"][-1]
    assert any("the rows' labels" in item for item in exported["discloses"])
    assert verify(path, strict=True).ok
    assert bundles.Bundle(path).manifest.version == 1
    run_cli(tmp_path / "auditor", "join", path)
    assert len(run_cli_json(tmp_path / "auditor", "audit", "alerts")["alerts"]) == 3


def test_export_lists_disclosures_in_text_and_json(alert_home, tmp_path):
    exported = run_cli_json(alert_home, "audit", "export", tmp_path / "bundle")
    text = run_cli(alert_home, "audit", "export", tmp_path / "bundle").stdout
    assert all(item in text for item in exported["discloses"] + exported["omits"])
    disclosed, omitted = text.split("It omits:")
    assert all(phrase in disclosed for phrase in ("every model", "columns", "alerts: 2"))
    assert all(option in omitted for option in ("--with-updates", "--with-statements"))


def test_member_attests_from_a_bundle_without_statements(alert_home, tmp_path):
    remote_home = alert_home.with_name("remote")
    export_bundle(alert_home, tmp_path / "bundle", with_updates=True)
    run_cli(remote_home, "join", tmp_path / "bundle")
    attestations = run_cli_json(remote_home, "attest", "--out", tmp_path / "signed")["attestations"]
    assert (attestations[-1]["round"], attestations[-1]["outcome"]) == (1, "co-signed")
    assert "--with-statements" in run_cli(remote_home, "audit", "alerts").stderr
    log = run_cli_json(remote_home, "audit", "alerts")
    assert (log["alerts"], log["lost"], len(log["left_out"])) == ([], [], 2)


def test_omitted_statements_cannot_be_exported_again(alert_home, tmp_path):
    export_bundle(alert_home, tmp_path / "first")
    with pytest.raises(FedLedgerError, match="no statement payloads"):
        export_bundle(tmp_path / "first", tmp_path / "second", with_statements=True)
    assert export_bundle(tmp_path / "first", tmp_path / "second").damaged == 0


def test_lost_payload_is_a_finding_and_an_equal_attachment_is_exported(tmp_path):
    federation = Federation.create(tmp_path / "home")
    federation.publish("notes", b"also an attachment")
    federation.publish("notes", b"lost")
    federation.initialise(build_constant_model(0), {"columns": b"also an attachment"})
    federation.ledger.evidence.delete(bytes.fromhex(federation.statements("notes")[1].digest))
    export_bundle(federation, tmp_path / "default")
    assert verify(tmp_path / "default").ok
    assert export_bundle(federation, tmp_path / "full", with_statements=True).damaged == 1
    assert [finding.rule for finding in verify(tmp_path / "full").findings] == ["evidence"]
