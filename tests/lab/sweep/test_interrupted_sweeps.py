import shutil
import subprocess
import time

import psutil
import pytest

from batchline_lab.sweep import launch
from batchline_lab.sweep.resume import Resume
from support.sweeps import COMMAND, SIMULATED, column, sweep, table

GRID = (*SIMULATED, "workload.num_requests=4", "max_num_seqs=1,2,3,4")


def interrupt_call(monkeypatch, name, number):
    owner = Resume if name == "reuse_or_run" else launch
    original = getattr(owner, name)
    calls = iter(range(1, 100))

    def call(*arguments):
        if next(calls) == number:
            raise KeyboardInterrupt
        return original(*arguments)

    monkeypatch.setattr(owner, name, call)


def test_ctrl_c_leaves_every_finished_point_in_the_table(tmp_path, monkeypatch):
    interrupt_call(monkeypatch, "reuse_or_run", 4)
    assert sweep(tmp_path, *GRID) == 130
    assert column(tmp_path, "max_num_seqs") == ["1", "2", "3"]


def test_an_interrupted_rerun_does_not_shrink_the_table(tmp_path, monkeypatch):
    assert sweep(tmp_path, *GRID) == 0
    whole = table(tmp_path)
    interrupt_call(monkeypatch, "reuse_or_run", 2)
    assert sweep(tmp_path, *GRID) == 130
    assert table(tmp_path) == whole


def test_ctrl_c_while_plotting_is_no_traceback(tmp_path, monkeypatch, capsys):
    interrupt_call(monkeypatch, "show_points", 1)
    assert sweep(tmp_path, *GRID) == 130
    assert "Interrupted" in capsys.readouterr().err
    assert len(table(tmp_path)) == 4


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    assert sweep(folder, *GRID[:-1]) == 0
    return folder


@pytest.mark.parametrize("name", ["requests.csv", "steps.npz", "slots.npz"])
@pytest.mark.parametrize("kept", [None, 0.0, 0.5, 0.97])
def test_a_cut_or_lost_file_is_made_again(finished, tmp_path, capsys, name, kept):
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    (path,) = tmp_path.glob(f"points/*/{name}")
    whole = path.read_bytes()
    path.unlink()
    if kept is not None:
        path.write_bytes(whole[: int(kept * len(whole))])
    assert sweep(tmp_path, *GRID[:-1]) == 0
    assert len(path.read_bytes()) == len(whole)
    assert "its records are damaged" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("block_size=range(5,1)", "block_size is swept over no values"),
        ("model=null", "model must name one of its options"),
        ("hardware=h100,null", "hardware must name"),
        ("~workload", "workload must name"),
    ],
)
def test_a_grid_of_nothing_is_refused(tmp_path, capsys, override, message):
    assert sweep(tmp_path, *SIMULATED, override) == 2
    assert message in capsys.readouterr().err


def test_a_large_grid_runs_a_point_before_it_has_composed_the_rest(tmp_path, monkeypatch):
    from hydra._internal.config_loader_impl import ConfigLoaderImpl

    composed = []
    compose = ConfigLoaderImpl.load_sweep_config

    def counted(*given, **named):
        composed.append(1)
        return compose(*given, **named)

    monkeypatch.setattr(ConfigLoaderImpl, "load_sweep_config", counted)
    interrupt_call(monkeypatch, "reuse_or_run", 1)
    assert sweep(tmp_path, *SIMULATED, "seed=range(1000)") == 130
    assert 0 < len(composed) < 20


@pytest.mark.parametrize(
    ("launcher", "worker", "processes"),
    [
        (("hydra/launcher=joblib", "hydra.launcher.n_jobs=2"), "loky", 3),
        pytest.param(("hydra/launcher=submitit_local",), "submitit.", 2, marks=pytest.mark.slow),
    ],
)
def test_workers_and_their_folder_end_with_a_killed_sweep(tmp_path, launcher, worker, processes):
    long = ("workload.num_requests=200000", "seed=0,1")
    command = [*COMMAND, f"output_dir={tmp_path}", *SIMULATED, *launcher, *long]
    with subprocess.Popen(command) as process:
        sweep_process = psutil.Process(process.pid)
        while (
            sum(worker in " ".join(each.cmdline()) for each in sweep_process.children()) < processes
        ):
            assert process.poll() is None
            time.sleep(0.1)
        time.sleep(1)
        children = sweep_process.children(recursive=True)
        process.kill()

    def alive():
        return [each for each in children if each.is_running() and each.status() != "zombie"]

    deadline = time.monotonic() + 30
    while alive() and time.monotonic() < deadline:
        time.sleep(0.1)
    left = alive()
    for each in left:
        each.kill()
    assert left == []
    assert not list(tmp_path.glob(".launches/*/"))
