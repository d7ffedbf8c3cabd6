"""Honest sites that train an MLP keep their reputation and their weight under the default policy."""

import numpy as np
import pytest

from fedledger import Validation
from tests.support.image_task import CLASS_COUNT, ImageTask, compute_accuracy, compute_logits

pytestmark = pytest.mark.slow
with_and_without_validation = pytest.mark.parametrize("is_validated", [True, False], ids=["validated", "unvalidated"])


@with_and_without_validation
def test_site_with_93_percent_of_the_rows_keeps_its_weight_and_is_not_clipped(tmp_path, is_validated):
    task = ImageTask([1860, 35, 35, 35, 35], alpha=10)
    with task.create_federation(tmp_path) as federation:
        task.run_rounds(federation, 4, task.validation if is_validated else None)
        for number in range(1, 5):
            update = federation.round(number).updates[0]
            assert (update.score, update.reason_codes) == (1000, []), update
            assert update.share >= 0.929


@with_and_without_validation
def test_two_large_and_four_tiny_sites_match_fedavg(tmp_path, is_validated):
    task = ImageTask([600, 600, 20, 20, 20, 20])
    with task.create_federation(tmp_path) as federation:
        task.run_rounds(federation, 3, task.validation if is_validated else None)
        expected_accuracy = compute_accuracy(task.run_fedavg(3), task.test_rows)
        assert compute_accuracy(federation.model, task.test_rows) >= expected_accuracy - 0.02 > 0.6
        assert {client.status for client in federation.clients()} == {"active"}


@with_and_without_validation
def test_site_with_inverted_digits_is_not_quarantined(tmp_path, is_validated):
    from sklearn.datasets import load_digits

    digits, classes = load_digits(n_class=CLASS_COUNT, return_X_y=True)
    *parts, held_out = np.array_split(np.random.RandomState(0).permutation(len(classes)), 7)
    task = ImageTask()
    task.rows = {f"site-{index}": (digits[part] / 16, classes[part]) for index, part in enumerate(parts)}
    task.validation = Validation(lambda weights: compute_logits(weights, digits[held_out] / 16), classes[held_out])
    images, labels = task.rows["site-5"]
    task.rows["site-5"] = 1 - images, labels
    with task.create_federation(tmp_path) as federation:
        task.run_rounds(federation, 8, task.validation if is_validated else None)
        updates = [federation.round(number).updates[5] for number in range(1, 9)]
        assert {update.status for update in updates} == {"active"}, str([update.signals for update in updates])


@pytest.mark.parametrize("site_count", [1, 2])
def test_one_or_two_sites_get_full_scores(tmp_path, site_count):
    task = ImageTask([400, 50][:site_count], alpha=0.5)
    with task.create_federation(tmp_path) as federation:
        task.run_rounds(federation, 4, task.validation)
        assert {update.score for number in range(1, 5) for update in federation.round(number).updates} == {1000}
        assert federation.verify(strict=True, validation=task.validation).ok
