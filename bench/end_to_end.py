"""Output tokens/s on the CPU, beside OpenVINO GenAI and llama.cpp, and how many outputs are exact.

The peers are optional, and live in an environment of their own: see docs/performance.md. Each
engine has a process, and they take turns at the whole workload.
"""

import argparse
import statistics
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from batchline_kernels.cpu.machine import HAS_BFLOAT16_DOT
from batchline_lab.results.provenance import processor_name
from cpu_engines.oracle import Oracle, bfloat16_errors
from cpu_engines.turns import Setup, Turn, make_setup, take_turns
from harness.findings import Finding, report, speed_findings
from harness.workloads import BenchRequest, add_workload_flags, integer_from, load_workload


class Runner(NamedTuple):
    module: str  # in cpu_engines/
    mode: str
    needs: str | None = None  # a package in the peers' environment


FLOAT32 = "batchline-float32"
BFLOAT16 = "batchline-bfloat16"
ENGINES = {
    FLOAT32: Runner("ours", "float32"),
    "openvino-exact": Runner("openvino_peer", "exact", needs="openvino_genai"),
    "openvino-defaults": Runner("openvino_peer", "defaults", needs="openvino_genai"),
    BFLOAT16: Runner("ours", "bfloat16"),
    "openvino-bfloat16": Runner("openvino_peer", "bfloat16", needs="openvino_genai"),
    "llama.cpp-float32": Runner("llama_cpp_peer", "float32", needs="llama_cpp"),
    "llama.cpp-bfloat16": Runner("llama_cpp_peer", "bfloat16", needs="llama_cpp"),
}
MAX_PYTHON_SHARE = 0.08
# Ours, a peer, and the minimum ratio of their speeds.
RATIOS = (
    (FLOAT32, "openvino-exact", 1.5),
    (FLOAT32, "llama.cpp-float32", None),
    (BFLOAT16, "openvino-bfloat16", 1.2),
    (BFLOAT16, "openvino-defaults", 1.0),
    (BFLOAT16, "llama.cpp-bfloat16", None),
)


def _available(only: Sequence[str] | None, peers: str | None) -> Iterator[str]:
    for name, runner in ENGINES.items():
        if only and name not in only:
            continue
        if name == "openvino-bfloat16" and not (only or HAS_BFLOAT16_DOT):
            print(f"left out: {name} is emulated on this CPU, at minutes a turn. --only runs it")
            continue
        if runner.needs is None or (peers and _has_module(peers, runner.needs)):
            yield name
            continue
        reason = f"{name} needs --peers to name a Python that has {runner.needs}"
        if only:
            raise SystemExit(reason)
        print(f"left out: {reason}")


def _has_module(python: str, module: str) -> bool:
    script = "import importlib.util, sys; sys.exit(not importlib.util.find_spec(sys.argv[1]))"
    try:
        return subprocess.run([python, "-c", script, module]).returncode == 0
    except OSError as error:
        raise SystemExit(f"--peers must name a Python interpreter: {error}") from None


def turn_findings(
    turns: Mapping[str, Sequence[Turn]], equal: Mapping[str, int]
) -> Iterator[Finding]:
    """Yield each engine's figures, and the ratio for each target whose two engines both ran."""
    for name, own in turns.items():
        yield from _own_findings(name, own, equal[name])
    for ours, peer, target in RATIOS:
        if ours in turns and peer in turns:
            rounds = zip(turns[ours], turns[peer], strict=True)
            ratios = [our.tokens_per_s / their.tokens_per_s for our, their in rounds]
            name = f"{ours}: speed over {peer}"
            key = f"{ours}.over.{peer}"
            yield Finding(name, statistics.median(ratios), least=target, key=key)
            yield Finding(f"{name}, min", min(ratios), key=f"{key}.min")
            yield Finding(f"{name}, max", max(ratios), key=f"{key}.max")


def _own_findings(name: str, turns: Sequence[Turn], equal_outputs: int) -> Iterator[Finding]:
    yield from speed_findings(name, [turn.tokens_per_s for turn in turns])
    requests = len(turns[0].tokens)
    yield Finding(
        name=f"{name}: of {requests} outputs, equal to float32's",
        value=equal_outputs,
        least=requests if name == FLOAT32 else None,
        key=f"{name}.equal",
    )
    yield Finding(f"{name}: peak GB", turns[-1].peak_gb, key=f"{name}.peak_gb")
    shares = [
        1 - turn.kernel_seconds / turn.seconds for turn in turns if turn.kernel_seconds is not None
    ]
    if shares:
        label = f"{name}: Python's share of the time"
        yield Finding(label, statistics.median(shares), most=MAX_PYTHON_SHARE, key=f"{name}.python")


def _findings(
    turns: Mapping[str, Sequence[Turn]], setup: Setup, requests: Sequence[BenchRequest]
) -> Iterator[Finding]:
    oracle = Oracle(setup.model)
    equal = {
        name: min(oracle.count_equal(requests, turn.tokens) for turn in own)
        for name, own in turns.items()
    }
    yield from turn_findings(turns, equal)
    if BFLOAT16 in turns:
        ours, theirs = bfloat16_errors(oracle, setup, requests)
        yield Finding("transformers in bfloat16: RMS logit error", theirs, key="their_error")
        yield Finding(f"{BFLOAT16}: RMS logit error", ours, most=theirs, key="our_error")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", metavar="PYTHON", help="the interpreter of their environment")
    parser.add_argument("--only", nargs="+", choices=ENGINES, help="default: all that can run")
    add_workload_flags(parser, repeats=3)
    parser.add_argument("--step-tokens", type=integer_from(1), default=256)
    parser.add_argument(
        "--converted",
        default="outputs/peer_models",
        help="the folder that keeps the model in the peers' formats",
    )
    parser.add_argument("--csv", type=Path, help="also write the findings here")
    options = parser.parse_args()
    requests = load_workload(options.workload)
    setup = make_setup(options.model, options.slots, requests)
    setup = setup._replace(step_tokens=options.step_tokens, converted=options.converted)
    engines = {}
    for name in _available(options.only, options.peers):
        module, mode, needs = ENGINES[name]
        python = options.peers if needs else sys.executable
        engines[name] = setup._replace(python=python, module=module, mode=mode)
    print(f"measured on {processor_name()}, with {setup.threads} threads", flush=True)
    turns = take_turns(engines, requests, options.repeats)
    return report(_findings(turns, setup, requests), options.csv)


if __name__ == "__main__":
    sys.exit(main())
