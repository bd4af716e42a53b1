"""The engine. `LLM` is imported on first use, so the scheduler and the simulator load no torch."""

from typing import TYPE_CHECKING, Any

from batchline.sampling_params import SamplingParams
from batchline.scheduling import Policy

if TYPE_CHECKING:
    from batchline.llm import LLM

__all__ = ["LLM", "Policy", "SamplingParams"]


def __getattr__(name: str) -> Any:
    if name != "LLM":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from batchline.llm import LLM

    return LLM
