"""Recipes for the traces, model configs, data sheets and recorded runs. Most are plain copies."""

import json
from posixpath import basename

from omegaconf import OmegaConf

from batchline_lab.simulation.public_data.sources import (
    RTX4090_FOLDER,
    Recipe,
    Source,
    aic_source,
    as_csv,
    gpu_name,
)

AZURE_2024_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
AZURE_2023 = Source(
    publisher="azure",
    commit="790921015d50dd6aae7f7e47f39ba0e235ad6b08",
    path="data/AzureLLMInferenceTrace_conv.csv",
)
AZURE_2024_NOTEBOOK = Source(
    publisher="azure",
    commit="7f7c0f4e7de3c759be1eb0b3b5380659c499798d",
    path="analysis/AzureLLMInferenceDataset2024.ipynb",
)
VIDUR = Source(
    publisher="vidur",
    commit="8e54dd5c137a9b5aa0b6ff512ace6cc7caf8a377",
    path="data/processed_traces/splitwise_conv.csv",
)
MOONCAKE = Source(
    publisher="mooncake",
    commit="HEAD",  # no commit is known, so the checksum alone identifies it
    path="FAST25-release/traces/conversation_trace.jsonl",
)
SARATHI = Source(
    publisher="sarathi",
    commit="72339db5b120614033b317880ad3a05a5e4c9415",
    path="data/processed_traces/sharegpt_8k_filtered_stats_llama2_tokenizer.csv",
)
RUN = "bench/examples/RTX4090/Llama-3.1-8B/vllm"
OPERATORS = "profiler/perf/RTX4090/meta-llama/Llama-3.1-8B/bf16/tp1"
# Each is pinned to a commit at which it was seen; meta.json, to that of the files beside it.
RTX4090_COMMITS = {
    f"{RUN}/meta.json": "5daddb21a545658d5150b535712d0494584b5278",
    f"{RUN}/requests.jsonl": "5daddb21a545658d5150b535712d0494584b5278",
    f"{RUN}/timeseries.csv": "5daddb21a545658d5150b535712d0494584b5278",
    f"{OPERATORS}/attention.csv": "a09fa560f737a5307a75f8311c1afb749713962f",
    f"{OPERATORS}/per_sequence.csv": "a09fa560f737a5307a75f8311c1afb749713962f",
    f"{OPERATORS}/dense.csv": "856225aa912b821ab14f38dbe694cd3c3aebc73f",
}
BLOCK_SIZE_SWEEP = Source(
    publisher="argonne",
    commit="afdf070c9f63e38c321a320b6b5434acc1c86ce7",
    path="InferenceGraphPlotter/data/KV_Cache_Block_Size/All_results.csv",
)
MODELS = (
    ("mistralai", "Mixtral-8x7B-v0.1"),
    ("Qwen", "Qwen3-30B-A3B"),
    ("Qwen", "Qwen3-235B-A22B-FP8"),
    ("openai", "gpt-oss-20b"),
    ("MiniMaxAI", "MiniMax-M2.5"),
    ("deepseek-ai", "DeepSeek-V3"),
    ("moonshotai", "Kimi-K2-Instruct"),
    ("google", "gemma-4-26B-A4B"),
)
SHEET_SYSTEMS = ("h100_sxm", "h200_sxm", "b200_sxm")
SHEET_FIELDS = {
    "gpu": ("mem_bw", "mem_capacity", "bfloat16_tc_flops", "fp8_tc_flops", "power"),
    "node": ("num_gpus_per_node", "intra_node_bw", "inter_node_bw", "pcie_bw"),
}


def _printed_conversations(notebook: bytes) -> bytes:
    """Return the rows of the 2024 trace that its notebook prints. The repository has no others."""
    printed = [
        line.split()
        for cell in json.loads(notebook)["cells"]
        if "".join(cell["source"]) == 'df_traces["Conversation"]'
        for line in cell["outputs"][0]["data"]["text/plain"]
    ]
    numbered = [words for words in printed if words and words[0].isdigit()]
    rows = [
        dict(zip(AZURE_2024_COLUMNS, (f"{day} {time}", prompt, output), strict=True))
        for _, day, time, prompt, output in numbered
    ]
    return as_csv(AZURE_2024_COLUMNS, rows)


def _data_sheets(*sheets: bytes) -> bytes:
    rows = []
    for system, content in zip(SHEET_SYSTEMS, sheets, strict=True):
        sheet = OmegaConf.create(content.decode("utf-8-sig"))
        row = {"gpu": gpu_name(system)}
        for section, fields in SHEET_FIELDS.items():
            for field in fields:
                row[field] = OmegaConf.select(sheet, f"{section}.{field}")
                if row[field] is None:
                    raise ValueError(f"{system}.yaml has no {section}.{field}")
        rows.append(row)
    return as_csv(list(rows[0]), rows)


RECIPES = (
    Recipe("traces/AzureLLMInferenceTrace_conv.csv", (AZURE_2023,)),
    Recipe("traces/azure_2024_conv_10rows.csv", (AZURE_2024_NOTEBOOK,), _printed_conversations),
    Recipe("traces/vidur_splitwise_conv.csv", (VIDUR,)),
    Recipe("traces/mooncake_conversation_trace.jsonl", (MOONCAKE,)),
    Recipe("traces/sarathi_sharegpt_8k_lengths.csv", (SARATHI,)),
    *(
        Recipe(f"configs/{name}.json", (aic_source(f"model_configs/{owner}--{name}_config.json"),))
        for owner, name in MODELS
    ),
    Recipe(
        target="gpu/gpu_specs.csv",
        sources=tuple(aic_source(f"systems/{system}.yaml") for system in SHEET_SYSTEMS),
        convert=_data_sheets,
    ),
    *(
        Recipe(f"{RTX4090_FOLDER}/{basename(path)}", (Source("llmservingsim", commit, path),))
        for path, commit in RTX4090_COMMITS.items()
    ),
    Recipe("gpu/argonne_a100_block_size_sweep.csv", (BLOCK_SIZE_SWEEP,)),
)
