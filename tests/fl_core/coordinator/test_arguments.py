"""An invalid argument raises FedLedgerError and changes no state."""

import numpy as np
import pytest

from fedledger import Federation, FedLedgerError, Policy, export_model
from tests.support.rounds import (
    build_constant_model,
    create_federation_with_clients,
    get_constant_value,
    run_round_with_updates,
)

INVALID_CALLS = {
    "round as text": lambda f: f.rollback(to="1", reason="x"),
    "round as fraction": lambda f: f.model_at(0.5),
    "negative round": lambda f: f.round(-1),
    "log of no round": lambda f: f.log(round="1"),
    "time as text": lambda f: f.log(since="2031-05-17"),
    "no entries": lambda f: f.log(last=0),
    "names as a list": lambda f: f.ban(["a", "b"], reason="x"),
    "client for its name": lambda f: f.client(f.signer("a")),
    "member by number": lambda f: f.council.remove(0, reason="x"),
    "no one to reinstate": lambda f: f.council.reinstate(reason="x"),
    "clients as a list": lambda f: f.enroll_many(["d", "e"]),
    "policy as a dict": lambda f: f.set_policy({"rule": "median"}, reason="x"),
    "thresholds as a dict": lambda f: Policy(thresholds={"clp": 1}),
    "number as text": lambda f: Policy(trim="0.1"),
    "flag as number": lambda f: Policy(tau=True),
    "config as a string": lambda f: f.open_round(config="lr=0.1"),
    "payload as text": lambda f: f.publish("note", "text"),
    "proposal by number": lambda f: f.proposals.approve(1),
    "prune as text": lambda f: f.council.prune("1", reason="x"),
    "record as text": lambda f: f.council.repudiate(record="1", reason="x"),
    "repudiate the start": lambda f: f.council.repudiate(round=0, reason="x"),
    "no task": lambda f: f.signer("a").sign(
        None, base=build_constant_model(0), weights=build_constant_model(1), samples=1
    ),
    "index address": lambda f: Federation.create(f.ledger.home.path / "other", index="postgresql://host:port/name"),
    "attachment as text": lambda f: Federation.create(
        f.ledger.home.path / "new", build_constant_model(0), attachments={"a": "b"}
    ),
}


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    federation, _ = create_federation_with_clients(tmp_path_factory.mktemp("home"))
    run_round_with_updates(federation, {"a": 1})
    return federation


@pytest.mark.parametrize("case", INVALID_CALLS)
def test_invalid_argument_raises_and_changes_no_state(federation, case):
    before = federation.status()
    with pytest.raises(FedLedgerError):
        INVALID_CALLS[case](federation)
    assert federation.status() == before


def test_round_stays_open_after_invalid_validation_argument(tmp_path):
    round_ = create_federation_with_clients(tmp_path)[0].open_round()
    with pytest.raises(FedLedgerError, match="Validation"):
        round_.close(validation=(print, [0, 1]))
    assert round_.close().void == "no usable update"


def test_round_number_accepts_numpy_integer(tmp_path):
    federation, _ = create_federation_with_clients(tmp_path / "home")
    for value in (1, 2):
        run_round_with_updates(federation, {"a": value})
    best = np.argmax([0.1, 0.9, 0.5])
    assert get_constant_value(federation.model_at(best)) == 1
    assert (federation.round(best), federation.log(round=best)) == (federation.round(1), federation.log(round=1))
    assert export_model(federation, tmp_path / "model", round=best).round == 1
    federation.rollback(to=best, reason="best so far")
    assert federation.head.round == 1
