"""Runs the quick tests of emulated/ and hopper/, and chooses the emulator as a user would."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif("BATCHLINE_EMULATE" in os.environ, reason="they run directly")
EMULATED = [Path(__file__).parent / folder for folder in ("emulated", "hopper")]


def python(*arguments, **variables):
    environment = os.environ | variables
    done = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True
    )
    return done.returncode, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("arch", "selection"), [("sm_90", "emulated"), ("sm_90", "hopper"), ("sm_80", "matmuls")]
)
def test_the_quick_emulated_tests_pass(arch, selection):
    flags = ("-m", "not slow", "-k", selection, "-p", "no:cacheprovider", "--tb=short")
    status, printed = python("-m", "pytest", *EMULATED, *flags, BATCHLINE_EMULATE=arch)
    assert status == 0, printed
    assert " passed" in printed


@pytest.mark.parametrize(
    ("arch", "code", "message"),
    [
        ("h100", "import batchline_kernels", "BATCHLINE_EMULATE must be sm_80 or sm_90"),
        ("sm_90", "import triton, batchline_kernels", "unset TRITON_INTERPRET"),
    ],
)
def test_an_emulator_that_cannot_start_says_why(arch, code, message):
    status, printed = python("-c", code, BATCHLINE_EMULATE=arch, TRITON_INTERPRET="1")
    assert status == 1
    assert message in printed
