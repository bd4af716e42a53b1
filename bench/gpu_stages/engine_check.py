"""Holds the Triton engine's tokens and log-probabilities, on a small model, to the reference's.

The reference backend scores the engine's own output in one pass, so a near tie that falls the
other way costs only the gap between its two tokens, and the sequences cannot drift apart.
"""

import math
import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import torch
from safetensors.torch import save_file
from torch import Tensor

from batchline import LLM, SamplingParams
from batchline.engine import Submission
from batchline.llm import RequestOutput
from batchline.runtime.graphs.runner import CudaCapture, Forward
from batchline.scheduling.plan import UNKNOWN, Plan
from gpu_stages.engine_loads import random_prompt
from harness.models import generate, model_folder
from harness.workloads import BenchRequest

VOCAB = 256
HEAD_SIZE = 128
# The spread of the attention scores. The engine's own random weights give 0.3, so every key weighs
# about the same, and a wrong key or position hardly shows.
SCORE_SPREAD = 2.0
FLOAT32_TOLERANCE = 2e-4  # for sums taken in another order


class Mode(NamedTuple):
    graphs: bool
    overlap: bool
    cascade: bool = False


class Workload(NamedTuple):
    layers: int
    heads: int
    kv_heads: int
    slots: int
    chunk_size: int
    requests: list[BenchRequest]


class Usage(NamedTuple):
    """How many of the checked steps took each path."""

    graph_steps: int
    overlapped_steps: int
    cascade_steps: int
    chunked_steps: int
    prefix_hit_steps: int

    def verify(self, mode: Mode) -> None:
        expected = (mode.graphs, mode.overlap, mode.cascade, True, True)
        for name, steps, is_expected in zip(self._fields, self, expected, strict=True):
            if bool(steps) != is_expected:
                raise AssertionError(f"{name} is {steps} in {mode}")


class Agreement(NamedTuple):
    """The largest differences from the reference in float32, over all output tokens."""

    logprob_error: float
    token_gap: float  # how far the chosen token's log-probability lies below the likeliest's
    tolerance: float

    def verify(self) -> None:
        # Either of two close tokens may be off by the tolerance. Written so that NaN fails.
        if not (self.logprob_error <= self.tolerance and self.token_gap <= 2 * self.tolerance):
            raise AssertionError(f"the engine differs from backend=reference: {self}")


def workload(toy: bool) -> Workload:
    """Return prompts of many lengths, most with one of two prefixes, and more than the slots."""
    draw = random.Random(0)
    if toy:
        prefix = random_prompt(draw, 128, VOCAB)
        requests = [
            BenchRequest(prefix + random_prompt(draw, 12, VOCAB), max_new_tokens=7),
            BenchRequest(
                random_prompt(draw, 3, VOCAB), max_new_tokens=2
            ),  # holds the next one back
            BenchRequest(prefix + random_prompt(draw, 3, VOCAB), max_new_tokens=5),
        ]
        return Workload(layers=1, heads=2, kv_heads=1, slots=2, chunk_size=128, requests=requests)
    prefixes = [random_prompt(draw, length, VOCAB) for length in (1100, 0, 150)]
    requests = []
    for number in range(18):
        own = random_prompt(draw, round(2 ** draw.uniform(0, 8.5)), VOCAB)
        requests.append(
            BenchRequest(prefixes[number % 3] + own, max_new_tokens=draw.randint(8, 40))
        )
    return Workload(layers=2, heads=32, kv_heads=8, slots=12, chunk_size=256, requests=requests)


@contextmanager
def saved_model(load: Workload) -> Iterator[str]:
    """Yield the folder of a Llama with bfloat16 weights, which are the same model in any dtype."""
    hidden = 256
    generator = torch.Generator().manual_seed(0)

    def linear(outputs: int, inputs: int, gain: float = 1.0) -> Tensor:
        return torch.randn(outputs, inputs, generator=generator) * gain / math.sqrt(inputs)

    weights = {
        "model.embed_tokens.weight": torch.randn(VOCAB, hidden, generator=generator),
        "model.norm.weight": torch.ones(hidden),
        "lm_head.weight": linear(VOCAB, hidden),
    }
    for layer in range(load.layers):
        parts = {
            "input_layernorm": torch.ones(hidden),
            "self_attn.q_proj": linear(load.heads * HEAD_SIZE, hidden, gain=SCORE_SPREAD),
            "self_attn.k_proj": linear(load.kv_heads * HEAD_SIZE, hidden),
            "self_attn.v_proj": linear(load.kv_heads * HEAD_SIZE, hidden),
            # An average of values is small. This makes it count as much as the token itself.
            "self_attn.o_proj": linear(hidden, load.heads * HEAD_SIZE, gain=3.0),
            "post_attention_layernorm": torch.ones(hidden),
            "mlp.gate_proj": linear(hidden, hidden),
            "mlp.up_proj": linear(hidden, hidden),
            "mlp.down_proj": linear(hidden, hidden),
        }
        weights |= {f"model.layers.{layer}.{name}.weight": part for name, part in parts.items()}
    shape = {
        "num_hidden_layers": load.layers,
        "num_attention_heads": load.heads,
        "num_key_value_heads": load.kv_heads,
        "head_dim": HEAD_SIZE,
        "hidden_size": hidden,
        "intermediate_size": hidden,
        "vocab_size": VOCAB,
    }
    with model_folder(shape) as folder:
        stored = {name: weight.bfloat16() for name, weight in weights.items()}
        save_file(stored, Path(folder, "model.safetensors"))
        yield folder


