"""The command, as a user runs it. test_survey.py has the kinds of fault."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack, closing, nullcontext
from functools import cache
from pathlib import Path
from unittest.mock import patch

import pytest

import check_kernel
from kernel_check.worker import Worker
from support.commands import run_main
from support.kernel_checks import in_the_interpreter
from support.kernel_files import EXAMPLE, GLUON_WRITE, PLAIN, SCORE_MOD, save

ROOT = Path(__file__).parents[2]
COMMAND = (sys.executable, ROOT / "bench/check_kernel.py")


def check(path, *flags):
    done = subprocess.run([*COMMAND, path, *flags], capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def run_again(printed, folder):
    command = printed.split("run it again: ")[1].splitlines()[0]
    return subprocess.run(command, shell=True, cwd=folder, capture_output=True, text=True)


def test_the_example_is_short_and_is_the_one_in_the_manual():
    assert len(EXAMPLE.read_text().splitlines()) < 40
    assert EXAMPLE.read_text() in (ROOT / "docs/own-kernel.md").read_text()


@pytest.fixture(scope="module")
def check_hinted(tmp_path_factory):
    """Checks a case of the example, hinted that its lengths are even. Cases share the workers."""
    hinted = "kv_len = tl.multiple_of(tl.load(kv_lens + seq), 2)"
    folder = tmp_path_factory.mktemp("hinted")
    path = save(folder, EXAMPLE.read_text(), "kv_len = tl.load(kv_lens + seq)", hinted)
    with ExitStack() as started:
        worker = cache(lambda *arguments: started.enter_context(closing(Worker(*arguments))))

        def run(kv_lens):
            case = {
                "kernel": "paged_decode",
                "kv_lens": kv_lens,
                "dtype": "bfloat16",
                "strided": True,
            }
            with (
                patch.multiple(check_kernel, Worker=worker, closing=nullcontext),
                patch.dict(os.environ),
            ):
                return run_main(check_kernel, path, "--case", json.dumps(case))

        yield run


def test_the_command_runs_one_case(check_hinted, capsys):
    assert check_hinted([70, 0, 6]) == 0
    assert "paged_decode: right" in capsys.readouterr().out


def test_a_false_hint_fails_even_where_the_compiler_makes_no_use_of_it(check_hinted, capsys):
    assert check_hinted([70, 0, 5]) == 1
    printed = capsys.readouterr().out
    assert "a false hint: 5 is no multiple of 2, in tl.multiple_of at mine.py:11" in printed


@pytest.mark.slow
def test_a_false_hint_that_the_compiler_believes_misaligns_a_load(tmp_path):
    hint = ("tl.load(k + tile,", "tl.load(tl.multiple_of(k + tile, [16, 16]),")
    shift = "    k_cache = torch.cat([q[:1, 0, 0], k_cache.flatten()])[1:].view(k_cache.shape)\n"
    edits = (*hint, "    out = q", f"    import torch\n{shift}    out = q")
    status, printed = check(save(tmp_path, EXAMPLE.read_text(), *edits), "--device", "cpu")
    assert status == 1
    assert "misaligned access" in printed
    assert "at mine.py:19" in run_again(printed, tmp_path).stdout


@pytest.mark.slow
def test_a_gluon_file_passes_though_the_interpreter_cannot_run_it(tmp_path):
    path = save(tmp_path, GLUON_WRITE)
    status, printed = check(path, "--cases", "0", "--device", "cpu")
    assert status == 0, printed
    assert "a floor on an H100's time for 8192, counted" in printed


@pytest.mark.slow
def test_the_example_passes_every_stage():
    status, printed = check(EXAMPLE, "--cases", "1", "--batch", "2x600")
    assert status == 0, printed
    assert "in the sm_90 emulator" in printed
    for part in (
        "not covered",
        "no race",
        "wavefronts",
        "bytes / minimum",
        "bound by",
        "yours decode",
        "ours  paged_decode",
    ):
        assert part in printed


@pytest.mark.slow
def test_a_failure_prints_a_command_that_fails_until_the_file_is_mended(tmp_path):
    path = save(tmp_path, PLAIN, "behind < 0", "behind < -1", name="it's mine.py")
    status, printed = check(path, "--cases", "0", "--device", "cpu")
    assert status == 1
    assert '{"kernel": "ragged_prefill", "kv_lens": [2], "heads": 1, "kv_heads": 1}' in printed
    assert "off by" in run_again(printed, tmp_path).stdout
    path.write_text(PLAIN)
    assert run_again(printed, tmp_path).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "status", "message"),
    [
        ("def paged_decode(*_):\n    raise NotImplementedError", 1, "Nothing was checked"),
        ("", 2, "defines none"),
        ("import os; os._exit(0)", 2, "ended its process"),
        ("import os\ndef write_kv(*_):\n    os._exit(0)", 1, "crashed its process"),
    ],
)
def test_a_run_that_checks_nothing_fails(tmp_path, source, status, message):
    found, printed = check(save(tmp_path, source))
    assert found == status
    assert message in printed


@pytest.mark.slow
def test_a_kernel_that_only_the_interpreter_takes_fails(tmp_path):
    """A loop's variable may not change its type."""
    path = save(tmp_path, EXAMPLE.read_text(), '"inf"), 0.0, tl', '"inf"), 0, tl')
    status, printed = check(path, "--cases", "0", "--device", "cpu", "--interpret")
    assert status == 1
    assert "FAILED in compiling for sm_90" in printed
    assert "CompilationError" in run_again(printed, tmp_path).stdout


@pytest.mark.slow
def test_a_score_mod_runs_in_our_kernels_and_is_held_to_its_twin(tmp_path):
    status, printed = check(save(tmp_path, SCORE_MOD), "--device", "cpu", "--batch", "300")
    assert status == 0, printed
    for part in ("match the reference", "no race", "yours paged_decode", "ours  paged_decode"):
        assert part in printed
    status, printed = check(save(tmp_path, SCORE_MOD, "/ 100", "/ 50"), "--interpret")
    assert status == 1
    assert "off by" in run_again(printed, tmp_path).stdout


@pytest.mark.parametrize("flags", [["--batch", "9/3"], ["--heads", "7"]])
def test_bad_flags_are_refused(flags):
    with pytest.raises(SystemExit, match="2"):
        run_main(check_kernel, EXAMPLE, *flags)


@in_the_interpreter
def test_the_manuals_own_test_runs(capsys):
    code = (ROOT / "docs/own-kernel.md").read_text().split("```python\n")[-1].split("```")[0]
    exec(code, {})
    assert 1 <= float(capsys.readouterr().out) < 1.1
