"""The two passes and their merge, against one plain decode over the same tables."""

import pytest
import torch

from batchline_kernels import reference
from batchline_kernels.verification.tolerance import assert_matches
from batchline_kernels.verification.tracer import trace_launches
from micro.problems import Sharers, shared_case
from support.kernel_checks import DEVICE, assert_is_textbook, module_of

GROUPS = [Sharers(3, 48, 5), Sharers(1, 0, 90), Sharers(9, 16, 1), Sharers(2, 32, 30)]
SINKS = torch.tensor([0.0, 5.0, -2.0, -torch.inf])
FEATURES = {
    "plain": {},
    "sinks": {"sinks": SINKS},
    "int8": {"kv_dtype": torch.int8, "block_size": 8},
    "a window that only the loner outgrows": {"window": 62},
}
every_feature = pytest.mark.parametrize("features", FEATURES.values(), ids=FEATURES)


@every_feature
def test_on_the_reference(features):
    case = shared_case(GROUPS, dtype=torch.float64, **features)
    if "kv_dtype" in features:
        torch.testing.assert_close(case.run(reference), case.plain.run(reference))
    else:
        assert_is_textbook(case.plain, case.run(reference))


@every_feature
def test_on_the_cpu_backend(features):
    case = shared_case(GROUPS, **features)
    assert_matches(case.plain, case.run(module_of("cpu")))


@pytest.mark.parametrize(
    ("features", "dtype"),
    list(
        zip(
            FEATURES.values(),
            [torch.bfloat16, torch.float32, torch.float16, torch.float32],
            strict=True,
        )
    ),
    ids=FEATURES,
)
def test_in_triton(features, dtype):
    features = {
        name: value.to(DEVICE) if name == "sinks" else value for name, value in features.items()
    }
    case = shared_case(GROUPS, dtype=dtype, device=DEVICE, **features)
    with trace_launches():
        assert_matches(case.plain, case.prepared_in_triton()())


def test_in_triton_with_split_passes_and_awkward_sizes():
    groups = [Sharers(2, 720, 3), Sharers(1, 0, 600)]
    case = shared_case(groups, heads=3, kv_heads=1, dim=24, block_size=24, device=DEVICE)
    with trace_launches():
        assert_matches(case.plain, case.prepared_in_triton()())


@pytest.mark.parametrize("scale", [-3000.0, 3000.0])
def test_one_side_far_outweighs_the_other(scale):
    case = shared_case([Sharers(2, 16, 3)], device=DEVICE)
    case.plain.q.fill_(1)
    case.plain.k[case.cascade.prefix_table[0, 0]] = scale
    assert_matches(case.plain, case.prepared_in_triton()())
    assert_matches(case.plain, case.run(reference))