def open_engine(folder: str, load: Workload, mode: Mode, dtype: str) -> LLM:
    return LLM(
        folder,
        backend="triton",
        dtype=dtype,
        max_num_seqs=load.slots,
        chunk_size=load.chunk_size,
        num_blocks=1024,
        max_model_len=2048,
        prefix_caching=True,
        cuda_graphs=False,  # `generate_watched` adds graphs that count their replays
        overlap=mode.overlap,
        cascade=mode.cascade,
    )


def generate_watched(
    llm: LLM, requests: Sequence[BenchRequest], graphs: bool
) -> tuple[list[RequestOutput], Usage]:
    """Generate, and count the paths that the steps took."""
    from batchline.runtime.backends import triton_backend
    from batchline_kernels.gpu.attention.cascade import prepare_cascade

    executor = llm.executor
    if rule := executor.batches.cascade:  # these requests are too few for a cascade to pay
        executor.batches.cascade = rule._replace(min_saved_keys=0)
    watcher = _Watcher(llm)
    if graphs:
        executor.use_graphs(watcher.capture)

    def prepare(*args: object, **keywords: object) -> object:
        watcher.cascades += 1
        return prepare_cascade(*args, **keywords)  # type: ignore[arg-type]

    with patch.object(triton_backend, "prepare_cascade", prepare):
        executor.warm_up()
        with patch.object(executor, "submit", watcher.submit):
            outputs = generate(llm, requests, logprobs=0)
    if executor.graphs and not executor.graphs.enabled:
        raise AssertionError("the graphs fell back to eager; see the warning in log.txt")
    return outputs, Usage._make(watcher.steps[name] for name in Usage._fields)


class _Watcher:
    def __init__(self, llm: LLM) -> None:
        self.steps: Counter[str] = Counter()
        self.cascades = 0  # prepared, or replayed
        self._replays = 0
        self._captures = 0
        self._submit = llm.executor.submit
        self._capture = CudaCapture() if llm.executor.backend.on_gpu else lambda forward: forward

    def capture(self, forward: Forward) -> Forward:
        cascades = self.cascades
        replay = self._capture(forward)
        holds_cascade = self.cascades > cascades
        self._captures += 1

        def counted() -> Tensor:
            self._replays += 1
            self.cascades += holds_cascade
            return replay()

        return counted

    def submit(self, plan: Plan) -> Submission:
        replays, captures, cascades = self._replays, self._captures, self.cascades
        submission = self._submit(plan)
        # A step that captures a graph replays it too, but returns the eager result.
        self.steps["graph_steps"] += self._replays > replays and self._captures == captures
        self.steps["overlapped_steps"] += any(UNKNOWN in span.tokens for span in plan.spans)
        self.steps["cascade_steps"] += self.cascades > cascades
        self.steps["chunked_steps"] += any(span.sample_at is None for span in plan.spans)
        self.steps["prefix_hit_steps"] += plan.load.prefix_hit_tokens > 0
        return submission


def compare_with_reference(
    folder: str, requests: Sequence[BenchRequest], outputs: Sequence[RequestOutput], dtype: str
) -> Agreement:
    """Score the outputs. In 16 bits the tolerance is twice the reference's own largest error."""
    if [len(output.token_ids) for output in outputs] != [each.max_new_tokens for each in requests]:
        raise AssertionError("a request did not get the number of tokens that it asked for")
    texts = [each.prompt_ids + out.token_ids for each, out in zip(requests, outputs, strict=True)]
    exact = _score(folder, texts, "float32")
    tolerance = FLOAT32_TOLERANCE
    if dtype != "float32":
        plain = _score(folder, texts, dtype)
        errors = [ours.token - theirs.token for ours, theirs in zip(plain, exact, strict=True)]
        tolerance = 2 * _largest(errors)

    errors = []
    gaps = []
    for output, scores in zip(outputs, exact, strict=True):
        generated = slice(-len(output.token_ids), None)
        reported = _of_tokens(output.logprobs or [], output.token_ids)
        errors.append(reported - scores.token[generated])
        gaps.append(scores.best[generated] - scores.token[generated])
    return Agreement(_largest(errors), token_gap=_largest(gaps), tolerance=tolerance)


class _Scores(NamedTuple):
    """Log-probabilities at each position of a text but the first."""

    token: Tensor
    best: Tensor


def _score(folder: str, texts: Sequence[list[int]], dtype: str) -> list[_Scores]:
    """Score each text alone and whole, with no chunk, cached prefix, graph or overlap."""
    with LLM(
        folder,
        backend="reference",
        dtype=dtype,
        max_num_seqs=1,
        chunk_size=None,
        num_blocks=128,
        max_model_len=2048,
        overlap=False,
    ) as llm:
        outputs = llm.generate(
            texts, SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=1)
        )
    scores = []
    for text, output in zip(texts, outputs, strict=True):
        rows = [row for row in output.prompt_logprobs or [] if row is not None]
        best = torch.tensor([max(row.values()) for row in rows])
        scores.append(_Scores(_of_tokens(rows, text[1:]), best))
    return scores


def _of_tokens(rows: Sequence[Mapping[int, float]], tokens: Sequence[int]) -> Tensor:
    return torch.tensor([row[token] for row, token in zip(rows, tokens, strict=True)])


def _largest(differences: list[Tensor]) -> float:
    return torch.cat(differences).abs().max().item()
