"""Requests for a whole engine, and the flags that choose them.

The CPU peers import this in an environment that lacks Batchline.
"""

import argparse
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class BenchRequest:
    """A request that is decoded greedily to its full length, past any end-of-sequence token."""

    prompt_ids: list[int]
    max_new_tokens: int


def integer_from(minimum: int) -> Callable[[str], int]:
    """Return an argparse type for integers of at least `minimum`."""

    def integer(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}")
        return int(text)

    return integer


def add_workload_flags(parser: argparse.ArgumentParser, repeats: int) -> None:
    add = parser.add_argument
    add("--workload", type=Path, help="JSON list of {prompt_ids, max_new_tokens}; default: drawn")
    add("--model", default=MODEL)
    add("--slots", type=integer_from(1), default=16, help="sequences a step")
    add("--repeats", type=integer_from(1), default=repeats)


def load_workload(path: Path | None) -> list[BenchRequest]:
    """Read the file that --workload names, or draw a workload if there is none."""
    from pydantic import TypeAdapter  # the peers and the GPU suite run without it

    if path is None:
        return _draw_workload()
    try:
        # json reads the encodings and byte-order marks that pydantic's own parser refuses.
        requests = TypeAdapter(list[BenchRequest]).validate_python(json.loads(path.read_bytes()))
    except (OSError, ValueError) as error:
        raise SystemExit(f"--workload {path} is not usable: {error}") from None
    if not requests or not all(each.prompt_ids and each.max_new_tokens > 0 for each in requests):
        raise SystemExit("--workload needs requests, each with a prompt and a token to generate")
    return requests


def _draw_workload(count: int = 32) -> list[BenchRequest]:
    draw = np.random.default_rng(0)
    prompt_lens = draw.gamma(2, 64, count).clip(8, 512).astype(int)
    output_lens = (14 * (1 + draw.pareto(1.5, count))).clip(4, 256).astype(int)
    workload = []
    for prompt_len, output_len in zip(prompt_lens, output_lens, strict=True):
        prompt_ids = draw.integers(100, 49000, prompt_len).tolist()
        workload.append(BenchRequest(prompt_ids, max_new_tokens=int(output_len)))
    return workload
