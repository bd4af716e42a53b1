"""What an FP8 or INT8 cache does to a real model's decodes, on real text."""

import argparse
from collections.abc import Iterator

from batchline.config import EngineConfig
from batchline.runtime.executor import ModelExecutor
from batchline_lab.measure.quality import compare, read, read_exactly
from batchline_lab.measure.quality_settings import Quality
from harness.findings import Finding, report
from harness.workloads import MODEL

QUALITY = Quality(context=768, decodes=766)  # every token between the first and the last
NAMES = {
    "perplexity": "perplexity",
    "kl_divergence": "KL divergence from the unquantised, nats",
    "mean_logprob_change": "mean change in the true token's log-probability",
    "max_logprob_change": "largest change",
    "kv_bytes_per_token": "KV bytes read for a token",
}


def findings(model: str) -> Iterator[Finding]:
    exact = read_exactly(model, EngineConfig(), QUALITY)
    yield Finding("tokens", QUALITY.decodes)
    yield Finding("unquantised: perplexity", compare(exact, exact)["perplexity"])
    yield Finding("unquantised: KV bytes read for a token", exact.kv_bytes_per_token)
    yield Finding("unquantised: codes retrieved, %", 100 * exact.retrieval_accuracy)
    for kv_dtype in ("int8", "fp8"):
        found = read(ModelExecutor(model, EngineConfig(kv_dtype=kv_dtype)), QUALITY)
        metrics = compare(found, exact)
        for metric, name in NAMES.items():
            yield Finding(f"{kv_dtype}: {name}", metrics[metric])
        yield Finding(f"{kv_dtype}: same likeliest token, %", 100 * metrics["top_token_agreement"])
        yield Finding(f"{kv_dtype}: codes retrieved, %", 100 * found.retrieval_accuracy)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    report(findings(parser.parse_args().model))


if __name__ == "__main__":
    main()
