"""Speculation at batch 1 on this machine: n-grams on text that repeats, and a draft model."""

import argparse
import statistics
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from batchline import LLM, SamplingParams
from harness.findings import Finding, report
from harness.workloads import MODEL, integer_from

LARGE = "HuggingFaceTB/SmolLM2-360M-Instruct"
TOKENS = 64
GREEDY = SamplingParams(max_tokens=TOKENS, temperature=0, ignore_eos=True)
SEEDED = SamplingParams(max_tokens=TOKENS, temperature=0.7, seed=1, ignore_eos=True)
NOTICE = (
    "The ferry leaves the north pier at seven, calls at the lighthouse and the old mill, and is "
    "back before noon. Tickets are sold on board, and bicycles travel free. "
)
REPEATING = [(NOTICE * 2 + "The ferry leaves", GREEDY)]
OPEN_ENDED = [("The three states of water are", GREEDY), ("def fibonacci(n):", SEEDED)]

Prompts = Sequence[tuple[str, SamplingParams]]


class Run(NamedTuple):
    tokens: list[list[int]]
    steps: int
    seconds: float


def run(llm: LLM, prompts: Prompts) -> Run:
    """Run one request at a time. The prompts' time is included."""
    tokens = []
    steps = 0
    start = time.perf_counter()
    for prompt, params in prompts:
        llm.add_request(prompt, params)
        while llm.has_unfinished_requests():
            steps += 1
            tokens += [output.token_ids for output in llm.step() if output.finish_reason]
    return Run(tokens, steps, time.perf_counter() - start)


def compare(
    model: str, prompts: Prompts, methods: Mapping[str, Mapping[str, object]], repeats: int
) -> Iterator[Finding]:
    """Time each method in turns with plain decoding, after a turn that is not timed."""
    plain = LLM(model, dtype="float32", max_model_len=512)
    run(plain, prompts[:1])
    for key, settings in methods.items():
        llm = LLM(model, dtype="float32", max_model_len=512, **settings)
        run(llm, prompts[:1])
        turns = [(run(plain, prompts), run(llm, prompts)) for _ in range(repeats)]
        without, ours = turns[0]
        speeds = [theirs.seconds / own.seconds for theirs, own in turns]
        has_targets = settings["speculation"] == "ngram"
        yield Finding(
            name=f"{key}: the tokens are those of plain decoding",
            value=float(ours.tokens == without.tokens),
            least=1,
            key=f"{key}.same",
        )
        yield Finding(
            name=f"{key}: steps without it / steps with it",
            value=without.steps / ours.steps,
            least=2 if has_targets else None,
            key=f"{key}.steps",
        )
        yield Finding(
            name=f"{key}: speed over plain decoding, median",
            value=statistics.median(speeds),
            least=1 if has_targets else None,
            key=f"{key}.speed",
        )
        yield Finding(f"{key}: the slowest turn", min(speeds), key=f"{key}.speed_low")
        yield Finding(f"{key}: the fastest turn", max(speeds), key=f"{key}.speed_high")


def findings(model: str, draft_model: str, repeats: int) -> Iterator[Finding]:
    yield from compare(draft_model, REPEATING, {"ngram": {"speculation": "ngram"}}, repeats)
    chain = {"speculation": "draft", "draft_model": draft_model, "draft_tokens": 3}
    methods = {"draft": chain, "draft_tree": chain | {"draft_branches": 2}}
    yield from compare(model, OPEN_ENDED, methods, repeats)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=LARGE)
    parser.add_argument("--draft-model", default=MODEL, help="n-grams are timed on this one")
    parser.add_argument("--repeats", type=integer_from(1), default=3)
    parser.add_argument("--csv", type=Path, help="also write the findings here")
    options = parser.parse_args()
    return report(findings(options.model, options.draft_model, options.repeats), options.csv)


if __name__ == "__main__":
    sys.exit(main())
