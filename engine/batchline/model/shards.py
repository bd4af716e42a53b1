"""The files that hold a checkpoint's tensors, chosen as transformers chooses them."""

from pathlib import Path
from typing import Protocol
from zipfile import is_zipfile

import torch
from safetensors import safe_open
from torch import Tensor

from batchline.spec.files import ModelFiles

WEIGHT_FILES = (  # the first that exists is read
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


class Shard(Protocol):
    shapes: dict[str, tuple[int, ...]]

    def read(self, name: str, part: tuple[slice, ...]) -> Tensor: ...


class SafetensorsShard:
    def __init__(self, path: Path) -> None:
        self._path = path
        with safe_open(path, "pt") as file:
            names = file.keys()
            self.shapes = {name: tuple(file.get_slice(name).get_shape()) for name in names}

    def read(self, name: str, part: tuple[slice, ...]) -> Tensor:
        with safe_open(self._path, "pt") as file:  # closed at once, so that its pages are not kept
            tensor: Tensor = file.get_tensor(name)[part]
            return tensor.clone(memory_format=torch.contiguous_format)


class PickledShard:
    """What `torch.save` writes. Only tensors are unpickled, so no code in the file runs."""

    def __init__(self, path: Path) -> None:
        self._tensors: dict[str, Tensor] = torch.load(
            path, map_location="cpu", weights_only=True, mmap=is_zipfile(path)
        )
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self._tensors.items()}

    def read(self, name: str, part: tuple[slice, ...]) -> Tensor:
        return self._tensors[name].detach()[part].clone(memory_format=torch.contiguous_format)


def open_shards(files: ModelFiles) -> dict[str, Shard]:
    """Return the shard to read each tensor from, keyed by the tensor's stored name."""
    named = files.read_json("config.json").get("transformers_weights")
    candidates = (str(named),) if named else WEIGHT_FILES
    first = next(filter(files.find, candidates), None)
    if first is None:
        raise files.error(f"{candidates[0]} was not found; random_weights=true runs without it")
    if not first.endswith(".index.json"):
        shard = _open_shard(files, first)
        return dict.fromkeys(shard.shapes, shard)

    with files.blaming(first):
        weight_map: dict[str, str] = files.read_json(first)["weight_map"]
        shards = {name: _open_shard(files, name) for name in sorted(set(weight_map.values()))}
    shard_of = {name: shard for shard in shards.values() for name in shard.shapes}
    for name, file_name in weight_map.items():  # another shard may keep a stale copy
        if name in shards[file_name].shapes:
            shard_of[name] = shards[file_name]
    return shard_of


def _open_shard(files: ModelFiles, name: str) -> Shard:
    path = files.require(name)
    with files.blaming(f"{name} cannot be read"):
        return SafetensorsShard(path) if name.endswith(".safetensors") else PickledShard(path)
