"""vLLM's whole engine on the GPU suite's loads. Written for vLLM 0.35.0."""

import os
from collections.abc import Sequence

from helpers.contestant import import_peer
from helpers.engine_loads import (
    LLAMA,
    Generate,
    Job,
    Load,
    Settings,
    Trial,
    loads,
    model_folder,
    settings,
    throughput,
    warm_up,
)
from helpers.gpu_stage_file import Stage

VLLM = "vllm"
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # or it looks for a route to a public address
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # this process has already touched CUDA
}


def vllm_trial(load: Load) -> Trial:
    return Trial(LLAMA, graphs=None, batch=load.batch, engine=VLLM, overlap=None, load=load.name)


def time_vllm(stage: Stage) -> None:
    """What vLLM's own process runs."""
    os.environ.update(ENVIRONMENT)
    with model_folder(toy=stage.rehearse) as folder:
        generate = start_vllm(folder, settings(toy=stage.rehearse))
        for load in loads(toy=stage.rehearse):
            with stage.measuring(vllm_trial(load), required=False) as keep:
                warm_up(generate, load)
                keep(throughput(generate, load))


def start_vllm(folder: str, shared: Settings) -> Generate:
    """Its compilation, graphs and scheduling ahead are left at their defaults."""
    vllm = import_peer(VLLM)
    llm = vllm.LLM(
        model=folder,
        load_format="dummy",
        skip_tokenizer_init=True,
        dtype="bfloat16",
        gpu_memory_utilization=0.8,  # only has to be free: the pool's size is given below
        max_num_seqs=shared.max_num_seqs,
        max_num_batched_tokens=shared.chunk_size,
        enable_chunked_prefill=True,
        block_size=shared.block_size,
        num_gpu_blocks_override=shared.num_blocks,
        max_model_len=shared.max_model_len,
        enable_prefix_caching=shared.prefix_caching,
    )

    def generate(jobs: Sequence[Job]) -> list[int]:
        prompts = [{"prompt_token_ids": job.prompt} for job in jobs]
        params = [
            vllm.SamplingParams(
                max_tokens=job.output_tokens,
                temperature=0,
                ignore_eos=True,
                detokenize=False,
            )
            for job in jobs
        ]
        outputs = llm.generate(prompts, params, use_tqdm=False)
        return [len(output.outputs[0].token_ids) for output in outputs]

    return generate
