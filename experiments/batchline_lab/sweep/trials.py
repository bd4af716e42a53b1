"""One run of a point's workload: as it was asked for, or as a capacity search wants it."""

import math
from collections.abc import Callable
from typing import NamedTuple

from batchline.scheduling import Request
from batchline_lab.measure.capacity import Trial, search_capacity
from batchline_lab.measure.metrics import measure
from batchline_lab.measure.probes import MissWatch, probe_lengths
from batchline_lab.measure.replay import replay
from batchline_lab.results.progress import BeginRun
from batchline_lab.sweep.engines import EngineSource, add_engine_metrics
from batchline_lab.sweep.settings import Settings
from batchline_lab.workloads.build import build_workload
from batchline_lab.workloads.prompts import Encode
from batchline_lab.workloads.settings import WorkloadSettings
from batchline_lab.workloads.traces import Trace


class Trials(NamedTuple):
    settings: Settings
    source: EngineSource
    vocab: int
    encode: Encode | None
    begin_run: BeginRun

    def run(self, seed: int, trace: Trace | None) -> Trial:
        if self.settings.capacity.search:
            return self._search(seed, trace)
        return self._run_once(self.settings.workload, seed, trace)

    def _search(self, seed: int, trace: Trace | None) -> Trial:
        settings = self.settings

        def run_probe(rate: float, requests: int, watch: MissWatch | None = None) -> Trial:
            changes: dict[str, object] = {"rate": rate, "num_requests": requests}
            if rate == math.inf:  # a bounded queue, or a policy could put off the long requests
                changes = {"num_requests": requests, "rate": None, "think_s": 0.0}
                changes |= {"time_scale": 0.0, "concurrency": 2 * settings.engine.slots}
            first_rows = trace and trace._replace(requests=trace.requests[:requests])
            workload = settings.workload.model_copy(update=changes)
            return self._run_once(workload, seed, first_rows, watch)

        lengths = probe_lengths(settings.workload, trace, settings.simulated)
        return search_capacity(run_probe, lengths, settings.slo, settings.capacity)

    def _run_once(
        self,
        workload: WorkloadSettings,
        seed: int,
        trace: Trace | None,
        watch: MissWatch | None = None,
    ) -> Trial:
        items = build_workload(workload, seed, self.vocab, trace=trace, encode=self.encode)
        if watch:
            watch.expect([item.output_len for item in items])
        engine = self.source.fresh_engine()
        longest = workload.max_tokens or engine.scheduler.limits.context
        run = replay(
            engine=engine,
            items=items,
            vocab=self.vocab,
            concurrency=workload.concurrency,
            closed_loop=workload.closed_loop,
            turnaround_s=self.source.turnaround_s,
            stated_max_tokens=longest if workload.hide_lengths else None,
            on_finish=_both(self.begin_run(len(items)), watch),
        )
        metrics = measure(run, self.settings.slo, self.settings.engine.max_num_seqs)
        add_engine_metrics(metrics, engine)
        return Trial(run, metrics)


def _both(advance: Callable[[], None], watch: MissWatch | None) -> Callable[[Request], None]:
    def on_finish(request: Request) -> None:
        advance()
        if watch:
            watch.see(request)

    return on_finish
