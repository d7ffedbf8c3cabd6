"""Sample caps: none by default, visible when they bind, and changed by proposal."""

import pytest

from fedledger import Federation, FedLedgerError, Policy, Site
from tests.support.cli import run_cli
from tests.support.models import add_noise
from tests.support.rounds import UNSCREENED, build_constant_model, get_constant_value, sign_update


def run_round(federation, samples, build_weights=float):
    """Run a round in which client number n sends `build_weights(n)`. Return its result and the updates."""
    with federation.open_round() as round_:
        for index, (name, count) in enumerate(samples.items()):
            round_.submit(sign_update(federation.signer(name), round_, build_weights(index), count))
        result = round_.close()
    return result, federation.round(result.number).updates


def test_shares_follow_sample_counts_by_default(tmp_path):
    samples = {"a": 2_000_000, "b": 1_500_000, "c": 100_000, "d": 100_000}
    model = {"w": build_constant_model(0)["w"].repeat(64).reshape(16, 16)}
    with Federation.create(tmp_path, model) as federation:
        for name in samples:
            federation.enroll(name)
        result, updates = run_round(federation, samples, lambda index: {"w": add_noise(model["w"] + 0.01, index)})
    assert [round(100 * update.share) for update in updates] == [54, 41, 3, 3]
    assert result.capped == {}


def test_remote_client_requests_no_cap_by_default(tmp_path):
    with Federation.create(tmp_path / "home") as federation:
        federation.registry.enroll_requests([Site(tmp_path / "site").request("a")])
        assert federation.client("a").max_samples == (1 << 30) - 1


@pytest.mark.parametrize(("new_cap", "counted_samples"), [(None, 900), (300, 300), (25, 25), (100, 100)])
def test_changed_cap_sets_the_weight_and_audits(tmp_path, new_cap, counted_samples):
    samples = {"a": 100, "b": 900}
    with Federation.create(tmp_path, build_constant_model(0), UNSCREENED) as federation:
        federation.enroll_many({"a": None, "b": 100})
        result, updates = run_round(federation, samples)
        assert (get_constant_value(result.model), result.capped) == (0.5, {"b": 100})
        assert [update.reason for update in updates] == ["", "sample cap: 100 of 900 samples count"]

        federation.council.set_sample_cap("b", new_cap, reason="the site's size changed")
        federation.set_policy(Policy(screening=False, rate=100), reason="keeps the changed cap")
        result, updates = run_round(federation, samples)
        expected_share = pytest.approx(counted_samples / (100 + counted_samples))
        assert get_constant_value(result.model) == expected_share
        assert updates[1].share == expected_share
        assert result.capped == ({"b": new_cap} if new_cap else {})
        assert federation.verify(strict=True).ok


def test_invalid_cap_or_earlier_version_is_rejected(tmp_path):
    with Federation.create(tmp_path, policy=Policy(aggregation_version=1)) as federation:
        federation.enroll("a")
        with pytest.raises(FedLedgerError, match="fedledger upgrade"):
            federation.council.set_sample_cap("a", 5, reason="test")
        federation.set_policy(Policy(), reason="test")
        for cap in (0, 1 << 30, 2.5):
            with pytest.raises(FedLedgerError, match="sample_caps must be"):
                federation.council.set_sample_cap("a", cap, reason="test")


def test_cap_command_round_trips_through_the_policy_file(tmp_path):
    home = tmp_path / "home"
    name = 'St. "Mary" é'
    with Federation.create(home) as federation:
        federation.enroll(name, 100)
        run_cli(home, "client", "cap", name, "--max-samples", 7, "--reason", "test")
        assert federation.client(name).max_samples == 7
        (tmp_path / "policy.toml").write_text(run_cli(home, "policy", "show").output)
        assert Policy.from_file(tmp_path / "policy.toml").sample_caps == {name: 7}
        run_cli(home, "client", "cap", name, "--remove", "--reason", "test")
        assert federation.client(name).max_samples == (1 << 30) - 1


def test_pending_cap_cannot_revert_another(tmp_path):
    with Federation.create(tmp_path, members=["north", "south"]) as federation:
        north = federation.as_member("north")
        south = federation.as_member("south")
        north.enroll_many({"a": 100, "b": 100})
        first, second = (north.council.set_sample_cap(name, 200, reason="test") for name in "ab")
        assert south.proposals.approve(first.id).executed
        with pytest.raises(FedLedgerError, match="would revert"):
            south.proposals.approve(second.id)
        south.proposals.approve(north.council.set_sample_cap("b", 200, reason="test").id)
        assert [client.max_samples for client in federation.clients()] == [200, 200]
