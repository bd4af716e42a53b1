"""What a run leaves behind: columns for its requests, its steps, and who held which slot."""

import heapq
import math
from array import array
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchline.engine import Step
from batchline.scheduling import Request

Columns = dict[str, NDArray[Any]]

STEP_COLUMNS = (
    *("start_s", "scheduler_s", "model_s", "live_kv_share", "peak_activation_bytes"),
    *(
        "useful_tokens",
        "padded_tokens",
        "recomputed_tokens",
        "sampled_tokens",
        "running",
        "riding",
        "waiting",
    ),
    *("blocks_in_use", "preemptions", "prefix_hit_tokens"),
)
FRACTIONAL_STEP_COLUMNS = 5
SLOT_STATES = ("prefill", "decode", "padding", "stalled")
TIMELINE_STEPS = 2000


class StepLog:
    """Eight bytes a value, so that a million steps stay small."""

    def __init__(self, origin: float, block_size: int) -> None:
        self._origin, self._block_size, self._values = origin, block_size, array("d")

    def add(self, step: Step) -> None:
        plan = step.plan
        tokens = padded = recomputed = sampled = 0
        for _, _, length, _, samples, filler, again in plan.spans:
            tokens += length
            sampled += samples
            padded += filler
            recomputed += again
        live_share = plan.live_tokens / (plan.blocks_in_use * self._block_size)
        self._values.extend(
            (
                step.start - self._origin,
                step.scheduler_s,
                step.model_s,
                live_share,
                step.peak_activation_bytes,
            )
        )
        self._values.extend(
            (
                tokens - padded - recomputed,
                padded,
                recomputed,
                sampled,
                plan.running,
                plan.riding,
                plan.waiting,
            )
        )
        self._values.extend((plan.blocks_in_use, plan.preemptions, plan.prefix_hit_tokens))

    def columns(self) -> Columns:
        table = np.frombuffer(self._values).reshape(-1, len(STEP_COLUMNS))
        return {
            name: table[:, index].astype(
                np.float64 if index < FRACTIONAL_STEP_COLUMNS else np.int32
            )
            for index, name in enumerate(STEP_COLUMNS)
        }


class SlotLog:
    """The scheduler has no numbered slots; here a request takes the lowest free one. Kept for the first steps."""

    def __init__(self) -> None:
        self._slot_of: dict[Request, int] = {}
        self._free: list[int] = []
        self._steps, self._values = 0, array("i")

    def add(self, step: Step, running: Iterable[Request]) -> None:
        if self._steps == TIMELINE_STEPS:
            return
        states = {
            span.request: 2
            if span.filler == span.length
            else int(span.length == 1 and span.start >= len(span.request.prompt))
            for span in step.plan.spans
        }
        states |= {request: 3 for request in running if request not in states}
        for request in [request for request in self._slot_of if request not in states]:
            heapq.heappush(self._free, self._slot_of.pop(request))
        for request, state in states.items():
            if request not in self._slot_of:
                self._slot_of[request] = (
                    heapq.heappop(self._free) if self._free else len(self._slot_of)
                )
            self._values.extend((self._steps, self._slot_of[request], request.id, state))
        self._steps += 1

    def columns(self) -> Columns:
        table = np.frombuffer(self._values, np.int32).reshape(-1, 4)
        return dict(zip(("step", "slot", "request", "state"), table.T, strict=True))


def request_columns(
    requests: Sequence[Request], origin: float
) -> tuple[Columns, NDArray[np.float64]]:
    """One row per request, and every gap between two tokens of a completed request, in ms."""
    times, gaps = [], [np.empty(0)]
    for request in requests:
        released = request.token_times
        if request.error or not released:
            times.append((math.nan,) * 5)
            continue
        ttft, e2el = released[0] - request.arrival, released[-1] - request.arrival
        tpot = worst = math.nan
        if len(released) > 1:
            gaps.append(np.diff(np.frombuffer(released)))
            tpot, worst = (e2el - ttft) / (len(released) - 1), gaps[-1].max()
        times.append(((request.first_scheduled or 0.0) - request.arrival, ttft, tpot, worst, e2el))
    columns: Columns = {
        "request": np.array([request.id for request in requests]),
        "arrival_s": np.array([request.arrival - origin for request in requests]),
        "input_tokens": np.array([len(request.prompt) for request in requests]),
        "output_tokens": np.array([len(request.output) for request in requests]),
        **dict(
            zip(
                ("queue_ms", "ttft_ms", "tpot_ms", "max_itl_ms", "e2el_ms"),
                np.array(times).T * 1000,
                strict=True,
            )
        ),
        "preemptions": np.array([request.preemptions for request in requests]),
        "finish_reason": np.array([request.finish_reason for request in requests], object),
        "error": np.array([request.error for request in requests], object),
    }
    return columns, np.concatenate(gaps) * 1000
