"""The GPU suite's microbenchmarks: our kernels against their peers, what matters most first."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import torch

import batchline_kernels
from batchline_kernels.options import KERNELS
from batchline_kernels.verification.cases import Case, CaseOptions, make_case
from helpers.contestant import Contestant
from helpers.contestants import ours, prepare
from helpers.flashinfer_peer import flashinfer_candidates
from helpers.fused_cases import FUSED_CASES
from helpers.fused_contestants import plain_kernels, triton_kernels
from helpers.fused_problems import fused_problems
from helpers.gpu_stage_file import Stage
from helpers.measurements import (
    MIXED,
    OURS,
    OURS_SEPARATELY,
    PLAIN,
    Entry,
    Rates,
    measurement_entry,
    rates,
)
from helpers.microbench import Ceilings, measure_ceilings
from helpers.mixed_steps import one_launch, separate_launches
from helpers.peer_process import run_alone
from helpers.problems import (
    HEADS,
    WRITES,
    Problem,
    Rank,
    Size,
    by_importance,
    checked_write,
    mixed_problems,
)
from helpers.spot_check import check


class LonePeer(NamedTuple):
    """A peer with a process of its own, so that its compiling or its crash costs only its turn."""

    package: str
    share: float  # of the time that the stage has left at its turn
    last_rank: Rank


class Setting(NamedTuple):
    setting: str


BESIDE_OURS = ("sdpa_flash", "sdpa_cudnn", "torch_varlen")
LONE_PEERS = {
    "flash_attn_3": LonePeer("flash_attn_interface", share=0.2, last_rank=Rank.OTHER_DTYPE),
    "flash_attn": LonePeer("flash_attn", share=0.2, last_rank=Rank.OTHER_DTYPE),
    # These compile again for each dtype, and the last for each shape.
    "flashinfer": LonePeer("flashinfer", share=0.4, last_rank=Rank.OTHER_SHAPE),
    "vllm_triton": LonePeer("vllm", share=0.6, last_rank=Rank.OTHER_SHAPE),
    "flex_attention": LonePeer("torch", share=0.8, last_rank=Rank.FIRST),
}


def run_microbenchmarks(stage: Stage) -> None:
    ceilings = _ceilings(stage)
    listed = by_importance(stage.size)
    foremost = [problem for problem in listed if problem.rank <= Rank.HARD]
    _race(stage, [OURS, *BESIDE_OURS], foremost, ceilings)
    give_turn(stage, "flash_attn_3")
    give_turn(stage, "flash_attn")
    _time_mixed_steps(stage, ceilings)
    _time_fused_kernels(stage, ceilings)
    give_turn(stage, "flashinfer")
    _race(stage, [OURS, *BESIDE_OURS], listed[len(foremost) :], ceilings)
    _time_writes(stage, ceilings)
    give_turn(stage, "vllm_triton")
    give_turn(stage, "flex_attention")


def planned_entries(size: Size) -> list[Entry]:
    """List our side of every race that the stage runs if it has the time."""
    entries = [Entry(problem.kernel, problem.name, OURS) for problem in by_importance(size)]
    entries += [Entry(MIXED, problem.name, OURS) for problem in mixed_problems(size)]
    for kernel in FUSED_CASES:
        entries += [Entry(kernel, problem.name, OURS) for problem in fused_problems(kernel, size)]
    return entries


def give_turn(stage: Stage, name: str) -> None:
    """Each problem that the peer does not reach gets a row that says why."""
    peer = LONE_PEERS[name]
    failure = run_alone(stage, name, peer.package, peer.share)
    reached = {measurement_entry(row) for row in stage.rows()}
    for problem in _problems_of(stage, name):
        entry = Entry(problem.kernel, problem.name, name)
        if entry not in reached:
            stage.save(entry, failure)


def race_alone(stage: Stage, name: str) -> None:
    """What a peer's own process runs."""
    _race(stage, [name], _problems_of(stage, name), _ceilings(stage))


def compile_flashinfer(stage: Stage) -> None:
    """Fills FlashInfer's cache on disk, which takes minutes of nvcc, while the tests run.

    It may outlast them, so it keeps off the GPU but for one small launch a setting.
    """
    os.nice(10)
    options = HEADS | CaseOptions(dtype=torch.bfloat16, device=str(stage.device))
    for kernel in KERNELS:
        for candidate in flashinfer_candidates(make_case(kernel, [256], **options)):
            with suppress(RuntimeError, ValueError):  # its turn reports them
                candidate().run()


def _problems_of(stage: Stage, name: str) -> list[Problem]:
    last_rank = LONE_PEERS[name].last_rank
    return [problem for problem in by_importance(stage.size) if problem.rank <= last_rank]


def _ceilings(stage: Stage) -> Ceilings:
    """Those of the ceilings stage, if it has run."""
    saved = stage.folder / "ceilings.json"
    if saved.exists():
        (row,) = json.loads(saved.read_text())["rows"]
        return Ceilings._make(row[name] for name in Ceilings._fields)
    return measure_ceilings(stage.device, torch.bfloat16, toy=stage.rehearse)


def _race(
    stage: Stage,
    names: Sequence[str],
    listed: Sequence[Problem],
    ceilings: Ceilings,
) -> None:
    for problem in listed:
        case = problem.build(device=str(stage.device))
        for name in names:
            entry = Entry(problem.kernel, problem.name, name)
            with stage.measuring(entry, required=name == OURS) as keep:
                if name == OURS:  # Triton even on a CPU, where a rehearsal interprets it
                    contestant = ours(case, batchline_kernels)
                else:
                    contestant = prepare(name, case)
                    keep(Setting(contestant.setting))
                keep(_checked_rates(stage, contestant, case, ceilings))


def _time_mixed_steps(stage: Stage, ceilings: Ceilings) -> None:
    for problem in mixed_problems(stage.size):
        case = problem.build(device=str(stage.device))
        for name, way in ((OURS_SEPARATELY, separate_launches), (OURS, one_launch)):
            with stage.measuring(Entry(MIXED, problem.name, name), required=True) as keep:
                keep(_checked_rates(stage, way(case), case, ceilings))


def _checked_rates(stage: Stage, contestant: Contestant, case: Case, ceilings: Ceilings) -> Rates:
    check(case, contestant.output())
    seconds = stage.time(contestant.run)
    return rates(case.useful_flops(), case.minimum_bytes(), seconds, ceilings)


def _time_fused_kernels(stage: Stage, ceilings: Ceilings) -> None:
    listed = [problem for kernel in FUSED_CASES for problem in fused_problems(kernel, stage.size)]
    for problem in listed:
        for name, kernels in ((OURS, triton_kernels()), (PLAIN, plain_kernels())):
            entry = Entry(problem.kernel, problem.name, name)
            with stage.measuring(entry, required=name == OURS) as keep:
                case = problem.checked(kernels, stage.device)
                keep(rates(0, case.moved_bytes, stage.time(case.run), ceilings))


def _time_writes(stage: Stage, ceilings: Ceilings) -> None:
    for write in WRITES[:2] if stage.rehearse else WRITES:
        entry = Entry("write_kv", f"{write.tokens}-{write.kv_dtype}", OURS)
        with stage.measuring(entry, required=True) as keep:
            checked = checked_write(batchline_kernels, write, stage.device)
            keep(rates(0, checked.moved_bytes, stage.time(checked.run), ceilings))
