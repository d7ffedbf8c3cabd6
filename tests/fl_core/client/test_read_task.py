"""A site's verification of a task, in `Site.read_task` and when its client signs."""

import pytest

from fedledger import DecodeError, RuleViolationError, SignatureError, Site, TrainingTask
from ledger.crypto.keys import SigningKey
from ledger.records.messages import Task
from ledger.records.signed import create_signed_message, parse_signed_message
from tests.support.rounds import build_constant_model, create_federation_with_clients, sign_update

MODEL = build_constant_model(0)


@pytest.fixture
def federation(tmp_path):
    return create_federation_with_clients(tmp_path / "home", "a")[0]


@pytest.fixture
def site(federation, tmp_path):
    site = Site(tmp_path / "site")
    federation.registry.enroll_requests([site.request("remote")])
    site.join(federation.registry.welcome())
    return site


def forge_task(federation, task):
    body = parse_signed_message(task, Task).body
    return bytes(create_signed_message(body, federation.ledger.federation, SigningKey()))


def test_read_task_returns_config_and_stores_receipt(federation, site):
    round_ = federation.open_round(config={"lr": 0.1, "epochs": 2}, sealed=True)
    expected = TrainingTask(1, {"epochs": 2, "lr": 0.1}, round_.config, sealed=True)
    assert site.read_task(round_.task, model=round_.model, config=round_.config) == expected
    assert site.read_task(round_.task, model=round_.model, config={"epochs": 2, "lr": 0.1}) == expected
    assert [path.read_bytes() for path in (site.directory / "receipts").iterdir()] == [round_.task]
    round_.submit(sign_update(site.client(), round_, 1))
    assert round_.close().accepted == ["remote"]


def test_read_task_rejects_altered_input_and_replay(federation, site):
    first = federation.open_round(config={"lr": 1}).task
    with pytest.raises(SignatureError, match="configuration"):
        site.read_task(first, model=MODEL, config={"lr": 2})
    with pytest.raises(SignatureError, match="model"):
        site.read_task(first, model=build_constant_model(1), config={"lr": 1})
    with pytest.raises(SignatureError, match="coordinator"):
        site.read_task(forge_task(federation, first), model=MODEL, config={"lr": 1})
    with pytest.raises(DecodeError, match="history"):
        site.read_task(first, model=MODEL, config={"lr": 1}, history=b"text")
    site.read_task(first, model=MODEL, config={"lr": 1})
    site.read_task(federation.open_round().task, model=MODEL)
    with pytest.raises(RuleViolationError, match="replay"):
        site.read_task(first, model=MODEL, config={"lr": 1})


def test_client_refuses_task_of_other_federation(site, tmp_path):
    other, _ = create_federation_with_clients(tmp_path / "other", "a")
    with other.open_round(sealed=True) as round_, pytest.raises(SignatureError, match="another federation"):
        sign_update(site.client(), round_, 1)


def test_client_refuses_forged_task(federation, site):
    task = federation.open_round().task
    options = {"base": MODEL, "weights": build_constant_model(1), "samples": 1}
    with pytest.raises(SignatureError, match="coordinator"):
        site.client().sign(task[:-1] + bytes([task[-1] ^ 1]), **options)
    site.read_task(task, model=MODEL)
    with pytest.raises(SignatureError, match="coordinator"):
        site.client().sign(forge_task(federation, task), **options)


def test_new_coordinator_key_is_verified_by_history(federation, site, caplog):
    federation.council.rotate_own_key()
    round_ = federation.open_round()
    assert round_.submit(sign_update(site.client(), round_, 1))
    assert "is unverified" in caplog.text
    with pytest.raises(SignatureError, match="coordinator"):
        site.read_task(round_.task, model=MODEL)
    assert site.read_task(round_.task, model=MODEL, history=federation.export_coordinator_history()).round == 1
