"""One sweep point's settings, checked."""

import math
from dataclasses import fields
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt, ValidationError

from batchline.checks import SettingError
from batchline.config import EngineConfig
from batchline_lab.measure.capacity import Capacity
from batchline_lab.measure.metrics import Limits
from batchline_lab.measure.quality_settings import Quality
from batchline_lab.results.record import Config
from batchline_lab.results.tracking import Tracking
from batchline_lab.section import Section
from batchline_lab.workloads.settings import WorkloadSettings


class Named(Section):
    """An option of a Hydra group whose `path` a user may replace."""

    name: str
    published: str
    path: str


class Settings(Section):
    engine: EngineConfig  # its keys are at the top of the config
    executor: Literal["real", "sim"]
    model: Named
    hardware: Named
    weight_dtype: Literal["bf16", "fp8"]
    acceptance_rate: Annotated[float, Field(ge=0, le=1)] | None = None
    engine_profile: Literal["vllm", "trtllm", "sglang"]
    workload: WorkloadSettings
    slo: Limits
    capacity: Capacity
    quality: Quality = Quality()
    repeats: PositiveInt
    study: str
    case: str | None
    wandb: Tracking
    plots: bool

    @property
    def simulated(self) -> bool:
        return self.executor == "sim"

    @property
    def needs_no_weights(self) -> bool:
        return self.simulated or self.engine.random_weights


def parse_settings(config: Config) -> Settings:
    config = in_one_overlap_mode(config, speculation_varies=False)
    engine_keys = {field.name for field in fields(EngineConfig)}
    # EngineConfig checks its values itself.
    for_engine: dict[str, Any] = {key: config[key] for key in config if key in engine_keys}
    for_lab = {key: config[key] for key in config if key not in engine_keys}
    engine = EngineConfig(**for_engine)
    try:
        settings = Settings.model_validate({"engine": engine, **for_lab})
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        raise SettingError(f"{key}={first['input']!r}: {first['msg']}") from None
    _refuse_conflicts(settings)
    return settings


def in_one_overlap_mode(config: Config, speculation_varies: bool) -> Config:
    """Turn overlap off by default beside points that speculate, since those cannot overlap.

    A simulated baseline is known by its `acceptance_rate` too, even in a sweep of its own.
    """
    is_compared = speculation_varies or config.get("acceptance_rate") is not None
    return {**config, "overlap": False} if is_compared and config.get("overlap") is None else config


def _refuse_for_quality(settings: Settings) -> None:
    if settings.needs_no_weights:
        raise SettingError("quality.measure needs executor=real and random_weights=false")
    if settings.engine.tensor_parallel > 1:
        raise SettingError("quality.measure needs tensor_parallel=1")
    if settings.quality.decodes > settings.quality.context - 2:
        raise SettingError("quality.decodes must be at least 2 less than quality.context")


def _refuse_conflicts(settings: Settings) -> None:
    if settings.weight_dtype != "bf16" and not settings.simulated:
        raise SettingError("weight_dtype applies to executor=sim only")
    if settings.acceptance_rate is not None and not settings.simulated:
        raise SettingError("acceptance_rate applies to executor=sim only: a real run measures it")
    if settings.acceptance_rate is None and settings.simulated and settings.engine.max_lookahead:
        raise SettingError("speculation with executor=sim needs acceptance_rate, from 0 to 1")
    if settings.engine.mixed_kernel and settings.simulated:
        raise SettingError("mixed_kernel applies to executor=real only: no profile has timed it")
    if settings.engine.is_sparse and settings.simulated:
        raise SettingError("sparse applies to executor=real only: no profile has timed it")
    if settings.engine.kernel_file and settings.simulated:
        raise SettingError("a backend file applies to executor=real only: sim runs no kernel")

    if settings.quality.measure:
        _refuse_for_quality(settings)

    workload = settings.workload
    if workload.name == "trace" and not workload.path:
        raise SettingError("workload=trace needs workload.path")
    if workload.name != "trace" and not workload.num_requests:
        raise SettingError(f"workload={workload.name} needs workload.num_requests")
    for key, owner in (("range_ratio", "fixed"), ("turns", "multi_turn"), ("skip", "trace")):
        is_set = getattr(workload, key) != WorkloadSettings.model_fields[key].default
        if is_set and workload.name != owner:
            raise SettingError(f"workload.{key} applies to workload={owner} only")
    if workload.rate is not None and workload.time_scale != 1:
        raise SettingError("set workload.rate or workload.time_scale, not both")

    if settings.capacity.search:
        if not settings.slo.stated():
            raise SettingError("capacity.search needs a limit, such as slo.ttft_ms")
        if workload.concurrency is not None or workload.rate not in (None, math.inf):
            raise SettingError(
                "capacity.search chooses the arrivals, "
                "so workload.rate and workload.concurrency must be null"
            )
