"""Chooses what turns a point's text into tokens."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

from batchline.spec.files import ModelFiles
from batchline.spec.loading import built_in_config
from batchline.text.encoding import read_tokenizer_json
from batchline_lab.sweep.point import Point
from batchline_lab.sweep.settings import Settings
from batchline_lab.workloads.prompts import Encode, estimating_encoder


class Encoder(NamedTuple):
    encode: Encode | None  # None for a point that has no text
    is_estimate: bool = False


def choose_encoder(point: Point) -> Encoder:
    if not _has_text(point):
        return Encoder(encode=None)
    files = tokenizer_files(point)
    if files is None:
        return Encoder(estimating_encoder(point.spec.vocab), is_estimate=True)
    # Real points read it this way too, so that they get the simulator's requests.
    return Encoder(partial(read_tokenizer_json(files).encode, add_special_tokens=False))


def _has_text(point: Point) -> bool:
    if point.trace is not None:
        return point.trace.has_text()
    return point.settings.workload.name == "chat" and not point.settings.simulated


def tokenizer_files(point: Point) -> ModelFiles | None:
    settings = point.settings
    if not _has_text(point):
        return None
    if settings.workload.tokenizer:
        return ModelFiles(settings.workload.tokenizer)
    is_local = Path(settings.model.path).expanduser().is_dir()
    if not is_local and _downloads_nothing(settings):
        return None
    files = ModelFiles(settings.model.path)
    return files if files.find("tokenizer.json") else None


def _downloads_nothing(settings: Settings) -> bool:
    if settings.simulated:
        return True
    return settings.engine.random_weights and built_in_config(settings.model.path) is not None
