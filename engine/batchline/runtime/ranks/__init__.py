"""Tensor parallelism. Rank 0 has the one scheduler, and sends each plan to the other ranks.

This module loads no torch, so that a worker can start watching its parent at once.
"""

from typing import NamedTuple

from batchline.config import EngineConfig
from batchline.spec.model import ModelSpec

POLL_S = 0.05
LOST_ANOTHER = 3  # the exit status of a worker that was not the first to fail


class RankError(RuntimeError):
    """A rank has ended, or cannot be reached. The engine cannot go on."""


class RankSetup(NamedTuple):
    """What a rank is told before it connects."""

    model: str
    spec: ModelSpec  # parsed once, which spares the others importing transformers
    config: EngineConfig
    on_one_machine: bool
