"""A federation whose member `north` misbehaves, with a reference model of what the honest members decided.

Each step takes an integer `choice`, from which it derives its client, round or variant.
"""

from contextlib import suppress
from functools import partial
from itertools import count

import msgspec
import numpy as np
import safetensors.numpy

from fedledger import Federation, FedLedgerError, Policy, attest, request_seat
from fedledger.governance.registry import DeviceScore
from fl_core.audit import ReplayedHistory
from fl_core.model import checkpoints, tensors
from fl_core.model.lineage import RecoveryRecipe, SourceRound, list_ancestors
from fl_core.policy import to_on_chain_policy
from ledger.crypto.keys import SigningKey
from ledger.records import actions, commands
from ledger.records.encoding import sha256
from ledger.records.messages import ReadingsStatement
from ledger.records.parts import Attachment, Checkpoint, HistoryRoot, MemberRecord
from ledger.records.signed import Record
from ledger.rules.context import RuleContext
from ledger.rules.proposals import execute_proposal
from ledger.rules.state import ProposalState, RoundPhase
from tests.fl_core.audit.test_forgeries import NAMED
from tests.support import malicious_coordinator
from tests.support.malicious_coordinator import CLIENTS, intercept_commands
from tests.support.record_builder import read_chain_records

MODEL = {"w": np.zeros(malicious_coordinator.MODEL_SIZE, np.float32)}
MISSING_DIGEST = sha256(b"not in the evidence store")
REPUDIATIONS = (actions.RepudiateRecord, actions.RepudiateRound)
INITIALIZATIONS = ("honest", "forged", "missing model", "missing attachment", "unreadable model", "non-canonical model")


def _exclude_initial_model(findings):
    return [finding for finding in findings if finding.round != 0 or finding.rule == "dispute"]


