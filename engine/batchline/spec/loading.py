"""From a model's name, folder or config.json to its spec."""

import json
from importlib.resources import files

from batchline.checks import SettingError
from batchline.spec.config_json import ConfigJson
from batchline.spec.families import parse
from batchline.spec.files import ModelFiles
from batchline.spec.model import ModelSpec


def built_in_config(model: str) -> ConfigJson | None:
    """Published shapes, so that the simulator and random weights need no download."""
    published = json.loads(files(__package__).joinpath("published.json").read_bytes())
    return ConfigJson(published[model]) if model in published else None


def load_config(model: str, prefer_built_in: bool = False) -> ConfigJson:
    if prefer_built_in and (config := built_in_config(model)):
        return config
    return ConfigJson(ModelFiles(model).read_json("config.json", required=True))


def load_spec(model: str, prefer_built_in: bool = False) -> ModelSpec:
    config = load_config(model, prefer_built_in)
    try:
        return parse(config)
    except SettingError as error:
        raise ModelFiles(model).error(f"config.json: {error}") from None
