"""The flags of `pytest bench`, and the microbenchmarks that they select.

They may name a user's file, a model's heads, typed batches, or the batches that a sweep point ran.
"""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

from baselines.registry import CPU_PEERS, GPU_PEERS
from batchline.checks import SettingError, require_integer
from batchline.runtime.kv_cache import QUANTISED_DTYPES
from batchline.spec.loading import load_spec
from batchline_kernels import reference
from batchline_kernels.kernel_file import KernelFile
from batchline_kernels.options import KERNELS
from batchline_kernels.verification.cases import CaseOptions
from batchline_kernels.verification.problems import Problem
from batchline_kernels.verification.survey import FileSubject
from batchline_lab.cli import config_dir
from batchline_lab.results.store import Store
from batchline_lab.sweep.settings import Settings, parse_settings
from harness.batches import HELP, parse_batch
from harness.timing import is_hopper
from micro.problems import HEADS, AttentionProblem, Size, attention_problems, large_head_problems
from micro.results import YOURS
from micro.table import WRITES, Microbenchmark, Table


class Selection(NamedTuple):
    table: Table
    rows: list[Microbenchmark]
    file: KernelFile | None
    is_standard: bool  # no flag was given, so the speed targets apply


def add_flags(parser: pytest.Parser) -> None:
    add = parser.getgroup("batchline", "your own kernels and shapes").addoption
    add("--backend", metavar="FILE", help="also time this file's kernels, and only their kinds")
    add("--model", help="take the heads of this model: a name in conf/model, a hub id or a folder")
    add("--heads", type=int, help="query heads")
    add("--kv-heads", type=int)
    add("--head-size", type=int)
    add("--block-size", type=int)
    add("--dtype", choices=["float32", "float16", "bfloat16"])
    add("--batch", action="append", default=[], help=HELP)
    add("--point", type=Path, help="time batches that this sweep point ran: OUTPUT_DIR/points/ID")
    add("--point-steps", type=int, default=4, help="how many of its steps, for each kernel")


def select(flags: Namespace, size: Size) -> Selection:
    for name in ("heads", "kv_heads", "head_size", "block_size", "point_steps"):
        require_integer(f"--{name.replace('_', '-')}", getattr(flags, name), optional=True)
    table = Table(size, with_hopper=size == "gpu" and is_hopper())
    file = _load_file(flags.backend, on_gpu=size == "gpu") if flags.backend else None
    if file is not None:
        table.backends[YOURS] = file.over(reference)

    batches = [batch for text in flags.batch for batch in typed_batches(text)]
    shapes = [CaseOptions()]
    if flags.point:
        if flags.model:
            raise SettingError("--point has its own model: leave --model out")
        shapes, stored = read_point(flags.point, flags.point_steps)
        batches += stored
    elif flags.model:
        shapes = model_shapes(flags.model)
    shapes = [shape | _typed_shape(flags) for shape in shapes]
    own_shapes = bool(batches) or any(shapes)

    problems = [batch.sized(size) for batch in batches]
    problems = problems or [each for name in KERNELS for each in attention_problems(name, size)]
    peers = GPU_PEERS if size == "gpu" else CPU_PEERS
    rows = [table.attention(_reshaped(each, shape), peers) for shape in shapes for each in problems]
    if not own_shapes:  # the other kernels have shapes of their own
        rows += [table.attention(each, peers) for each in large_head_problems(size) if file is None]
        rows += [table.cache_write(*write) for write in WRITES]
        rows += [*table.cascades(), *table.fused_kernels()]
    if file is not None:
        rows = [row for row in rows if row.kernel in file.functions]
        if not rows:
            raise SettingError(f"{file.path} defines no kernel that these flags select")
    return Selection(table, rows, file, is_standard=file is None and not own_shapes)


def _load_file(path: str, on_gpu: bool) -> KernelFile:
    file = KernelFile(path, interpret=not on_gpu)
    if not on_gpu:
        for name in file.functions:  # only a launch shows that a file uses Triton
            FileSubject(file, "cpu").attempt(Problem(name, kv_lens=[3]))
    refuse_the_interpreter(file)
    return file


def refuse_the_interpreter(file: KernelFile | None) -> None:
    if file is not None and file.interpreted:
        raise pytest.UsageError(
            f"{file.path} uses Triton, and there is no GPU. The interpreter is never timed: "
            "bench/check_kernel.py counts its traffic and compiles it"
        )


def _typed_shape(flags: Namespace) -> CaseOptions:
    typed = CaseOptions(
        heads=flags.heads,
        kv_heads=flags.kv_heads,
        dim=flags.head_size,
        block_size=flags.block_size,
        dtype=flags.dtype and getattr(torch, flags.dtype),
    )
    return cast(CaseOptions, {key: value for key, value in typed.items() if value is not None})


