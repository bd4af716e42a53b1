"""Measures the simulator's errors on a model or a GPU, from a fit that saw none of its runs."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from batchline_lab.simulation.cost_model import CostModel
from batchline_lab.simulation.expected_error import Case, Coverage, Errors, Validation
from batchline_lab.simulation.fitting.curves import DATA_SHEETS
from batchline_lab.simulation.fitting.overheads import OverheadFit
from batchline_lab.simulation.fitting.own_gpu import REFERENCE_GPUS, profile_from_sheet
from batchline_lab.simulation.fitting.scheduled_runs import ScheduledRun
from batchline_lab.simulation.hardware import (
    PROFILE_FORMAT_VERSION,
    Basis,
    Hardware,
    Overhead,
    load_hardware,
)
from batchline_lab.simulation.token_costs import weight_format

SCHEMES_OF_BASIS: dict[Basis, tuple[str, ...]] = {
    "operator timings": ("model", "card"),
    "data sheet": ("data_sheet",),
}


class LeftOutError(NamedTuple):
    """This is a row of simulator_left_out_points.csv. It holds no published measurement."""

    left_out: str  # model, card, or data_sheet for a GPU's operator timings as well as its runs
    model: str
    card: str
    engine: str
    overlap: bool
    known_protocol: bool
    metric: str
    predicted_ms: float
    error: float  # relative
    ttft_error: float | None  # where the protocol is known


def left_out_errors(runs: Sequence[ScheduledRun], fit: OverheadFit) -> list[LeftOutError]:
    timed = {gpu: load_hardware(gpu) for gpu in REFERENCE_GPUS}
    from_sheets = {gpu: _from_its_data_sheet(gpu, timed) for gpu in timed}
    errors = []
    for scheme, field in (("model", "known_model"), ("card", "hardware")):
        parts = [getattr(run.published, field) for run in runs]
        for part in sorted(set(parts)):
            overheads = fit.solve(seen=[own != part for own in parts])
            unseen = [run for run, own in zip(runs, parts, strict=True) if own == part]
            errors += errors_under(scheme, unseen, timed, overheads)
            if scheme == "card":
                errors += errors_under("data_sheet", unseen, from_sheets, overheads)
    return errors


def errors_under(
    scheme: str,
    runs: Sequence[ScheduledRun],
    gpus: Mapping[str, Hardware],
    overheads: Mapping[str, Overhead],
) -> list[LeftOutError]:
    shared: dict[tuple[object, ...], CostModel] = {}
    errors = []
    for scheduled in runs:
        run = scheduled.published
        deployment = scheduled.deployment()
        if deployment not in shared:
            shared[deployment] = scheduled.costs(gpus[run.hardware], overheads[run.engine])
        predicted = scheduled.predict(shared[deployment])
        ttft_error = None
        if run.has_known_protocol and run.ttft_ms:
            ttft_error = round(predicted.ttft_ms / run.ttft_ms - 1, 4)
        error = LeftOutError(
            left_out=scheme,
            model=run.known_model.name,
            card=run.hardware,
            engine=run.engine,
            overlap=bool(run.engine_config().overlap),
            known_protocol=run.has_known_protocol,
            metric="TPOT" if run.is_closed_loop else "batch latency",
            predicted_ms=float(f"{predicted.latency_ms:.3g}"),
            error=round(predicted.latency_ms / run.latency_ms - 1, 4),
            ttft_error=ttft_error,
        )
        errors.append(error)
    return errors


def percentiles(errors: Sequence[float]) -> Errors:
    median, p90 = np.percentile(np.abs(errors), [50, 90]).tolist()
    return Errors(runs=len(errors), median=round(median, 4), p90=round(p90, 4))


def summarise(runs: Sequence[ScheduledRun], errors: Sequence[LeftOutError]) -> Validation:
    """Return the errors that simulated results quote: the worst of a basis's schemes."""
    cases = []
    for basis, schemes in SCHEMES_OF_BASIS.items():
        own = [error for error in errors if error.left_out in schemes and error.metric == "TPOT"]
        for engine, overlap in sorted({(error.engine, error.overlap) for error in own}):
            alike = [error for error in own if (error.engine, error.overlap) == (engine, overlap)]
            cases.append(_case(basis, alike, engine=engine, overlap=overlap))
        cases.append(_case(basis, own, engine=None, overlap=None))
    return Validation(format_version=PROFILE_FORMAT_VERSION, cases=cases, covers=_coverage(runs))


def _case(
    basis: Basis, errors: Sequence[LeftOutError], engine: str | None, overlap: bool | None
) -> Case:
    tpot: dict[str, list[float]] = {}
    ttft: dict[str, list[float]] = {}
    for error in errors:
        tpot.setdefault(error.left_out, []).append(error.error)
        if error.ttft_error is not None:
            ttft.setdefault(error.left_out, []).append(error.ttft_error)
    worst_ttft = _worst(ttft) if ttft else None
    return Case(basis=basis, engine=engine, overlap=overlap, tpot=_worst(tpot), ttft=worst_ttft)


def _worst(by_scheme: Mapping[str, Sequence[float]]) -> Errors:
    each = [percentiles(errors) for errors in by_scheme.values()]
    return Errors(
        runs=each[0].runs,
        median=max(errors.median for errors in each),
        p90=max(errors.p90 for errors in each),
    )


def _coverage(runs: Sequence[ScheduledRun]) -> Coverage:
    published = [run.published for run in runs]
    specs = {run.published.known_model: run.spec for run in runs}.values()
    sizes = [spec.layer_parameters for spec in specs]
    formats = {weight_format(run.spec, run.published.weight_dtype, 2).name for run in runs}
    return Coverage(
        cards=sorted({run.hardware for run in published}),
        weights=sorted(formats),
        gpus=sorted({run.tp for run in published}),
        head_dims=sorted({spec.layers[0].attention.head_dim for spec in specs}),
        chunk_sizes=sorted({run.engine_config().chunk_size or 0 for run in published}),
        min_parameters=min(sizes),
        max_parameters=max(sizes),
        max_running=max(run.concurrency for run in published),
        longest_request=max(run.input_len + run.output_len for run in published),
    )


def _from_its_data_sheet(name: str, timed: Mapping[str, Hardware]) -> Hardware:
    others = [gpu for gpu in timed.values() if gpu.name != name]
    return profile_from_sheet(name, DATA_SHEETS[name], others)
