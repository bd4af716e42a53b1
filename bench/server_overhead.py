"""Output tokens/s through streaming HTTP over the engine's own, in turns, on loopback."""

import argparse
import http.client
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial

from batchline import LLM
from harness.findings import Finding, report, speed_findings
from harness.models import generate_tokens
from harness.workloads import BenchRequest, add_workload_flags, load_workload

SERVE = (sys.executable, "-c", "from batchline.serving.cli import main; raise SystemExit(main())")
SEND_GAP_S = 0.002  # keeps the order of arrival, on which the schedule's length depends


def stream(address: str, index: int, request: BenchRequest) -> int:
    """Stream one completion, and return the number of tokens generated."""
    time.sleep(index * SEND_GAP_S)
    body = {
        "prompt": request.prompt_ids,
        "max_tokens": request.max_new_tokens,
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


def through_http(address: str, workload: Sequence[BenchRequest]) -> int:
    with ThreadPoolExecutor(len(workload)) as clients:
        counts = clients.map(partial(stream, address), range(len(workload)), workload)
        return sum(counts)


def start_server(model: str, slots: int, cleanup: ExitStack) -> str:
    """Start the server, and return the host and port that it listens on."""
    command = [*SERVE, f"--model={model}", "--port=0", "--backend=cpu", f"--max-num-seqs={slots}"]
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
    add_workload_flags(parser, repeats=5)
    options = parser.parse_args()
    workload = load_workload(options.workload)
    llm = LLM(options.model, max_num_seqs=options.slots, backend="cpu", dtype="float32")
    llm.executor.warm_up()

    direct = []
    served = []
    with ExitStack() as cleanup:
        address = start_server(options.model, options.slots, cleanup)
        for _ in range(options.repeats):
            direct.append(tokens_per_s(lambda: sum(map(len, generate_tokens(llm, workload)))))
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
