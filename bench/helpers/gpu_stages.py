"""The stages of gpu_suite.py, which runs each in its own process."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any

import torch

import batchline_kernels
from batchline import LLM, SamplingParams
from batchline.runtime.decode_graphs import DecodeGraphs
from batchline.spec.shape import built_in_config
from batchline_kernels.gpu.launch import current_target
from batchline_kernels.gpu.tiles import Tile, choose_tile, save_tuning_table
from batchline_kernels.verification.cases import KERNELS
from helpers.contestants import GPU_PEERS, Contestant, prepare
from helpers.microbench import Ceilings, Stopwatch, check, measure_ceilings, rates
from helpers.problems import WRITES, checked_write, problems
from helpers.targets import judge

Row = dict[str, Any]
KERNEL_TESTS = (
    "kernels/test_ragged_prefill",
    "kernels/test_chunked_prefill",
    "kernels/test_paged_decode",
    "kernels/test_cache_write",
    "kernels/verification/test_kernel_faults",
    "kernels/test_flash_api",
    "kernels/test_kernel_properties",
)
PREFILL_CANDIDATES = [
    Tile(rows, keys, rows // 16, stages)
    for rows, keys, stages in product((128, 64), (64, 128, 32), (3, 2))
]
DECODE_CANDIDATES = [
    Tile(16, keys, warps, stages) for keys, warps, stages in product((64, 128, 32), (4, 2), (3, 2))
]
WORTH_CHANGING = 0.98  # a smaller gain than this may be noise
LLAMA = "meta-llama/Llama-3.1-8B"


class Suite:
    def __init__(self, out: Path, rehearse: bool) -> None:
        self.out, self.rehearse, self.size = out, rehearse, "toy" if rehearse else "gpu"
        self.device = torch.device("cpu" if rehearse else "cuda")
        self.device_name = "CPU rehearsal" if rehearse else torch.cuda.get_device_name()
        self.rows: list[Row] = []
        self.failed = False

    def _save(self, stage: str, row: Row) -> None:
        self.rows.append(row)
        print(row)
        content = {
            "format_version": 1,
            "device": self.device_name,
            "is_timing": not self.rehearse,
            "rows": self.rows,
        }
        (draft := self.out / "draft.json").write_text(json.dumps(content, indent=1))
        draft.replace(self.out / f"{stage}.json")

    @contextmanager
    def _measuring(self, stage: str, required: bool, **labels: Any) -> Iterator[Row]:
        """Saves the row, or the reason that there is none. Only a `required` one fails the stage."""
        try:
            yield labels
        except Exception as error:
            labels["error"] = f"{type(error).__name__}: {str(error)[:300]}"
            self.failed |= required
        self._save(stage, labels)

    def _time(self, call: Any) -> float:
        return Stopwatch(self.device).median(call, 1 if self.rehearse else 15)

    def tests(self) -> None:
        """Compiling takes most of the time, so the tests are dealt out over the cores."""
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "--tb=short",
            "-p",
            "no:cacheprovider",
            "-k",
            "not cpu",
        ]
        if self.rehearse:
            command[-1] += " and float16 and mixed_lengths"
        elif find_spec("xdist"):
            command += ["-n", str(min(12, os.cpu_count() or 1))]
        files = [f"tests/{name}.py" for name in KERNEL_TESTS]
        self.failed = (
            subprocess.run(
                [*command, *files], env=os.environ | {"BATCHLINE_CASES": "10"}
            ).returncode
            != 0
        )

    def ceilings(self) -> None:
        self._save(
            "ceilings", measure_ceilings(self.device, torch.bfloat16, self.rehearse)._asdict()
        )

    def microbenchmarks(self) -> None:
        saved = self.out / "ceilings.json"
        ceilings = (
            Ceilings(**json.loads(saved.read_text())["rows"][0])
            if saved.exists()
            else measure_ceilings(self.device, torch.bfloat16, self.rehearse)
        )
        self._race(("batchline", *GPU_PEERS[:-1]), ceilings, None)
        for tokens, kv_dtype in WRITES[: 2 if self.rehearse else None]:
            with self._measuring(
                "microbenchmarks",
                True,
                kernel="write_kv",
                problem=f"{tokens}-{kv_dtype}",
                contestant="batchline",
            ) as row:
                write, moved = checked_write(batchline_kernels, tokens, kv_dtype, self.device)
                row |= rates(0, moved, self._time(write), ceilings)
        for verdict in () if self.rehearse else judge(self.rows, on_gpu=True):
            print(f"target: {verdict}")
        self._race(GPU_PEERS[-1:], ceilings, 1)  # last, and on few problems: it compiles slowly

    def _race(self, names: tuple[str, ...], ceilings: Ceilings, most_problems: int | None) -> None:
        for kernel in KERNELS:
            for problem in problems(kernel, self.size)[:most_problems]:
                case = problem.build(device=str(self.device))
                for name in names:
                    ours = name == "batchline"
                    with self._measuring(
                        "microbenchmarks",
                        ours,
                        kernel=kernel,
                        problem=problem.name,
                        contestant=name,
                    ) as row:
                        contestant = (
                            Contestant(partial(case.run, batchline_kernels))
                            if ours
                            else prepare(name, case)
                        )
                        check(case, contestant.packed(contestant.run()))
                        row |= rates(
                            case.useful_flops(),
                            case.minimum_bytes(),
                            self._time(contestant.run),
                            ceilings,
                        )

    def tiles(self) -> None:
        tuned = {}
        for dim, kernel in product((128,) if self.rehearse else (128, 64), KERNELS):
            case = problems(kernel, self.size)[0].build(
                device=str(self.device), dim=dim, dtype=torch.bfloat16
            )
            arch, seconds = current_target(case.arguments[0]).arch, {}
            default = choose_tile(kernel, arch, dim, 2)
            candidates = list(
                dict.fromkeys(
                    [
                        default,
                        *(DECODE_CANDIDATES if kernel == "paged_decode" else PREFILL_CANDIDATES),
                    ]
                )
            )
            for tile in candidates[: 2 if self.rehearse else None if dim == 128 else 5]:
                with self._measuring(
                    "tiles", tile == default, kernel=kernel, head_size=dim, tile=tile
                ) as row:
                    run = partial(case.run, batchline_kernels, tile=tile)
                    check(case, run())
                    seconds[tile] = row["seconds"] = self._time(run)
            if seconds:
                tuned[kernel, arch, dim] = min(
                    seconds,
                    key=lambda tile: seconds[tile] * (WORTH_CHANGING if tile == default else 1),
                )
                save_tuning_table(self.out / "tuning_table.json", self.device_name, tuned)

    def engine(self) -> None:
        small = {
            "num_hidden_layers": 1,
            "hidden_size": 64,
            "intermediate_size": 64,
            "vocab_size": 64,
            "num_attention_heads": 4,
            "num_key_value_heads": 1,
        }
        batches, prompt, output = ((3,), 4, 3) if self.rehearse else ((1, 16, 64), 512, 128)
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(
                json.dumps((built_in_config(LLAMA) or {}) | (small if self.rehearse else {}))
            )
            llm = LLM(
                folder,
                backend="triton",
                random_weights=True,
                chunk_size=2048,
                max_num_seqs=max(batches),
                num_blocks=4096,
            )
        graphs = llm.executor.graphs or DecodeGraphs(
            llm.executor.decoder, max(batches), 8, lambda forward: forward
        )
        params = SamplingParams(max_tokens=output, temperature=0, ignore_eos=True)
        for llm.executor.graphs in (None, graphs):
            llm.executor.warm_up()
            for batch in batches:
                with self._measuring(
                    "engine", True, shape=LLAMA, graphs=llm.executor.graphs is not None, batch=batch
                ) as row:
                    llm.generate(
                        [[1] * prompt] * batch, SamplingParams(max_tokens=2, temperature=0)
                    )
                    start = time.perf_counter()
                    outputs = llm.generate([[1] * prompt] * batch, params)
                    row["output_tokens_per_s"] = sum(len(x.token_ids) for x in outputs) / (
                        time.perf_counter() - start
                    )
                    if not graphs.enabled:
                        raise RuntimeError(
                            "the graphs fell back to eager; see the warning in log.txt"
                        )


if __name__ == "__main__":
    suite = Suite(Path(sys.argv[2]), rehearse="--rehearse" in sys.argv)
    getattr(suite, sys.argv[1])()
    sys.exit(suite.failed)
