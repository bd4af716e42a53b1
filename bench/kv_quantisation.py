"""What an FP8 or INT8 cache does to a real model's log-probabilities, on real text."""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from importlib.resources import files

import torch
from torch import Tensor

from batchline import LLM
from batchline.scheduling.plan import synthetic_span
from harness.findings import Finding, report
from harness.workloads import MODEL


@torch.inference_mode()
def log_probabilities(model: str, kv_dtype: str) -> tuple[Tensor, Tensor]:
    """Return the model's distribution after each token of a text, and the tokens that follow."""
    llm = LLM(model, kv_dtype=kv_dtype)
    text = files("batchline_lab.workloads").joinpath("passages.txt").read_text("utf-8")
    tokens = tuple(llm.check_prompt(text))
    blocks = tuple(range(llm.engine.scheduler.pool.blocks_for(len(tokens))))
    span = synthetic_span(start=0, length=len(tokens), blocks=blocks)._replace(tokens=tokens)
    batch = llm.executor.batches.build([span])
    hidden = llm.executor.model.forward(replace(batch, sample_rows=batch.positions[:-1]))
    logits = llm.executor.model.decoder.head(hidden)
    return logits.float().log_softmax(-1), batch.tokens[1:, None].long()


def findings(model: str) -> Iterator[Finding]:
    exact, following = log_probabilities(model, "auto")

    def perplexity(distributions: Tensor) -> float:
        return (-distributions.gather(1, following).mean()).exp().item()

    yield Finding("tokens", len(following))
    yield Finding("unquantised: perplexity", perplexity(exact))
    for kv_dtype in ("int8", "fp8"):
        quantised, _ = log_probabilities(model, kv_dtype)
        change = (quantised - exact).gather(1, following).abs()
        mean_change = change.mean().item()
        agreement = (quantised.argmax(1) == exact.argmax(1)).float().mean().item()
        yield Finding(f"{kv_dtype}: perplexity", perplexity(quantised))
        yield Finding(f"{kv_dtype}: mean change in the true token's log-probability", mean_change)
        yield Finding(f"{kv_dtype}: largest change", change.max().item())
        yield Finding(f"{kv_dtype}: same likeliest token, %", 100 * agreement)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    report(findings(parser.parse_args().model))


if __name__ == "__main__":
    main()
