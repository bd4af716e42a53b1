"""Redraws every figure from paper/tables."""

from pathlib import Path

import matplotlib

import batching_figures
import evidence_figures
from panels import STYLE

FIGURES = {
    "1_timelines": batching_figures.timelines,
    "2_load": batching_figures.load,
    "3_gain": batching_figures.gain,
    "4_chunks": batching_figures.chunks,
    "5_blocks": batching_figures.blocks,
    "6_batch_size": batching_figures.batch_size,
    "7_kernels": evidence_figures.kernels,
    "8_simulator": evidence_figures.simulator,
    "9_traces": batching_figures.traces,
}


def draw_all(folder: Path) -> list[Path]:
    folder.mkdir(exist_ok=True)
    paths = []
    with matplotlib.rc_context(STYLE):
        for name, draw in FIGURES.items():
            path = folder / f"{name}.png"
            draw().savefig(path, dpi=200, metadata={"Software": None})
            paths.append(path)
    return paths


if __name__ == "__main__":
    for drawn in draw_all(Path(__file__).with_name("figures")):
        print(drawn)
