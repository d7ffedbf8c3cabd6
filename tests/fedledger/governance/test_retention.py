"""Deletion of superseded and intermediate models by a retention rule."""

import random

import numpy as np
import pytest

from fedledger import FedLedgerError, Policy, attest, export_bundle, export_model, verify
from fl_core.model.checkpoints import OPTIMIZER_ATTACHMENT, get_checkpoint
from ledger.records.commands import Propose
from ledger.records.prune_codes import RetentionRule, WithdrawalRule, parse_prune_code
from ledger.records.references import list_model_digests
from tests.support.cli import run_cli
from tests.support.malicious_coordinator import intercept_commands
from tests.support.rounds import (
    create_federation_with_clients,
    get_constant_value,
    run_round_with_updates,
    sign_update,
)


def run_rounds(federation, round_count):
    """Give each round a model that is neither an update nor another round's model."""
    for _ in range(round_count):
        value = 10 * (federation.status().rounds + 1)
        run_round_with_updates(federation, {"a": value - 1, "b": value + 1})


def create_trained_federation(home, round_count, **options):
    federation, _ = create_federation_with_clients(home, **options)
    run_rounds(federation, round_count)
    return federation


def get_checkpoints(federation):
    with federation.ledger.open_view() as view:
        numbers = range(view.state.progress.latest + 1)
        return {
            number: get_checkpoint(view.state, number) for number in numbers if view.state.rounds[number].checkpoint
        }


def list_stored_models(federation):
    return [
        number
        for number, checkpoint in get_checkpoints(federation).items()
        if all(federation.ledger.evidence.read(digest) for digest in list_model_digests(checkpoint))
    ]


@pytest.mark.slow
def test_intermediate_models_are_deleted_and_every_reader_explains_it(tmp_path):
    home = tmp_path / "home"
    federation = create_trained_federation(home, 6)
    output = run_cli(home, "prune", "--through", 5, "--keep-every", 3, "--reason", "disk").stdout
    assert "delete the intermediate models whose round is not a multiple of 3, through round 5" in output
    assert list_stored_models(federation) == [0, 3, 5, 6]

    assert export_bundle(federation, tmp_path / "bundle", with_updates=True).damaged == 0
    for verdict in (federation.verify(), verify(tmp_path / "bundle")):
        assert (verdict.ok, verdict.rests_on.recomputed) == (True, [6])
        assert {item.topic for item in verdict.unchecked} == {"pruned"}
    for read_model in (
        lambda: federation.model_at(4),
        lambda: federation.rollback(4, reason="back"),
        lambda: federation.council.adopt(federation.model, parent=4, reason="external"),
        lambda: export_model(federation, tmp_path / "model.safetensors", round=4),
    ):
        with pytest.raises(FedLedgerError, match=r"pruned the model of round 4.* still stored is round 3"):
            read_model()
    assert export_model(federation, tmp_path / "model.safetensors").releasability.releasable
    federation.ledger.evidence.delete(get_checkpoints(federation)[3].model)
    assert ("evidence", 3) in {(finding.rule, finding.round) for finding in federation.verify().findings}


def test_superseded_models_and_their_optimizer_state_are_deleted_after_their_tensors(tmp_path):
    federation = create_trained_federation(tmp_path, 4, policy=Policy(screening=False, optimiser="momentum"))
    federation.rollback(2, reason="back")
    federation.council.prune(4, reason="tensors")
    assert list_stored_models(federation) == [0, 1, 2, 3, 4]
    assert federation.council.prune(4, reason="models", superseded=True).executed
    assert list_stored_models(federation) == [0, 1, 2]
    optimizer_state = get_checkpoints(federation)[4].get_attachment_digests()[OPTIMIZER_ATTACHMENT]
    assert federation.ledger.evidence.read(optimizer_state) is None
    with pytest.raises(FedLedgerError, match="selects no model"):
        federation.council.prune(4, reason="again", superseded=True)
    run_rounds(federation, 1)
    assert federation.verify().ok


