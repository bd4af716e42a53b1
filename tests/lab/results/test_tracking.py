import json
import socket
from pathlib import Path

import numpy as np
import pytest

from batchline.checks import SettingError
from batchline_lab.results import tracking
from batchline_lab.sweep import publish
from support.offline_runs import offline_runs
from support.sweeps import SIMULATED, column, stored_points, sweep

NETRC = f"machine api.wandb.ai login user password {'a' * 40}"


def test_a_wandb_failure_loses_nothing_and_is_made_up_on_resume(tmp_path, capsys, monkeypatch):
    def fail(**_):
        raise ConnectionError

    overrides = (*SIMULATED, "wandb.mode=offline", "block_size=8,16")
    monkeypatch.setattr(tracking, "log_run", fail)
    monkeypatch.setattr(tracking, "log_sweep", fail)
    assert sweep(tmp_path, *overrides) == 0
    assert capsys.readouterr().out.count("the results are kept: ConnectionError") == 2 * 2 + 1
    assert column(tmp_path, "status") == ["ok", "ok"]

    logged = []
    sweeps = []
    monkeypatch.setattr(tracking, "log_sweep", lambda **run: sweeps.append(run))
    monkeypatch.setattr(tracking, "log_run", lambda **run: logged.append(run))
    assert sweep(tmp_path, *overrides) == 0
    assert sweep(tmp_path, *overrides) == 0
    first, second = logged  # each once
    assert first["group"] == second["group"]
    assert first["name"] == "block_size=8"
    assert first["config"]["block_size"] == 8
    assert first["summary"]["timing"] == "simulated"
    assert len(first["steps"]["running"]) == first["summary"]["steps"]
    assert [len(run["rows"]) for run in sweeps] == [2]

    monkeypatch.setattr(publish, "MAX_RECORD_BYTES", 100)
    assert sweep(tmp_path, *overrides[:-1], "block_size=8") == 0  # another table
    assert [file.name for file in sweeps[1]["files"]] == [
        "results.csv",
        "report.html",
        "point.json",
    ]
    assert "artifact lacks them" in capsys.readouterr().out


def test_an_offline_sweep_holds_its_table_plots_commit_and_records(tmp_path):
    out = tmp_path / "my results, v2"
    grid = ("block_size=8", "+policy_args.tag=1,one", "max_num_seqs=0,2", "workload.num_requests=3")
    assert sweep(out, *SIMULATED, *grid, "plots=true", "wandb.mode=offline") == 1  # two fail
    runs = offline_runs(out)
    assert sorted(run.identity.job_type for run in runs) == ["point"] * 4 + ["sweep"]
    assert len({run.identity.run_group for run in runs}) == 1
    commit = stored_points(out)[0]["provenance"]["commit"]
    assert {run.identity.git.commit for run in runs} == {commit or ""}

    (whole,) = [run for run in runs if run.identity.job_type == "sweep"]
    assert "max_num_seqs=2" in whole.summary["answer"]
    logged = json.loads(whole.media("results").read_bytes())
    columns = dict(zip(logged["columns"], zip(*logged["data"], strict=True), strict=True))
    assert list(columns["point"]) == column(out, "point")
    assert list(columns["policy_args.tag"]) == column(out, "policy_args.tag")
    assert list(columns["completed"]) == [None, 3, None, 3]
    for plot in ("throughput_latency", "heat_maps"):
        assert whole.media(plot).read_bytes() == (out / f"{plot}.png").read_bytes()

    (artifact,) = [artifact for artifact in whole.artifacts if artifact.type == "sweep"]
    staged = {entry.path: Path(entry.local_path) for entry in artifact.manifest.contents}
    expected = {"results.csv", "report.html", "throughput_latency.png", "heat_maps.png"}
    for point, status in zip(column(out, "point"), column(out, "status"), strict=True):
        records = ["requests.csv", "steps.npz", "slots.npz"] if status == "ok" else []
        expected |= {f"points/{point}/{name}" for name in ["point.json", *records]}
    assert set(staged) == expected
    for name, copy in staged.items():
        assert copy.read_bytes() == (out / name).read_bytes()
        assert copy.is_relative_to(out)


