"""Stands in for vLLM 0.35.0's `LLM`. It takes only keywords that the real one has."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace


@dataclass(kw_only=True)
class SamplingParams:
    max_tokens: int = 16
    temperature: float = 1.0
    ignore_eos: bool = False
    detokenize: bool = True


@dataclass(kw_only=True)
class LLM:
    model: str
    load_format: str = "auto"
    skip_tokenizer_init: bool = False
    dtype: str = "auto"
    gpu_memory_utilization: float | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    enable_chunked_prefill: bool | None = None
    block_size: int | None = None
    num_gpu_blocks_override: int | None = None
    max_model_len: int | None = None
    enable_prefix_caching: bool | None = None

    def __post_init__(self):
        assert os.environ["VLLM_NO_USAGE_STATS"] == "1"
        assert self.load_format == "dummy" and self.skip_tokenizer_init, "the folder has neither"
        assert self.enable_prefix_caching is False, "it would skip the prompts of the warm-up"
        assert self.max_model_len <= self.num_gpu_blocks_override * self.block_size
        config = json.loads(Path(self.model, "config.json").read_bytes())
        assert config["architectures"] == ["LlamaForCausalLM"]

    def generate(self, prompts, sampling_params, *, use_tqdm=True):
        outputs = []
        for prompt, params in zip(prompts, sampling_params, strict=True):
            assert len(prompt["prompt_token_ids"]) + params.max_tokens <= self.max_model_len
            tokens = [0] * (params.max_tokens if params.ignore_eos else 1)
            outputs.append(SimpleNamespace(outputs=[SimpleNamespace(token_ids=tokens)]))
        return outputs
