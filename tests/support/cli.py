import json

from click.testing import CliRunner

from fedledger.cli.main import main


def run_cli(home, *arguments, status=0, env=None):
    """Run a command on `home`, and assert that it exits with `status` and raises no unexpected exception."""
    env = {"FEDLEDGER_TRACEBACK": "1"} | (env or {})
    result = CliRunner().invoke(main, ["--home", str(home), *map(str, arguments)], catch_exceptions=False, env=env)
    assert "Error: Unexpected " not in result.stderr, result.output
    assert result.exit_code == status, result.output
    return result


def run_cli_json(home, *arguments, **options):
    return json.loads(run_cli(home, *arguments, "--json", **options).stdout)
