"""Figures about policies, chunks, blocks and batch sizes."""

from itertools import product

import numpy as np
from matplotlib.figure import Figure

from batchline_lab.results.plots import POLICY_COLOURS, draw_timeline
from panels import CHUNK, OTHER_COLOURS, bars, doubling_axis, grid, legend_beside, line, log_y
from study_tables import levels, one, read, tuned

POLICIES = ("static", "dynamic", "continuous")
THROUGHPUT = "Output tokens/s"


def timelines() -> Figure:
    figure, panels = grid(3, 1, height=0.95)
    last = max(row["first_step"] + row["steps"] for row in read("timeline_slots"))
    for panel, policy in zip(panels, POLICIES, strict=True):
        cells = sorted(
            (row["first_step"] + step, row["slot"], row["request"], row["state"])
            for row in read("timeline_slots", policy=policy)
            for step in range(int(row["steps"]))
        )
        slots = dict(zip(("step", "slot", "request", "state"), np.array(cells, int).T, strict=True))
        key = draw_timeline(panel, slots, POLICY_COLOURS[policy], numbered=False)
        legend_beside(panel, handles=key, title=policy)
        panel.set(
            xlim=(-0.5, last),
            ylim=(7.5, -0.5),
            yticks=[0, 7],
            xlabel="Step" * (policy == POLICIES[-1]),
        )
    return figure


