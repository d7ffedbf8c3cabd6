"""A federation of three members whose history uses every feature that an audit recomputes, and its related files.

home/ holds the keys of north and south. west/ is a member that works through bundles, and site/ a remote client.
"""

import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from msgspec.structs import replace

import fedledger
from fedledger import Federation, Policy, Site, auditing
from fl_core.client.site import store_receipt
from fl_core.client.task_verifier import TaskVerifier
from fl_core.model import tensors
from ledger.records.commands import Commit
from ledger.records.messages import Acknowledgement, Task
from ledger.records.signed import parse_signed_message
from tests.compat import scenario
from tests.compat.observations import describe_federation, describe_verdict, run_command
from tests.compat.relocation import remove_address

HONEST_CLIENTS = ["plain", "int8", "top-k", "private", "rotated"]
CLIENTS = [*HONEST_CLIENTS, "flipper", "scaler"]
SIGN_OPTIONS = {
    "int8": {"codec": "int8"},
    "top-k": {"codec": "top-k"},
    "private": {"metrics": {"epsilon": 0.25, "delta": 1e-5, "noise_std": 0.01}},
    "plain": {"metrics": {"threat": 0.8, "loss": 0.5}},
}


class HistoryBuilder:
    def __init__(self, federation):
        self.federation = federation
        self.site = Site("site", scenario.PASSPHRASE)

    def approve_proposal(self, proposal):
        assert self.federation.as_member("south").proposals.approve(proposal.id).executed

    def set_policy(self, **settings):
        self.approve_proposal(self.federation.set_policy(Policy(**settings), reason="fixture"))

    def attest_rounds(self):
        return fedledger.attest(self.federation.as_member("south"))

    def run_round(self, names=CLIENTS, with_site=False, sealed=False, **attacks):
        with self.federation.open_round(sealed=sealed) as round_:
            for name in names:
                attack = {"flipper": "label-flip", **attacks}.get(name)
                client = self.federation.signer(name)
                round_.submit(scenario.sign_update(client, round_, attack, **SIGN_OPTIONS.get(name, {})))
            if with_site:
                task = parse_signed_message(round_.task, Task)
                TaskVerifier(self.site).accept_task(task, task.body.base, b"")
                acknowledgement = round_.submit(scenario.sign_update(self.site.client(), round_))
                store_receipt(self.site, task)
                store_receipt(self.site, parse_signed_message(acknowledgement, Acknowledgement))
            return round_.close(scenario.build_validation())

    def enroll_participants(self):
        federation = self.federation
        request = fedledger.request_seat("west", "west", scenario.PASSPHRASE)
        self.approve_proposal(federation.council.admit(request, reason="fixture"))
        federation.enroll_many(dict.fromkeys([*CLIENTS, "removed"], 1000))
        federation.as_member("south").registry.enroll_requests([self.site.request("site")])
        Path("clients.welcome").write_bytes(bytes(federation.registry.welcome()))
        self.site.join(federation.registry.welcome())

    def run_attacks(self):
        """Rounds 1 to 5: the default policy under attack, a malformed update, a sealed round and a void one."""
        self.run_round(scaler="scale", with_site=True)
        self.run_round(scaler="scale")
        self.run_round(scaler="scale", sealed=True, with_site=True)
        self.run_round(scaler="nan")
        self.federation.open_round().void("fixture")
        self.attest_rounds()
        run_command("home", "audit", "root", "south.root", "--as", "south")

    def run_recovery(self):
        """Rounds 6 to 11: momentum, a rollback, key rotations and an approximate recovery."""
        federation = self.federation
        self.set_policy(optimiser="momentum", momentum=0.5, weighting="trust")
        self.run_round()
        self.run_round([*CLIENTS, "removed"])
        self.run_round(scaler="scale")
        self.approve_proposal(federation.rollback(to=7, ban="scaler", reason="fixture"))
        federation.registry.rotate_local("rotated")
        federation.council.rotate_own_key()
        federation.as_member("south").council.rotate_own_key()
        self.run_round([*HONEST_CLIENTS, "flipper", "removed"])
        self.run_round([*HONEST_CLIENTS, "flipper"])
        recovery = federation.forensics.recover("removed")
        assert not recovery.exact
        self.approve_proposal(recovery.proposal)

    def run_rules(self):
        """Rounds 12 to 16: the robust rules with six updates, and with four, where version 1 trims none."""
        self.set_policy(rule="median")
        self.run_round([*HONEST_CLIENTS, "removed"])
        for rule in ("trimmed-mean", "multi-krum"):
            self.set_policy(rule=rule)
            self.run_round([*HONEST_CLIENTS, "removed"])
            self.run_round(HONEST_CLIENTS[:4])

    def run_repudiation(self):
        """Rounds 17 to 21, with Adam. Round 18 commits a forged model, and is disputed and repudiated."""
        ledger = self.federation.ledger
        self.set_policy(optimiser="adam", server_learning_rate=0.01, weighting="threat")
        names = [*HONEST_CLIENTS, "flipper"]
        self.run_round(names)
        forged_model = ledger.evidence.put(tensors.encode(scenario.build_model()))
        send = ledger.send

        def send_forged_model(command, *arguments, **options):
            if isinstance(command, Commit):
                command = replace(command, checkpoint=replace(command.checkpoint, model=forged_model))
            return send(command, *arguments, **options)

        with patch.object(ledger, "send", send_forged_model):
            forged_round = self.run_round(names, rotated="scale", plain="label-flip").number
        self.attest_rounds()
        self.approve_proposal(self.federation.council.repudiate(round=forged_round, reason="fixture"))
        for _ in range(3):
            last_round = self.run_round(names).number
        self.attest_rounds()
        return last_round


