"""Checks on compiled code. test_compilation.py runs them in a process without the interpreter.

Their tensors are on the "meta" device, so a launcher that read one, and so waited for a GPU, fails.
"""

import json
import os
import random
import sys
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import pytest
import torch

import batchline_kernels
from batchline import SamplingParams
from batchline.config import EngineConfig
from batchline.runtime.backends.hopper_backend import HopperBackend
from batchline.runtime.backends.triton_backend import TritonBackend
from batchline.runtime.executor import ModelExecutor
from batchline.scheduling import Request, make_scheduler
from batchline.scheduling.plan import Plan, synthetic_span
from batchline.spec.loading import built_in_config
from batchline_kernels.hopper import consumer
from batchline_kernels.options import KERNELS, Tile
from batchline_kernels.verification.cases import shape_only_case
from batchline_kernels.verification.machine_code import hot_loops
from batchline_kernels.verification.offline import compiled_forms, compiling_for
from evidence.hopper_code import compile_hopper
from evidence.meta_device import Counts, MetaDevice, narrow_llama
from evidence.score_mods import alibi

AWKWARD_SHAPES = [
    {"heads": 32, "block_size": 1, "dim": 64},
    {"heads": 5, "block_size": 24, "dim": 80},
    {"heads": 7, "block_size": 48, "dim": 96},
    {"heads": 3, "block_size": 16, "dim": 16},
]


def compile_case(kernel, lengths=(70,), arch="sm_90", **options):
    case = shape_only_case(kernel, lengths, dtype=torch.bfloat16, **options)
    with compiling_for(arch) as compiled:
        case.run(batchline_kernels)
    return compiled


def awkward_shapes_compile():
    for kernel in KERNELS:
        for shape in AWKWARD_SHAPES:
            (binary,) = compile_case(kernel, kv_heads=1, **shape)
            assert binary.asm["cubin"]


def batch_size_and_lengths_do_not_recompile():
    for kernel in KERNELS:
        with compiled_forms("sm_90") as distinct:
            for batch in (1, 2, 3, 16, 17):
                lengths = [1 + 48 * batch * (seq % 3) for seq in range(batch)]
                shape_only_case(kernel, lengths, dtype=torch.bfloat16).run(batchline_kernels)
        expected = 1 if kernel == "ragged_prefill" else 4  # unsplit; plan, split and merge
        assert len(distinct) == expected, kernel


def unused_features_leave_no_code():
    def count(operation, **options):
        smallest = Tile(rows=16, keys=32, warps=4, stages=1)  # it has no shorter tiles beside it
        *_, binary = compile_case("chunked_prefill", tile=smallest, **options)
        return binary.asm["ttir"].count(operation)

    assert count("scf.for") == 2
    assert count("math.exp2") == 4
    assert count("math.absi") == 0
    assert count("tt.store") == 1
    for options, operation in (
        ({"window": 9}, "scf.for"),
        ({"softcap": 5.0}, "math.exp2"),
        ({"alibi_slopes": torch.ones(4)}, "math.absi"),
        ({"score_mod": alibi}, "math.absi"),
        ({"sinks": torch.ones(4)}, "tt.load"),
        ({"kv_dtype": torch.float8_e4m3fn}, "tt.load"),
        ({"parents": torch.zeros(70, dtype=torch.int32)}, "tt.load"),
        ({"return_lse": True}, "tt.store"),
    ):
        assert count(operation, **options) > count(operation), options


def forms_warmed_and_reached(executor, draw):
    with MetaDevice(Counts()), compiled_forms("sm_90") as warmed:
        executor.warm_up()
    scheduler = make_scheduler(
        executor.config, executor.num_blocks, executor.max_model_len, executor.layout.windows
    )
    with MetaDevice(Counts()), compiled_forms("sm_90") as reached:
        for step in range(150):
            if not scheduler.has_work() or draw.random() < 0.15:
                prompt = [0] * int(2 ** draw.uniform(0, 12.5))
                params = SamplingParams(max_tokens=draw.randint(1, 9), temperature=0)
                scheduler.add(Request(step, prompt, params))
            plan = scheduler.plan(step)
            scheduler.commit(plan, executor.submit(plan).result().results, step)
    return warmed, reached


