"""Engines that take turns at a workload, each in a process that stays loaded between its turns.

A line of JSON brings a process its requests, and another takes the result back. The peers' side of
this runs in an environment that lacks Batchline.
"""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from harness.findings import peak_gb
from harness.workloads import BenchRequest

BENCH = Path(__file__).parents[1]
WARM_UP_TOKENS = 48  # of each prompt


class Setup(NamedTuple):
    """Describes an engine's process: what runs in it, and with which settings."""

    model: str
    slots: int
    threads: int
    max_tokens: int  # of one request, with its output
    step_tokens: int = 256
    page_size: int = 64  # of transformers' cache
    converted: str = ""  # a folder for the model in the peers' formats
    python: str = sys.executable
    module: str = "ours"  # in this folder
    mode: str = "float32"  # one of the module's own


class Output(NamedTuple):
    tokens: list[list[int]]
    kernel_seconds: float | None = None  # ours alone


class Turn(NamedTuple):
    seconds: float
    peak_gb: float
    tokens: list[list[int]]
    kernel_seconds: float | None

    @property
    def tokens_per_s(self) -> float:
        return sum(map(len, self.tokens)) / self.seconds


Generate = Callable[[Sequence[BenchRequest]], Output]


def make_setup(model: str, slots: int, requests: Sequence[BenchRequest]) -> Setup:
    """Return the setup of Batchline in float32. Other engines replace some of its fields."""
    import torch  # here, so that it does not count in the peers' memory

    max_tokens = max(len(each.prompt_ids) + each.max_new_tokens for each in requests)
    return Setup(model, slots, torch.get_num_threads(), max_tokens)


def take_turns(
    engines: Mapping[str, Setup], requests: Sequence[BenchRequest], repeats: int
) -> dict[str, list[Turn]]:
    """Start and warm up every engine, and then give each the whole workload in turn."""
    turns: dict[str, list[Turn]] = {name: [] for name in engines}
    with ExitStack() as processes:
        loaded = {}
        for name, setup in engines.items():
            loaded[name] = processes.enter_context(_started(setup))
            loaded[name](_warm_up(requests, setup.slots))
        for _ in range(repeats):
            for name, take_turn in loaded.items():
                turns[name].append(take_turn(requests))
                print(f"{name} took {turns[name][-1].seconds:.1f} s", file=sys.stderr)
    return turns


def _warm_up(requests: Sequence[BenchRequest], slots: int) -> list[BenchRequest]:
    """Return requests that reach every number of decodes, as a peer may compile for each."""
    return [
        BenchRequest(request.prompt_ids[:WARM_UP_TOKENS], min(index + 2, request.max_new_tokens))
        for index, request in enumerate(requests[:slots])
    ]


@contextmanager
def _started(setup: Setup) -> Iterator[Callable[[Sequence[BenchRequest]], Turn]]:
    paths = filter(None, [str(BENCH), os.environ.get("PYTHONPATH")])
    variables = {
        "PYTHONPATH": os.pathsep.join(paths),
        "OMP_NUM_THREADS": str(setup.threads),
        "CI": "true",  # OpenVINO's tools then send no usage reports
    }
    process = subprocess.Popen(
        [setup.python, "-m", f"cpu_engines.{setup.module}", json.dumps(setup)],
        env=os.environ | variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
    )

    def take_turn(requests: Sequence[BenchRequest]) -> Turn:
        assert process.stdin is not None and process.stdout is not None
        with suppress(BrokenPipeError):
            process.stdin.write(json.dumps(list(map(asdict, requests))).encode() + b"\n")
        if not (reply := process.stdout.readline()):
            status = process.wait()
            raise SystemExit(f"{setup.module} ({setup.mode}) ended with status {status}: see above")
        return Turn(*json.loads(reply))

    with process:
        yield take_turn


def serve(load: Callable[[Setup], Generate]) -> None:
    """Run an engine's process until its input ends. Whatever a library prints goes to stderr."""
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    generate = load(Setup(*json.loads(sys.argv[1])))
    for line in sys.stdin:
        requests = [BenchRequest(**fields) for fields in json.loads(line)]
        start = time.perf_counter()
        output = generate(requests)
        seconds = time.perf_counter() - start
        print(json.dumps(Turn(seconds, peak_gb(), *output)), file=replies, flush=True)


def converted(setup: Setup, form: str, convert: Callable[[Path], object]) -> Path:
    """Return the model's copy in a peer's format, which is kept between runs.

    `convert` makes the path that it is given. If it is cut short, nothing is left behind.
    """
    source = Path(setup.model)
    stamps = sorted((path.name, path.stat().st_mtime_ns) for path in source.glob("*"))
    name = source.resolve() if source.exists() else setup.model
    digest = hashlib.sha256(f"{name} {stamps}".encode()).hexdigest()
    target = Path(setup.converted) / f"{digest[:12]}-{form}"
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            convert(Path(folder) / form)
            (Path(folder) / form).rename(target)
    return target
