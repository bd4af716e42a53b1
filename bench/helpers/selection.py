"""The microbenchmarks' flags, and the problems and contestants that they select."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
import torch

from batchline.checks import SettingError, require_integer
from batchline_kernels.kernel_file import KernelFile, KernelFileError
from batchline_kernels.options import KERNELS
from batchline_kernels.verification.cases import CaseOptions
from helpers.measurements import CPU_PEERS, GPU_PEERS, OURS, YOURS
from helpers.own_problems import model_shapes, read_point, typed_batches
from helpers.problems import HEADS, Problem, problems


@dataclass(frozen=True)
class Selection:
    file: KernelFile | None
    problems: list[Problem]
    peers: tuple[str, ...]
    own_shapes: bool

    @property
    def is_standard(self) -> bool:
        """The speed targets, and the fused kernels, belong to the standard run."""
        return self.file is None and not self.own_shapes

    def covers(self, kernel: str) -> bool:
        if self.file is not None and kernel not in self.file.functions:
            return False
        if kernel in KERNELS:
            return any(problem.kernel == kernel for problem in self.problems)
        return not self.own_shapes  # the cache write has shapes of its own

    def contestants(self) -> tuple[str, ...]:
        return (OURS, YOURS, *self.peers) if self.file else (OURS, *self.peers)


def add_flags(parser: pytest.Parser) -> None:
    add = parser.getgroup("batchline", "your own kernels and shapes").addoption
    add("--backend", metavar="FILE", help="also time this file's kernels, and only their kinds")
    add("--model", help="take the heads of this model: a name in conf/model, a hub id or a folder")
    add("--heads", type=int, help="query heads")
    add("--kv-heads", type=int)
    add("--head-size", type=int)
    add("--block-size", type=int)
    add("--dtype", choices=["float32", "float16", "bfloat16"])
    add(
        "--batch",
        action="append",
        default=[],
        help="terms of [COUNTx][QUERIES/]KEYS joined by +, as in 63x512+32768; may be repeated",
    )
    add("--point", type=Path, help="time batches that this sweep point ran: OUTPUT_DIR/points/ID")
    add("--point-steps", type=int, default=4, help="how many of its steps, for each kernel")


def select(config: pytest.Config, on_gpu: bool) -> Selection:
    try:
        return _select(config, on_gpu)
    except (SettingError, KernelFileError) as error:
        raise pytest.UsageError(str(error)) from None


def _select(config: pytest.Config, on_gpu: bool) -> Selection:
    flags = config.option
    for name in ("heads", "kv_heads", "head_size", "block_size", "point_steps"):
        require_integer(f"--{name.replace('_', '-')}", getattr(flags, name), optional=True)
    file = KernelFile(flags.backend, interpret=not on_gpu) if flags.backend else None
    if file is not None:
        refuse_the_interpreter(file)

    batches = [batch for text in flags.batch for batch in typed_batches(text)]
    shapes = [CaseOptions()]
    if flags.point:
        if flags.model:
            raise SettingError("--point has its own model: leave --model out")
        shapes, stored = read_point(flags.point, flags.point_steps)
        batches += stored
    elif flags.model:
        shapes = model_shapes(flags.model)
    shapes = [shape | _typed_shape(config) for shape in shapes]

    if batches:
        usual = HEADS | CaseOptions(dtype=torch.bfloat16 if on_gpu else torch.float32)
        listed = [batch.problem(usual) for batch in batches]
    else:
        listed = [each for name in KERNELS for each in problems(name, "gpu" if on_gpu else "cpu")]
    return Selection(
        file=file,
        problems=[_reshaped(problem, shape) for shape in shapes for problem in listed],
        peers=GPU_PEERS if on_gpu else CPU_PEERS,
        own_shapes=bool(batches) or any(shapes),
    )


def refuse_the_interpreter(file: KernelFile) -> None:
    if file.interpreted:
        raise pytest.UsageError(
            f"{file.path} uses Triton, and there is no GPU. The interpreter is never timed: "
            "bench/check_kernel.py counts its traffic and compiles it"
        )


def _typed_shape(config: pytest.Config) -> CaseOptions:
    flags = config.option
    shape = CaseOptions()
    if flags.heads:
        shape["heads"] = flags.heads
    if flags.kv_heads:
        shape["kv_heads"] = flags.kv_heads
    if flags.head_size:
        shape["dim"] = flags.head_size
    if flags.block_size:
        shape["block_size"] = flags.block_size
    if flags.dtype:
        shape["dtype"] = getattr(torch, flags.dtype)
    return shape


def _reshaped(problem: Problem, shape: CaseOptions) -> Problem:
    """Its name says what differs from the standard run, and overrules the name's earlier part."""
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
    return problem._replace(name=",".join(parts), build=partial(problem.build, **shape))
