"""Every number in the paper's text, worked out from the tables."""

import math
from collections.abc import Iterable

import numpy as np

from batchline.simulation.hardware import load_hardware
from batchline.spec.shape import load_shape
from study_tables import findings, gpu_microbenchmarks, levels, one, read, tuned

Numbers = dict[str, str]
CLAIMED_TOKENS_PER_S = 1180


def whole(value: float) -> str:
    return f"{value:,.0f}"


def span(values: Iterable[float], pattern: str = ".1f") -> str:
    values = list(values)
    low, high = format(min(values), pattern), format(max(values), pattern)
    return low if low == high else f"{low} to {high}"


def policies() -> Numbers:
    clients = levels("policies_70b", "concurrency")
    ours, static, dynamic = (
        [tuned("policies_70b", policy=name, concurrency=n) for n in clients]
        for name in ("continuous", "static", "dynamic")
    )
    rates = levels("policies", "rate")
    measured = [
        [one("policies", policy=name, rate=rate) for name in ("continuous", "dynamic", "static")]
        for rate in rates
    ]

    def ratios(
        top: list[dict[str, float]], bottom: list[dict[str, float]], column: str
    ) -> list[float]:
        return [a[column] / b[column] for a, b in zip(top, bottom, strict=True)]

    def measured_gain(index: int) -> str:
        continuous, *baselines = (row["output_throughput"] for row in measured[index])
        return f"{continuous / max(baselines):.1f}"

    shape = load_shape("meta-llama/Llama-3.1-70B", prefer_built_in=True)
    # heavy_tail has two prompt tokens for each output token.
    claimed_flops = (
        CLAIMED_TOKENS_PER_S * 2 * (3 * shape.layer_parameters + shape.vocab * shape.hidden)
    )
    saturated = [tuned("batch_size", policy=name) for name in ("continuous", "static")]
    spreads = [
        row["output_throughput_std"] / row["output_throughput"]
        for name in ("policies", "batch_size")
        for row in read(name)
    ]
    numbers = {
        "cpu": measured[0][0]["device"],
        "repeat_spread": f"{np.median(spreads):.0%}",
        "cpu_gain_light": measured_gain(0),
        "cpu_gain_heavy": measured_gain(-1),
        "cpu_gain_tuned": f"{saturated[0]['output_throughput'] / saturated[1]['output_throughput']:.1f}",
        "cpu_p99_gain": span(
            min(row["p99_e2el_ms"] for row in rows[1:]) / rows[0]["p99_e2el_ms"]
            for rows in measured
        ),
        "sim_gain_static": span(ratios(ours, static, "output_throughput")),
        "sim_gain_dynamic": span(ratios(ours, dynamic, "output_throughput")),
        "sim_p99_gain": span(ratios(static, ours, "p99_e2el_ms")),
        "sim_mean_gain": span(ratios(static, ours, "mean_e2el_ms")),
        "static_efficiency": span((row["slot_efficiency"] for row in static), ".0%"),
        "claimed_flops": f"{claimed_flops / (8 * load_hardware('h100').peak_flops['bf16']):.0%}",
    }
    for name, rows in (("continuous", ours), ("dynamic", dynamic)):
        numbers[f"{name}_tokens"] = span((row["output_throughput"] for row in rows), ",.0f")
        numbers[f"{name}_ttft_s"] = span((row["median_ttft_ms"] / 1000 for row in rows), ".2g")
        for column in ("slot_occupancy", "flop_utilisation", "bandwidth_utilisation"):
            numbers[f"{name}_{column}"] = f"{rows[-1][column]:.0%}"
    return numbers | {
        f"{name}_joins": whole(one("replacement", policy=name)["ninth_request_joins_at"])
        for name in ("static", "continuous")
    }


