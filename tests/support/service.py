"""Members in separate homes whose services run in this process, on loopback ports that the system selects."""

import time
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import fedledger
from fedledger import Federation
from fedledger.service import ServiceSettings, run_service
from ledger.remote.peers import read_peer_list
from ledger.storage.record_log import RecordLog
from tests.support.rounds import UNSCREENED, build_constant_model


def wait_until(predicate, timeout=60):
    """Return the first true result of `predicate`. The timeout only bounds a failing test."""
    deadline = time.monotonic() + timeout
    while not (result := predicate()):
        assert time.monotonic() < deadline, "the condition did not become true"
        time.sleep(0.02)
    return result


class ServedFederation(ExitStack):
    """A federation whose founder `north` hosts the chain and has the clients a, b and c. Homes are in `directory`."""

    def __init__(self, directory, policy=UNSCREENED, **options):
        super().__init__()
        self.directory = directory
        self.nodes = {}
        self._services = {}
        self.north = Federation.create(
            directory / "north", build_constant_model(0), policy, members=["north"], **options
        )
        self.north.enroll_many(dict.fromkeys("abc", 100))
        self.members = {"north": self.enter_context(self.north)}

    def start_service(self, name, **settings):
        """Start the service of the member `name`, by default without attestation, and return its node."""
        settings = ServiceSettings(**{"port": 0, "poll_interval": 0.05, "attest": False} | settings)
        stack = self.enter_context(ExitStack())
        self._services[name] = stack
        federation = stack.enter_context(Federation.open(self.directory / name))
        self.nodes[name] = stack.enter_context(run_service(federation, settings))
        return self.nodes[name]

    def stop_service(self, name):
        self._services.pop(name).close()

    def restart_service(self, name, **settings):
        """Start the service of `name` again, on its previous port."""
        if name in self._services:
            self.stop_service(name)
        return self.start_service(name, port=int(self.nodes[name].url.rpartition(":")[2]), **settings)

    def admit_member(self, name, passphrase=None):
        """Admit `name` without joining its home, and return the home."""
        home = self.directory / name
        self.approve(self.north.council.admit(fedledger.request_seat(home, name, passphrase), reason="joins"))
        return home

    def add_member(self, name):
        """Admit `name`, join its home with a welcome, and return its federation."""
        home = self.admit_member(name)
        fedledger.join(home, self.write_welcome())
        self.members[name] = self.enter_context(Federation.open(home))
        return self.members[name]

    def write_welcome(self):
        welcome_file = self.directory / "members.welcome"
        welcome_file.write_bytes(bytes(self.north.council.welcome()))
        return welcome_file

    def approve(self, proposal):
        """Vote with the other members until `proposal` executes."""
        for name, federation in self.members.items():
            if not proposal.executed and name not in proposal.approved_by:
                proposal = federation.proposals.approve(proposal.id)
        assert proposal.executed


@contextmanager
def run_http_stub(respond):
    """Yield the URL of a server that answers with `respond(handler, body)`, a status and the response's bytes."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, content = respond(self, self.rfile.read(int(self.headers.get("Content-Length", 0))))
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        do_POST = do_GET
        do_PUT = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = Thread(target=server.serve_forever, args=(0.02,))
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()


def wait_for_peers(served):
    """Wait until each service of `served` lists all the others."""
    homes = [node.federation.ledger.home for node in served.nodes.values()]
    wait_until(lambda: all(len(read_peer_list(home).peer_urls) == len(homes) - 1 for home in homes))


def wait_for_mirrors(served, *names):
    """Wait until the services of `names` have mirrored every record and blob in north's home."""
    records = [committed for page in served.north.ledger.chain.read() for committed in page.records]
    digests = served.north.ledger.evidence.list_digests()
    for node in map(served.nodes.get, names):
        wait_until(lambda node=node: len(RecordLog(node.federation.ledger.home).read_records()) >= len(records))
        wait_until(lambda node=node: node.mirror.store.list_digests() >= digests)
