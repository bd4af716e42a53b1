"""No setting of a sweep takes NaN, and only `workload.rate` an infinity."""

import math
from copy import deepcopy
from functools import reduce
from operator import getitem

import pytest
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from batchline.checks import SettingError
from batchline_lab.sweep.settings import parse_settings
from support.sweeps import ROOT


def settings_in(section):
    for key, value in section.items():
        if isinstance(value, dict):
            yield from (f"{key}.{inner}" for inner in settings_in(value))
        else:
            yield key


@pytest.fixture(scope="module")
def config():
    with initialize_config_dir(str(ROOT / "conf"), version_base="1.3"):
        composed = compose("config", ["executor=sim", "workload=multi_turn"])
    del composed.output_dir
    return OmegaConf.merge(OmegaConf.to_container(composed), {"study": "single"})


@pytest.mark.parametrize("value", [math.nan, math.inf, -1])
def test_no_setting_takes_it(config, value):
    parse_settings(OmegaConf.to_container(config))
    taken = []
    plain = OmegaConf.to_container(config)
    for name in settings_in(plain):
        changed = deepcopy(plain)
        *groups, key = name.split(".")
        reduce(getitem, groups, changed)[key] = value
        try:
            parse_settings(changed)
        except SettingError:
            continue
        taken.append(name)
    assert taken == ["policy"] + ["workload.rate"] * (value == math.inf)  # a policy loads later
