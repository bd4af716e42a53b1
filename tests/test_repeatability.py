"""The suite runs the same tests on the same cases, whatever the process, time or test order."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

ROOT = Path(__file__).parents[1]


def test_a_later_process_collects_the_same_tests_in_the_same_order():
    # Parallel workers refuse to start otherwise. The second has a later clock and other hashes.
    def collect(hash_seed):
        command = [sys.executable, "-m", "pytest", "--collect-only", "--quiet"]
        output = subprocess.check_output(
            command, cwd=ROOT, env=os.environ | {"PYTHONHASHSEED": hash_seed}, text=True
        )
        return [line for line in output.splitlines() if "::" in line]

    first = collect("1")
    assert first and first == collect("2")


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
