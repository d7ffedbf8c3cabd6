"""Runs each page's commands and snippets in order, in an empty directory with the input files that the page names."""

import ast
import gzip
import re
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_digits

from fedledger import Federation, Site, Validation
from tests.support import malicious_coordinator
from tests.support.cli import run_cli
from tests.support.documentation import PAGES, CodeBlockRunner, list_code_blocks
from tests.support.service import wait_until
from tests.support.telemetry import generate_honest_values, write_csv

pytestmark = pytest.mark.slow

HOME = ".fedledger"
# Matches blocks that need external programs or the public data, which are skipped. test_references.py checks their
# names, and the tests marked anvil, fabric, flower and data cover their behaviour.
EXTERNAL_DEPENDENCY_PATTERN = re.compile(r"fabric|flwr|flower|anvil|http://|--tls-cert|UNSW_NB15|message\.content")
# These pages quote their results, so they run at full size.
FULL_SIZE_PAGES = ("docs/tutorial.md", "docs/playbook.md")
OPTION_LIMITS = {"--rounds": 2, "--to": 1, "--clients": 10, "--seeds": 1}
EXTRA_ARGUMENTS = {"responses": ["--steps", "200"]}


def write_flows(*file_names, label="label"):
    """Write the digits data set as a flow table to each of `file_names`. The digit 8 is the attack class."""
    digits = load_digits()
    pixels = digits.data[:900, 16:56].astype(int)
    attacks = digits.target[:900] == 8
    header = ",".join(["id", "src_ip", *(f"f{n}" for n in range(40)), label])
    rows = [f"{n},host-{n % 3},{','.join(map(str, pixels[n]))},{int(attacks[n])}" for n in range(len(pixels))]
    for name in file_names:
        Path(name).write_text("\n".join([header, *rows]) + "\n")


def prepare_flows(_):
    write_flows("flows.csv", "new.csv")


def prepare_attack_flows(_):
    write_flows("flows.csv", label="attack")


def prepare_trained_home(namespace):
    prepare_flows(namespace)
    run_cli(HOME, "deploy")
    run_cli(HOME, "run", "--data", "flows.csv", "--label", "label", "--drop", "id", "--clients", 2, "--rounds", 10)


def prepare_detector_tables(namespace):
    write_flows("flows.csv", "today.csv", "labelled.csv", "reference.csv", "site.csv")
    namespace.update(row={"id": 1, "src_ip": "host-1"} | {f"f{n}": 1 for n in range(40)})


def prepare_audited_home(_):
    malicious_coordinator.create_federation(HOME).close()
    run_cli(HOME, "audit", "root", "south.root", "--as", "south")


def prepare_open_round(namespace):
    """Provide a `round_` whose `close` runs a new round, because the page calls it three times."""
    federation = malicious_coordinator.create_federation(HOME, rounds=0)
    labels = np.arange(20) % 2

    class RepeatableRound:
        def close(self, validation):
            assert malicious_coordinator.run_round(federation, validation=validation).accepted

    rows = np.random.default_rng(0).normal(size=(20, malicious_coordinator.MODEL_SIZE))
    namespace.update(round_=RepeatableRound(), Validation=Validation, np=np, rows=rows, labels=labels, targets=labels)
    namespace.update(predict=lambda weights: rows @ weights["w"])


def prepare_devices(namespace):
    Path("rooms").mkdir()
    readings = {name: generate_honest_values(seed) for seed, name in enumerate(("boiler", "fan", "pump"))}
    plant_lines = ["sensor_id,timestamp,temperature,co2,motion"]
    for name, values in readings.items():
        text = write_csv(Path(f"{name}.csv"), values).read_text()
        Path(f"rooms/{name}.csv.gz").write_bytes(gzip.compress(text.encode()))
        plant_lines += [f"{name},{line}" for line in text.splitlines()[1:]]
    Path("plant.csv").write_text("\n".join(plant_lines))
    federation = Federation.create(HOME)
    site = Site("boiler-site")
    federation.enroll_many({"fan": 100, "pump": 100})
    run_cli(HOME, "sign-readings", "pump.csv", "--client", "pump")
    federation.registry.enroll_requests([site.request("boiler")])
    site.join(federation.registry.welcome())
    local_federation = Federation.create("local")
    local_federation.enroll("boiler")
    namespace.update(federation=local_federation, readings={name: (values, None) for name, values in readings.items()})


PAGE_SETUPS = {
    "README.md": prepare_flows,
    "docs/chains.md": prepare_audited_home,
    "docs/continuity.md": prepare_audited_home,
    "docs/detectors.md": prepare_detector_tables,
    "docs/interoperability.md": prepare_audited_home,
    "docs/network.md": prepare_attack_flows,
    "docs/recovery.md": prepare_flows,
    "docs/report.md": prepare_audited_home,
    "docs/research.md": prepare_flows,
    "docs/screening.md": prepare_open_round,
    "docs/service.md": prepare_audited_home,
    "docs/simulator.md": prepare_flows,
    "docs/tables.md": prepare_trained_home,
    "docs/telemetry.md": prepare_devices,
}


def run_page(page, check_state=lambda: None):
    """Run the blocks of `page`, and call `check_state` while the services that it started are still running."""
    namespace = {}
    if page in PAGE_SETUPS:
        PAGE_SETUPS[page](namespace)
    runner = (
        CodeBlockRunner(namespace)
        if page in FULL_SIZE_PAGES
        else CodeBlockRunner(namespace, OPTION_LIMITS, EXTRA_ARGUMENTS)
    )
    try:
        for language, text in list_code_blocks(page):
            if not EXTERNAL_DEPENDENCY_PATTERN.search(text):
                runner.run_block(language, text)
            elif language == "python":
                imports = [node for node in ast.parse(text).body if isinstance(node, ast.ImportFrom)]
                runner.run_python(ast.unparse(ast.Module(imports, [])))
        check_state()
    finally:
        runner.stop_services()
    return runner


def has_examples(page):
    return any(
        language == "python"
        or (re.search(r"^[\s$]*fedledger ", text, re.MULTILINE) and not EXTERNAL_DEPENDENCY_PATTERN.search(text))
        for language, text in list_code_blocks(page)
    )


@pytest.fixture(autouse=True)
def empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("FEDLEDGER_HOME", raising=False)


@pytest.mark.parametrize("page", [page for page in PAGES if has_examples(page) and page not in FULL_SIZE_PAGES])
def test_page_examples_run(page):
    assert run_page(page).executed_count


def check_tutorial_state():
    with Federation.open("south") as federation:
        assert federation.status().chain == "service"
        assert [member.name for member in federation.status().members] == ["north", "south", "west"]
        wait_until(lambda: sorted(federation.round(3).attested_by) == ["north", "south", "west"])
        assert federation.round(3).quality["accuracy"] > 0.8
        assert [client.status for client in federation.clients()] == ["active", "banned", "active"]


def test_tutorial_reaches_documented_state():
    run_page("docs/tutorial.md", check_tutorial_state)


def test_playbook_prints_documented_output():
    output = run_page("docs/playbook.md").output
    first_trace, second_trace = output["fedledger audit trace --data digits.csv"].split("client  ")[1:]
    assert sorted(re.findall(r"(\S+) .* suspect", first_trace)) == ["client-002", "client-003", "client-005"]
    assert "The last clean checkpoint is 8." in first_trace
    assert "No client is a significant outlier" in second_trace
    model_audit = output["fedledger audit model model.safetensors --client client-002"]
    assert "The removal of client-002 is approximate" in model_audit
