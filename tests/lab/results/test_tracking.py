import numpy as np

from batchline_lab.results import tracking
from support.sweeps import SIMULATED, column, sweep


def test_a_wandb_failure_loses_nothing_and_is_made_up_on_resume(tmp_path, capsys, monkeypatch):
    def fail(**_):
        raise ConnectionError

    overrides = (*SIMULATED, "wandb.mode=offline", "block_size=8,16")
    monkeypatch.setattr(tracking, "log_run", fail)
    assert sweep(tmp_path, *overrides) == 0
    assert capsys.readouterr().out.count("the results are kept: ConnectionError") == 2
    assert column(tmp_path, "status") == ["ok", "ok"]

    logged = []
    monkeypatch.setattr(tracking, "log_run", lambda **run: logged.append(run))
    assert sweep(tmp_path, *overrides) == 0
    assert sweep(tmp_path, *overrides) == 0
    first, second = logged  # each once
    assert first["group"] == second["group"]
    assert first["name"] == "block_size=8"
    assert first["config"]["block_size"] == 8
    assert first["summary"]["timing"] == "simulated"
    assert len(first["steps"]["running"]) == first["summary"]["steps"]


def test_auto_is_online_with_a_key_unless_the_environment_says_otherwise(monkeypatch, tmp_path):
    for name in ("WANDB_MODE", "WANDB_API_KEY", "WANDB_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    assert tracking.resolve_mode("auto") == "offline"
    (tmp_path / "netrc").write_text("machine api.wandb.ai login user password key")
    assert tracking.resolve_mode("auto") == "online"
    for mode in ("offline", "disabled"):
        monkeypatch.setenv("WANDB_MODE", mode)
        assert tracking.resolve_mode("auto") == mode


def test_long_runs_are_thinned_evenly():
    steps = tracking.thin({"start_s": np.zeros(500_000)})
    assert [step["step"] for step in steps] == list(range(0, 500_000, 500))
