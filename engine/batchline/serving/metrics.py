"""Prometheus metrics, in a registry of their own."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from batchline.scheduling.scheduler import Scheduler

SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)


class Metrics:
    def __init__(self, scheduler: Scheduler) -> None:
        self.registry, pool = CollectorRegistry(), scheduler.pool
        gauges = {
            "requests_waiting": ("Requests in the queue", lambda: len(scheduler.waiting)),
            "requests_running": ("Requests that hold a slot", lambda: len(scheduler.running)),
            "kv_blocks_in_use": (
                "KV blocks held by requests",
                lambda: pool.num_blocks - pool.num_free,
            ),
            "kv_blocks": ("KV blocks in the pool", lambda: pool.num_blocks),
        }
        for name, (meaning, read) in gauges.items():
            Gauge(f"batchline_{name}", meaning, registry=self.registry).set_function(read)
        self.ttft = Histogram(
            "batchline_ttft_seconds", "Time to first token", buckets=SECONDS, registry=self.registry
        )
        self.itl = Histogram(
            "batchline_itl_seconds", "Time between tokens", buckets=SECONDS, registry=self.registry
        )
        self.finished = Counter(
            "batchline_requests_finished", "Requests ended", ["reason"], registry=self.registry
        )
