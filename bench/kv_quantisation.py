"""What an FP8 or INT8 cache does to a real model's next-token log-probabilities, on real text."""

import argparse
from collections.abc import Iterator
from importlib.resources import files

import torch
from torch import Tensor

from batchline import LLM, SamplingParams
from batchline.runtime.batch import build_batch
from batchline.scheduling.plan import Span
from batchline.scheduling.request import Request
from engine_peers import MODEL
from helpers.findings import Finding, report


@torch.inference_mode()
def log_probabilities(model: str, kv_dtype: str) -> tuple[Tensor, Tensor]:
    """The model's distribution after each token of the text, and the tokens that really follow."""
    llm = LLM(model, kv_dtype=kv_dtype)
    tokens = llm.check_prompt(
        files("batchline_lab.workloads").joinpath("passages.txt").read_text("utf-8")
    )
    blocks = tuple(range(llm.engine.scheduler.pool.blocks_for(len(tokens))))
    span = Span(Request(0, tokens, SamplingParams()), 0, len(tokens), blocks, samples=True)
    decoder = llm.executor.decoder
    batch = build_batch(
        [span], llm.config.block_size, decoder.backend.device, quantised=kv_dtype != "auto"
    )
    hidden = decoder.forward(batch._replace(sample_rows=batch.positions[:-1]))
    return decoder.head(hidden).float().log_softmax(-1), batch.tokens[1:, None]


def findings(model: str) -> Iterator[Finding]:
    exact, following = log_probabilities(model, "auto")
    yield Finding("tokens", len(following))
    yield Finding("unquantised: perplexity", (-exact.gather(1, following).mean()).exp().item())
    for kv_dtype in ("int8", "fp8"):
        quantised, _ = log_probabilities(model, kv_dtype)
        change = (quantised - exact).gather(1, following).abs()
        yield Finding(
            f"{kv_dtype}: perplexity", (-quantised.gather(1, following).mean()).exp().item()
        )
        yield Finding(
            f"{kv_dtype}: mean change in the true token's log-probability", change.mean().item()
        )
        yield Finding(f"{kv_dtype}: largest change", change.max().item())
        yield Finding(
            f"{kv_dtype}: same likeliest token, %",
            100 * (quantised.argmax(1) == exact.argmax(1)).float().mean().item(),
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    report(findings(parser.parse_args().model))
