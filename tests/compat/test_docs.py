"""The programs and command lines in each release's manual run on the current code."""

import runpy
from pathlib import Path

import pytest

from tests.compat.releases import RELEASES
from tests.docs import test_examples

pytestmark = pytest.mark.slow

PAGES = [
    pytest.param(page, blocks, id=f"{release.directory.name}-{page}")
    for release in RELEASES
    for page, blocks in release.read_expected("docs")["pages"].items()
]


@pytest.mark.parametrize(("page", "blocks"), PAGES)
def test_released_page_runs(page, blocks, working_directory, monkeypatch):
    monkeypatch.syspath_prepend(working_directory)
    monkeypatch.setattr(test_examples, "list_code_blocks", lambda _: blocks)
    assert test_examples.run_page(page).executed_count


def test_released_scikit_learn_example_runs(release, capsys):
    Path("example.py").write_text(release.read_expected("docs")["programs"]["examples/scikit_learn.py"])
    runpy.run_path("example.py", run_name="__main__")
    assert capsys.readouterr().out.endswith("clinic-7 is quarantined\nthe audit passes\n")
