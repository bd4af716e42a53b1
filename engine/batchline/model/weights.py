"""Where the decoder's tensors come from: a checkpoint, or a seeded random generator."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from zipfile import is_zipfile

import torch
from safetensors import safe_open
from torch import Tensor

from batchline.checks import SettingError
from batchline.spec.files import ModelFiles
from batchline.spec.model import Share

Dimension = int | Share  # all of it, or a part
# From the other names that transformers reads a tensor under to the one that we ask for.
RENAMINGS = (
    (r"^(model\.)?language_model\.", ""),
    (r"^model\.(?=model\.|lm_head\.)", ""),
    (r"^(?=layers\.|embed_tokens\.|norm\.)", "model."),
    (r"\.block_sparse_moe\.", ".mlp."),
    (r"(\.experts\.\d+)\.w1\.", r"\1.gate_proj."),
    (r"(\.experts\.\d+)\.w2\.", r"\1.down_proj."),
    (r"(\.experts\.\d+)\.w3\.", r"\1.up_proj."),
    (r"(?<!\.router)\.(scale|qscale_weight|weight_scale)$", ".weight_scale_inv"),
)
# We compute the first two ourselves. The rest scale activations and a cache that are kept in FP8.
NOT_NEEDED = (
    "rotary_emb.inv_freq",
    "rotary_emb.original_inv_freq",
    "activation_scale",
    ".input_scale",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
)
# What a multimodal checkpoint holds beside its text model.
NOT_TEXT = re.compile(
    r"(model\.)?((vision|audio)_(tower|embedder)|embed_(vision|audio)|multi_modal_projector)\."
)
PART_OF_DECODER = re.compile(r"model\.layers\.\d+\.|model\.\w+\.|lm_head\.")
GAINS = re.compile(r"(norm(_\d)?\.weight|scale|scalar)$")  # random weights leave these at one
WEIGHT_FILES = (  # the first that exists is read
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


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
    """Reads what `torch.save` writes. Only tensors are unpickled, so no code in the file runs."""

    def __init__(self, path: Path) -> None:
        self._tensors: dict[str, Tensor] = torch.load(
            path, map_location="cpu", weights_only=True, mmap=is_zipfile(path)
        )
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self._tensors.items()}

    def read(self, name: str, part: tuple[slice, ...]) -> Tensor:
        return self._tensors[name].detach()[part].clone(memory_format=torch.contiguous_format)


Shard = SafetensorsShard | PickledShard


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


class Checkpoint:
    def __init__(self, files: ModelFiles) -> None:
        self._files = files
        self._places: dict[str, tuple[Shard, str]] = {}  # with the name that it has there
        for stored_name, shard in open_shards(files).items():
            name = stored_name
            for pattern, replacement in RENAMINGS:
                name = re.sub(pattern, replacement, name)
            if name in self._places:
                raise self.error(
                    f"the checkpoint holds one tensor as {self._places[name][1]} and {stored_name}"
                )
            self._places[name] = (shard, stored_name)
        self._taken: set[str] = set()

    def take(self, name: str, *shape: Dimension) -> Tensor:
        """Read only the part of the tensor that is asked for."""
        stored_shape = self.shape_of(name)
        shard, stored_name = self._places[name]
        if stored_shape != whole_shape(shape):
            raise self.error(
                f"{stored_name} has shape {stored_shape}, "
                f"but config.json implies {whole_shape(shape)}"
            )
        self._taken.add(name)
        return shard.read(stored_name, indices(shape))

    def shape_of(self, name: str) -> tuple[int, ...]:
        if name not in self._places:
            raise self.error(f"the checkpoint has no tensor {name}")
        shard, stored_name = self._places[name]
        return shard.shapes[stored_name]

    def has(self, name: str) -> bool:
        return name in self._places

    def check_all_taken(self) -> None:
        """Refuse an unused tensor in a part that we run, since we would compute that part wrongly.

        Any other, such as a value head or a layer past the last, is ignored as in transformers.
        """
        parts_run = set(map(_part_of, self._taken)) | {"lm_head."}
        # DeepSeek's layer for multi-token prediction follows the last, and is known by this matrix.
        predicting = {_part_of(name) for name in self._places if name.endswith(".eh_proj.weight")}
        ignored = []
        for name, (_, stored_name) in self._places.items():
            if name in self._taken or name.endswith(NOT_NEEDED) or NOT_TEXT.match(name):
                continue
            if _part_of(name) in predicting - parts_run or 0 in self.shape_of(name):
                continue
            if _part_of(name) in parts_run:
                raise self.error(
                    f"the checkpoint holds {stored_name}, which this architecture does not use"
                )
            ignored.append(stored_name)
        if ignored:
            logging.getLogger("batchline").warning(
                "model %r: config.json has no place for %d of its tensors, such as %s",
                self._files.model,
                len(ignored),
                ignored[0],
            )

    def error(self, cause: str) -> SettingError:
        return self._files.error(cause)


def _part_of(name: str) -> str | None:
    match = PART_OF_DECODER.match(name)
    return match[0] if match else None


class RandomWeights:
    def __init__(self, seed: int, dtype: torch.dtype, device: torch.device) -> None:
        self._generator = torch.Generator("cuda" if device.type == "cuda" else "cpu")
        self._generator.manual_seed(seed)
        self._dtype = dtype
        self._device = device

    def take(self, name: str, *shape: Dimension) -> Tensor:
        """Draw the whole tensor, so that any number of ranks has one model, and return a part."""
        tensor = torch.ones(whole_shape(shape), dtype=self._dtype, device=self._device)
        if not GAINS.search(name):
            limit = tensor.shape[-1] ** -0.5  # keeps activations in range at any width
            tensor.uniform_(-limit, limit, generator=self._generator)
        part = tensor[indices(shape)]
        return tensor if part.shape == tensor.shape else part.clone()

    def has(self, name: str) -> bool:
        return False

    def check_all_taken(self) -> None:
        pass


Weights = Checkpoint | RandomWeights


def as_share(dimension: Dimension) -> Share:
    return dimension if isinstance(dimension, Share) else Share(dimension, 0, dimension)


def whole_shape(shape: Sequence[Dimension]) -> tuple[int, ...]:
    return tuple(as_share(dimension).whole for dimension in shape)


def indices(shape: Sequence[Dimension]) -> tuple[slice, ...]:
    return tuple(as_share(dimension).indices for dimension in shape)