@pytest.fixture
def bare(monkeypatch, tmp_path):
    """No key and no settings. These tests only resolve the mode, and start no run."""
    import wandb  # noqa: F401 (it subclasses socket)

    for name in ("WANDB_MODE", "WANDB_API_KEY", "WANDB_BASE_URL", "WANDB_IDENTITY_TOKEN_FILE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("WANDB_CONFIG_DIR", str(tmp_path / "user"))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(socket, "socket", lambda *_, **__: pytest.fail("it opened a socket"))


def write_settings(folder, text):
    Path(folder).mkdir()
    Path(folder, "settings").write_bytes(text.encode())


def test_auto_is_online_only_with_a_key_for_the_server_in_use(bare):
    assert tracking.resolve_mode("auto") == "offline"
    Path("netrc").write_text(NETRC)
    assert tracking.resolve_mode("auto") == "online"
    write_settings("user", "[default]\nbase_url = https://wandb.example")
    assert tracking.resolve_mode("auto") == "offline"


@pytest.mark.parametrize(
    ("modes", "resolved"),
    [
        ({}, "online"),
        ({"environment": "offline"}, "offline"),
        ({"environment": "dryrun"}, "offline"),
        ({"environment": "disabled"}, "disabled"),
        ({"environment": "run"}, "online"),
        ({"wandb": "offline"}, "offline"),  # as `wandb offline` leaves it
        ({".wandb": "offline"}, "offline"),
        ({"wandb": "disabled"}, "disabled"),
        ({"user": "dryrun"}, "offline"),
        ({"user": "offline", "wandb": "online"}, "online"),
        ({"wandb": "offline", "environment": "online"}, "online"),
    ],
)
def test_auto_follows_wandbs_own_settings(modes, resolved, bare, monkeypatch):
    Path("netrc").write_text(NETRC)
    for place, mode in modes.items():
        if place == "environment":
            monkeypatch.setenv("WANDB_MODE", mode)
        else:
            write_settings(place, f"[default]\nmode = {mode}\n")
    assert tracking.resolve_mode("auto") == resolved


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff[default]\r\nmode = offline\r\n",
        "[default]\nMode: OFFLINE ",
        "[default]\nmode=of",
        "mode = offline",
    ],
)
def test_a_settings_file_edited_by_hand_never_leads_online(text, bare):
    Path("netrc").write_text(NETRC)
    write_settings("wandb", text)
    assert tracking.resolve_mode("auto") == "offline"


@pytest.mark.parametrize("way", ["WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE", "settings"])
def test_each_way_to_log_in_counts(way, bare, monkeypatch):
    with pytest.raises(SettingError, match="needs a login"):
        tracking.require_login()
    if way == "settings":
        write_settings("user", f"[default]\napi_key = {'a' * 40}")
    else:
        monkeypatch.setenv(way, "a" * 40)
    tracking.require_login()
    assert tracking.resolve_mode("auto") == "online"


def test_points_of_an_edited_policy_begin_a_new_group_that_is_whole(tmp_path, monkeypatch):
    logged = []
    monkeypatch.setattr(tracking, "log_run", lambda **run: logged.append(run))
    monkeypatch.setattr(tracking, "log_sweep", lambda **run: logged.append(run))
    policy = tmp_path / "mine.py"

    def groups(body):
        logged.clear()
        policy.write_text(f"from batchline import Policy\nclass Mine(Policy): {body}")
        grid = (f"policy=continuous,{policy}:Mine", "workload.num_requests=2")
        assert sweep(tmp_path, *SIMULATED, *grid, "wandb.mode=offline") == 0
        return [run["group"] for run in logged]

    before = groups("pass")
    after = groups("...")
    assert len(before) == len(after) == 3
    assert len(set(before)) == len(set(after)) == 1
    assert before != after


def test_long_runs_are_thinned_evenly():
    steps = tracking.thin({"start_s": np.zeros(500_000)})
    assert [step["step"] for step in steps] == list(range(0, 500_000, 500))
