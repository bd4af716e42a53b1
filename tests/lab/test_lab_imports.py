"""The lab's folders depend one way."""

import re

import pytest

from support.sweeps import ROOT

TOP_DOWN = ["cli", "sweep", "results", "measure", "simulation", "workloads", "section"]


@pytest.mark.parametrize("folder", ["sweep", "results", "measure", "workloads"])
def test_a_folder_imports_only_from_those_below_it(folder):
    imported = set()
    for path in (ROOT / "experiments/batchline_lab" / folder).rglob("*.py"):
        imported.update(re.findall(r"\bbatchline_lab(?:\.| import )(\w+)", path.read_text()))
    assert imported
    assert imported <= set(TOP_DOWN[TOP_DOWN.index(folder) :])
