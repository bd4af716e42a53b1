"""The suite runs the same tests on the same cases, whatever the process, time or test order."""

import importlib
import os
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st


@pytest.mark.parametrize("suite", ["quick", pytest.param("slow", marks=pytest.mark.slow)])
def test_a_later_process_collects_the_same_tests_in_the_same_order(suite, request):
    """Parallel workers refuse to start otherwise. The child has a later clock and other hashes."""
    config = request.config
    selection = ["-m", config.option.markexpr, "-k", config.option.keyword, *config.args]
    output = subprocess.check_output(
        [sys.executable, "-m", "pytest", "--collect-only", "--quiet", *selection],
        cwd=config.invocation_params.dir,
        env=os.environ | {"PYTHONHASHSEED": "random"},
        text=True,
    )
    ours = [item.nodeid for item in request.session.items]
    assert request.node.nodeid in ours
    wanted = set(ours)  # this run may have been narrowed further, as by --deselect
    assert [line for line in output.splitlines() if line in wanted] == ours


def test_random_cases_do_not_depend_on_the_modules_loaded(tmp_path, monkeypatch):
    def draw():
        cases = []
        given(st.lists(st.integers(0, 10**6), min_size=8))(lambda case: cases.append(case))()
        return cases

    before = draw()
    (tmp_path / "numbers_of_ours.py").write_text(f"NUMBERS = {list(range(5000, 5500))}")
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("numbers_of_ours")
    assert before and draw() == before
