"""Output tokens/s through streaming HTTP over the engine's own, in turns, on loopback."""

import argparse
import http.client
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from engine_peers import MODEL, Job, Settings, Workload, batchline, load_workload, speed_findings
from helpers.findings import Finding, report

SERVE = (sys.executable, "-c", "from batchline.serving.cli import main; raise SystemExit(main())")
SEND_GAP_S = 0.002  # keeps the order of arrival, on which the schedule's length depends


def stream(address: str, index: int, job: Job) -> int:
    """Returns the number of tokens generated."""
    time.sleep(index * SEND_GAP_S)
    body = {
        "prompt": job.prompt_ids,
        "max_tokens": job.max_new_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    events = []
    with closing(http.client.HTTPConnection(address)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body))
        for line in connection.getresponse():
            if line.startswith(b"data: {"):
                events.append(json.loads(line.removeprefix(b"data: ")))
    return int(events[-1]["usage"]["completion_tokens"])


def through_http(address: str, workload: Workload) -> int:
    with ThreadPoolExecutor(len(workload)) as clients:
        counts = clients.map(partial(stream, address), range(len(workload)), workload)
        return sum(counts)


def start_server(settings: Settings, cleanup: ExitStack) -> str:
    """Returns the host and port that it listens on."""
    command = [
        *SERVE,
        f"--model={settings.model}",
        "--port=0",
        "--backend=cpu",
        f"--max-num-seqs={settings.slots}",
    ]
    server = cleanup.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
    cleanup.callback(server.terminate)
    assert server.stdout is not None
    announcement: str = server.stdout.readline()
    if "http://" not in announcement:
        raise SystemExit("the server did not start: its own message is above")
    return announcement.rpartition("http://")[2].strip()


def tokens_per_s(serve: Callable[[], int]) -> float:
    start = time.perf_counter()
    tokens = serve()
    return tokens / (time.perf_counter() - start)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", type=Path, help="as in engine_peers.py")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--slots", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    workload = load_workload(options.workload)
    settings = Settings(model=options.model, slots=options.slots)

    direct = []
    served = []
    with ExitStack() as cleanup:
        generate = batchline(settings, cleanup)
        address = start_server(settings, cleanup)
        for _ in range(options.repeats):
            direct.append(tokens_per_s(lambda: sum(map(len, generate(workload)))))
            served.append(tokens_per_s(lambda: through_http(address, workload)))

    ratio = statistics.median(served) / statistics.median(direct)
    findings = [
        *speed_findings("engine", direct),
        *speed_findings("HTTP", served),
        Finding("HTTP over engine", ratio, least=0.9),
    ]
    return report(findings)


if __name__ == "__main__":
    sys.exit(main())
