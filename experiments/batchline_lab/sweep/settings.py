"""One sweep point's settings, checked. Hydra's objects stop here."""

import math
from collections.abc import Mapping
from dataclasses import fields
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from batchline.checks import SettingError
from batchline.config import EngineConfig

MAX_REQUESTS = 2_000_000
MAX_TOKENS = 10_000_000  # in one prompt or one output

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NotNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Length = Annotated[int, Field(ge=1, le=MAX_TOKENS)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True)


class Named(Section):
    """An option of a Hydra group whose `path` a user may replace."""

    name: str
    published: str
    path: str


class WorkloadSettings(Section):
    name: Literal["chat", "fixed", "heavy_tail", "trace"]
    num_requests: Annotated[int, Field(ge=1, le=MAX_REQUESTS)] | None = None
    rate: Annotated[float, Field(gt=0)] | None = None
    burstiness: Positive = 1.0
    concurrency: PositiveInt | None = None
    input_len: Length = 128
    output_len: Length = 128
    input_cv: NotNegative = 0.0
    output_cv: NotNegative = 0.0
    shared_prefix: Annotated[int, Field(ge=0, le=MAX_TOKENS)] = 0
    max_tokens: PositiveInt | None = None
    path: str | None = None
    time_scale: NotNegative = 1.0
    time_unit: Literal["s", "ms"] | None = None
    tokenizer: str | None = None


class Limits(Section):
    ttft_ms: Positive | None = None
    tpot_ms: Positive | None = None
    itl_ms: Positive | None = None
    e2el_ms: Positive | None = None
    percentile: Annotated[float, Field(gt=0, le=100)] = 99.0

    def stated(self) -> dict[str, float]:
        limits = {name: getattr(self, f"{name}_ms") for name in ("ttft", "tpot", "itl", "e2el")}
        return {name: limit for name, limit in limits.items() if limit is not None}


class Capacity(Section):
    search: bool = False
    max_queue_s: Positive = 2.0
    tolerance: Annotated[float, Field(ge=0.001, le=1)] = 0.03


class Tracking(Section):
    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    project: str = "batchline"
    entity: str | None = None


class Settings(Section):
    engine: EngineConfig
    executor: Literal["real", "sim"]
    model: Named
    hardware: Named
    tensor_parallel: Annotated[int, Field(ge=1, le=8)]
    weight_dtype: Literal["bf16", "fp8"]
    engine_profile: Literal["vllm", "trtllm", "sglang"]
    workload: WorkloadSettings
    slo: Limits
    capacity: Capacity
    repeats: PositiveInt
    study: str
    case: str | None
    wandb: Tracking
    plots: bool


def parse_settings(config: Mapping[str, Any]) -> Settings:
    engine_keys = {field.name for field in fields(EngineConfig)}
    engine = EngineConfig(**{key: value for key, value in config.items() if key in engine_keys})
    try:
        settings = Settings(
            engine=engine, **{key: value for key, value in config.items() if key not in engine_keys}
        )
    except ValidationError as error:
        first = error.errors()[0]
        raise SettingError(
            f"{'.'.join(map(str, first['loc']))}={first['input']!r}: {first['msg']}"
        ) from None
    workload = settings.workload
    conflicts = {
        "tensor_parallel and weight_dtype apply to executor=sim only": settings.executor == "real"
        and (settings.tensor_parallel, settings.weight_dtype) != (1, "bf16"),
        "workload=trace needs workload.path": workload.name == "trace" and not workload.path,
        f"workload={workload.name} needs workload.num_requests": workload.name != "trace"
        and not workload.num_requests,
        "set workload.rate or workload.time_scale, not both": workload.rate is not None
        and workload.time_scale != 1,
        "capacity.search needs a limit, such as slo.ttft_ms": settings.capacity.search
        and not settings.slo.stated(),
        "capacity.search chooses the arrivals, so workload.rate and workload.concurrency must be null": (
            settings.capacity.search
            and (workload.concurrency is not None or workload.rate not in (None, math.inf))
        ),
    }
    for message, applies in conflicts.items():
        if applies:
            raise SettingError(message)
    return settings


def flatten(config: Mapping[str, Any]) -> dict[str, Any]:
    """Settings under the names that overrides use: `workload` for the group, `workload.rate` within it."""
    flat = {}
    for key, value in config.items():
        if not isinstance(value, Mapping):
            flat[key] = value
            continue
        section = dict(value)
        if "name" in section:
            name, published = section.pop("name"), section.pop("published", None)
            flat[key] = name if published in (None, section.get("path")) else section["path"]
        flat |= {f"{key}.{inner}": item for inner, item in section.items()}
    return flat
