"""Adds ceilings, rates, targets and W&B to pytest-benchmark's report."""

import os
from pathlib import Path
from typing import Any

os.environ.pop("TRITON_INTERPRET", None)  # the interpreter is never timed

import pytest
import torch

from batchline_lab.results.provenance import processor_name, provenance
from batchline_lab.results.tracking import log_run
from batchline_lab.sweep.settings import Tracking
from helpers.harness import ON_GPU, Harness
from helpers.targets import judge

HARNESS = pytest.StashKey[Harness]()


def _device_name() -> str:
    return torch.cuda.get_device_name() if ON_GPU else processor_name()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--wandb", action="store_true", help="log the rates to W&B: online with a key, else offline"
    )


@pytest.fixture(scope="session")
def harness(pytestconfig: pytest.Config) -> Harness:
    pytestconfig.stash[HARNESS] = Harness()
    return pytestconfig.stash[HARNESS]


def pytest_benchmark_update_json(config: pytest.Config, output_json: dict[str, Any]) -> None:
    if harness := config.stash.get(HARNESS, None):
        output_json["batchline"] = {
            "format_version": 1,
            "device": _device_name(),
            "ceilings": harness.ceilings._asdict(),
        } | provenance()


def pytest_sessionfinish(session: pytest.Session) -> None:
    if (harness := session.config.stash.get(HARNESS, None)) is None:
        return
    if any(verdict.missed() for verdict in judge(harness.rows, ON_GPU)):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
    if session.config.getoption("--wandb"):
        summary = {
            "{kernel}/{problem}/{contestant}/".format(**row) + figure: row[figure]
            for row in harness.rows
            for figure in ("ms", "tflop_per_s", "gb_per_s")
        }
        Path("outputs").mkdir(exist_ok=True)
        log_run(
            Tracking(),
            Path("outputs"),
            "microbenchmarks",
            _device_name(),
            provenance(),
            summary | harness.ceilings._asdict(),
            {},
        )


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if (harness := config.stash.get(HARNESS, None)) is None:
        return
    read, copy, flops = harness.ceilings
    terminalreporter.section(f"measured on {_device_name()}")
    terminalreporter.line(
        f"ceilings: read {read / 1e9:.1f} GB/s, copy {copy / 1e9:.1f} GB/s, matmul {flops / 1e12:.3f} TFLOP/s"
    )
    for row in harness.rows:
        terminalreporter.line(
            "{kernel:16}{problem:26}{contestant:18}{ms:9.3f} ms {tflop_per_s:8.3f} TFLOP/s {of_matmul_ceiling:4.0%}"
            "{gb_per_s:8.1f} GB/s {of_read_ceiling:4.0%}".format(**row)
        )
    for verdict in judge(harness.rows, ON_GPU):
        terminalreporter.line(str(verdict))
