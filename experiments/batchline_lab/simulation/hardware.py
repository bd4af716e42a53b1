"""Hardware profiles and engine overheads: files of coefficients that bench/calibrate.py fits."""

import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_serializer,
    field_validator,
    model_validator,
)

from batchline.checks import SettingError, require_choice
from batchline_lab.simulation.operators import Coefficient, Roofline, Seconds

PROFILE_FORMAT_VERSION = 2
PROFILES = Path(__file__).with_name("profiles")
# By a profile's format. One of format 1 keeps the overheads, and so the results, that it had.
ENGINE_OVERHEADS = {1: PROFILES / "engines_format_1.json", 2: PROFILES / "engines.json"}
CARDS = ("h100", "h200", "b200", "a100", "rtx4090")
ENGINES = ("vllm", "trtllm", "sglang")
MOST_PROFILE_BYTES = 2**20
MOST_MEMORY_BYTES = 2**43
REQUIRED_OPERATORS = ("gemm", "prefill_attention", "decode_attention", "elementwise")
OPTIONAL_OPERATORS = (
    "gemm_fp8",
    "gemm_fp8_block",
    "experts",
    "experts_fp8",
    "prefill_attention_fp8",
    "decode_attention_fp8",
    "decode_attention_mixed",  # for decodes that share their step with a prompt
    "all_reduce_2",
    "all_reduce_4",
    "all_reduce_8",
)

Basis = Literal["operator timings", "data sheet", "gpu suite", "engine steps"]


def _not_text_or_flag(value: object) -> object:
    if isinstance(value, bool | str):
        raise ValueError("it must be a number")
    return value


def _not_a_list(value: object) -> object:
    if isinstance(value, list):
        raise ValueError("it must be an object that names its costs")
    return value


Count = Annotated[int, Field(ge=1), BeforeValidator(_not_text_or_flag)]  # 8e10 is one too
Rate = Annotated[Coefficient, Field(ge=1)]  # per second
ByName = BeforeValidator(_not_a_list)


class Overhead(NamedTuple):
    """What no operator's timing shows, and only whole runs of an engine do. Times are seconds."""

    # The host's time for a step, which overlap can hide.
    per_step: Seconds = 0.0
    per_sequence: Seconds = 0.0
    per_layer: Seconds = 0.0
    # The device's, beyond its operators.
    per_sample: Seconds = 0.0  # choosing a token from a row of logits
    per_expert_layer: Seconds = 0.0  # small kernels around the experts
    per_exchange: Seconds = 0.0  # waiting for the slowest GPU, for each doubling of them
    # A step too large for a CUDA graph takes at least this long for each of its kernels.
    per_launch: Seconds = 0.0
    turnaround: Seconds = 0.0  # a client's, from an answer to its next request's arrival
    expert_spread: Annotated[Coefficient, Field(le=10)] = 1.0  # see routing.py

    def beyond_format_1(self) -> dict[str, float]:
        plain = Overhead(self.per_step, self.per_sequence)._asdict()
        return {name: value for name, value in self._asdict().items() if value != plain[name]}


class Paging(NamedTuple):
    """What `block_size` costs a step's decodes, in seconds."""

    per_block: Seconds = 0.0  # the host's, for an entry of a block table
    # Where FlashAttention cannot take the block size, each query head reads its keys for itself.
    per_reread_byte: Seconds = 0.0


