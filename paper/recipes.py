"""What makes each of the paper's tables, and which tables each figure needs."""

from typing import NamedTuple


class Recipe(NamedTuple):
    """How a table is made: by the study of its name, or by a `command` that writes into {out}."""

    timed: bool = False  # it needs the machine to itself
    data: str | None = None  # what it reads of the public data
    command: str | None = None
    tables: tuple[str, ...] = ()  # if not the one of its name


AZURE = "traces/AzureLLMInferenceTrace_conv.csv"
SHAREGPT = "traces/sarathi_sharegpt_8k_lengths.csv"
VALIDATE = "bench/validate_simulator.py --data {data} --out {out} --only"

# The longest come first, so that the cores finish together.
RECIPES = {
    "chunks_capacity": Recipe(),
    "adaptive": Recipe(
        data=AZURE,
        command="bench/adaptive_budget.py --data {data} --work {out} --csv {out}/adaptive.csv",
    ),
    "traffic_audit": Recipe(command="bench/traffic_audit.py --csv {out}/traffic_audit.csv"),
    "policies_70b": Recipe(),
    "simulator_errors": Recipe(
        data="gpu",
        command=f"{VALIDATE} left_out deepseek large_heads rtx4090",
        tables=(
            "simulator_left_out",
            "simulator_left_out_points",
            "simulator_deepseek",
            "simulator_large_heads",
            "simulator_rtx4090",
            "simulator_rtx4090_series",
        ),
    ),
    "loops": Recipe(
        command="bench/compile_report.py --subset --arch sm_90 --loops-csv {out}/loops.csv"
    ),
    "sarathi_capacity": Recipe(data=SHAREGPT),
    "speculation": Recipe(),
    "batch_size_sim": Recipe(),
    "ablation": Recipe(),
    "variance": Recipe(),
    "chunks_sim": Recipe(),
    "azure": Recipe(data=AZURE),
    "mooncake": Recipe(data="traces/mooncake_conversation_trace.jsonl"),
    "cascade_traffic": Recipe(command="bench/cascade_traffic.py --csv {out}/cascade_traffic.csv"),
    "kernel_errors": Recipe(command="bench/kernel_errors.py --csv {out}/kernel_errors.csv"),
    "blocks": Recipe(),
    "cascade": Recipe(),
    "experts": Recipe(),
    "windows": Recipe(),
    "sarathi": Recipe(data=SHAREGPT),
    "reservation": Recipe(),
    "replacement": Recipe(),
    "timeline": Recipe(timed=True),
    "policies": Recipe(timed=True),
    "batch_size": Recipe(timed=True),
    "chunks": Recipe(timed=True),
    "activations": Recipe(timed=True),
    "speculation_cpu": Recipe(timed=True),
    "speculation_batch_1": Recipe(
        timed=True, command="bench/speculation.py --csv {out}/speculation_batch_1.csv"
    ),
    "microbenchmarks": Recipe(
        timed=True, command="-m pytest bench -q --benchmark-quiet --benchmark-json {out}/all.json"
    ),
    "cpu_peers": Recipe(
        timed=True, command="bench/end_to_end.py --peers {peers} --csv {out}/cpu_peers.csv"
    ),
    "simulator_timings": Recipe(
        timed=True,
        data=AZURE,
        command=f"{VALIDATE} speed local",
        tables=("simulator_speed", "simulator_local"),
    ),
}
STUDIES = tuple(name for name, recipe in RECIPES.items() if recipe.command is None)

FIGURE_RECIPES = {
    "0_without_a_gpu": ("loops", "traffic_audit"),
    "1_timelines": ("timeline",),
    "2_load": ("policies", "policies_70b"),
    "3_gain": ("ablation", "variance"),
    "4_chunks": ("chunks", "chunks_sim", "chunks_capacity"),
    "5_blocks": ("blocks", "reservation", "microbenchmarks"),
    "6_batch_size": ("batch_size", "batch_size_sim"),
    "7_kernels": ("kernel_errors", "traffic_audit", "microbenchmarks"),
    "8_simulator": ("simulator_errors",),
    "9_traces": ("azure", "mooncake"),
    "adaptive": ("adaptive",),
    "speculation": ("speculation", "speculation_cpu"),
    "cascade": ("cascade",),
    "experts": ("experts",),
    "cpu_peers": ("cpu_peers",),
}
