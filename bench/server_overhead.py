"""Output tokens/s through streaming HTTP over the engine's own, in turns, in one run on loopback."""

import argparse
import http.client
import json
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from engine_peers import MODEL, Workload, batchline, load_workload
from helpers.findings import Finding, report

SERVE = (sys.executable, "-c", "from batchline.serving.cli import main; raise SystemExit(main())")
SEND_GAP_S = 0.002  # keeps the order of arrival, on which the schedule's length depends


def stream(address: str, index: int, request: tuple[list[int], int]) -> int:
    time.sleep(index * SEND_GAP_S)
    body = {"prompt": request[0], "max_tokens": request[1], "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    with closing(http.client.HTTPConnection(address)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body))
        events = [
            json.loads(line[6:]) for line in connection.getresponse() if line.startswith(b"data: {")
        ]
    return int(events[-1]["usage"]["completion_tokens"])


def through_http(address: str, workload: Workload) -> int:
    with ThreadPoolExecutor(len(workload)) as clients:
        return sum(clients.map(partial(stream, address), range(len(workload)), workload))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", type=Path, help="as in engine_peers.py")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--slots", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    workload = load_workload(options.workload)
    flags = [
        "--model",
        options.model,
        "--port",
        "0",
        "--backend",
        "cpu",
        "--max-num-seqs",
        str(options.slots),
    ]
    with ExitStack() as cleanup:
        generate = batchline(options, cleanup)
        server = cleanup.enter_context(
            subprocess.Popen([*SERVE, *flags], stdout=subprocess.PIPE, text=True)
        )
        cleanup.callback(server.terminate)
        assert server.stdout is not None
        address = server.stdout.readline().rpartition("http://")[2].strip()
        routes = {
            "engine": lambda: sum(map(len, generate(workload))),
            "HTTP": lambda: through_http(address, workload),
        }
        speeds: dict[str, list[float]] = {name: [] for name in routes}
        for name in list(routes) * options.repeats:
            start = time.perf_counter()
            speeds[name].append(routes[name]() / (time.perf_counter() - start))
    findings = [
        Finding(f"{name}: {f.__name__} output tokens/s", f(runs))
        for name, runs in speeds.items()
        for f in (statistics.median, min, max)
    ]
    ratio = statistics.median(speeds["HTTP"]) / statistics.median(speeds["engine"])
    return report([*findings, Finding("HTTP over engine", ratio, least=0.9)])


if __name__ == "__main__":
    sys.exit(main())
