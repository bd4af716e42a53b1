"""Where the decoder's tensors come from: a safetensors checkpoint, or a seeded random generator."""

from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from batchline.spec.files import ModelFiles


class Weights(Protocol):
    def take(self, name: str, *shape: int) -> Tensor: ...

    def has(self, name: str) -> bool: ...

    def check_all_taken(self) -> None: ...


class Checkpoint:
    def __init__(self, files: ModelFiles) -> None:
        self._files = files
        if single := files.find("model.safetensors"):
            shards = [single]
        elif index := files.read_json("model.safetensors.index.json"):
            with files.blaming("model.safetensors.index.json"):
                shards = [files.require(name) for name in sorted(set(index["weight_map"].values()))]
        else:
            raise files.error(
                "model.safetensors was not found; random_weights=true runs without it"
            )
        self._shard_of: dict[str, Path] = {}
        for shard in shards:
            try:
                with safe_open(shard, "pt") as file:
                    self._shard_of |= dict.fromkeys(file.keys(), shard)
            except SafetensorError as error:
                raise files.error(f"{shard.name} cannot be read: {error}") from None

    def take(self, name: str, *shape: int) -> Tensor:
        if name not in self._shard_of:
            raise self._files.error(f"the checkpoint has no tensor {name}")
        # Closed at once, so that its pages are not kept.
        with safe_open(self._shard_of.pop(name), "pt") as file:
            tensor: Tensor = file.get_tensor(name).clone()
        if tensor.shape != shape:
            raise self._files.error(
                f"{name} has shape {tuple(tensor.shape)}, but config.json implies {shape}"
            )
        return tensor

    def has(self, name: str) -> bool:
        return name in self._shard_of

    def check_all_taken(self) -> None:
        """A tensor that we did not use belongs to a computation that we would leave out."""
        if unused := [name for name in self._shard_of if not name.endswith("rotary_emb.inv_freq")]:
            raise self._files.error(
                f"the checkpoint holds {unused[0]}, which this architecture does not use"
            )


class RandomWeights:
    def __init__(self, seed: int, dtype: torch.dtype, device: torch.device) -> None:
        self._generator = torch.Generator("cuda" if device.type == "cuda" else "cpu")
        self._generator.manual_seed(seed)
        self._dtype = dtype
        self._device = device

    def take(self, name: str, *shape: int) -> Tensor:
        tensor = torch.ones(shape, dtype=self._dtype, device=self._device)
        if name.endswith("norm.weight"):
            return tensor
        limit = shape[-1] ** -0.5  # keeps activations in range at any width
        return tensor.uniform_(-limit, limit, generator=self._generator)

    def has(self, name: str) -> bool:
        return False

    def check_all_taken(self) -> None:
        pass
