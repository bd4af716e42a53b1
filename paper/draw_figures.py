"""Redraws every figure from paper/tables."""

from pathlib import Path

import matplotlib

import batching_figures as batching
import evidence_figures as evidence
from panels import STYLE

FIGURES = (
    *(
        batching.timelines,
        batching.load,
        batching.gain,
        batching.chunks,
        batching.blocks,
        batching.batch_size,
    ),
    *(evidence.kernels, evidence.simulator, batching.traces),
)


def draw_all(folder: Path) -> list[Path]:
    folder.mkdir(exist_ok=True)
    paths = [folder / f"{number}_{draw.__name__}.png" for number, draw in enumerate(FIGURES, 1)]
    with matplotlib.rc_context(STYLE):
        for draw, path in zip(FIGURES, paths, strict=True):
            draw().savefig(path, dpi=200, metadata={"Software": None})
    return paths


if __name__ == "__main__":
    print(*draw_all(Path(__file__).with_name("figures")), sep="\n")