class MaliciousMemberScenario:
    """`expected_settings` holds the values that authentic records chose. `forged_writes` maps each setting to the
    number of the last forged record that changed it, and `executors` each repudiation to its executing record."""

    def __init__(self, home, chain, initialization="honest"):
        self.federation = Federation.create(home, members=malicious_coordinator.MEMBERS, chain=chain)
        self.north = self.federation.as_member("north")
        self.evidence = self.federation.ledger.evidence
        self._serial = count(1)
        self._history = ReplayedHistory()
        self.forged_ids = set()
        self.forged_writes = {}
        self.executors = {}
        self.forged_adoptions = set()
        self.rekeyed_clients = set()
        self._has_forged_key = False
        self._initialize(initialization)
        self.north.enroll_many(dict.fromkeys(CLIENTS, 100))
        self.expected_settings = self.read_settings()

    # Reading

    @property
    def history(self):
        for committed in read_chain_records(self.federation.ledger.chain)[len(self._history.committed_records) :]:
            self._history.add_record(committed)
        return self._history

    @property
    def state(self):
        return self.history.get_state()

    def get_honest_members(self):
        members = self.state.members.get_many(self.state.council.members)
        return [self.federation.as_member(member.name) for member in members if member.name != "north"]

    def get_coordinator(self):
        return self.federation.as_member(self.state.members[self.state.council.coordinator].name)

    def read_settings(self):
        state = self.state
        council = state.council
        settings = {("terms",): council.terms, ("coordinator",): council.coordinator}
        settings["raised quorum",] = council.quorum > len(council.members) // 2 + 1
        for number in range(council.seats):
            settings["member", number] = number in council.members
        for number in (1, 2):
            settings["quota", number] = state.members[number].quota
        for number, client in enumerate(state.clients.get_many(range(state.client_count))):
            settings["banned", number] = client.banned
            settings["suspended", number] = client.suspended
        return settings

    def find_forged_settings(self):
        """Return the settings whose value no authentic record chose, apart from those that no action can reset."""
        settings = self.read_settings()
        expected = self.expected_settings
        exempt = {("banned", number) for number in self.rekeyed_clients}
        exempt |= {key for key, value in settings.items() if key[0] == "member" and not value}
        if not settings["member", expected["coordinator",]]:
            exempt.add(("coordinator",))
        return {
            key
            for key, value in settings.items()
            if key not in exempt and value != expected.get(key, key[0] == "banned")
        }

    def is_confirmed(self, repudiation):
        executor_id = self.executors.get(repudiation)
        if executor_id in self.forged_ids:
            return self.is_confirmed(actions.RepudiateRecord(executor_id))
        return executor_id is not None

    def get_head_ancestors(self):
        return set(list_ancestors(self.state, self.state.progress.head))

    # Voting

    def complete_quorum(self, proposal, decider="honest"):
        """Complete the quorum of `proposal`. `decider` is honest, valid (north's valid vote) or forged."""
        is_forged = decider == "forged" or (decider == "valid" and self._has_forged_key)
        for member in self.get_honest_members():
            if proposal.approvals_needed > (decider != "honest") and member.actor.name not in proposal.approved_by:
                proposal = member.proposals.approve(proposal.id)
        proposal_id = bytes.fromhex(proposal.id)
        pending = self.state.proposals[proposal_id]
        if not proposal.executed:
            vote = partial(self.north.actor.send, commands.Vote(proposal_id, pending.epoch, pending.actions))
            self._forge(commands.Vote, vote) if is_forged else vote()
        executor_id = list(self.history.record_numbers)[-1]
        if proposal_id in self.forged_ids:
            self.forged_ids.add(executor_id)
        for action in actions.decode_actions(pending.actions):
            if isinstance(action, REPUDIATIONS):
                self.executors[action] = executor_id
            elif isinstance(action, actions.AdoptCheckpoint) and executor_id in self.forged_ids:
                self.forged_adoptions.add(self.state.progress.latest)

    def propose_resolution(self, finding, by_round=True):
        council = self.get_honest_members()[0].council
        if finding.rule == "dispute":
            by_round = self.state.rounds[finding.round].phase == RoundPhase.REPUDIATED
        if by_round and finding.round:
            return council.repudiate(round=finding.round, reason="finding")
        return council.repudiate(record=finding.record, reason="finding")

    def resolve_findings(self, choice=0):
        """Repudiate findings, in an order that `choice` selects, until none is left. Return the last verdict."""
        verdict = self.federation.verify()
        # Each resolution removes its finding, and can reveal one more by voiding a round or moving the head.
        for _ in range(2 * len(verdict.findings)):
            if findings := _exclude_initial_model(verdict.findings):
                finding = findings[(0, -1, choice % len(findings))[choice % 3]]
                self.complete_quorum(self.propose_resolution(finding, by_round=choice % 2 == 1))
            elif verdict.findings:
                self._replace_initial_model()
            else:
                break
            verdict = self.federation.verify()
        return verdict

    def replace_coordinator(self):
        south = self.get_honest_members()[0]
        self.complete_quorum(south.council.set_coordinator("south", reason="north is malicious"))
        self.expected_settings["coordinator",] = 1

    def _replace_initial_model(self):
        council = self.get_honest_members()[0].council
        initial_round = self.state.rounds[0]
        if not self.is_confirmed(actions.RepudiateRecord(initial_round.commit)):
            self.complete_quorum(
                council.repudiate(record=self.history.record_numbers[initial_round.commit], reason="false")
            )
        self.complete_quorum(council.adopt(MODEL, parent=0, reason="replacement"))

    # Honest steps

    def run_round(self, choice):
        malicious_coordinator.run_round(self.get_coordinator(), {CLIENTS[choice % 5]: 100} if choice % 2 else None)

    def attest_rounds(self, choice):
        attest(self.get_honest_members()[choice % 2])

    def execute_honest_proposal(self, choice):
        kinds = ("ban", "reinstate", "policy", "quota", "rollback", "adopt", "admit", "prune")
        proposal = self._propose_action(kinds[choice % len(kinds)], choice // len(kinds))
        executed = actions.decode_actions(self.state.proposals[bytes.fromhex(proposal.id)].actions)
        self.complete_quorum(proposal)
        settings = self.read_settings()
        for action in executed:
            match action:
                case actions.BanClient(client):
                    keys = [("banned", client)]
                case actions.ReinstateClient(client):
                    keys = [("banned", client), ("suspended", client)]
                case actions.SetPolicy():
                    keys = [("terms",)]
                case actions.SetQuota(member):
                    keys = [("quota", member)]
                case actions.AddMember():
                    keys = [("member", self.state.council.seats - 1)]
                case _:
                    keys = []
            self.expected_settings |= {key: settings[key] for key in keys}

    def apply_resolution(self, choice, *, part, decider):
        """Pass `part` of the resolution of one finding: all of it, its repudiations, or its reversal."""
        findings = _exclude_initial_model(self.federation.verify().findings)
        if not findings:
            return
        with self.federation.ledger.collect_records() as collected_records:
            self.propose_resolution(findings[-1 - choice % len(findings)])
        planned = actions.decode_actions(Record.parse(collected_records[0].record).body.actions)
        selected = [a for a in planned if part == "all" or isinstance(a, REPUDIATIONS) == (part == "repudiations")]
        proposal = self.get_honest_members()[0].proposals.propose(selected, "resolution")
        if decider:
            self.complete_quorum(proposal, decider)

    # Malicious steps

    def run_forged_round(self, choice, *, forgery):
        with malicious_coordinator.tamper_with_round(self.federation, **NAMED[forgery][0]):
            malicious_coordinator.run_round(self.north, {CLIENTS[choice % 5]: 100})

    def commit_forged_model(self, choice):
        malicious_coordinator.run_forged_model_round(self.north, {CLIENTS[choice % 5]: 100})

    def run_intercepted_round(self, choice, **interception):
        with intercept_commands(self.federation, **interception):
            malicious_coordinator.run_round(self.north, {CLIENTS[choice % 5]: 100})

    def forge_void(self, choice):
        with intercept_commands(self.federation, forge=(commands.VoidRound,)), self.north.open_round() as round_:
            round_.submit(malicious_coordinator.build_envelope(self.north, round_, CLIENTS[choice % 5]))
            round_.close(min_updates=2)

    def forge_command(self, choice, *, command_type, has_evidence):
        """Send a `command_type` with an invalid signature or, unless `has_evidence`, without its evidence."""
        north = self.north
        name = CLIENTS[choice % 5]
        serial = next(self._serial)
        match command_type:
            case commands.Enroll:
                send = partial(north.enroll, f"sybil{serial}")
            case commands.Suspend:
                is_suspended = self.state.clients[choice % 5].suspended
                send = partial(north.registry.resume if is_suspended else north.registry.suspend, name, reason="x")
            case commands.RotateClientKey:
                self.rekeyed_clients.add(choice % 5)
                send = partial(north.registry.rotate_local, name)
            case commands.RotateMemberKey:
                self._has_forged_key = True
                send = north.council.rotate_own_key
            case commands.Assess:
                readings = bytes(north.signer(name).sign_message(ReadingsStatement(sha256(bytes(serial)))))
                score = DeviceScore(name, 1000 * (choice % 3 == 2), 1 + choice % 8, readings)
                send = partial(north.registry.assess, [score], reason="x")
            case commands.Publish:
                send = partial(north.publish, "note", b"statement %d" % serial)
            case commands.Attest:
                number = self._choose_round(choice // 2)
                root = self.history.root if has_evidence else HistoryRoot(1, MISSING_DIGEST)
                agrees = choice % 2 == 1
                send = partial(
                    north.actor.send, commands.Attest(number, self.state.rounds[number].commit, agrees, root, "")
                )
            case commands.Propose:
                model = tensors.encode({"w": MODEL["w"] + serial / 7})
                adoption = actions.AdoptCheckpoint(self._build_checkpoint(sha256(model)))
                send = partial(north.proposals.propose, [adoption], "x", blobs=[model])
            case commands.Withdraw:
                send = partial(north.proposals.withdraw, north.council.set_quota("north", serial, reason="x").id)
        self._forge(command_type, send, has_evidence)

    def send_unfounded_dispute(self, choice):
        number = self._choose_round(choice)
        self.north.actor.send(commands.Attest(number, self.state.rounds[number].commit, False, self.history.root, "x"))

    def forge_deciding_vote(self, choice, *, kind):
        self.complete_quorum(self._propose_action(kind, choice), "forged")

    def forge_proposal(self, choice):
        """Propose with an invalid signature, and let the honest members complete the quorum."""
        ban = partial(self.north.proposals.propose, [actions.BanClient(choice % 5)], "x")
        proposal = self._forge(commands.Propose, ban)
        self._track_writes(partial(self.complete_quorum, proposal))

    def forge_vote_on_pending_proposal(self, choice):
        pending = [p for p in self.federation.proposals.all() if "north" in p.waiting_for]
        if pending:
            self.complete_quorum(pending[choice % len(pending)], "forged")

    def forge_migration(self, choice):
        self.complete_quorum(
            self.get_honest_members()[0].proposals.propose([actions.MigrateChain(MISSING_DIGEST, MISSING_DIGEST)], "x"),
            "forged",
        )
        self._forge(commands.Resume, partial(self.north.actor.send, commands.Resume()))

    def adopt_forged_recovery(self, choice):
        """An authentic quorum adopts a recovery whose recipe is false or unreadable."""
        recipe = (
            msgspec.json.encode(RecoveryRecipe(1, (SourceRound(choice % 4),), True)) if choice % 3 else b"unreadable"
        )
        model = tensors.encode({"w": MODEL["w"] + 3})
        adoption = actions.AdoptCheckpoint(
            self._build_checkpoint(sha256(model), {checkpoints.RECOVERY_ATTACHMENT: sha256(recipe)})
        )
        self.complete_quorum(self.north.proposals.propose([adoption], "x", blobs=[model, recipe]))

    def run_step(self, name, choice):
        """Run the step `name`, unless the rules or the honest members' software refuse it in the current state."""
        with suppress(FedLedgerError):
            STEPS[name](self, choice)

    def _forge(self, command_type, send, has_evidence=True):
        interception = {"forge": (command_type,)} if has_evidence else {"withhold_evidence": (command_type,)}
        with intercept_commands(self.federation, **interception):
            result = self._track_writes(send)
        if has_evidence:
            self.forged_ids.add(list(self.history.record_numbers)[-1])
        return result

    def _track_writes(self, send):
        before = self.read_settings()
        result = send()
        changed = [key for key, value in self.read_settings().items() if before.get(key) != value]
        self.forged_writes |= dict.fromkeys(changed, len(self.history.committed_records) - 1)
        return result

    def _initialize(self, initialization):
        checkpoint = checkpoints.create_initial_checkpoint(self.evidence, MODEL, {"scaler": b"means"})
        changes = {
            "missing model": {"model": MISSING_DIGEST},
            "missing attachment": {"attachments": (Attachment(checkpoints.ORDER_ATTACHMENT, MISSING_DIGEST),)},
            "unreadable model": {"model": self.evidence.put(b"unreadable")},
            "non-canonical model": {"model": self.evidence.put(safetensors.numpy.save(MODEL, {"key": "value"}))},
        }
        command = commands.Initialize(msgspec.structs.replace(checkpoint, **changes.get(initialization, {})))
        with intercept_commands(self.federation, forge=(commands.Initialize,) * (initialization == "forged")):
            self.north.actor.send(command)

    def _choose_round(self, choice):
        latest = self.state.progress.latest
        return latest - choice % (latest + 1)

    def _build_checkpoint(self, model_digest, attachments=None) -> Checkpoint:
        head = self.state.progress.head
        parent = checkpoints.get_checkpoint(self.state, head)
        return checkpoints.build_child_checkpoint(head, parent, "adopted/1", model_digest, attachments or {})

    def _generate_key(self):
        key = SigningKey()
        self.federation.ledger.home.keys.add([key])
        self.evidence.put(key.public_key)
        return key

    def _propose_action(self, kind, choice):
        """Propose an action of `kind` as an honest member, unless it would leave the honest members no quorum."""
        proposer = self.get_honest_members()[0]
        council = self.state.council
        client = choice % 5
        number = self._choose_round(choice)
        serial = next(self._serial)
        match kind:
            case "adopt":
                return proposer.council.adopt({"w": MODEL["w"] + serial}, reason="x")
            case "recover":
                return proposer.forensics.recover(CLIENTS[client], ban=choice % 2 == 1).proposal
            case "prune":
                return proposer.council.prune(self.state.progress.latest, reason="x")
            case "repudiate round":
                return proposer.council.repudiate(round=number, reason="x")
            case "repudiate record":
                return proposer.council.repudiate(
                    record=len(self.history.committed_records) - 1 - choice % 3, reason="x"
                )
            case "admit":
                return proposer.council.admit(request_seat(self.federation.ledger.home.path, f"m{serial}"), reason="x")
            case "remove":
                removable = [n for n in council.members if n not in (1, 2)] or [1]
                removal = actions.RemoveMember(removable[choice % len(removable)])
                proposed = [removal, actions.SetCoordinator(1), actions.SetQuorum((len(council.members) + 1) // 2)]
            case "quorum":
                key = self._generate_key()
                admissions = [actions.AddMember(MemberRecord(f"m{serial}", key.digest, key.account, 1))]
                proposed = [*admissions, actions.SetQuorum(len(council.members))]
            case "member key":
                key = self._generate_key()
                proposed = [actions.ReplaceMemberKey(choice % 3, key.digest, key.account)]
            case "client key":
                self.rekeyed_clients.add(client)
                proposed = [actions.ReplaceClientKey(client, self._generate_key().digest)]
            case _:
                proposed = [
                    {
                        "ban": actions.BanClient(client),
                        "reinstate": actions.ReinstateClient(client),
                        "restore": actions.RestoreReputation(client, 100, choice % 2 == 1, 900, False, choice % 3 == 0),
                        "policy": actions.SetPolicy(to_on_chain_policy(Policy(rate=200 + 100 * (choice % 4)))),
                        "quota": actions.SetQuota(1 + choice % 2, 50 + choice % 3),
                        "coordinator": actions.SetCoordinator(council.members[choice % len(council.members)]),
                        "rollback": actions.Rollback(number),
                        "overrule": actions.OverruleDisputes(number),
                        "revoke attestation": actions.RevokeAttestation(number, choice % 3),
                    }[kind]
                ]
        dry_run = RuleContext(self.state, b"", 1)
        execute_proposal(dry_run, ProposalState(council.epoch, "x", actions.encode_actions(proposed), (1,)))
        if len(set(dry_run.state.council.members) - {0}) < max(dry_run.state.council.quorum, 2):
            raise FedLedgerError("The honest members would have no quorum.")
        return proposer.proposals.propose(proposed, "x")


ACTION_KINDS = (
    *("ban", "reinstate", "restore", "client key", "policy", "quota", "coordinator", "quorum", "admit", "remove"),
    *("member key", "rollback", "adopt", "recover", "prune", "overrule", "revoke attestation"),
    *("repudiate round", "repudiate record"),
)
_COMMANDS_WITH_EVIDENCE = (
    *(commands.Enroll, commands.RotateClientKey, commands.RotateMemberKey, commands.Assess, commands.Publish),
    *(commands.Attest, commands.Propose),
)
_ROUND_CLOSING_COMMANDS = (commands.Commit, commands.VoidRound)

FORGED_ROUND_STEPS = {
    "false model": MaliciousMemberScenario.commit_forged_model,
    **{forgery: partial(MaliciousMemberScenario.run_forged_round, forgery=forgery) for forgery in NAMED},
}
FORGED_COMMAND_STEPS = {
    **{
        f"forged {kind.__name__}": partial(MaliciousMemberScenario.run_intercepted_round, forge=(kind,))
        for kind in (commands.OpenRound, commands.Batch, commands.Commit)
    },
    "Batch without evidence": partial(
        MaliciousMemberScenario.run_intercepted_round, withhold_evidence=(commands.Batch,)
    ),
    "forged Batch, left open": partial(
        MaliciousMemberScenario.run_intercepted_round, forge=(commands.Batch,), drop=_ROUND_CLOSING_COMMANDS
    ),
    "forged Void": MaliciousMemberScenario.forge_void,
    **{
        f"forged {kind.__name__}": partial(MaliciousMemberScenario.forge_command, command_type=kind, has_evidence=True)
        for kind in (*_COMMANDS_WITH_EVIDENCE, commands.Suspend, commands.Withdraw)
    },
    **{
        f"{kind.__name__} without evidence": partial(
            MaliciousMemberScenario.forge_command, command_type=kind, has_evidence=False
        )
        for kind in _COMMANDS_WITH_EVIDENCE
    },
    "forged Propose, executed": MaliciousMemberScenario.forge_proposal,
    "unfounded dispute": MaliciousMemberScenario.send_unfounded_dispute,
    "false recovery": MaliciousMemberScenario.adopt_forged_recovery,
}
FORGED_VOTE_STEPS = {
    **{
        f"forged vote: {kind}": partial(MaliciousMemberScenario.forge_deciding_vote, kind=kind) for kind in ACTION_KINDS
    },
    "forged vote: move": MaliciousMemberScenario.forge_migration,
    "forged vote: pending proposal": MaliciousMemberScenario.forge_vote_on_pending_proposal,
}
RESOLUTION_STEPS = {
    f"resolution: {part}, {decider or 'pending'}": partial(
        MaliciousMemberScenario.apply_resolution, part=part, decider=decider
    )
    for part in ("all", "repudiations", "reversal")
    for decider in ("forged", "honest", "valid", None)
}
HONEST_STEPS = {
    "round": MaliciousMemberScenario.run_round,
    "attest": MaliciousMemberScenario.attest_rounds,
    "decision": MaliciousMemberScenario.execute_honest_proposal,
}
STEP_GROUPS = (RESOLUTION_STEPS, FORGED_VOTE_STEPS, FORGED_COMMAND_STEPS, FORGED_ROUND_STEPS, HONEST_STEPS)
STEPS = {name: step for group in STEP_GROUPS for name, step in group.items()}