def warm_up_reaches_every_form_of_deepseek_and_gemma():
    """They keep their published heads, and are narrow in all else."""
    narrow = {"hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 64}
    narrow |= {"vocab_size": 64, "first_k_dense_replace": 1, "quantization_config": None}
    for model, layers, kernels in [
        ("deepseek-ai/DeepSeek-V3", 2, {"latent_decode_kernel", "ragged_prefill_kernel"}),
        ("google/gemma-4-26B-A4B", 3, {"paged_decode_kernel", "chunked_prefill_kernel"}),
    ]:
        config = EngineConfig(num_blocks=1024, random_weights=True, max_model_len=8192)
        backend = TritonBackend(config, torch.device("meta"), torch.bfloat16)
        fields = built_in_config(model).fields | narrow | {"num_hidden_layers": layers}
        # A meta tensor has no value to give as Gemma's layer scalar.
        with TemporaryDirectory() as folder, patch.object(torch.Tensor, "item", lambda _: 0.5):
            Path(folder, "config.json").write_text(json.dumps(fields))
            executor = ModelExecutor(folder, config, backend)
        warmed, reached = forms_warmed_and_reached(executor, random.Random(0))
        assert kernels <= {name for name, _ in reached}
        assert reached <= warmed, (model, reached - warmed)


def warm_up_reaches_every_form():
    draw = random.Random(0)
    for block_size, mixed_kernel, kind in [
        (16, False, TritonBackend),
        (16, True, TritonBackend),
        (512, False, TritonBackend),
        (4096, True, TritonBackend),
        (16, False, HopperBackend),
    ]:
        executor = narrow_llama(
            kind=kind,
            layers=1,
            device="meta",
            block_size=block_size,
            num_blocks=16384 // block_size,
            mixed_kernel=mixed_kernel,
            max_model_len=8192,
        )
        warmed, reached = forms_warmed_and_reached(executor, draw)
        assert len(reached) >= 10
        assert any("hopper" in name for name, _ in reached) == (kind is HopperBackend)
        assert reached <= warmed, (block_size, reached - warmed)


def warm_up_reaches_every_form_of_a_cascade():
    executor = narrow_llama(layers=1, device="meta", num_blocks=1024, max_num_seqs=64, cascade=True)
    graphs = executor.use_graphs(lambda forward: forward)
    fitted = []

    def note_the_graph(batch):
        fitted.append(graphs.shapes.fit(batch))
        return executor.model.forward(batch)

    graphs.forward = note_the_graph
    with MetaDevice(Counts()), compiled_forms("sm_90") as warmed:
        executor.warm_up()
    assert fitted == graphs.shapes.all()
    assert sum(shape.cascade for shape in fitted) == len(fitted) // 2
    with MetaDevice(Counts()), compiled_forms("sm_90") as reached:
        for seqs, shared, own in product((2, 9, 64), (128, 512, 4096), (1, 3000)):
            spans = []
            for seq in range(seqs):
                blocks = (0,) * (shared // 16) + (1 + seq,) * (own // 16 + 1)
                spans.append(synthetic_span(shared + own, 1, blocks, seq))
            executor.submit(Plan(tuple(spans))).result()
    assert len(reached) >= 12
    assert reached <= warmed, reached - warmed


def only_the_gluon_kernel_overlaps_and_only_with_its_wait_in_place():
    """The report's measure of overlap can fail: for Triton's loop, and when ptxas reorders ours."""
    del os.environ["DISABLE_PTXAS_OPT"]
    shape = {"heads": 32, "kv_heads": 8, "dim": 128}
    (portable,) = compile_case("ragged_prefill", **shape)
    assert {loop.overlap for loop in hot_loops(portable)} == {0}

    source = consumer._step.src
    wait = "    _wait_until_full(ring, step + 1)\n"
    release = "    _release(ring, step)\n"
    consumer._step._unsafe_update_src(source.replace(wait, "").replace(release, release + wait))
    (code,) = compile_hopper(shape | {"dtype": torch.bfloat16}, subset=True)
    assert any("exponentials overlap" in miss for miss in code.misses())


def a_gpu_without_fp8_points_to_int8():
    with pytest.raises(ValueError, match="sm_80 GPU use INT8"):
        compile_case("paged_decode", arch="sm_80", kv_dtype=torch.float8_e4m3fn)
    assert compile_case("paged_decode", arch="sm_80", kv_dtype=torch.int8)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
