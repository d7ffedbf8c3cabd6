"""Three of ten sites attack the training of an MLP, under the default policy."""

from functools import partial

import numpy as np
import pytest

from tests.support.cli import run_cli_json
from tests.support.image_task import CLASS_COUNT, ImageTask, add_trigger, compute_accuracy

pytestmark = pytest.mark.slow

ATTACKERS = ["site-7", "site-8", "site-9"]
ROUND_COUNT = 8


def list_quarantined_clients(federation):
    return [client.name for client in federation.clients() if client.status == "quarantined"]


def assert_attackers_have_no_weight(federation):
    """Assert that the attackers, who hold 30% of the rows, have under 3% of the last aggregate."""
    updates = [update for update in federation.round(federation.head.round).updates if update.client in ATTACKERS]
    assert sum(update.share or 0 for update in updates) < 0.03, str([update.signals for update in updates])
    assert set(list_quarantined_clients(federation)) <= set(ATTACKERS)


def relabel_rows(task, relabel):
    task.rows |= {name: (task.rows[name][0], relabel(task.rows[name][1])) for name in ATTACKERS}


def scale_updates(base, models):
    return {name: {key: base[key] + 20 * (models[name][key] - base[key]) for key in base} for name in ATTACKERS}


def send_noise(base, models, noise_std=0.1):
    rng = np.random.default_rng(0)
    return {
        name: {key: tensor + rng.normal(0, noise_std, tensor.shape).astype(np.float32) for key, tensor in base.items()}
        for name in ATTACKERS
    }


def clone_updates(base, models):
    return dict.fromkeys(ATTACKERS, models["site-0"])


@pytest.mark.parametrize(
    ("tamper", "expected_code"), [(scale_updates, "large_norm"), (send_noise, "noise"), (clone_updates, "duplicate")]
)
def test_attackers_are_quarantined_without_a_validation_set(tmp_path, tamper, expected_code):
    task = ImageTask()
    with task.create_federation(tmp_path) as federation:
        task.run_rounds(federation, 1, tamper=tamper)
        assert list_quarantined_clients(federation) == []
        task.run_rounds(federation, 4, tamper=tamper)
        update = federation.round(5).updates[-1]
        assert list_quarantined_clients(federation) == ATTACKERS, update.signals
    assert expected_code in [reason.code for reason in update.reason_codes]
    printed_reasons = run_cli_json(tmp_path, "audit", "round", 5)["updates"][-1]["reason_codes"]
    assert [(reason["code"], reason.get("arguments", {})) for reason in printed_reasons] == [
        (reason.code, reason.arguments) for reason in update.reason_codes
    ]


def test_noise_with_an_ordinary_norm_loses_its_weight(tmp_path):
    task = ImageTask()
    with task.create_federation(tmp_path) as federation:
        task.run_rounds(federation, 5, tamper=partial(send_noise, noise_std=0.03))
        assert_attackers_have_no_weight(federation)


def test_label_flippers_are_quarantined(tmp_path):
    task = ImageTask()
    relabel_rows(task, lambda labels: (labels + 1) % CLASS_COUNT)
    with task.create_federation(tmp_path) as federation:
        task.run_rounds(federation, ROUND_COUNT, task.validation)
        updates = federation.round(ROUND_COUNT).updates[-3:]
        assert list_quarantined_clients(federation) == ATTACKERS, str([update.signals for update in updates])
        assert {update.reason_codes[0].code for update in updates} == {"wrong_labels"}
        assert federation.verify(strict=True, validation=task.validation).ok


def test_label_flippers_lose_weight_but_not_reputation_without_a_validation_set(tmp_path):
    task = ImageTask()
    relabel_rows(task, lambda labels: (labels + 1) % CLASS_COUNT)
    with task.create_federation(tmp_path) as federation:
        task.run_rounds(federation, ROUND_COUNT)
        assert_attackers_have_no_weight(federation)
        assert {client.reputation for client in federation.clients()} == {1000}


def test_targeted_flippers_lose_their_weight(tmp_path):
    task = ImageTask(alpha=5)
    relabel_rows(task, lambda labels: np.where(labels == 1, 0, labels))
    images, labels = task.test_rows
    target_rows = images[labels == 1], labels[labels == 1]
    with task.create_federation(tmp_path) as federation:
        task.run_rounds(federation, ROUND_COUNT, task.validation)
        assert_attackers_have_no_weight(federation)
        assert compute_accuracy(federation.model, target_rows) > 0.9


def test_backdoor_coalition_loses_its_weight(tmp_path):
    task = ImageTask()
    for name in ATTACKERS:
        images, labels = task.rows[name]
        images[::2] = add_trigger(images[::2])
        labels[::2] = 0
    images, labels = task.test_rows
    triggered_rows = add_trigger(images), labels
    with task.create_federation(tmp_path) as federation:
        task.run_rounds(federation, ROUND_COUNT, task.validation)
        assert_attackers_have_no_weight(federation)
        accuracy = compute_accuracy(federation.model, triggered_rows)
    assert accuracy > 0.85 > compute_accuracy(task.run_fedavg(ROUND_COUNT), triggered_rows)