def _reshaped(problem: AttentionProblem, shape: CaseOptions) -> AttentionProblem:
    """Return the problem with this shape, which is appended to its name and overrules the rest."""
    if not shape:
        return problem
    whole = HEADS | shape
    if whole["heads"] % whole["kv_heads"]:
        raise SettingError(
            f"--heads={whole['heads']} is not a multiple of --kv-heads={whole['kv_heads']}"
        )
    parts = [problem.name, f"{whole['heads']}:{whole['kv_heads']}x{whole['dim']}"]
    for key, value in shape.items():
        if key not in HEADS:
            parts.append(f"{key}={str(value).removeprefix('torch.')}")
    return problem._replace(name=",".join(parts), options=problem.options | shape)


def model_shapes(model: str) -> list[CaseOptions]:
    """Return each kind of layer's heads, for a name in conf/model, a hub id, a folder or a file."""
    named = {path.stem: path for path in (config_dir() / "model").glob("*.yaml")}
    if model in named:
        model = OmegaConf.select(OmegaConf.load(named[model]), "path")
    shapes = []
    for layer in load_spec(model, prefer_built_in=True).layers:
        attention = layer.attention
        shape = CaseOptions(
            heads=attention.heads, kv_heads=attention.kv_heads, dim=attention.head_dim
        )
        if attention.window is not None:
            shape["window"] = attention.window
        if shape not in shapes:
            shapes.append(shape)
    return shapes


def typed_batches(text: str) -> Iterator[AttentionProblem]:
    batch = parse_batch(text)
    for kernel in batch.kernels:
        yield AttentionProblem(kernel, text, batch.kv_lens, batch.q_lens)


def read_point(folder: Path, steps: int) -> tuple[list[CaseOptions], list[AttentionProblem]]:
    """Return a point's layer shapes, and up to `steps` of each kernel's batches, evenly spread."""
    folder = folder.expanduser().resolve()
    store = Store(folder.parent.parent)
    record = store.load(folder.name) if folder.is_dir() else None
    if record is None or record["status"] != "ok":
        raise SettingError(f"--point={folder} is not a finished point: give OUTPUT_DIR/points/ID")
    if not (folder / "batches.npz").is_file():
        raise SettingError(
            f"--point={folder} was stored by a release that recorded no batches: "
            "run its sweep again in a new output_dir"
        )
    settings = parse_settings(record["config"])
    columns = store.columns(folder.name, "batches")
    batches = list(_split_by_kernel(columns, prompts_read_cache=settings.engine.kv_dtype != "auto"))
    chosen = []
    for kernel in KERNELS:
        chosen += _spread([batch for batch in batches if batch.kernel == kernel], steps)
    return _point_shapes(settings), chosen


def _point_shapes(settings: Settings) -> list[CaseOptions]:
    engine = settings.engine
    cache = CaseOptions(block_size=engine.block_size)
    if engine.dtype != "auto":
        cache["dtype"] = getattr(torch, engine.dtype)
    if engine.kv_dtype != "auto":
        cache["kv_dtype"] = QUANTISED_DTYPES[engine.kv_dtype]
    shapes = model_shapes(settings.model.path)
    for shape in shapes:  # one rank's share
        shape["heads"] //= settings.engine.tensor_parallel
        shape["kv_heads"] = max(1, shape["kv_heads"] // settings.engine.tensor_parallel)
    return [shape | cache for shape in shapes]


def _split_by_kernel(
    columns: dict[str, np.ndarray], prompts_read_cache: bool
) -> Iterator[AttentionProblem]:
    """Split each step's sequences among the kernels, as the engine does for a kernel file."""
    q_lens = columns["q_len"]
    kv_lens = columns["kv_len"]
    decodes = q_lens == 1
    prompts = ~decodes & (q_lens == kv_lens) & (not prompts_read_cache)
    routes = {
        "paged_decode": decodes,
        "ragged_prefill": prompts,
        "chunked_prefill": ~decodes & ~prompts,
    }
    for kernel, routed in routes.items():
        for step in np.unique(columns["step"][routed]):
            rows = routed & (columns["step"] == step)
            name = f"step{step}-{rows.sum()}seqs-{kv_lens[rows].sum()}keys"
            yield AttentionProblem(kernel, name, kv_lens[rows].tolist(), q_lens[rows].tolist())


def _spread(batches: Sequence[AttentionProblem], count: int) -> list[AttentionProblem]:
    """Return the middle batch of each of `count` equal stretches."""
    count = min(count, len(batches))
    return [batches[(2 * index + 1) * len(batches) // (2 * count)] for index in range(count)]
