"""What a reader of a point's figures should know about them."""

from collections import Counter

from batchline_lab.measure.capacity import Trial
from batchline_lab.measure.probes import LONG_PROBE
from batchline_lab.measure.replay import Run
from batchline_lab.sweep.encoder import Encoder
from batchline_lab.sweep.engines import EngineSource
from batchline_lab.sweep.point import Point
from batchline_lab.sweep.settings import Settings
from batchline_lab.workloads.build import is_rescaled
from batchline_lab.workloads.prompts import BYTES_PER_TOKEN
from batchline_lab.workloads.ticks import find_tick
from batchline_lab.workloads.traces import Trace

MOST_CAUSES = 3
LEAST_NOTED_TICK_S = 0.01


def write_notes(point: Point, source: EngineSource, encoder: Encoder, first: Trial) -> list[str]:
    notes = [source.note]
    if source.facts["timing"] == "measured" and point.settings.repeats == 1:
        notes.append(
            "Each point ran once, so the intervals miss the machine's drift between runs: "
            "repeats=3 takes it in."
        )
    if point.settings.engine.cascade and not point.settings.engine.prefix_caching:
        notes.append("cascade changes nothing without prefix_caching=true: no blocks are shared.")
    if encoder.is_estimate:
        notes.append(
            f"Text was counted as a token per {BYTES_PER_TOKEN} bytes; "
            "workload.tokenizer gives exact counts."
        )
    if point.trace is not None:
        notes.append(_on_trace(point.trace))
        notes += _on_ticks(point.settings, point.trace)
    if point.trace is not None and point.settings.capacity.search:
        notes.append(f"Capacity is that of the first {len(first.run.requests['request']):,} rows.")
    if any(first.run.requests["error"]):
        notes.append(_on_failures(first.run))
    if first.metrics.get("capacity_is_upper_bound"):
        notes.append(_on_short_probes(point))
    return notes


def _on_short_probes(point: Point) -> str:
    cause = "longer ones would take too long; workload.num_requests sets their least length"
    if point.trace is not None and len(point.trace.requests) < LONG_PROBE:
        cause = f"the trace has {len(point.trace.requests):,} requests"
    return f"A search's runs were too short to tell a steady queue from a growing one: {cause}."


def _on_trace(trace: Trace) -> str:
    last = trace.requests[-1].time
    span = "no times" if last is None else f"recorded over {last:,.1f} s"
    read = f"Read {len(trace.requests):,} requests in the {trace.format} format, {span}."
    return "\n  ".join([read, *trace.account])


def _on_ticks(settings: Settings, trace: Trace) -> list[str]:
    tick = find_tick(trace)
    if tick is None or tick < LEAST_NOTED_TICK_S:
        return []
    clock = f"The trace's clock has ticks of {tick:g} s, and the requests that share one"
    if settings.capacity.search or is_rescaled(settings.workload):
        return [f"{clock} were spread over it."]
    workload = settings.workload
    if workload.rate is None and workload.time_scale == 1 and not workload.closed_loop:
        return [f"{clock} arrive together, as recorded. Any other rate spreads them over it."]
    return []


def _on_failures(run: Run) -> str:
    errors = run.requests["error"]
    causes = Counter(error for error in errors if error)
    listed = "; ".join(f"{count:,} x {cause}" for cause, count in causes.most_common(MOST_CAUSES))
    return f"{causes.total():,} of {len(errors):,} requests failed: {listed}."
