"""The requests of a sweep point. They follow from the workload's settings and the seed alone."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from batchline.checks import SettingError
from batchline_lab.workloads.lengths import draw_input_lengths, draw_output_lengths
from batchline_lab.workloads.prompts import Encode, SyntheticPrompt, text_prompts
from batchline_lab.workloads.settings import WorkloadSettings
from batchline_lab.workloads.ticks import spread_ticks
from batchline_lab.workloads.traces import Trace, TraceRequest

MAX_SPAN_S = 1e10  # beyond it, a float no longer holds a step's microseconds


class Item(NamedTuple):
    arrival: float
    prompt: Sequence[int]
    output_len: int  # 0 for a request that failed where the trace was recorded
    # For a later turn of the conversation in the item before: the wait after that one's answer.
    # Its prompt is then only what it adds, and its arrival is the earliest that it is sent.
    think_s: float | None = None


def build_workload(
    settings: WorkloadSettings,
    seed: int,
    vocab: int,
    trace: Trace | None = None,
    encode: Encode | None = None,
) -> list[Item]:
    """A trace that holds text needs `encode`. Without it, `chat` has its lengths only."""
    # Separate streams, so that changing the arrivals leaves the lengths as they were.
    for_inputs, for_outputs, for_arrivals, for_text = np.random.default_rng(seed).spawn(4)
    noise = _Noise(seed, vocab, settings.shared_prefix)
    prompts: Sequence[Sequence[int]]
    if trace is not None:
        prompts = _recorded_prompts(trace, noise, encode)
        outputs = [_recorded_output(request, settings, encode) for request in trace.requests]
    else:
        inputs = draw_input_lengths(settings, for_inputs)
        outputs = draw_output_lengths(settings, for_outputs)
        if settings.name == "chat" and encode is not None:
            prompts = text_prompts(inputs, settings.shared_prefix, encode, for_text)
        else:
            prompts = [noise.prompt(index, length) for index, length in enumerate(inputs)]
    if settings.max_tokens:
        outputs = [min(output, settings.max_tokens) for output in outputs]
    waits = _waits(settings, len(outputs), trace)
    if trace is not None and is_rescaled(settings):
        trace = spread_ticks(trace, seed)
    arrivals = _arrivals(settings, waits, trace, for_arrivals)
    return list(map(Item._make, zip(arrivals, prompts, outputs, waits, strict=True)))


def is_rescaled(settings: WorkloadSettings) -> bool:
    """Whether requests arrive at times of their own, other than those that a trace recorded."""
    if settings.closed_loop:
        return False
    return settings.time_scale not in (0, 1) if settings.rate is None else settings.rate < math.inf


class _Noise(NamedTuple):
    """Makes the prompts of which only a length is known."""

    seed: int
    vocab: int
    shared_prefix: int

    def prompt(self, index: int, length: int) -> SyntheticPrompt:
        shared = (self.seed,) if self.shared_prefix else ()
        return self.hashed_prompt(index, length, hashes=shared, hash_tokens=self.shared_prefix)

    def hashed_prompt(
        self, index: int, length: int, hashes: Sequence[int], hash_tokens: int
    ) -> SyntheticPrompt:
        return SyntheticPrompt(
            length=length,
            vocab=self.vocab,
            own=(self.seed << 32) + index,
            segments=hashes,
            segment_tokens=hash_tokens,
        )


def _recorded_prompts(trace: Trace, noise: _Noise, encode: Encode | None) -> list[Sequence[int]]:
    prompts: list[Sequence[int]] = []
    for index, request in enumerate(trace.requests):
        length = request.input_len
        if isinstance(request.prompt, str):
            assert encode is not None
            prompts.append(encode(request.prompt))
        elif request.prompt is not None:
            prompts.append(request.prompt)
        elif request.hashes:
            prompts.append(noise.hashed_prompt(index, length, request.hashes, trace.hash_tokens))
        else:
            prompts.append(noise.prompt(index, length))
    return prompts


def _recorded_output(
    request: TraceRequest, settings: WorkloadSettings, encode: Encode | None
) -> int:
    if request.reply is not None and encode is not None:
        return len(encode(request.reply))
    return settings.output_len if request.output_len is None else request.output_len


def _waits(settings: WorkloadSettings, count: int, trace: Trace | None) -> list[float | None]:
    """Return each request's `think_s`."""
    if trace is None:
        turns = settings.conversation_turns
        return [settings.think_s if index % turns else None for index in range(count)]
    return [request.think_s and request.think_s * settings.time_scale for request in trace.requests]


def _arrivals(
    settings: WorkloadSettings,
    waits: Sequence[float | None],
    trace: Trace | None,
    random: Generator,
) -> list[float]:
    """Return the earliest time of each request. `rate` counts every turn of a conversation."""
    if settings.rate == math.inf or settings.closed_loop:
        return [0.0] * len(waits)
    opens = np.array([wait is None for wait in waits])
    count = int(opens.sum())
    openings = np.zeros(count)
    delays = np.zeros(len(waits))
    turns: float = settings.conversation_turns
    if trace is not None:
        openings = np.array([request.time or 0.0 for request in trace.requests])[opens]
        delays = np.array([request.after_s for request in trace.requests])
        turns = len(waits) / count

    if settings.rate is not None and openings[-1] == 0:
        openings = _drawn_times(count, settings.burstiness, random)
        delays[:] = 0  # they were recorded on another clock
    pattern = openings[opens.cumsum() - 1] + delays
    with np.errstate(all="ignore"):  # an overflow is refused below
        times = pattern * settings.time_scale
        if settings.rate is not None:  # a trace keeps its bursts, and has exactly this rate
            times = pattern * (count - 1) * turns / (settings.rate * (openings[-1] or 1.0))
    if not times.max() <= MAX_SPAN_S:
        raise SettingError(
            f"the requests would arrive over more than {MAX_SPAN_S:,.0f} s: "
            "raise workload.rate, or lower workload.time_scale"
        )
    return [float(time) for time in times]


def _drawn_times(count: int, burstiness: float, random: Generator) -> NDArray[np.float64]:
    gaps = random.gamma(shape=burstiness, size=count - 1)
    return np.concatenate([[0.0], np.maximum(gaps, 1e-200).cumsum()])  # tiny shapes give zeros
