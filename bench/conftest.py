"""Selects the microbenchmarks, and adds ceilings, rates, targets and W&B to their report."""

import os
from pathlib import Path

os.environ.pop("TRITON_INTERPRET", None)  # the interpreter is never timed

from typing import Any

import pytest
import torch
from _pytest.terminal import TerminalReporter

from batchline.checks import SettingError
from batchline_kernels.kernel_file import KernelFileError
from batchline_lab.results.provenance import processor_name, provenance
from batchline_lab.results.tracking import Tracking, log_run
from harness.findings import Finding
from micro.bench_kernels import Harness, benchmark_id
from micro.results import YOURS, Results, measurement_entry
from micro.selection import Selection, add_flags, select

HARNESS = pytest.StashKey[Harness]()
SELECTION = pytest.StashKey[Selection]()
ON_GPU = torch.cuda.is_available()
STORED_KERNEL_NAMES = {"noise_race": "gumbel_max"}


def _device_name() -> str:
    return torch.cuda.get_device_name() if ON_GPU else processor_name()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--wandb",
        action="store_true",
        help="log the rates to W&B: online with a key, else offline",
    )
    add_flags(parser)


def pytest_configure(config: pytest.Config) -> None:
    try:
        config.stash[SELECTION] = select(config.option, "gpu" if ON_GPU else "cpu")
    except (SettingError, KernelFileError) as error:
        raise pytest.UsageError(str(error)) from None


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "harness" not in metafunc.fixturenames:
        return
    pairs = [
        pytest.param(row, name, id=benchmark_id(row.entry(name)))
        for row in metafunc.config.stash[SELECTION].rows
        for name in row.implementations
    ]
    metafunc.parametrize(("problem", "contestant"), pairs)


@pytest.fixture(scope="session")
def harness(pytestconfig: pytest.Config) -> Harness:
    selection = pytestconfig.stash[SELECTION]
    pytestconfig.stash[HARNESS] = Harness(selection.table, selection.file)
    return pytestconfig.stash[HARNESS]


def pytest_benchmark_compare_machine_info(compared_benchmark: dict[str, Any]) -> None:
    """Give a stored run's rows today's test names, by which --benchmark-compare pairs them."""
    for row in compared_benchmark["benchmarks"]:
        if "contestant" not in row["extra_info"]:  # some other benchmark
            continue
        entry = measurement_entry(row["extra_info"])
        entry = entry._replace(kernel=STORED_KERNEL_NAMES.get(entry.kernel, entry.kernel))
        row["fullname"] = f"bench/micro/bench_kernels.py::test_kernel[{benchmark_id(entry)}]"


def pytest_benchmark_update_json(config: pytest.Config, output_json: dict[str, object]) -> None:
    if (harness := config.stash.get(HARNESS, None)) is None:
        return
    output_json["batchline"] = {
        "format_version": 1,
        "device": _device_name(),
        "ceilings": harness.ceilings._asdict(),
        **provenance(),
    }


def pytest_sessionfinish(session: pytest.Session) -> None:
    if (harness := session.config.stash.get(HARNESS, None)) is None:
        return
    if any(verdict.missed() for verdict in _verdicts(session.config, harness)):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
    if session.config.getoption("--wandb"):
        _log_to_wandb(harness)


def _verdicts(config: pytest.Config, harness: Harness) -> list[Finding]:
    selection = config.stash[SELECTION]
    if selection.is_standard:
        return Results(harness.measurements).targets(ON_GPU)
    verdicts = [
        Finding(f"{entry.kernel} {entry.problem}, your speed over ours", batchline_ms / rates.ms)
        for entry, rates, batchline_ms in harness.measurements
        if entry.contestant == YOURS and batchline_ms is not None
    ]
    if selection.file:
        verdicts.append(Finding("problems that your file was timed on", len(verdicts), least=1))
    return verdicts


def _log_to_wandb(harness: Harness) -> None:
    summary: dict[str, float] = {}
    for entry, rates, _ in harness.measurements:
        prefix = "/".join(entry)
        summary[f"{prefix}/ms"] = rates.ms
        summary[f"{prefix}/tflop_per_s"] = rates.tflop_per_s
        summary[f"{prefix}/gb_per_s"] = rates.gb_per_s
    summary |= harness.ceilings._asdict()
    folder = Path("outputs")
    folder.mkdir(exist_ok=True)
    log_run(
        settings=Tracking(),
        folder=folder,
        group="microbenchmarks",
        name=_device_name(),
        config=provenance(),
        summary=summary,
        steps={},
    )


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter: TerminalReporter, config: pytest.Config) -> None:
    if (harness := config.stash.get(HARNESS, None)) is None:
        return
    ceilings = harness.ceilings
    terminalreporter.section(f"measured on {_device_name()}")
    terminalreporter.line(
        f"ceilings: read {ceilings.read_bytes_per_s / 1e9:.1f} GB/s, "
        f"copy {ceilings.copy_bytes_per_s / 1e9:.1f} GB/s, "
        f"matmul {ceilings.flops_per_s / 1e12:.3f} TFLOP/s"
    )
    width = 2 + max([24, *(len(each.entry.problem) for each in harness.measurements)])
    for entry, rates, _ in harness.measurements:
        terminalreporter.line(
            f"{entry.kernel:18}{entry.problem:{width}}{entry.contestant:18}{rates.ms:9.3f} ms "
            f"{rates.tflop_per_s:8.3f} TFLOP/s {rates.of_matmul_ceiling:4.0%}"
            f"{rates.gb_per_s:8.1f} GB/s {rates.of_read_ceiling:4.0%}"
        )
    for verdict in _verdicts(config, harness):
        terminalreporter.line(str(verdict))
