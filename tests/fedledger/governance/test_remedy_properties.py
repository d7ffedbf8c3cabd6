"""Whatever one member of three does, an honest quorum resolves every finding, and nothing else resolves one."""

from contextlib import contextmanager, nullcontext, suppress
from tempfile import TemporaryDirectory

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fedledger import FedLedgerError, attest
from ledger.chains.memory import open_in_memory_chain
from ledger.records.actions import RepudiateRecord, RepudiateRound
from ledger.rules.state import RoundPhase
from tests.support import malicious_coordinator
from tests.support.malicious_member import (
    FORGED_COMMAND_STEPS,
    FORGED_VOTE_STEPS,
    INITIALIZATIONS,
    RESOLUTION_STEPS,
    STEP_GROUPS,
    MaliciousMemberScenario,
)

CHOICES = st.integers(0, 63)
STEPS = st.tuples(st.sampled_from(STEP_GROUPS).flatmap(lambda group: st.sampled_from(list(group))), CHOICES)
INITIALIZATION = st.sampled_from(("honest",) * 12 + INITIALIZATIONS)


@contextmanager
def open_scenario(initialization="honest", chain=None):
    with TemporaryDirectory() as home, nullcontext(chain) if chain else open_in_memory_chain() as address:
        scenario = MaliciousMemberScenario(home, address, initialization)
        with scenario.federation:
            yield scenario


def assert_only_reversed_findings_are_resolved(scenario, verdict):
    record_ids = list(scenario.history.record_numbers)
    for finding in verdict.resolved:
        is_committed = finding.round and scenario.state.rounds[finding.round].phase != RoundPhase.VOID
        repudiation = RepudiateRound(finding.round) if is_committed else RepudiateRecord(record_ids[finding.record])
        assert scenario.is_confirmed(repudiation), finding
        assert not finding.round or finding.round not in scenario.get_head_ancestors(), finding
    resolved_records = {finding.record for finding in verdict.resolved}
    for setting in scenario.find_forged_settings():
        assert scenario.forged_writes[setting] not in resolved_records, setting
    for number in scenario.forged_adoptions & scenario.get_head_ancestors():
        assert scenario.history.record_numbers[scenario.state.rounds[number].commit] not in resolved_records


def assert_next_round_becomes_final(scenario):
    coordinator, *others = scenario.get_honest_members()
    new_client = coordinator.enroll("newcomer")
    with coordinator.open_round() as round_:
        weights = {"w": round_.model["w"] + 0.5}
        round_.submit(new_client.sign(round_.task, base=round_.model, weights=weights, samples=50))
        for name in malicious_coordinator.CLIENTS:
            with suppress(FedLedgerError):  # its public key may be missing
                round_.submit(malicious_coordinator.build_envelope(coordinator, round_, name))
        number = round_.close().number
    for member in others:
        (result,) = (result for result in attest(member) if result.round == number)
        assert result.outcome == "co-signed", result.reason
    assert (coordinator.head.round, coordinator.head.standing) == (number, "final")
    assert coordinator.verify().ok


def assert_honest_quorum_recovers(scenario, choice=0):
    if choice % 4 < 2:
        scenario.resolve_findings(choice)
    scenario.replace_coordinator()
    verdict = scenario.resolve_findings(choice)
    assert verdict.findings == []
    assert scenario.find_forged_settings() == set()
    assert_only_reversed_findings_are_resolved(scenario, verdict)
    assert_next_round_becomes_final(scenario)


def check_sequence(initialization, steps, choice, chain=None):
    with open_scenario(initialization, chain) as scenario:
        for name, step_choice in [("round", 0), *steps]:
            scenario.run_step(name, step_choice)
            if name in RESOLUTION_STEPS:
                assert_only_reversed_findings_are_resolved(scenario, scenario.federation.verify())
        assert_honest_quorum_recovers(scenario, choice)


@settings(max_examples=6)
@given(INITIALIZATION, st.lists(STEPS, min_size=4, max_size=8), CHOICES)
@example("honest", [("false model", 0), ("resolution: all, forged", 0), ("resolution: all, forged", 0)], 1)
@example(
    "honest", [("Enroll without evidence", 0), ("resolution: reversal, forged", 0), ("resolution: all, valid", 0)], 0
)
def test_honest_quorum_resolves_every_finding(initialization, steps, choice):
    check_sequence(initialization, steps, choice)


@pytest.mark.slow
@settings(max_examples=30, derandomize=False, print_blob=True)
@given(INITIALIZATION, st.lists(STEPS, min_size=6, max_size=20), CHOICES)
def test_honest_quorum_resolves_every_finding_with_fresh_seeds(initialization, steps, choice):
    check_sequence(initialization, steps, choice)


@pytest.mark.slow
@settings(max_examples=4, derandomize=False, print_blob=True)
@given(INITIALIZATION, st.lists(STEPS, min_size=6, max_size=12), CHOICES)
def test_honest_quorum_resolves_every_finding_on_the_contract(initialization, steps, choice):
    check_sequence(initialization, steps, choice, "embedded")


# The steps that the rules reject unless other steps precede them.
PRECONDITIONS = {
    "forged vote: overrule": [("false model", 0), ("attest", 0)],
    "forged vote: prune": [("attest", 0)],
    "forged vote: pending proposal": [("false model", 0), ("resolution: all, pending", 0)],
    "unfounded dispute": [("decision", 5)],
    "forged Attest": [("decision", 5)],
    "Attest without evidence": [("decision", 5)],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", [*FORGED_COMMAND_STEPS, *FORGED_VOTE_STEPS, "false model"])
def test_forged_resolution_does_not_resolve_any_forgery(name):
    with open_scenario() as scenario:
        for step in [("round", 0), *PRECONDITIONS.get(name, ())]:
            scenario.run_step(*step)
        record_count = len(scenario.history.committed_records)
        scenario.run_step(name, 0)
        findings = scenario.federation.verify().findings
        assert any(finding.record >= record_count for finding in findings)
        scenario.run_step("resolution: all, forged", 0)
        assert scenario.federation.verify().resolved == []
        assert_honest_quorum_recovers(scenario)


@pytest.mark.slow
@pytest.mark.parametrize("initialization", INITIALIZATIONS[1:])
def test_each_forged_initialization_is_resolved(initialization):
    with open_scenario(initialization) as scenario:
        scenario.run_step("attest", 0)
        assert scenario.federation.verify().findings
        assert_honest_quorum_recovers(scenario)


REPUTATION_STEPS = ("forged Assess", "forged vote: reinstate", "forged vote: restore", "resolution: all, forged")


@settings(max_examples=4)
@given(
    st.lists(st.tuples(st.sampled_from(REPUTATION_STEPS), st.sampled_from(range(0, 40, 5))), min_size=3, max_size=5),
    CHOICES,
)
def test_client_state_is_restored_in_any_repudiation_order(steps, choice):
    with open_scenario() as scenario:
        scenario.run_step("round", 5)
        expected = scenario.state.clients[0]
        assert expected.reputation < 1000
        for step in steps:
            scenario.run_step(*step)
        assert scenario.resolve_findings(choice).findings == []
        assert scenario.state.clients[0] == expected
