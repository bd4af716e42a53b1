"""The attention problems of the microbenchmarks: Llama-3-8B's heads, at sizes for the device."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import IntEnum
from functools import partial
from itertools import product
from typing import Literal, NamedTuple, Unpack

import numpy as np
import torch
from torch import Tensor

from baselines.interface import sequences
from batchline.runtime.batch import CascadeLayout
from batchline.runtime.device import upload
from batchline.scheduling.shared_prefixes import SharedPrefix
from batchline_kernels.cascade import Cascade, PagedKernels, cascade_decode
from batchline_kernels.options import KERNELS, LATENT
from batchline_kernels.verification.cases import Case, CaseOptions, heavy_tailed_lengths, make_case
from batchline_kernels.verification.tolerance import assert_matches

Size = Literal["gpu", "cpu", "toy"]

HEADS = CaseOptions(heads=32, kv_heads=8, dim=128)
LATENT_HEADS = CaseOptions(heads=16, kv_heads=1, dim=576, value_dim=512)  # DeepSeek-V3 on 8 GPUs
TOY_HEADS = CaseOptions(heads=4, kv_heads=1, dim=64)
OTHER_GPU_DTYPES = {"fp16": torch.float16, "fp32": torch.float32}
# Decode batches where a few long sequences hold much of the work.
SKEWED_BATCHES = {
    "256-heavy-tailed": heavy_tailed_lengths(256, mean=2048),
    "63x512+1x32768": [512] * 63 + [32768],
    "143x512+1x32768": [512] * 143 + [32768],
}
CHECKED_QUERIES = 32


class Rank(IntEnum):
    """The order in which the GPU suite takes problems."""

    FIRST = 0  # one for each kernel, on which its tiles are tuned
    HARD = 1  # too skewed or with too few queries to fill a GPU unsplit, or the subject of a target
    OTHER_SHAPE = 2
    OTHER_DTYPE = 3


class AttentionProblem(NamedTuple):
    """The arguments of `make_case`. None has `host_kv_lens`, which a CUDA graph cannot pass."""

    kernel: str
    name: str
    kv_lens: list[int]
    q_lens: list[int] | None = None
    options: CaseOptions = CaseOptions()
    rank: Rank = Rank.OTHER_SHAPE

    def build(self, **changes: Unpack[CaseOptions]) -> Case:
        return make_case(self.kernel, self.kv_lens, self.q_lens, **(self.options | changes))

    def sized(self, size: Size) -> "AttentionProblem":
        """Return the problem with the usual heads and dtype of this size, unless it has its own."""
        heads = TOY_HEADS if size == "toy" else HEADS
        return self._replace(options=heads | CaseOptions(dtype=usual_dtype(size)) | self.options)

    def float32_bytes(self) -> int:
        """Return the size of the queries, keys and values in float32."""
        is_decode = self.kernel.endswith("decode") and self.q_lens is None
        queries = len(self.kv_lens) if is_decode else sum(self.q_lens or self.kv_lens)
        vectors = queries * self.options["heads"] + 2 * sum(self.kv_lens) * self.options["kv_heads"]
        return 4 * vectors * self.options["dim"]


def usual_dtype(size: Size) -> torch.dtype:
    return torch.bfloat16 if size == "gpu" else torch.float32


def attention_problems(kernel: str, size: Size) -> list[AttentionProblem]:
    if size == "toy":
        q_lens = [8, 8] if kernel == "chunked_prefill" else None
        first = AttentionProblem(kernel, "toy", [40, 40], q_lens)
        others = [AttentionProblem(kernel, "toy-ragged", [30, 9])]
    else:
        listing = {"ragged_prefill": _prompts, "chunked_prefill": _chunks, "paged_decode": _decodes}
        first, *others = listing[kernel](on_gpu=size == "gpu")
    return [problem.sized(size) for problem in (first._replace(rank=Rank.FIRST), *others)]


def large_head_problems(size: Size) -> list[AttentionProblem]:
    """Return the attention of DeepSeek-V3, latent and expanded, and of Gemma 4's global layers."""
    seqs, length, prompt = {"gpu": (64, 8192, 4096), "cpu": (16, 1024, 512), "toy": (2, 40, 8)}[
        size
    ]
    batch = f"{seqs}x{length}"
    latent = AttentionProblem(LATENT, batch, [length] * seqs, options=LATENT_HEADS, rank=Rank.HARD)
    expanded = CaseOptions(heads=16, kv_heads=16, dim=192, value_dim=128)
    wide = CaseOptions(heads=16, kv_heads=2, dim=512)
    problems = [latent]
    if size != "toy":
        other = latent._replace(rank=Rank.OTHER_SHAPE)
        problems += [
            _variant(other, "heads128", **LATENT_HEADS | CaseOptions(heads=128)),
            other._replace(name=f"{batch}-4-tokens", q_lens=[4] * seqs),
            other._replace(name="heavy-tailed", kv_lens=heavy_tailed_lengths(seqs, length // 4)),
            AttentionProblem("ragged_prefill", f"1x{prompt}-head192", [prompt], options=expanded),
            AttentionProblem("ragged_prefill", f"1x{prompt}-head512", [prompt], options=wide),
            AttentionProblem("paged_decode", f"{batch}-head512", [length] * seqs, options=wide),
        ]
    return [problem.sized(size) for problem in problems]


def by_importance(size: Size) -> list[AttentionProblem]:
    """Return the problems of all the attention kernels, in the order of their ranks."""
    listed = [problem for kernel in KERNELS for problem in attention_problems(kernel, size)]
    listed += large_head_problems(size)
    return sorted(listed, key=lambda problem: problem.rank)


def _prompts(on_gpu: bool) -> Iterator[AttentionProblem]:
    problem = partial(AttentionProblem, "ragged_prefill")
    for seqs, length in [(4, 4096), (16, 1024), (1, 16384)] if on_gpu else [(2, 1024), (16, 128)]:
        yield problem(f"{seqs}x{length}", [length] * seqs)
    seqs, mean = (32, 512) if on_gpu else (12, 128)
    yield problem("heavy-tailed", heavy_tailed_lengths(seqs, mean))
    if on_gpu:
        yield from _in_dtypes(problem("4x1024", [1024] * 4), OTHER_GPU_DTYPES)


def _chunks(on_gpu: bool) -> Iterator[AttentionProblem]:
    def problem(chunk: int, cached: int) -> AttentionProblem:
        name = f"{chunk}-over-{cached}"
        return AttentionProblem("chunked_prefill", name, [cached + chunk], [chunk])

    context = 8192 if on_gpu else 1024
    chunks = (2048, 512, 128) if on_gpu else (512, 128, 32)
    yield from (problem(chunk, context) for chunk in chunks)
    yield _variant(problem(chunks[0], context), "block256", block_size=256)
    skewed = [length + 64 for length in heavy_tailed_lengths(8, mean=context // 4)]
    yield AttentionProblem("chunked_prefill", "heavy-tailed", skewed, [64] * 8)
    if on_gpu:
        yield from _in_dtypes(problem(512, context), OTHER_GPU_DTYPES)
        for cached, chunk in product((8192, 32768), (64, 256)):
            yield problem(chunk, cached)._replace(rank=Rank.HARD)
        for prompt in (4096, 16384):  # as FlashAttention-3's published figures are
            yield problem(prompt, cached=0)._replace(rank=Rank.HARD)


def _decodes(on_gpu: bool) -> Iterator[AttentionProblem]:
    problem = partial(AttentionProblem, "paged_decode")
    length = 8192 if on_gpu else 1024
    uniform = problem(f"64x{length}", [length] * 64)
    yield uniform
    yield _variant(uniform, "block1", block_size=1)
    yield _variant(uniform, "block256", block_size=256)
    yield _variant(uniform, "int8", kv_dtype=torch.int8)
    if not on_gpu:
        yield from _in_dtypes(uniform, {"bf16": torch.bfloat16})
    yield problem("1x8192", [8192])
    yield problem("heavy-tailed", heavy_tailed_lengths(64 if on_gpu else 32, mean=length // 4))
    if on_gpu:
        yield from _in_dtypes(problem(f"16x{length}", [length] * 16), OTHER_GPU_DTYPES)
        for name, kv_lens in SKEWED_BATCHES.items():
            yield problem(name, kv_lens, rank=Rank.HARD)


def _variant(
    problem: AttentionProblem, suffix: str, **options: Unpack[CaseOptions]
) -> AttentionProblem:
    return problem._replace(name=f"{problem.name}-{suffix}", options=options)


def _in_dtypes(
    problem: AttentionProblem, dtypes: Mapping[str, torch.dtype]
) -> Iterator[AttentionProblem]:
    for name, dtype in dtypes.items():
        yield _variant(problem, name, dtype=dtype)._replace(rank=Rank.OTHER_DTYPE)


def mixed_problems(size: Size) -> Iterator[AttentionProblem]:
    """Yield steps that hold decodes and then one chunk, all with the same cached context."""
    steps = [
        (64, 4096, 512),
        (128, 8192, 2048),
        (32, 2048, 2048),
        (128, 2048, 512),
        (32, 8192, 512),
    ]
    for decodes, context, chunk in [(2, 20, 8)] if size == "toy" else steps:
        yield AttentionProblem(
            kernel="chunked_prefill",
            name=f"{decodes}x{context}+{chunk}-over-{context}",
            kv_lens=[context] * decodes + [context + chunk],
            q_lens=[1] * decodes + [chunk],
        ).sized(size)


class Sharers(NamedTuple):
    """Decodes whose block tables begin alike."""

    seqs: int
    shared: int  # keys, in whole blocks. Zero for sequences that share nothing
    own: int

    def __str__(self) -> str:
        return f"{self.seqs}x{self.shared}+{self.own}"


class SharedCase(NamedTuple):
    """A decode batch with shared prefixes, which can run plainly or as a cascade."""

    plain: Case
    cascade: Cascade

    def run(self, kernels: PagedKernels) -> Tensor:
        case = self.plain
        return cascade_decode(kernels, case.q, case.k, case.v, self.cascade, **case.options)  # type: ignore[misc]

    def minimum_bytes(self) -> int:
        """Count Q, and each key and value once, however many sequences share it."""
        keys = int(self.cascade.prefix_lens.sum() + self.cascade.tail_lens.sum())
        return self.plain.q.nbytes + 2 * keys * self.plain.k[0, 0].nbytes

    def prepared_in_triton(self) -> Callable[[], Tensor]:
        from batchline_kernels.gpu.attention.cascade import prepare_cascade

        case = self.plain
        call = prepare_cascade(case.q, case.k, case.v, self.cascade, **case.options)  # type: ignore[misc]

        def run() -> Tensor:
            call.launch(call.first)
            return call.first.out

        return run


def shared_case(groups: Sequence[Sharers], **keywords: Unpack[CaseOptions]) -> SharedCase:
    """Make a case in which each group's shared keys are a prefix, whether or not that pays."""
    kv_lens = [group.shared + group.own for group in groups for _ in range(group.seqs)]
    case = make_case("paged_decode", kv_lens, **keywords)
    assert case.pages is not None
    table = case.pages.block_table
    block_size = case.k.shape[1]
    prefixes = []
    first = 0
    for group in groups:
        blocks = group.shared // block_size
        table[first + 1 : first + group.seqs, :blocks] = table[first, :blocks]
        if blocks:
            prefixes.append(SharedPrefix(range(first, first + group.seqs), blocks * block_size))
        first += group.seqs
    layout = CascadeLayout(prefixes, np.array(kv_lens), block_size)
    sent = upload(list(layout.arrays.values()), table.device)
    cascade = layout.on_device(dict(zip(layout.arrays, sent, strict=True)), table)
    return SharedCase(case, cascade)


def spot_check(case: Case, out: Tensor) -> None:
    """Hold part of an output to the tolerance rule, since all of it would not fit in float64.

    The part is the first and the last queries of the first, the last and the longest sequence.
    """
    operands = sequences(case)
    outputs = out.split(list(case.q_lens))
    longest = case.kv_lens.index(max(case.kv_lens))
    for seq in {0, len(operands) - 1, longest}:
        q, k, v = operands[seq]
        for end in {min(CHECKED_QUERIES, len(q)), len(q)}:
            rows = slice(max(0, end - CHECKED_QUERIES), end)
            visible = len(k) - len(q) + end
            lone = _lone_sequence(q[rows], k[:visible], v[:visible], case.options.get("window"))
            assert_matches(lone, outputs[seq][rows])


def _lone_sequence(q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Case:
    return Case(
        kernel="ragged_prefill",
        q_lens=[len(q)],
        kv_lens=[len(k)],
        q=q,
        k=k,
        v=v,
        cu_seqlens_q=torch.tensor([0, len(q)], device=q.device),
        cu_seqlens_k=torch.tensor([0, len(k)], device=q.device),
        pages=None,
        options={"window": window},
    )
