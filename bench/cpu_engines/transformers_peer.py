"""transformers as a peer, in float32. Its modes are its batchers, `static` and `continuous`."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    AutoModelForCausalLM,
    ContinuousBatchingConfig,
    GenerationConfig,
    PreTrainedModel,
)

from cpu_engines.turns import Generate, Output, Setup, serve
from harness.workloads import BenchRequest


def load(cleanup: ExitStack, setup: Setup) -> Generate:
    model = AutoModelForCausalLM.from_pretrained(setup.model, dtype=torch.float32).eval()
    model.generation_config.eos_token_id = None
    if setup.mode == "static":
        return partial(_static_batches, model, setup.slots)
    return _start_continuous_batching(model, setup, cleanup)


def _static_batches(model: PreTrainedModel, slots: int, requests: Sequence[BenchRequest]) -> Output:
    outputs = []
    for first in range(0, len(requests), slots):
        batch = requests[first : first + slots]
        prompts = [torch.tensor(request.prompt_ids) for request in batch]
        pad = partial(pad_sequence, batch_first=True, padding_side="left")
        ids = pad(prompts)
        sequences = model.generate(
            ids,
            attention_mask=pad([torch.ones_like(prompt) for prompt in prompts]),
            max_new_tokens=max(request.max_new_tokens for request in batch),
            do_sample=False,
        )
        for request, tokens in zip(batch, sequences[:, ids.shape[1] :], strict=True):
            outputs.append(tokens[: request.max_new_tokens].tolist())
    return Output(outputs)


def _start_continuous_batching(
    model: PreTrainedModel, setup: Setup, cleanup: ExitStack
) -> Generate:
    batching = ContinuousBatchingConfig(
        page_size=setup.page_size,
        num_blocks=16384 // setup.page_size,
        max_batch_tokens=setup.step_tokens,
        max_requests_per_batch=setup.slots,
        allow_block_sharing=False,
    )
    greedy = GenerationConfig(do_sample=False, eos_token_id=-1)
    manager = model.init_continuous_batching(greedy, batching)
    manager.start()
    cleanup.callback(manager.stop)

    def generate(requests: Sequence[BenchRequest]) -> Output:
        ids = [
            manager.add_request(request.prompt_ids, max_new_tokens=request.max_new_tokens)
            for request in requests
        ]
        results = [manager.get_result(timeout=3600) for _ in ids]
        tokens = {result.request_id: result.generated_tokens for result in results}
        return Output([tokens[request_id] for request_id in ids])

    return generate


if __name__ == "__main__":
    with ExitStack() as cleanup:
        serve(partial(load, cleanup))