def write_exports(federation, proposal_id):
    fedledger.export_model(federation, "model.safetensors")
    Path("inclusion.json").write_bytes(auditing.prove(federation, "site"))
    fedledger.export_bundle(federation, "with-updates.zip", with_updates=True)
    fedledger.export_bundle(federation, "without-updates.zip")
    with patch.dict(os.environ, FEDLEDGER_PASSPHRASE=scenario.PASSPHRASE):
        run_command("west", "join", "without-updates.zip")
        run_command("west", "proposal", "approve", proposal_id, "--out", "west.vote")
    remove_address(Path("west"), str(Path.cwd()))


def describe_next_round():
    """Train one more round in a copy of the home."""
    with TemporaryDirectory() as directory, Federation.open(shutil.copytree("home", f"{directory}/home")) as federation:
        result = scenario.run_round(federation, [*HONEST_CLIENTS, "flipper"], {"flipper": "label-flip"})
    return {"accepted": result.accepted, "model": {name: tensor.tolist() for name, tensor in result.model.items()}}


def generate_fixture():
    attachments = {"scaler": b"synthetic attachment"}
    members = ("north", "south")
    with Federation.create("home", scenario.build_model(), members=members, attachments=attachments) as federation:
        builder = HistoryBuilder(federation)
        builder.enroll_participants()
        builder.run_attacks()
        builder.run_recovery()
        builder.run_rules()
        builder.approve_proposal(federation.council.prune(2, reason="fixture"))
        last_round = builder.run_repudiation()
        federation.publish("notice", b"synthetic statement")
        proposal = federation.ban("flipper", reason="fixture")
        write_exports(federation, proposal.id)
        expected = {
            "last_round": last_round,
            "pending_proposal": proposal.id,
            "federation": describe_federation(federation, last_round),
            "verdicts": {
                subject: describe_verdict(fedledger.verify(subject))
                for subject in ("home", "with-updates.zip", "without-updates.zip")
            },
        }
    return expected | {"next_round": describe_next_round()}
