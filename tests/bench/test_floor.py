"""The floor's arithmetic. tests/kernels/emulated/test_census.py has it on real kernels."""

import numpy as np
import pytest

from batchline_kernels.verification.problems import Problem
from kernel_check.floor import CLOCK_HZ, L2_BYTES, SMS, Demand, control_flow, least_prices
from kernel_check.published import flash_attention_3
from validate_floor import pairs_in_order

# A loop that may skip its product, and then a dearer loop with the same product.
SASS = """
        /*0000*/  MOV R1, R2 ;
.L_x_0:
        /*0010*/  BAR.SYNC 0x0 ;
        /*0020*/  @P0 BRA `(.L_x_1) ;
        /*0030*/  LDSM.16.M88.4 R4, [R3] ;
        /*0040*/  HMMA.16816.F32 R8, R4, R6, R8 ;
.L_x_1:
        /*0050*/  @P1 BRA `(.L_x_0) ;
        /*0060*/  @P2 EXIT ;
.L_x_2:
        /*0070*/  LDSM.16.M88.4 R4, [R3] ;
        /*0080*/  LDL.64 R6, [R1] ;
        /*0090*/  HMMA.16816.F32 R8, R4, R6, R8 ;
        /*00a0*/  @P1 BRA `(.L_x_2) ;
        /*00b0*/  EXIT ;
"""


def test_each_unit_gets_the_cheapest_path_that_passes_the_landmarks():
    flow = control_flow(SASS)
    flow = flow._replace(landmarks=flow.landmarks[:, [0, 2]])
    products, barriers = 4, 10
    counts = np.array([1, products, barriers])
    cycles = [least_prices(flow, unit, counts[1:]) @ counts for unit in range(4)]
    instructions = 2 + 3 * barriers + 2 * products
    assert cycles == pytest.approx([products, 0, instructions / 4, 4 * products])


def issuing(*launches, overlapping=False, read=0):
    cycles = [np.outer(each, [0, 0, 1, 0]) for each in launches]
    return Demand(cycles, overlapping, read, written_bytes=0).floor()


@pytest.mark.parametrize(
    ("programs", "cycles", "bound"),
    [
        ([10] * SMS, 10, "instruction issue"),
        ([10] * (SMS + 1), 20, "the busiest SM"),
        ([500] + [1] * 1000, 500, "the busiest SM"),
    ],
)
def test_the_busiest_sm(programs, cycles, bound):
    floor = issuing(programs)
    assert (floor.seconds * CLOCK_HZ, floor.bound) == (pytest.approx(cycles), bound)


def test_launches_add_up_unless_they_may_overlap():
    assert issuing([3], [4]).seconds * CLOCK_HZ == pytest.approx(7)
    assert issuing([3], [4], overlapping=True).seconds * CLOCK_HZ == pytest.approx(4)


def test_what_fits_in_l2_costs_no_memory_time():
    assert issuing([1], read=L2_BYTES).memory == 0
    floor = issuing([1], read=L2_BYTES + 3_350_000)
    assert (floor.seconds, floor.bound) == (pytest.approx(1e-6), "memory")


def test_flash_attentions_time_is_given_only_for_a_shape_that_was_published(tmp_path):
    shape = {"heads": 32, "kv_heads": 8, "dim": 128, "dtype": "bfloat16"}
    decode = Problem("paged_decode", [8192] * 16, settings=shape)
    assert flash_attention_3(decode, tmp_path).startswith("183 us")
    for other in (decode.with_settings(shape | {"dim": 64}), Problem("paged_decode", [9, 8192])):
        assert flash_attention_3(other, tmp_path).startswith("no published")
    (tmp_path / "gpu/ops").mkdir(parents=True)
    (tmp_path / "gpu/ops/aic_h100_vllm1_generation_attention.csv").write_text(
        "batch_size,isl,num_heads,num_key_value_heads,head_dim,kv_cache_dtype,step,window_size,"
        "latency\n16,1,32,8,128,bfloat16,8191,0,0.5\n16,1,32,8,128,fp8,8191,0,0.1\n"
    )
    assert flash_attention_3(decode, tmp_path).startswith("500.0 us")


def test_a_tie_ranks_a_pair_half_rightly():
    assert pairs_in_order(np.array([1.0, 2, 4]), np.array([1.0, 1, 3])) == pytest.approx(5 / 6)