def load() -> Figure:
    figure, panels = grid(2, 3, height=1.55)
    for policy in POLICIES:
        simulated = [
            tuned("policies_70b", policy=policy, concurrency=n)
            for n in levels("policies_70b", "concurrency")
        ]
        style = {
            "color": POLICY_COLOURS[policy],
            "label": policy,
            "linestyle": "--" if policy == "dynamic" else "-",
        }
        for row_of_panels, rows, x in (
            (panels[:3], read("policies", policy=policy), "rate"),
            (panels[3:], simulated, "concurrency"),
        ):
            for panel, y, scale in zip(
                row_of_panels,
                ("output_throughput", "median_ttft_ms", "p99_e2el_ms"),
                (1, 1e-3, 1e-3),
                strict=True,
            ):
                line(panel, rows, x, y, scale, **style)
    for index, panel in enumerate(panels):
        panel.set(
            ylabel=(THROUGHPUT, "Median TTFT (s)", "P99 latency (s)")[index % 3],
            xlabel=("Requests/s", "Clients")[index // 3],
        )
        panel.set_title(("Measured, 135M on a CPU", "Simulated, 70B on 8 H100s")[index // 3])
        log_y(panel) if index % 3 == 1 else panel.set_ylim(bottom=0)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


def gain() -> Figure:
    figure, (throughput, itl, spread) = grid(1, 3)
    rows = [tuned("ablation", case=case) for case in levels("ablation", "case")]
    names = [
        ("+ " if index else "") + row["case"].replace("_", " ") for index, row in enumerate(rows)
    ]
    colours = [POLICY_COLOURS[row["policy"]] for row in rows]
    bars(throughput, names, [row["output_throughput"] for row in rows], colours)
    throughput.set(xlabel=THROUGHPUT, title="Simulated")
    bars(itl, names[1:], [row["p99_itl_ms"] for row in rows[1:]], colours[1:])
    itl.set(xlabel="P99 ITL (ms)", title="Simulated")
    for policy in ("static", "continuous"):
        rows = [
            tuned("variance", policy=policy, output_cv=cv) for cv in levels("variance", "output_cv")
        ]
        line(
            spread,
            rows,
            "output_cv",
            "output_throughput",
            color=POLICY_COLOURS[policy],
            label=policy,
        )
    spread.set(
        xlabel="Output length: std. dev. / mean",
        ylabel=THROUGHPUT,
        ylim=(0, None),
        title="Simulated",
    )
    spread.legend(loc="center right", bbox_to_anchor=(1, 0.4))
    return figure


def chunks() -> Figure:
    figure, panels = grid(2, 3, height=1.75)
    loads = list(enumerate(("--", "-")))
    for (colour, length), (index, dashes) in product(
        zip(OTHER_COLOURS, levels("chunks", "input_len"), strict=False), loads
    ):
        clients = levels("chunks", "concurrency")[index]
        rows = read("chunks", input_len=length, concurrency=clients)
        for panel, y in zip(
            panels[:3], ("median_ttft_ms", "p99_itl_ms", "request_throughput"), strict=True
        ):
            line(
                panel,
                rows,
                "chunk_size",
                y,
                color=colour,
                linestyle=dashes,
                label=f"{length:g} tokens, {clients:g} clients",
            )
    for (colour, prompt, length), (index, dashes) in product(
        zip(OTHER_COLOURS, ("short", "long"), (1024, 8192), strict=False), loads
    ):
        rate, limit = ("light", "heavy")[index], levels("chunks_capacity", "slo.itl_ms")[index]
        for panel, y in zip(panels[3:5], ("median_ttft_ms", "p99_itl_ms"), strict=True):
            line(
                panel,
                read("chunks_sim", case=f"{prompt}_{rate}"),
                "chunk_size",
                y,
                color=colour,
                linestyle=dashes,
                label=f"{length // 1024}k tokens, {rate} load\nor {limit:g} ms limit",
            )
        rows = read("chunks_capacity", input_len=length, **{"slo.itl_ms": limit})
        line(panels[5], rows, "chunk_size", "capacity_rps", color=colour, linestyle=dashes)
    labels = (
        "Median TTFT (ms)",
        "P99 ITL (ms)",
        "Requests/s served",
        "Median TTFT (ms)",
        "P99 ITL (ms)",
        "Capacity (requests/s)",
    )
    for index, (panel, label) in enumerate(zip(panels, labels, strict=True)):
        doubling_axis(panel, levels(("chunks", "chunks_sim")[index // 3], "chunk_size"), CHUNK)
        panel.set(
            ylabel=label, title=("Measured, 135M on a CPU", "Simulated, 8B on an H100")[index // 3]
        )
        log_y(panel)
        panel.tick_params(axis="x", labelsize=6)
    legend_beside(panels[2])
    legend_beside(panels[5], handles=panels[3].get_legend_handles_labels()[0])
    return figure


def blocks() -> Figure:
    figure, (waste, kernel, admission) = grid(1, 3)
    rows = [
        row | {"wasted": 1 - row["live_kv_share"]} for row in read("blocks", prefix_caching=False)
    ]
    line(waste, rows, "block_size", "wasted", 100, color=OTHER_COLOURS[1], label="KV slots wasted")
    line(
        waste,
        read("blocks", prefix_caching=True),
        "block_size",
        "prefix_hit_rate",
        100,
        color=OTHER_COLOURS[0],
        label="prompt tokens hit",
    )
    doubling_axis(waste, (1, 4, 16, 64, 256), "Block size (tokens)")
    waste.set(ylabel="Share (%)", title="Simulated")
    waste.legend(loc="center left")

    timed = [
        one(
            "microbenchmarks",
            kernel="paged_decode",
            problem=f"64x1024{name}",
            contestant="batchline",
        )
        for name in ("-block1", "", "-block256")
    ]
    # Relative to a read that was timed in turns with each, as the machine drifts between block sizes.
    low, middle, high = (
        np.array([row[column] / row["ms"] / row["of_read_ceiling"] for row in timed])
        for column in ("min_ms", "ms", "max_ms")
    )
    kernel.errorbar(
        (1, 16, 256), middle, [middle - low, high - middle], marker="o", color=OTHER_COLOURS[2]
    )
    doubling_axis(kernel, (1, 16, 256), "Block size (tokens)")
    kernel.set(ylabel="Time / a plain read's", ylim=(0, None), title="Measured, CPU decode")

    rows = read("reservation")
    names = [f"{row['kv_admission']}\n{row['live_kv_share']:.0%} live" for row in rows]
    bars(admission, names, [row["request_throughput"] for row in rows], OTHER_COLOURS[2], "{:.1f}")
    admission.set(xlabel="Requests/s at saturation", title="Simulated")
    return figure


def batch_size() -> Figure:
    figure, (measured, front, served) = grid(1, 3)
    for policy in ("static", "continuous"):
        line(
            measured,
            read("batch_size", policy=policy),
            "max_num_seqs",
            "output_throughput",
            color=POLICY_COLOURS[policy],
            label=policy,
        )
    doubling_axis(measured, levels("batch_size", "max_num_seqs"), "max_num_seqs")
    measured.set(ylabel=THROUGHPUT, ylim=(0, None), title="Measured, 135M on a CPU")
    measured.legend()
    for colour, (case, label) in zip(
        OTHER_COLOURS,
        {"plain": "bf16 cache", "fp8_cache": "fp8 cache", "capped": "max_tokens 256"}.items(),
        strict=False,
    ):
        rows = read("batch_size_sim", case=case)
        line(front, rows, "median_tpot_ms", "output_throughput", color=colour)
        line(served, rows, "max_num_seqs", "request_throughput", color=colour, label=label)
        full = [row for row in rows if row["preemptions"]]
        line(
            served,
            full,
            "max_num_seqs",
            "request_throughput",
            color=colour,
            linestyle="",
            marker="x",
            markersize=6,
        )
    front.set(
        xlabel="Median TPOT (ms)",
        ylabel=THROUGHPUT,
        ylim=(0, None),
        title="Simulated, 8B on an RTX 4090",
    )
    doubling_axis(served, levels("batch_size_sim", "max_num_seqs"), "max_num_seqs")
    served.set(ylabel="Requests/s", ylim=(0, None), title="Simulated, 8B on an RTX 4090")
    legend_beside(served)
    return figure


def traces() -> Figure:
    figure, panels = grid(1, 2, height=1.8)
    for panel, (study, axis) in zip(
        panels, {"azure": "max_num_seqs", "mooncake": "block_size"}.items(), strict=True
    ):
        for colour, level in zip(OTHER_COLOURS, levels(study, axis), strict=False):
            rows = read(study, **{axis: level})
            line(panel, rows, "p99_itl_ms", "p99_ttft_ms", 1e-3, color=colour, label=f"{level:g}")
        for row in rows:
            place = (row["p99_itl_ms"], row["p99_ttft_ms"] / 1000)
            panel.annotate(
                f"{row['chunk_size']:g}",
                place,
                xytext=(3, 4),
                textcoords="offset points",
                fontsize=6.5,
            )
        best = one(study, best=True)
        panel.plot(
            best["p99_itl_ms"],
            best["p99_ttft_ms"] / 1000,
            "k*",
            markersize=9,
            label="best",
            zorder=3,
        )
        panel.set(
            xlabel="P99 ITL (ms)", ylabel="P99 TTFT (s)", title=f"{study.title()} trace, simulated"
        )
        panel.margins(0.1, 0.15)
        log_y(panel)
        legend_beside(panel, title=axis)
    return figure
