"""transformers in float32, as the oracle for every engine's tokens and for our logits."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor

from cpu_engines.ours import make_llm
from cpu_engines.turns import Setup
from harness.models import generate_tokens
from harness.workloads import BenchRequest

LOGIT_REQUESTS = 4
LOGIT_STEPS = 24


class LogitErrors(NamedTuple):
    """The root mean square errors of logits in bfloat16, against float32."""

    ours: float
    transformers: float


class Oracle:
    def __init__(self, model: str, dtype: torch.dtype = torch.float32) -> None:
        from transformers import AutoModelForCausalLM

        self._model = AutoModelForCausalLM.from_pretrained(model, dtype=dtype).eval()
        self._greedy: dict[tuple[int, ...], list[int]] = {}

    @torch.inference_mode()
    def logits(self, prompt: list[int], output: list[int]) -> Tensor:
        """Return the logits that each output token was chosen from."""
        ids = torch.tensor([prompt + output[:-1]])
        logits: Tensor = self._model(ids, logits_to_keep=len(output), use_cache=False).logits
        return logits[0].float()

    def count_equal(self, requests: Sequence[BenchRequest], outputs: Sequence[list[int]]) -> int:
        return sum(self._is_greedy(*pair) for pair in zip(requests, outputs, strict=True))

    def _is_greedy(self, request: BenchRequest, output: list[int]) -> bool:
        """Verify an output in one pass. The first right one is kept, to compare the rest with."""
        if len(output) != request.max_new_tokens:
            return False
        key = (*request.prompt_ids, request.max_new_tokens)
        if key not in self._greedy:
            if self.logits(request.prompt_ids, output).argmax(-1).tolist() != output:
                return False
            self._greedy[key] = output
        return output == self._greedy[key]


def bfloat16_errors(oracle: Oracle, setup: Setup, requests: Sequence[BenchRequest]) -> LogitErrors:
    """Measure our logits as we decode from the cache, and transformers' on the same tokens."""
    llm = make_llm(setup._replace(mode="bfloat16"))
    narrow = Oracle(setup.model, torch.bfloat16)
    decoder = llm.executor.model.decoder
    head = decoder.head
    rows: list[Tensor] = []

    def recording_head(hidden: Tensor) -> Tensor:
        rows.append(head(hidden))
        return rows[-1]

    exact = []
    theirs = []
    for request in requests[:LOGIT_REQUESTS]:
        shortened = replace(request, max_new_tokens=min(request.max_new_tokens, LOGIT_STEPS))
        with patch.object(decoder, "head", recording_head):
            (output,) = generate_tokens(llm, [shortened])
        exact.append(oracle.logits(request.prompt_ids, output))
        theirs.append(narrow.logits(request.prompt_ids, output))

    def error(logits: list[Tensor]) -> float:
        return (torch.cat(logits) - torch.cat(exact)).square().mean().sqrt().item()

    return LogitErrors(ours=error(rows), transformers=error(theirs))
