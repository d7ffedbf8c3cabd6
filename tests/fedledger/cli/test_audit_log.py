"""The audit log commands, output escaping, error messages and help texts."""

import csv
import io
from unittest.mock import patch

import numpy as np
import pytest

from fedledger import Policy
from fedledger.cli.main import main
from tests.fedledger.cli.command_tree import list_leaf_commands
from tests.support.cli import run_cli, run_cli_json
from tests.support.rounds import create_federation_with_clients, run_round_with_updates

MALICIOUS_NAME = "=cmd|'[red]\x1b[31m\n<b>"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    with patch("fedledger.governance.registry.check_name"):  # the rules accept control characters in a name
        federation, _ = create_federation_with_clients(home, ["a", MALICIOUS_NAME], policy=Policy())
    for number in range(1, 5):
        run_round_with_updates(federation, {"a": number, MALICIOUS_NAME: np.nan})
    federation.rollback(to=2, reason="@SUM(1)\x07")
    return home


def test_log_filters_by_round_client_kind_and_time(home):
    def list_entries(*filters):
        return [(entry["kind"], entry["round"]) for entry in run_cli_json(home, "audit", "log", *filters)["entries"]]

    assert list_entries("--round", 1) == [("open", 1), ("update", 1), ("reject", 1), ("commit", 1)]
    assert list_entries("--client", "a", "--last", 2) == [("update", 3), ("update", 4)]
    assert list_entries("--kind", "ROLLBACK", "--kind", "status") == [("status", 2), ("status", 4), ("rollback", 2)]
    today = run_cli_json(home, "audit", "log")["entries"][-1]["time"][:10]
    assert list_entries("--until", today) == list_entries("--since", "2001-01-01T00:00+02:00") == list_entries()
    assert list_entries("--until", "2001-01-01") == list_entries("--since", "2999-01-01", "--client", "a") == []


def test_audit_client_explains_quarantine(home):
    text = run_cli(home, "audit", "client", MALICIOUS_NAME).output
    assert "quarantined since round 4" in text
    assert "In 4 of them: tensor 'w' is not finite" in text


def test_user_text_is_escaped_in_tables_and_csv(home):
    for command in (["audit", "log"], ["audit", "round", 1], ["client", "list"], ["audit", "client", MALICIOUS_NAME]):
        output = run_cli(home, *command).output
        assert r"[red]\x1b[31m\n<b>" in output
        assert not {"\x1b", "\x07"} & set(output)
    rows = list(csv.reader(io.StringIO(run_cli(home, "audit", "log", "--format", "csv").stdout)))
    assert any("cmd" in cell for row in rows for cell in row)
    assert not [cell for row in rows for cell in row if cell.startswith(("=", "+", "-", "@"))]
    assert run_cli_json(home, "client", "list")["clients"][1]["name"] == MALICIOUS_NAME


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["audit", "round", 99], "rounds run from 0 to 4"),
        (["audit", "client", "aa"], "Did you mean 'a'"),
        (["audit", "log", "--kind", "comit"], "commit"),
        (["audit", "log", "--since", "01/02/2024"], "year first"),
        (["rollback", "--reason", "x"], "rollback target"),
        (["proposal", "approve", "abcdef"], "proposal list"),
        (["client", "ban", "a", "--reason", "x", "--as", "nobody"], "The members are: founder"),
        (["deploy"], "already holds"),
    ],
)
def test_error_message_includes_advice(home, arguments, expected_message):
    result = run_cli(home, *arguments, status=2)
    assert expected_message in result.stderr
    assert result.stdout == ""


def test_every_command_has_help_and_json():
    for path, command in list_leaf_commands(main):
        assert command.help, path
        assert any("--json" in parameter.opts for parameter in command.params), path


def test_status_does_not_create_missing_home(tmp_path):
    assert "fedledger deploy" in run_cli(tmp_path / "absent", "status", status=2).stderr
    assert not (tmp_path / "absent").exists()


def test_policy_file_round_trips(tmp_path):
    file = tmp_path / "policy.toml"
    file.write_bytes('\ufeffobserve_only = true\r\nrule = "median"\r\n'.encode())
    run_cli(tmp_path / "home", "deploy", "--policy", file)
    file.write_text(run_cli(tmp_path / "home", "policy", "show").stdout)
    assert Policy.from_file(file) == Policy(observe_only=True, rule="median")
    file.write_text("observe = true")
    assert "observe_only" in run_cli(tmp_path / "home", "policy", "set", file, "--reason", "x", status=2).stderr
