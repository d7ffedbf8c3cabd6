import pytest

from fedledger import Federation, Policy
from fedledger.flower import Audited, AuditedFedAvg
from tests.support.flower import LocalGrid, build_client_app, build_initial_arrays, create_site


class FakeClock:
    """Replaces the `time` module. It advances only in `sleep`, by at least 10 seconds."""

    def __init__(self):
        self.now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += max(seconds, 10)


class Deployment:
    """A federation with enrolled sites, each on a node of a local grid."""

    def __init__(self, directory, clock, sites=3, policy=None, **options):
        self.directory = directory
        self.home = directory / "server"
        self.clock = clock
        self.grid = LocalGrid(clock)
        self.app_messages = []
        self.federation = Federation.create(self.home, policy=policy or Policy(screening=False), **options)
        self.sites = {}
        self.nodes = {}
        for index in range(sites):
            self.add_site(f"site-{index}")

    def add_site(self, name, enroll=True):
        self.sites[name] = create_site(self.federation, self.directory / name, enroll)
        return self.connect(name)

    def connect(self, name):
        config = {"fedledger-site": str(self.directory / name), "partition-id": list(self.sites).index(name)}
        self.nodes[name] = self.grid.connect(build_client_app(received_messages=self.app_messages), config)
        return self.nodes[name]

    def intercept(self, name, function):
        """Put `function(message, context, app)` between the SuperLink and a site."""
        node = self.grid.nodes[self.nodes[name]]
        app = node.app
        node.app = lambda message, context: function(message, context, app)

    def run(self, rounds=1, after=None, timeout=60, should_stop=None, **options):
        """Run the strategy. `after` maps a round number of the run to a callback that follows that round."""

        def run_callback(round_number, _):
            (after or {}).get(round_number, lambda: None)()

        strategy = AuditedFedAvg(self.home, **options)
        return strategy.start(
            self.grid, build_initial_arrays(), rounds, timeout, evaluate_fn=run_callback, should_stop=should_stop
        )

    def start(self, strategy, rounds=1, arrays=None, **arguments):
        """Run `strategy` through `Audited`."""
        arrays = build_initial_arrays() if arrays is None else arrays
        return Audited(strategy, self.home).start(self.grid, arrays, rounds, **arguments)

    def set_mods(self, *mods):
        for node in self.grid.nodes.values():
            node.app = build_client_app(mods, self.app_messages)

    def list_accepted_clients(self, round_):
        with self.federation.ledger.open_view() as view:
            rows = view.audit_log.query_updates(round=round_)
            return [view.state.clients[row.entry.client].name for row in rows if row.decision.weight]

    def list_errors(self):
        return [reply.error.reason for reply in self.grid.replied if reply.has_error()]


@pytest.fixture
def deploy(tmp_path, monkeypatch):
    """Create deployments whose deadlines, Flower's among them, follow a `FakeClock`."""
    deployments = []
    clock = FakeClock()
    monkeypatch.setattr("fedledger.flower.deadline_grid.time", clock)
    monkeypatch.setattr("fedledger.flower.node_registry.time", clock)
    monkeypatch.setattr("flwr.serverapp.strategy.strategy_utils.monotonic", clock.monotonic)
    monkeypatch.setattr("flwr.serverapp.strategy.strategy_utils.sleep", clock.sleep)

    def create_deployment(**options):
        deployments.append(Deployment(tmp_path, clock, **options))
        return deployments[-1]

    yield create_deployment
    for deployment in deployments:
        deployment.federation.close()
