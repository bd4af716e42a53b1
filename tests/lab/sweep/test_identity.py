"""A new setting at its default leaves a point's id as it was."""

import shutil
from dataclasses import dataclass, field
from typing import NamedTuple

import pytest
from omegaconf import OmegaConf

from batchline.config import EngineConfig
from batchline_lab import cli
from batchline_lab.section import Section
from batchline_lab.sweep import settings
from batchline_lab.sweep.fingerprints import trace_fingerprint
from batchline_lab.sweep.identity import FORMAT_1_KEYS, PRESENTATION
from batchline_lab.workloads.settings import WorkloadSettings
from batchline_lab.workloads.traces import Trace, TraceRequest
from support.sweeps import SIMULATED, column, sweep, table

POINT = (*SIMULATED, "workload.num_requests=2")


@dataclass(frozen=True, kw_only=True)
class LaterEngineConfig(EngineConfig):
    new_flag: bool = False
    new_mapping: dict = field(default_factory=dict)


class LaterWorkload(WorkloadSettings):
    new_share: float = 1.0


class NewSection(Section):
    depth: int = 2


class LaterSettings(settings.Settings):
    engine: LaterEngineConfig
    workload: LaterWorkload
    new_section: NewSection
    new_name: str | None = None


LATER_CONF = {
    "new_flag": False,
    "new_mapping": {},
    "workload": {"new_share": 1},
    "new_section": {"depth": 2},
    "new_name": None,
}


@pytest.fixture
def add_settings(tmp_path, monkeypatch):
    """Does what a developer would: adds them to conf/ and to the classes, and nothing else."""

    def add():
        conf = shutil.copytree(cli.config_dir(), tmp_path / "conf")
        main_file = conf / "config.yaml"
        OmegaConf.save(OmegaConf.merge(OmegaConf.load(main_file), LATER_CONF), main_file)
        monkeypatch.setattr(cli, "config_dir", lambda: conf)
        monkeypatch.setattr(settings, "EngineConfig", LaterEngineConfig)
        monkeypatch.setattr(settings, "Settings", LaterSettings)

    return add


def test_new_settings_at_their_defaults_resume_and_are_shown(tmp_path, capsys, add_settings):
    assert sweep(tmp_path, *POINT) == 0
    (before,) = table(tmp_path)
    add_settings()
    assert sweep(tmp_path, *POINT) == 0
    assert "from an earlier run" in capsys.readouterr().out
    shown = {
        "new_flag": "False",
        "workload.new_share": "1",
        "new_section.depth": "2",
        "new_name": "",
    }
    assert table(tmp_path) == [before | shown]


@pytest.mark.parametrize(
    "override",
    [
        "new_flag=true",
        "+new_mapping.tokens=0",
        "workload.new_share=0.5",
        "new_section.depth=3",
        "new_name=mine",
    ],
)
def test_a_new_setting_at_another_value_is_another_point(tmp_path, add_settings, override):
    assert sweep(tmp_path, *POINT) == 0
    before = column(tmp_path, "point")
    add_settings()
    assert sweep(tmp_path, *POINT, override) == 0
    assert column(tmp_path, "point") != before


def test_every_setting_added_since_format_1_has_its_confs_default_in_its_class():
    defaults = OmegaConf.create(settings.default_settings())
    main = OmegaConf.to_container(OmegaConf.load(cli.config_dir() / "config.yaml"))
    for key in (*PRESENTATION, "defaults", "hydra", "output_dir"):
        del main[key]
    in_conf = list(leaves(main))
    for group in ("model", "hardware", "workload"):
        for option in (cli.config_dir() / group).glob("*.yaml"):
            in_conf += leaves(OmegaConf.to_container(OmegaConf.load(option)), f"{group}.")
    for key, value in in_conf:
        if key not in FORMAT_1_KEYS:
            assert OmegaConf.select(defaults, key, default="no default") == value, key


def leaves(section, prefix=""):
    for key, value in section.items():
        if isinstance(value, dict):
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def test_a_traces_fingerprint_is_the_released_one_whatever_its_class():
    class LaterRequest(NamedTuple):
        priority: int
        reply: str | None
        prompt: str | tuple | None
        hashes: tuple
        output_len: int | None
        input_len: int
        time: float | None

    requests = [
        TraceRequest(0.0, 5, 2, hashes=(1, 2**64)),
        TraceRequest(0.5, 0, None, prompt="héllo", reply="ok"),
    ] * 3000
    later = [LaterRequest(priority=1, **request._asdict()) for request in requests]
    assert trace_fingerprint(Trace("Mooncake", requests, 512)) == "5d1d1a0e385faa90"
    assert trace_fingerprint(Trace("Mooncake", later, 512)) == "5d1d1a0e385faa90"