def gains() -> Numbers:
    cases = levels("ablation", "case")
    rows = [tuned("ablation", case=case) for case in cases]
    numbers = {
        f"gain_{case}": f"{row['output_throughput'] / before['output_throughput']:.2f}"
        for case, row, before in zip(cases[1:], rows[1:], rows, strict=False)
    }
    for name, cv in (("none", 0), ("half", 0.5), ("one", 1), ("two", 2)):
        ours, static = (
            tuned("variance", policy=policy, output_cv=cv) for policy in ("continuous", "static")
        )
        numbers[f"variance_{name}"] = (
            f"{ours['output_throughput'] / static['output_throughput']:.1f}"
        )
    return numbers | {
        "reserved_seqs": whole(rows[3]["peak_running"]),
        "itl_unchunked": whole(rows[4]["p99_itl_ms"]),
        "itl_chunked": whole(rows[5]["p99_itl_ms"]),
    }


def chunks() -> Numbers:
    def latency(case: str, chunk: float, column: str) -> float:
        return float(one("chunks_sim", case=case, chunk_size=chunk)[column])

    def ttft_cost(chunk: int, load: str) -> str:
        cases = (f"short_{load}", f"long_{load}")
        return span(
            latency(case, chunk, "median_ttft_ms") / latency(case, math.inf, "median_ttft_ms")
            for case in cases
        )

    # Long prompts under load fill their steps, so P99 ITL there is the time of a full step.
    sizes = [size for size in levels("chunks_sim", "chunk_size") if size < math.inf]
    per_token, fixed = np.polyfit(
        sizes, [latency("long_heavy", size, "p99_itl_ms") for size in sizes], 1
    )
    numbers, shares = {}, []
    for name, limit in zip(
        ("strict", "loose"), levels("chunks_capacity", "slo.itl_ms"), strict=True
    ):
        choice = max(size for size in sizes if fixed + per_token * size <= limit)
        numbers[f"rule_{name}"] = whole(choice)
        for length in levels("chunks_capacity", "input_len"):
            capacity = {
                row["chunk_size"]: row["capacity_rps"]
                for row in read("chunks_capacity", input_len=length, **{"slo.itl_ms": limit})
            }
            shares.append(
                (capacity[choice] / max(capacity.values()), capacity[choice] / capacity[math.inf])
            )
    small, large = (
        one("chunks", input_len=320, concurrency=6, chunk_size=size) for size in (32, 512)
    )
    memory = {row["chunk_size"]: row["peak_activation_bytes"] / 1e6 for row in read("activations")}
    return numbers | {
        "rule_fixed": whole(fixed),
        "rule_per_token": whole(1000 * per_token),
        "rule_share": span((share for share, _ in shares), ".0%"),
        "rule_gain": span(gain for _, gain in shares),
        "ttft_512_light": ttft_cost(512, "light"),
        "ttft_512_heavy": ttft_cost(512, "heavy"),
        "ttft_128_light": ttft_cost(128, "light"),
        "ttft_2048": span(
            latency(c, 2048, "median_ttft_ms") / latency(c, math.inf, "median_ttft_ms")
            for c in levels("chunks_sim", "case")
        ),
        "long_itl_off": whole(latency("long_heavy", math.inf, "p99_itl_ms")),
        "long_itl_512": whole(latency("long_heavy", 512, "p99_itl_ms")),
        "cpu_itl_small": whole(small["p99_itl_ms"]),
        "cpu_itl_large": whole(large["p99_itl_ms"]),
        "cpu_chunk_throughput": f"{small['request_throughput'] / large['request_throughput']:.0%}",
        "activations_512": whole(memory[512]),
        "activations_off": whole(memory[math.inf]),
    }


