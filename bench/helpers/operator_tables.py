"""Fits hardware profiles to published operator timings. docs/data.md says where the tables come from."""

import csv
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from batchline.simulation import operators
from batchline.simulation.hardware import Hardware, Overhead
from batchline.simulation.operators import Heads, Roofline, Work
from batchline.spec.shape import load_shape

Timings = list[tuple[Work, float]]  # and the seconds that each took
ROW_TILES = (1, 16, 32, 64, 128)
REPLAY = "gpu/replay/RTX4090_llama31_8b"
# Usable memory, a little under the nominal size; dense tensor-core FLOP/s and bandwidth from NVIDIA's data sheets.
CARDS = {
    "h100": (85_029_158_912, {"bf16": 989e12, "fp8": 1979e12}, 3.35e12),
    "a100": (85_097_971_712, {"bf16": 312e12}, 2.039e12),
    "rtx4090": (25_250_627_584, {"bf16": 165.2e12}, 1.008e12),
}
AIC_VERSIONS = {"h100": "0.24.0", "a100": "0.14.0"}


def read_rows(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def fit(timings: Timings) -> tuple[Roofline, float]:
    """Minimises relative error, with outliers damped. Also returns the median relative error."""
    work, seconds = np.array([w for w, _ in timings], float), np.array([s for _, s in timings])
    # No term can cost more per unit than the cheapest timing implies; start each at half of that.
    ceilings = [np.quantile(seconds[x > 0] / x[x > 0], 0.02) if x.any() else 0.0 for x in work.T]
    scale = np.array([seconds.min(), *ceilings, 1.0])

    def log_errors(relative: np.ndarray) -> np.ndarray:
        return np.asarray(np.log(Roofline(*(relative * scale)).time(Work(*work.T)) / seconds))

    solution = least_squares(
        log_errors,
        [0.5, 0.9, 0.9, 0.1, 0.1, 2],
        bounds=([0] * 5 + [1], [3] * 5 + [8]),
        loss="soft_l1",
        f_scale=0.1,
    )
    curve = Roofline(
        *(0.0 if x < 1e-6 else float(x * unit) for x, unit in zip(solution.x, scale, strict=True))
    )
    return curve if work[:, 1].any() else curve._replace(sharpness=1.0), float(
        np.median(np.abs(np.expm1(solution.fun)))
    )


def _gemms(rows: Sequence[tuple[int, int, int, float]], weight_bytes: int, tile: int) -> Timings:
    return [(operators.gemm(m, n, k, weight_bytes, tile), seconds) for m, n, k, seconds in rows]


def _best_row_tile(rows: Sequence[tuple[int, int, int, float]]) -> int:
    return min(ROW_TILES, key=lambda tile: fit(_gemms(rows, 2, tile))[1])


def aic_timings(data: Path, card: str) -> tuple[dict[str, Timings], int]:
    def table(name: str) -> list[dict[str, str]]:
        return read_rows(data / f"gpu/ops/aic_{card}_vllm{AIC_VERSIONS[card]}_{name}.csv")

    def heads(row: dict[str, str]) -> Heads:
        sizes = (int(row[name]) for name in ("num_heads", "num_key_value_heads", "head_dim"))
        return Heads(*sizes, 1 if row["kv_cache_dtype"] == "fp8" else 2)  # type: ignore[call-arg]

    def seconds(row: dict[str, str]) -> float:
        return float(row["latency"]) / 1000

    gemms: dict[str, list[tuple[int, int, int, float]]] = {}
    for row in table("gemm"):
        gemms.setdefault(row["gemm_dtype"], []).append(
            (int(row["m"]), int(row["n"]), int(row["k"]), seconds(row))
        )
    tile = _best_row_tile(gemms["bfloat16"])
    timings = {"gemm": _gemms(gemms["bfloat16"], 2, tile)}
    if "fp8" in gemms:
        timings["gemm_fp8"] = _gemms(gemms["fp8"], 1, tile)

    def add(name: str, row: dict[str, str], work: Work) -> None:
        timings.setdefault(name + "_fp8" * (row.get("kv_cache_dtype") == "fp8"), []).append(
            (work, seconds(row))
        )

    for row in table("context_attention"):
        seqs, length = int(row["batch_size"]), int(row["isl"])
        if length > 1:
            pairs = seqs * length * (length + 1) / 2
            add(
                "prefill_attention",
                row,
                operators.prefill_attention(
                    heads(row), seqs * length, seqs * length, pairs, length
                ),
            )
    for row in table("generation_attention"):
        seqs = int(row["batch_size"])
        add(
            "decode_attention",
            row,
            operators.decode_attention(heads(row), seqs, seqs * (int(row["step"]) + 1)),
        )
    for row in table("custom_allreduce"):
        if row["backend"] == "vllm_graph":
            add(
                f"all_reduce_{row['num_gpus']}",
                row,
                operators.all_reduce(2 * int(row["message_size"])),
            )
    return timings, tile


def rtx4090_timings(data: Path) -> tuple[dict[str, Timings], int]:
    shape = load_shape("meta-llama/Llama-3.1-8B", prefer_built_in=True)
    matrices = dict(
        zip(
            ("qkv_proj", "o_proj", "gate_up_proj", "down_proj"),
            shape.layer_matrices().values(),
            strict=True,
        )
    )
    heads, rotated = (
        Heads(shape.heads, shape.kv_heads, shape.head_dim, 2),
        (shape.heads + shape.kv_heads) * shape.head_dim,
    )
    timings: dict[str, Timings] = defaultdict(list)
    dense = {
        (row["layer"], int(row["tokens"])): float(row["time_us"]) / 1e6
        for row in read_rows(data / REPLAY / "dense.csv")
    }
    gemms = [
        (tokens, *matrices[layer], seconds)
        for (layer, tokens), seconds in dense.items()
        if layer in matrices
    ]
    for tokens in sorted(
        {tokens for _, tokens in dense}
    ):  # the mean of a layer's four small kernels
        works = operators.elementwise(tokens, shape.hidden, shape.intermediate, rotated, 2)
        seconds = sum(
            dense[layer, tokens] for layer in ("layernorm", "layernorm", "rotary_emb", "act_fn")
        )
        timings["elementwise"].append((Work(sum(work.bytes for work in works) / 4), seconds / 4))
    for row in read_rows(data / REPLAY / "per_sequence.csv"):
        if row["layer"] == "lm_head":
            gemms.append(
                (int(row["sequences"]), shape.vocab, shape.hidden, float(row["time_us"]) / 1e6)
            )
    attention = {
        tuple(
            int(row[name]) for name in ("prefill_chunk", "kv_prefill", "n_decode", "kv_decode")
        ): float(row["time_us"]) / 1e6
        for row in read_rows(data / REPLAY / "attention.csv")
    }
    for (chunk, cached, seqs, context), seconds in attention.items():
        if not seqs:
            pairs = chunk * (cached + (chunk + 1) / 2)
            timings["prefill_attention"].append(
                (
                    operators.prefill_attention(
                        heads, chunk, cached + chunk, pairs, cached + chunk
                    ),
                    seconds,
                )
            )
            continue
        work, chunk_alone = (
            operators.decode_attention(heads, seqs, seqs * (context + 1)),
            attention.get((chunk, cached, 0, 0)),
        )
        if not chunk:
            timings["decode_attention"].append((work, seconds))
        elif chunk_alone and seconds > 1.2 * chunk_alone:  # a smaller difference is mostly noise
            timings["decode_attention_mixed"].append((work, seconds - chunk_alone))
    tile = _best_row_tile(gemms)
    return {"gemm": _gemms(gemms, 2, tile)} | timings, tile


def fit_cards(data: Path) -> list[Hardware]:
    cards: list[Hardware] = []
    for card in ("rtx4090", *AIC_VERSIONS):
        timings, tile = rtx4090_timings(data) if card == "rtx4090" else aic_timings(data, card)
        curves = {}
        for name, rows in timings.items():
            curves[name], error = fit(rows)
            print(f"{card:8} {name:22} {len(rows):5} timings, median error {error:.1%}")
        source = "vLLM 0.19's kernels on an RTX 4090, as timed by casys-kaist/LLMServingSim (MIT)"
        # That vLLM plans the next step while the GPU runs this one, so none of its overhead shows.
        overheads = {"vllm": Overhead()} if card == "rtx4090" else {}
        if card != "rtx4090":
            source = f"vLLM {AIC_VERSIONS[card]}'s kernels on an {card.upper()}"
            source += ", as timed by ai-dynamo/aiconfigurator (Apache-2.0)"
            # Those tables have no norms or activations: borrow the RTX 4090's, scaled by bandwidth.
            borrowed = cards[0].operators["elementwise"]
            curves["elementwise"] = borrowed._replace(
                per_byte=borrowed.per_byte * cards[0].peak_bandwidth / CARDS[card][2]
            )
        cards.append(Hardware(card, source, *CARDS[card], 2, tile, curves, overheads))
    return cards
