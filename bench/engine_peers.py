"""Output tokens/s of Batchline and of transformers' two batchers: float32, greedy, on the CPU.

Each turn has a fresh process, and only one is alive at a time. --scaled-down makes a small model of
a family, with random weights, for every engine to load.
"""

import argparse
import statistics
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from itertools import product
from pathlib import Path
from typing import NamedTuple

from cpu_engines.scaled_down import CONFIGS, scaled_down
from cpu_engines.turns import Turn, make_setup, take_turns
from harness.findings import Finding, report, speed_findings
from harness.workloads import add_workload_flags, integer_from, load_workload

BATCHERS = ("continuous", "static")


class Targets(NamedTuple):
    ratios: Mapping[str, float]  # of Batchline's speed over each peer's
    peak_gb: float | None = None


TARGETS = Targets({"transformers_continuous": 3.0, "transformers_static": 5.0}, peak_gb=2.0)
SCALED_DOWN_TARGETS = Targets({"transformers_continuous": 2.0, "transformers_static": 2.0})


def findings(turns: Mapping[str, Sequence[Turn]], targets: Targets) -> Iterator[Finding]:
    ours = turns["batchline"]
    our_speed = statistics.median(turn.tokens_per_s for turn in ours)
    for name, own in turns.items():
        speeds = [turn.tokens_per_s for turn in own]
        yield from speed_findings(name, speeds)
        peak = max(turn.peak_gb for turn in own)
        yield Finding(f"{name}: peak GB", peak, most=targets.peak_gb if own is ours else None)
        if own is ours:
            continue
        ratio = our_speed / statistics.median(speeds)
        yield Finding(f"{name}: Batchline's speed over it", ratio, least=targets.ratios[name])
        same = [a == b for a, b in zip(ours[0].tokens, own[0].tokens, strict=True)]
        yield Finding(f"{name}: requests with Batchline's tokens", sum(same), least=len(same))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_workload_flags(parser, repeats=1)
    parser.add_argument("--scaled-down", choices=CONFIGS, help="in place of --model")
    parser.add_argument("--peer-batchers", choices=BATCHERS, nargs="+", default=BATCHERS)
    parser.add_argument("--peer-page-size", type=integer_from(1), default=64)
    parser.add_argument("--peer-batch-tokens", type=integer_from(1), default=512)
    parser.add_argument("--csv", type=Path, help="also write the findings here")
    options = parser.parse_args()
    family = options.scaled_down
    if family and options.model != parser.get_default("model"):
        parser.error("give either --scaled-down or --model")
    requests = load_workload(options.workload)
    with scaled_down(family) if family else nullcontext(options.model) as model:
        ours = make_setup(model, options.slots, requests)
        engines = {"batchline": ours}
        for batcher in options.peer_batchers:
            engines[f"transformers_{batcher}"] = ours._replace(
                module="transformers_peer",
                mode=batcher,
                page_size=options.peer_page_size,
                step_tokens=options.peer_batch_tokens,
            )
        turns: dict[str, list[Turn]] = {name: [] for name in engines}
        for _, (name, setup) in product(range(options.repeats), engines.items()):
            turns[name] += take_turns({name: setup}, requests, repeats=1)[name]
    return report(findings(turns, SCALED_DOWN_TARGETS if family else TARGETS), options.csv)


if __name__ == "__main__":
    sys.exit(main())
