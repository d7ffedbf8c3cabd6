"""A history with every type of event, whose names and reasons contain markup and control characters."""

import numpy as np

from fedledger import Federation, Validation
from tests.support import malicious_coordinator

MEMBER = '<img src=x onerror="alert(1)">'
CLIENTS = ("ann", "bob", "</script><b>cy</b>", "<a href='//x'>di</a>", "&lt;%{y}{{7*7}}", "copy-1", "copy-2")
REASON = "<!--<script>alert(1)</script>\x1b[2J\u202egpj.exe"


def run_incident_round(federation, step_scales=None):
    """Run a round in which the "copy" clients send bob's update. `step_scales` maps a name to its step multiplier."""
    labels = np.arange(20) % 2
    with federation.open_round() as round_:
        for number, name in enumerate(CLIENTS):
            step = np.random.default_rng([round_.number, 1 if "copy" in name else number]).normal(0.5, 1, 200)
            weights = {"w": (round_.model["w"] + step * (step_scales or {}).get(name, 1)).astype(np.float32)}
            signer = federation.signer(name)
            round_.submit(signer.sign(round_.task, base=round_.model, weights=weights, samples=10 + number))
        round_.close(Validation(lambda weights: np.eye(2)[labels], labels))


def create_incident_history(home):
    """Create rounds 1-4, a rollback to 2, round 5, void round 6, recovery 7, and a pending proposal."""
    with Federation.create(home, {"w": np.zeros(200, np.float32)}, members=("north", "south", MEMBER)) as federation:
        federation.enroll_many(dict.fromkeys(CLIENTS, 100))
        for step_scales in ({}, {}, {CLIENTS[2]: 500}, {CLIENTS[2]: 500}):
            run_incident_round(federation, step_scales)
        malicious_coordinator.approve_proposal(federation, federation.rollback(to=2, ban=CLIENTS[2], reason=REASON))
        run_incident_round(federation)
        federation.open_round().close()
        malicious_coordinator.approve_proposal(federation, federation.forensics.recover("ann").proposal)
        federation.as_member(MEMBER).ban("bob", reason="undecided")
    return home
