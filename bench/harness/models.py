"""Built-in models at other sizes, and greedy generation with `LLM`."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from batchline import LLM, SamplingParams
from batchline.llm import RequestOutput
from batchline.spec.loading import load_config
from harness.workloads import BenchRequest

LLAMA = "meta-llama/Llama-3.1-8B"
# Llama's attention, in a model that is otherwise tiny.
NARROW = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 2048, "head_dim": 128}


@contextmanager
def model_folder(changes: Mapping[str, object], model: str = LLAMA) -> Iterator[str]:
    """Yield a temporary folder that holds a built-in model's config.json, with these changes."""
    config = {**load_config(model, prefer_built_in=True).fields, **changes}
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        yield folder


def generate(
    llm: LLM, requests: Sequence[BenchRequest], logprobs: int | None = None
) -> list[RequestOutput]:
    greedy = partial(SamplingParams, temperature=0, ignore_eos=True, logprobs=logprobs)
    params = [greedy(max_tokens=request.max_new_tokens) for request in requests]
    outputs = llm.generate([request.prompt_ids for request in requests], params)
    if errors := [output.error for output in outputs if output.error]:
        raise RuntimeError(f"a request was refused: {errors[0]}")
    return outputs


def generate_tokens(llm: LLM, requests: Sequence[BenchRequest]) -> list[list[int]]:
    return [output.token_ids for output in generate(llm, requests)]
