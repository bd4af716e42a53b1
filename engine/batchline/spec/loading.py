"""From a model's name, folder or config.json to its spec."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.resources import files

from batchline.checks import SettingError
from batchline.spec.config_json import ConfigJson
from batchline.spec.families import family_of
from batchline.spec.files import ModelFiles
from batchline.spec.model import ModelSpec, Source


def built_in_config(model: str) -> ConfigJson | None:
    """Return a published shape if we have it, so a model without weights needs no download."""
    published = json.loads(files(__package__).joinpath("published.json").read_bytes())
    return ConfigJson(published[model]) if model in published else None


def load_config(model: str, prefer_built_in: bool = False) -> ConfigJson:
    """Return the model's config.json as it is written."""
    if prefer_built_in and (config := built_in_config(model)):
        return config
    return ConfigJson(ModelFiles(model).read_json("config.json", required=True))


def load_spec(model: str, prefer_built_in: bool = False) -> ModelSpec:
    """Return a model's spec. Callers that read no weights pass `prefer_built_in`.

    That also spares them transformers, whose import takes longer than a simulated point.
    """
    if prefer_built_in:
        config = load_config(model, prefer_built_in=True)
        with _naming_the_file(model):
            return family_of(config).spec_of(config)
    model_files = ModelFiles(model)
    model_files.move_to_newest()
    config = ConfigJson(model_files.read_json("config.json", required=True))
    with _naming_the_file(model):
        family = family_of(config)
        family.check(config)
    if not family.runtime_lacks and _transformers_knows(family.model_type):
        from transformers import AutoConfig  # it fills in the fields that the file leaves out

        with model_files.clean_copy("config.json") as folder, model_files.blaming("config.json"):
            completed = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            config = ConfigJson(completed.to_dict())
    with _naming_the_file(model):
        return replace(family.spec_of(config), source=Source(model, model_files.commit()))


def _transformers_knows(model_type: str) -> bool:
    from transformers import CONFIG_MAPPING

    return model_type in CONFIG_MAPPING


@contextmanager
def _naming_the_file(model: str) -> Iterator[None]:
    try:
        yield
    except SettingError as error:
        raise ModelFiles(model).error(f"config.json: {error}") from None