def memory() -> Numbers:
    numbers = {}
    for size in (16, 256):
        numbers[f"waste_{size}"] = (
            f"{1 - one('blocks', block_size=size, prefix_caching=False)['live_kv_share']:.1%}"
        )
        numbers[f"hits_{size}"] = (
            f"{one('blocks', block_size=size, prefix_caching=True)['prefix_hit_rate']:.0%}"
        )
    for row in read("reservation"):
        numbers[f"live_{row['kv_admission']}"] = f"{row['live_kv_share']:.0%}"
        numbers[f"over_{row['kv_admission']}"] = (
            f"{one('reservation', kv_admission='paged')['request_throughput'] / row['request_throughput']:.1f}"
        )
    plain, capped = (tuned("batch_size_sim", case=case) for case in ("plain", "capped"))
    for case in ("fp8_cache", "capped"):
        numbers[f"{case}_gain"] = (
            f"{tuned('batch_size_sim', case=case)['request_throughput'] / plain['request_throughput']:.1f}"
        )
    full = [row for row in read("batch_size_sim", case="plain") if row["preemptions"]]
    return numbers | {
        "memory_limit_seqs": whole(full[0]["max_num_seqs"]),
        "past_limit": f"{full[-1]['output_throughput'] / full[0]['output_throughput']:.2f}",
        "capped_tokens": f"{capped['output_throughput'] / plain['output_throughput']:.2f}",
    }


def traces() -> Numbers:
    numbers: Numbers = {}
    for study, axis in (("azure", "max_num_seqs"), ("mooncake", "block_size")):
        best = one(study, best=True)
        numbers |= {
            f"{study}_{name}": whole(best[name])
            for name in ("chunk_size", axis, "p99_ttft_ms", "p99_itl_ms")
        }
        numbers[f"{study}_meeting"] = f"{len(read(study, meets_slo=True))} of {len(read(study))}"
    for row in read("sarathi"):
        numbers[f"sarathi_{row['case']}"] = (
            f"{row['median_ttft_ms'] / 1000:.2f} / {row['p99_itl_ms'] / 1000:.2f} s"
        )
    capacity = {row["case"]: row["capacity_rps"] for row in read("sarathi_capacity")}
    return numbers | {
        "mooncake_hits": f"{one('mooncake', best=True)['prefix_hit_rate']:.1%}",
        "sarathi_gain": f"{capacity['chunked'] / capacity['prefill_first']:.1f}",
    }


def evidence() -> Numbers:
    h100, replay, audit = (
        findings("simulator_h100"),
        findings("simulator_rtx4090"),
        findings("traffic_audit"),
    )
    errors = findings("kernel_errors")
    timed = {
        (row["problem"], row["contestant"]): row
        for row in read("microbenchmarks", kernel="paged_decode")
    }
    decode, contiguous = timed["64x1024", "batchline"], timed["64x1024", "sdpa_contiguous"]
    by_block = [
        timed[f"64x1024{size}", "batchline"]["of_read_ceiling"]
        for size in ("-block1", "", "-block256")
    ]
    return {
        "held_out": whole(h100["both: held-out rows"]),
        "error_median": f"{h100['both: P50 error %']:.1f}%",
        "error_p90": f"{h100['both: P90 error %']:.0f}%",
        "error_ttft": f"{h100['TTFT: P50 error %']:.0f}%",
        "replay_tpot": f"{replay['mean TPOT error %']:+.1f}%",
        "replay_ttft": f"{replay['mean TTFT error %']:+.1f}%",
        "replay_with_overhead": f"""{replay["mean TPOT error %, with the H100's vLLM overhead"]:+.0f}%""",
        "error_local": f"{max(map(abs, findings('simulator_local').values())):.0f}%",
        "error_ratio": span(
            value / errors[name.replace("Triton", "PyTorch")]
            for name, value in errors.items()
            if "Triton" in name
        ),
        "chunk_intensity": whole(
            next(value for name, value in audit.items() if "per byte" in name)
        ),
        "balance": span((value for name, value in audit.items() if "balance" in name), ".0%"),
        "decode_bandwidth": f"{decode['of_read_ceiling']:.0%}",
        "decode_over_contiguous": f"{contiguous['ms'] / contiguous['batchline_ms']:.1f}",
        "bandwidth_by_block": "{:.0%}, {:.0%} and {:.0%}".format(*by_block),
        "gpu": (gpu_microbenchmarks() or {"device": ""})["device"],
    }


def all_numbers() -> Numbers:
    return policies() | gains() | chunks() | memory() | traces() | evidence()
