"""Each point's step records, at a resolution that keeps the page's size bounded."""

import math
import zipfile
import zlib
from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from batchline_lab.measure.records import Columns
from batchline_lab.results.point_result import PointResult
from batchline_lab.results.store import Store

BINS_IN_PAGE = 100_000
MOST_BINS = 600  # of one point
MOST_FAVOURED = 20  # best points, which keep that many in any sweep
UNREADABLE = (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile, zlib.error)


class Timeline(TypedDict):
    steps: int
    steps_per_bin: int
    start_s: list[float]
    end_s: list[float]
    peaks: dict[str, list[float]]  # by label, the highest value in each bin


def timelines_of(store: Store, results: Sequence[PointResult]) -> list[Timeline | None]:
    """None for a point that failed, or whose records are damaged."""
    share = min(MOST_BINS, BINS_IN_PAGE // len(results))
    favoured = [result.point for result in results if result.best][:MOST_FAVOURED]
    timelines: list[Timeline | None] = []
    for result in results:
        bins = MOST_BINS if result.point in favoured else share
        try:
            timelines.append(binned(store.columns(result.point, "steps"), bins))
        except UNREADABLE:
            timelines.append(None)
    return timelines


def binned(steps: Columns, most_bins: int) -> Timeline:
    """Peaks and not samples, so that a single slow step or preemption stays in sight."""
    count = len(steps["start_s"])
    steps_per_bin = max(1, math.ceil(count / most_bins))
    firsts = np.arange(0, count, steps_per_bin)
    seconds = steps["scheduler_s"] + steps["model_s"]
    # An overlapped step is planned early, but its time begins where that of the one before ends.
    busy_before = np.cumsum(seconds) - seconds
    starts = busy_before + np.maximum.accumulate(steps["start_s"] - busy_before)
    series = {
        "Step time (ms)": 1000 * seconds,
        "Tokens computed": (
            steps["useful_tokens"] + steps["padded_tokens"] + steps["recomputed_tokens"]
        ),
        "Requests running": steps["running"],
        "Requests waiting": steps["waiting"],
        "KV blocks in use": steps["blocks_in_use"],
        "Preemptions": steps["preemptions"],
    }
    return Timeline(
        steps=count,
        steps_per_bin=steps_per_bin,
        start_s=starts[firsts].round(4).tolist(),
        end_s=np.maximum.reduceat(starts + seconds, firsts).round(4).tolist(),
        peaks={
            label: np.maximum.reduceat(values, firsts).round(2).tolist()
            for label, values in series.items()
        },
    )