class ProfileFile(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    format_version: Count = 1

    @field_validator("format_version")
    @classmethod
    def _is_known(cls, version: int) -> int:
        if version > PROFILE_FORMAT_VERSION:
            raise ValueError(f"{version} needs a newer Batchline")
        return version

    @field_serializer("operators", "overheads", "engines", check_fields=False)
    def _each_rounded(
        self, named: Mapping[str, Roofline | Overhead]
    ) -> dict[str, dict[str, float]]:
        return {name: _rounded(numbers) for name, numbers in named.items()}

    def save(self, path: Path) -> None:
        content = self.model_dump(exclude_none=True)
        self.model_validate(content)  # a fit may have given NaN, which `model_copy` lets in
        path.write_text(json.dumps(content, indent=1) + "\n")


class EngineOverheads(ProfileFile):
    source: str
    engines: dict[str, Overhead]


class Hardware(ProfileFile):
    """docs/own-card.md describes the format."""

    name: str
    source: str  # whose kernels the coefficients describe
    memory_bytes: Annotated[Count, Field(le=MOST_MEMORY_BYTES)]
    peak_flops: dict[str, Rate]  # by weight dtype; for utilisation only, never for time
    peak_bandwidth: Rate
    element_bytes: Annotated[Count, Field(le=8)]
    gemm_row_tile: Annotated[Count, Field(le=2**16)]
    operators: dict[str, Annotated[Roofline, ByName]]
    # By engine profile, where they differ from engines.json.
    overheads: dict[str, Annotated[Overhead, ByName]]
    # Since format 2.
    basis: Basis | None = None  # what the curves were made from
    link_bandwidth: Rate | None = None  # one way; only for scaling to another card
    paging: Annotated[Paging, ByName] | None = None

    @field_serializer("paging")
    def _paging_rounded(self, paging: Paging | None) -> dict[str, float] | None:
        return None if paging is None else _rounded(paging)

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        for name in REQUIRED_OPERATORS:
            if name not in self.operators:
                raise ValueError(f"operators has no {name!r}")
        if "bf16" not in self.peak_flops:
            raise ValueError("peak_flops has no 'bf16'")
        return self

    @model_validator(mode="after")
    def _keeps_to_its_format(self) -> Self:
        if self.format_version == 1:
            newer = [name for own in self.overheads.values() for name in own.beyond_format_1()]
            if self.paging is not None:
                newer.append("paging")
            if newer:
                raise ValueError(f"{newer[0]} needs format_version 2")
        elif unknown := self.operators.keys() - {*REQUIRED_OPERATORS, *OPTIONAL_OPERATORS}:
            raise ValueError(f"operators has {min(unknown)!r}, which no step uses")
        elif unknown := self.overheads.keys() - {*ENGINES}:
            raise ValueError(f"overheads has {min(unknown)!r}, which is no engine_profile")
        elif unknown := self.peak_flops.keys() - {"bf16", "fp8"}:
            raise ValueError(f"peak_flops has {min(unknown)!r}, which is neither bf16 nor fp8")
        return self

    @property
    def overlaps(self) -> bool:
        """Whether a simulation overlaps steps by default, which is as the overheads were fitted.

        Those of format 1, and those from our engine's steps, were fitted to steps run in turn.
        """
        return self.format_version > 1 and self.basis != "engine steps"

    def first_curve(self, *operators: str) -> Roofline:
        return next(self.operators[name] for name in operators if name in self.operators)

    def curve(self, operator: str, quantised: bool) -> Roofline:
        plain = self.operators[operator]
        return self.operators.get(f"{operator}_fp8", plain) if quantised else plain

    def all_reduce(self, gpus: int) -> Roofline | None:
        """That of the next power of two, since only those are measured."""
        curve = self.operators.get(f"all_reduce_{1 << (gpus - 1).bit_length()}")
        if gpus > 1 and curve is None:
            raise SettingError(
                f"tensor_parallel={gpus}: the {self.name} profile has no all-reduce timings"
            )
        return curve


def _rounded(numbers: Roofline | Overhead | Paging) -> dict[str, float]:
    return {field: float(f"{value:.4g}") for field, value in numbers._asdict().items()}


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    for key, times in Counter(key for key, _ in pairs).items():
        if times > 1:
            raise ValueError(f"it gives {key!r} twice in one object")
    return dict(pairs)


def load_hardware(card_or_path: str) -> Hardware:
    path = Path(card_or_path).expanduser()
    if card_or_path in CARDS:
        path = PROFILES / f"{card_or_path}.json"
    try:
        with path.open("rb") as file:
            content = file.read(MOST_PROFILE_BYTES + 1)
        if len(content) > MOST_PROFILE_BYTES:
            raise ValueError("it is larger than 1 MiB")
        return Hardware.model_validate(json.loads(content, object_pairs_hook=_without_repeats))
    except ValidationError as error:
        first = error.errors()[0]
        cause = " ".join([".".join(map(str, first["loc"])), first["msg"]]).strip()
    except (OSError, ValueError, RecursionError) as error:
        cause = str(error)
    raise SettingError(f"hardware.path={card_or_path} is not a usable profile: {cause}")


def load_overhead(engine_profile: str, hardware: Hardware) -> Overhead:
    path = ENGINE_OVERHEADS[hardware.format_version]
    engines = EngineOverheads.model_validate_json(path.read_bytes()).engines
    require_choice("engine_profile", engine_profile, engines)
    return hardware.overheads.get(engine_profile, engines[engine_profile])


def save_overheads(overheads: dict[str, Overhead], source: str) -> None:
    file = EngineOverheads(format_version=PROFILE_FORMAT_VERSION, source=source, engines=overheads)
    file.save(ENGINE_OVERHEADS[PROFILE_FORMAT_VERSION])
