"""The whole command on the Triton kernels, in the interpreter and in the emulator."""

import os
import subprocess

import pytest

from support.sweeps import COMMAND, column

FEW_SHORT_REQUESTS = ("workload.num_requests=2", "workload.input_len=20", "workload.output_len=3")


@pytest.mark.parametrize(
    ("overrides", "output_tokens"),
    [
        pytest.param(FEW_SHORT_REQUESTS, 2 * 3, id="short"),
        pytest.param((), 16 * 32, id="full", marks=pytest.mark.slow),
    ],
)
def test_a_sweep_runs_on_the_triton_kernels(tiny_model, tmp_path, overrides, output_tokens):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    environment.pop("TRITON_INTERPRET", None)  # the command must choose the interpreter itself
    command = [
        *COMMAND,
        "study=single",
        "backend=triton",
        f"model.path={tiny_model}",
        "workload=fixed",
        "block_size=8,16",
        *overrides,
    ]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    (out,) = (tmp_path / "outputs").iterdir()
    assert column(out, "block_size") == ["8", "16"]
    assert column(out, "status") == ["ok"] * 2
    assert column(out, "backend") == ["triton"] * 2
    assert column(out, "total_output_tokens") == [str(output_tokens)] * 2
    assert column(out, "timing") == ["not a timing (interpreter)"] * 2
    assert column(out, "best") == ["False"] * 2


@pytest.mark.slow
def test_a_sweep_runs_in_the_emulator(tiny_model, tmp_path):
    settings = ("study=single", "backend=triton", "dtype=bfloat16", f"model.path={tiny_model}")
    command = [*COMMAND, *settings, "workload=fixed", *FEW_SHORT_REQUESTS]
    subprocess.run(
        command, cwd=tmp_path, env=os.environ | {"BATCHLINE_EMULATE": "sm_90"}, check=True
    )
    (out,) = (tmp_path / "outputs").iterdir()
    assert column(out, "total_output_tokens") == ["6"]
    assert column(out, "timing") == ["not a timing (emulator)"]