@pytest.mark.slow
def test_rule_keeps_the_head_at_execution_and_the_open_round_commits(tmp_path):
    federation = create_trained_federation(tmp_path, 4, members=("north", "south"))
    south = federation.as_member("south")
    attest(south)
    proposal = federation.council.prune(4, reason="disk", superseded=True, keep_every=100)
    south.proposals.approve(federation.rollback(2, reason="back").id)
    pending_rollback = federation.rollback(3, reason="undecided")
    round_ = federation.open_round()
    south.proposals.approve(proposal.id)
    round_.submit(sign_update(federation.signer("a"), round_, 77))
    assert get_constant_value(round_.close().model) == 77
    assert list_stored_models(federation) == [0, 2, 3, 5]
    assert south.proposals.approve(pending_rollback.id).executed
    assert (get_constant_value(federation.model), federation.verify().ok) == (30, True)


def test_latest_releasable_model_is_kept_during_calibration(tmp_path):
    federation = create_trained_federation(tmp_path, 2)
    for _ in range(2):
        run_round_with_updates(federation, {"a": 3, "c": federation.head.round + 0.25})
    federation.forensics.recover("c", calibration_rounds=1)
    federation.council.prune(5, reason="disk", superseded=True, keep_every=100)
    assert list_stored_models(federation) == [0, 2, 5]
    assert federation.verify().ok


def test_base_of_retained_partial_models_is_kept(tmp_path):
    def build_model(frozen, trained):
        return {"frozen": np.full(100, frozen, np.float32), "w": np.full(4, trained, np.float32)}

    federation, _ = create_federation_with_clients(tmp_path, model=build_model(0, 0))
    for value in (10, 20, 30):
        run_round_with_updates(federation, {"a": build_model(1, value - 1), "b": build_model(1, value + 1)})
    federation.council.prune(3, reason="disk", keep_every=100)
    assert list_stored_models(federation) == [0, 1, 3]
    assert (get_constant_value(federation.model), federation.verify().ok) == (30, True)


def test_rule_with_a_forged_approval_deletes_nothing(tmp_path, caplog):
    federation = create_trained_federation(tmp_path, 3, members=("north", "south"))
    south = federation.as_member("south")
    attest(south)
    south.proposals.approve(federation.council.prune(3, reason="tensors").id)
    with intercept_commands(federation, forge=(Propose,)):
        proposal = federation.council.prune(3, reason="models", keep_every=100)
    assert south.proposals.approve(proposal.id).executed
    assert list_stored_models(federation) == [0, 1, 2, 3]
    assert "deletes nothing" in caplog.text


@pytest.mark.parametrize("keep_every", [0, -1, 1.5, "2", 1 << 32])
def test_invalid_keep_every_raises(tmp_path, keep_every):
    with pytest.raises(FedLedgerError, match="keep_every must be"):
        create_federation_with_clients(tmp_path)[0].council.prune(0, reason="disk", keep_every=keep_every)


def test_prune_code_is_only_a_well_formed_last_word():
    for rule in (WithdrawalRule(0), RetentionRule(7, True, 3)):
        code = rule.format_code()
        assert parse_prune_code(f"reason {code}") == rule
        assert not any(map(parse_prune_code, (f"{code} reason", f"{code}\n", f"x{code}", code.replace("/1", "/2"))))
    assert parse_prune_code(RetentionRule(7, True, 0).format_code()) is None


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_random_history_keeps_its_head_and_passes_the_audit(tmp_path, seed):
    rng = random.Random(seed)
    federation = create_trained_federation(tmp_path, 3)
    for _ in range(5):
        run_rounds(federation, rng.randint(1, 3))
        if rng.random() < 0.5:
            federation.rollback(rng.choice(list_stored_models(federation)), reason="back")
        head = get_constant_value(federation.model)
        through = federation.status().rounds - rng.randint(0, 1)
        try:
            federation.council.prune(
                through, reason="disk", superseded=rng.random() < 0.5, keep_every=rng.randint(1, 4)
            )
        except FedLedgerError as error:
            assert "final and unpruned" in str(error)
        assert (get_constant_value(federation.model), federation.verify().ok) == (head, True)
