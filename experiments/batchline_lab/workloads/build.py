"""The requests of a sweep point. They follow from the workload's settings and the seed, and nothing else."""

import hashlib
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from batchline_lab.sweep.settings import WorkloadSettings
from batchline_lab.workloads import lengths
from batchline_lab.workloads.prompts import Encode, SyntheticPrompt, text_prompts
from batchline_lab.workloads.traces import Trace


class Item(NamedTuple):
    arrival: float
    prompt: Sequence[int]
    output_len: int  # 0 for a request that failed where the trace was recorded


def build_workload(
    settings: WorkloadSettings,
    seed: int,
    vocab: int,
    trace: Trace | None = None,
    encoder: Callable[[], Encode] | None = None,
) -> list[Item]:
    """`encoder` gives the tokenizer, if text has to be encoded. Without one, `chat` has its lengths only."""
    # Separate streams, so that changing the arrivals leaves the lengths as they were.
    for_inputs, for_outputs, for_arrivals, for_text = np.random.default_rng(seed).spawn(4)
    prompts: Sequence[Sequence[int]]
    if trace is not None:
        prompts, outputs = _from_trace(settings, trace, seed, vocab, encoder)
    else:
        inputs, outputs = _draw_lengths(settings, for_inputs, for_outputs)
        if settings.name == "chat" and encoder is not None:
            prompts = text_prompts(inputs, settings.shared_prefix, encoder(), for_text)
        else:
            prompts = [
                _synthetic(settings, length, vocab, seed, index)
                for index, length in enumerate(inputs)
            ]
    arrivals = _arrivals(settings, len(outputs), trace, for_arrivals)
    cap = settings.max_tokens or max(outputs)
    return [
        Item(at, prompt, min(output, cap))
        for at, prompt, output in zip(arrivals, prompts, outputs, strict=True)
    ]


def fingerprint(trace: Trace) -> str:
    """Changes when the rows do, so that a resumed sweep never mixes two versions of a file."""
    digest = hashlib.sha256(str(trace.hash_tokens).encode())
    for first in range(0, len(trace.rows), 4096):
        digest.update(repr(list(map(tuple, trace.rows[first : first + 4096]))).encode())
    return digest.hexdigest()[:16]


def _synthetic(
    settings: WorkloadSettings, length: int, vocab: int, seed: int, index: int
) -> SyntheticPrompt:
    shared = (seed,) if settings.shared_prefix else ()
    return SyntheticPrompt(length, vocab, (seed << 32) + index, shared, settings.shared_prefix)


def _draw_lengths(
    settings: WorkloadSettings, for_inputs: np.random.Generator, for_outputs: np.random.Generator
) -> tuple[list[int], list[int]]:
    inputs, outputs = (
        lengths.stratified(settings.num_requests or 0, x) for x in (for_inputs, for_outputs)
    )
    if settings.name == "heavy_tail":
        inputs = lengths.clipped_gamma(inputs, settings.input_len)
        outputs = lengths.clipped_pareto(outputs, settings.output_len)
    else:
        inputs = lengths.lognormal(inputs, settings.input_len, settings.input_cv)
        outputs = lengths.lognormal(outputs, settings.output_len, settings.output_cv)
    return inputs.round().clip(1).astype(int).tolist(), outputs.round().clip(1).astype(int).tolist()


def _from_trace(
    settings: WorkloadSettings,
    trace: Trace,
    seed: int,
    vocab: int,
    encoder: Callable[[], Encode] | None,
) -> tuple[list[Sequence[int]], list[int]]:
    encode = encoder() if encoder is not None and trace.has_text() else None
    prompts: list[Sequence[int]] = []
    outputs = []
    for index, row in enumerate(trace.rows):
        if isinstance(row.prompt, str):
            assert encode is not None
            prompts.append(encode(row.prompt))
        elif row.prompt is not None:
            prompts.append(row.prompt)
        elif row.hashes:
            prompts.append(
                SyntheticPrompt(
                    row.input_len, vocab, (seed << 32) + index, row.hashes, trace.hash_tokens
                )
            )
        else:
            prompts.append(_synthetic(settings, row.input_len, vocab, seed, index))
        if row.reply is not None and encode is not None:
            outputs.append(len(encode(row.reply)))
        else:
            outputs.append(settings.output_len if row.output_len is None else row.output_len)
    return prompts, outputs


def _arrivals(
    settings: WorkloadSettings, count: int, trace: Trace | None, random: np.random.Generator
) -> list[float]:
    recorded = np.array([row.time or 0.0 for row in trace.rows]) if trace else np.zeros(count)
    if settings.rate == math.inf or (settings.rate is None and settings.concurrency):
        times = np.zeros(count)
    elif settings.rate is None:
        times = recorded * settings.time_scale
    elif recorded[-1] > 0:  # keep the trace's bursts, at another mean rate
        times = recorded * (count - 1) / (settings.rate * recorded[-1])
    else:
        gaps = random.gamma(
            settings.burstiness, 1 / (settings.rate * settings.burstiness), count - 1
        )
        times = np.concatenate([[0.0], gaps.cumsum()])
    return [float(time) for time in times]
