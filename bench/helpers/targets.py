"""The speed targets, judged from the microbenchmarks' measurements."""

from collections.abc import Iterable, Iterator

from helpers.findings import Finding
from helpers.measurements import (
    CASCADE,
    CPU_BASELINES,
    GPU_PEERS,
    MIXED,
    OURS,
    OURS_SEPARATELY,
    PLAIN,
    PLAIN_DECODE,
    Entry,
    Measurement,
)

Measured = dict[Entry, Measurement]
SKEWED_DECODES = ("256-heavy-tailed", "63x512+1x32768", "143x512+1x32768")


def judge(measurements: Iterable[Measurement], on_gpu: bool) -> list[Finding]:
    """Return a finding for each target, with no value where it was not measured."""
    measured = {measurement.entry: measurement for measurement in measurements}
    targets = _gpu_targets(measured) if on_gpu else _cpu_targets(measured)
    return [*targets, *_cascade_ratios(measured)]


def compare(measurements: Iterable[Measurement], planned: Iterable[Entry]) -> Iterator[Finding]:
    """Yield our speed over the best peer's, or one launch's over two, for each planned entry."""
    measured = {measurement.entry: measurement for measurement in measurements}
    for entry in planned:
        names = [OURS_SEPARATELY] if entry.kernel == MIXED else [*GPU_PEERS, PLAIN]
        peers = [entry._replace(contestant=name) for name in names]
        timed = [peer for peer in peers if peer in measured]
        best = min(timed, key=lambda peer: measured[peer].rates.ms, default=None)
        yield _speedup(
            f"{entry.kernel} {entry.problem} over {best.contestant if best else 'a fair peer'}",
            measured=measured,
            ours=entry,
            rivals=[best] if best else [],
            least=None,
        )


def _gpu_targets(measured: Measured) -> Iterator[Finding]:
    decode = Entry("paged_decode", "64x8192", OURS)
    share = measured[decode].rates.of_copy_ceiling if decode in measured else None
    yield Finding("decode 64x8192, share of copy bandwidth", share, least=0.9)

    for problem in ("4x4096", "1x16384"):
        prefill = Entry("ragged_prefill", problem, OURS)
        yield _speedup(
            f"prefill {problem} over flash SDPA",
            measured=measured,
            ours=prefill,
            rivals=[prefill._replace(contestant="sdpa_flash")],
            least=1.25,
        )
        speed = measured[prefill].rates.tflop_per_s if prefill in measured else None
        yield Finding(f"prefill {problem}, TFLOP/s", speed, least=450)

    for problem in SKEWED_DECODES:
        skewed = Entry("paged_decode", problem, OURS)
        yield _speedup(
            f"decode {problem} over flash-attn",
            measured=measured,
            ours=skewed,
            rivals=[skewed._replace(contestant="flash_attn")],
            least=1,
        )

    for paged in (decode, Entry("chunked_prefill", "2048-over-8192", OURS)):
        yield _speedup(
            f"{paged.kernel}, block size 16 over 256",
            measured=measured,
            ours=paged,
            rivals=[paged._replace(problem=f"{paged.problem}-block256")],
            least=1 / 1.1,
        )


def _cpu_targets(measured: Measured) -> Iterator[Finding]:
    decode = Entry("paged_decode", "64x1024", OURS)
    yield _speedup(
        "decode 64x1024 over the better SDPA baseline",
        measured=measured,
        ours=decode,
        rivals=[decode._replace(contestant=name) for name in CPU_BASELINES],
        least=4,
    )
    for problem in ("64x1024", "64x1024-bf16"):  # caches of 512 and 256 MiB
        found = measured.get(decode._replace(problem=problem))
        share = found.rates.of_read_ceiling if found else None
        yield Finding(f"decode {problem}, share of read bandwidth", share, least=0.7)

    for entry in measured:
        if entry.kernel.endswith("prefill") and entry.contestant == OURS:
            yield _speedup(
                f"{entry.kernel} {entry.problem} over per-sequence SDPA",
                measured=measured,
                ours=entry,
                rivals=[entry._replace(contestant="sdpa_per_sequence")],
                least=1,
            )


def _cascade_ratios(measured: Measured) -> Iterator[Finding]:
    for entry in measured:
        if entry.kernel == CASCADE and entry.contestant == OURS:
            yield _speedup(
                f"cascade {entry.problem} over plain decode",
                measured=measured,
                ours=entry,
                rivals=[entry._replace(contestant=PLAIN_DECODE)],
                least=None,
            )


def _speedup(
    name: str,
    measured: Measured,
    ours: Entry,
    rivals: list[Entry],
    least: float | None,
) -> Finding:
    """Our speed over the fastest rival's, if both sides were measured."""
    if ours not in measured:
        return Finding(name, None, least=least)
    ratios = []
    for entry in rivals:
        if rival := measured.get(entry):
            own_ms = rival.batchline_ms or measured[ours].rates.ms
            ratios.append(rival.rates.ms / own_ms)
    return Finding(name, min(ratios, default=None), least=least)
