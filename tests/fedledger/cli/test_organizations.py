"""Three organizations with separate homes: one runs the chain, one connects to it, and one only exchanges files."""

from fedledger import Federation, Site
from tests.support.cli import run_cli, run_cli_json
from tests.support.rounds import build_constant_model, sign_update


def test_workflow_keeps_each_private_key_in_its_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_cli("north", "deploy", "--member", "north")
    for name in ("south", "west"):
        run_cli(name, "member", "request", name, "--out", f"{name}.request")
    run_cli("north", "member", "admit", "south.request", "--reason", "joins")
    run_cli("north", "member", "welcome", "welcome")
    run_cli("south", "join", "welcome")
    pending = run_cli_json("north", "member", "admit", "west.request", "--reason", "joins")
    assert pending["commands"] == {"south": f"fedledger proposal approve {pending['id'][:16]} --as south"}
    run_cli("south", *pending["commands"]["south"].split()[1:])

    for name in ("plant", "depot"):
        run_cli(name, "client", "request", name, "--out", f"{name}.request")
    run_cli("south", "client", "enroll", "plant.request", "depot.request", "--welcome", "clients")
    for name in ("plant", "depot"):
        run_cli(name, "join", "clients")
    run_cli("plant", "client", "new-key", "--out", "change")
    run_cli("south", "client", "rotate", "change", "--welcome", "rotated")
    run_cli("plant", "join", "rotated")

    with Federation.open("north") as federation:
        federation.initialise(build_constant_model(0))
        round_ = federation.open_round()
        round_.submit_all(
            [sign_update(Site("plant").client(), round_, 1), sign_update(Site("depot").client(), round_, 2)]
        )
        assert round_.close().accepted == ["plant", "depot"]
    assert run_cli_json("south", "status")["head"]["standing"] == "pending"

    ban = run_cli_json("north", "client", "ban", "depot", "--reason", "poison")
    run_cli("north", "audit", "export", "history.zip", "--with-updates")
    run_cli("west", "join", "history.zip")
    assert "--out" in run_cli("west", "proposal", "approve", ban["id"], status=2).stderr
    run_cli("west", "proposal", "approve", ban["id"], "--out", "vote")
    run_cli("west", "attest", "--out", "attestations")
    assert run_cli_json("north", "relay", "vote", "attestations")["already"] == 0
    assert run_cli_json("south", "relay", "vote") == {"landed": 0, "already": 1}

    status = run_cli_json("south", "status")
    assert (status["head"]["standing"], status["clients"], status["rehearsal"]) == (
        "final",
        {"active": 1, "banned": 1},
        False,
    )
    assert run_cli_json("south", "audit", "verify")["ok"]
    assert [len(list((tmp_path / name / "keys").iterdir())) for name in ("north", "south", "west")] == [1, 1, 1]


def test_join_rejects_unusable_bundle_and_unreachable_evidence(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_cli("north", "deploy", "--evidence", "store")
    run_cli("north", "member", "welcome", "welcome")
    run_cli("north", "audit", "export", "history.zip")
    assert "replace that connection" in run_cli("north", "join", "history.zip", status=2).stderr

    (tmp_path / "store").rename("unreachable")
    assert "no evidence" in run_cli("south", "join", "welcome", status=2).stderr
    (tmp_path / "unreachable").rename("store")

    run_cli("south", "member", "request", "south", "--out", "member.request")
    run_cli("south", "client", "request", "plant", "--out", "request")
    run_cli("south", "join", "welcome")
    assert run_cli_json("south", "status")["federation"] == Site("south").client().federation.hex()


def test_error_names_the_invalid_file_among_several(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_cli("north", "deploy")
    run_cli("plant", "client", "request", "plant", "--out", "request")
    (tmp_path / "notes.txt").write_text("not signed by anyone")
    assert "notes.txt" in run_cli("north", "client", "enroll", "request", "notes.txt", status=2).stderr
    assert "notes.txt" in run_cli("north", "model", "adopt", "notes.txt", "--reason", "x", status=2).stderr
    run_cli("north", "client", "enroll", "request", "--out", "signed")
    assert "notes.txt" in run_cli("north", "relay", "notes.txt", "signed", status=2).stderr
    assert [client["name"] for client in run_cli_json("north", "client", "list")["clients"]] == ["plant"]
