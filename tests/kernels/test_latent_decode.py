"""What the known faults leave out of latent decode: its writes, its checks, and its shares."""

import pytest
import torch

from batchline_kernels import reference
from batchline_kernels.gpu.attention.latent_decode import prepare_latent_decode
from batchline_kernels.verification.caches import same_bits
from batchline_kernels.verification.tolerance import assert_matches
from batchline_kernels.verification.tracer import balance, bytes_moved, trace_launches
from support.kernel_checks import (
    case_for,
    device_of,
    every_backend,
    in_the_interpreter,
    module_of,
    run,
    triton_and_cpu,
)


@triton_and_cpu
@pytest.mark.parametrize("kv_dtype", [torch.bfloat16, torch.int8], ids=str)
def test_a_write_is_the_references(backend, kv_dtype):
    device = device_of(backend)
    latents = torch.randn(9, 600, device=device).bfloat16()[:, :576]
    slots = torch.tensor([5, -1, 0, 47, 16, 17, -1, 3, 31], device=device)

    def written(module):
        cache = torch.ones(3, 16, 576, device=device).to(kv_dtype)
        scale = torch.ones(3, 16, device=device) if kv_dtype == torch.int8 else None
        module.write_latent(latents, cache, slots, kv_scale=scale)
        return cache, scale

    (cache, scale), (expected, expected_scale) = written(module_of(backend)), written(reference)
    assert same_bits(cache, expected)
    torch.testing.assert_close(scale, expected_scale)
    stored = cache[2, 15].float() * (1 if scale is None else scale[2, 15])
    torch.testing.assert_close(stored, latents[3].float(), atol=0.03, rtol=0)


@every_backend
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"value_dim": 33}, "value_dim must be an integer from 1 to 32"),
        ({"value_dim": 0}, "value_dim must be"),
        ({"kv_cache": torch.zeros(2, 16, 1, 32)}, "kv_cache must have shape"),
        ({"kv_cache": torch.zeros(2, 16, 32, dtype=torch.int8)}, "kv_scale must be a tensor"),
        ({"kv_scale": torch.ones(2, 16)}, "kv_scale is for an FP8 or INT8 cache"),
        ({"parents": torch.tensor([-1])}, "parents needs cu_seqlens_q"),
        ({"window": 4}, "unexpected option 'window'"),
        ({"kv_lens": torch.tensor([40]), "check": True}, "kv_lens must be from 0 to 16"),
    ],
)
def test_a_bad_argument_is_named(backend, change, message):
    arguments = {
        "q": torch.zeros(1, 2, 32),
        "kv_cache": torch.zeros(2, 16, 32),
        "block_table": torch.tensor([[1]]),
        "kv_lens": torch.tensor([3]),
        "value_dim": 16,
    }
    with pytest.raises((ValueError, TypeError), match=message):
        module_of(backend).latent_decode(**arguments | change)


def test_a_prepared_call_on_part_of_a_stream_with_a_spare_sequence():
    case = case_for("triton", "latent_decode", [400, 30, 0], [3, 2, 0])
    q = torch.nn.functional.pad(case.q, (0, 0, 0, 0, 2, 4))
    out = q.new_ones(len(q), 4, 24)
    _, cache, table, kv_lens = case.arguments
    options = {"cu_seqlens_q": case.cu_seqlens_q}
    prepare_latent_decode(q[2:], cache, table, kv_lens, 24, options, first_row=2)(out, q, cache)
    assert_matches(case, out[2:7])
    assert (out[:2] == 1).all() and (out[7:] == 1).all()


@in_the_interpreter
def test_a_skewed_batch_is_shared_evenly_and_each_entry_is_read_once():
    lengths = [700, 40, 9000, 300, 5]
    case = case_for("triton", "latent_decode", lengths, heads=16, dim=144, value_dim=128)
    with trace_launches(checks=False) as trace:
        assert_matches(case, run(case, "triton"))
    _, attention, _ = trace.launches
    busy = sum(work.flops > 0 for work in attention.programs.values())
    assert busy == 40  # shares of 256 keys
    assert balance(trace, sms=busy) > 0.6
    assert bytes_moved(trace) / case.minimum_bytes() < 1.2
