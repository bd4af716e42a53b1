import json
import math
from functools import reduce
from operator import getitem

import pytest

from batchline.checks import SettingError
from batchline.spec.loading import load_spec
from batchline_lab.simulation.cost_model import CostModel
from batchline_lab.simulation.hardware import (
    BUILT_IN_GPUS,
    PROFILES,
    REQUIRED_OPERATORS,
    Overhead,
    load_hardware,
    load_overhead,
)
from batchline_lab.simulation.operators import Roofline, Work


@pytest.mark.parametrize("gpu", BUILT_IN_GPUS)
def test_a_profile_is_saved_as_it_was_read(gpu, tmp_path):
    load_hardware(gpu).save(tmp_path / "gpu.json")
    assert (tmp_path / "gpu.json").read_bytes() == (PROFILES / f"{gpu}.json").read_bytes()


def test_a_profiles_own_overhead_replaces_the_engines():
    gpu = load_hardware("a100").model_copy(update={"overheads": {"vllm": Overhead(1, 2)}})
    assert load_overhead("vllm", gpu) == Overhead(1, 2)
    assert 0 < load_overhead("sglang", gpu).per_layer < 0.001


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 3, "new_field": 1}, "newer"),
        ({"operators": {}}, "operators has no 'gemm'"),
        ({"operators": {"gemm": {"per_flop": -1}}}, "operators.gemm.per_flop"),
        ({"operators": {"gemm": {"fixed": float("nan")}}}, "operators.gemm.fixed"),
        ({"operators": {"gemm": {"sharpness": 0.5}}}, "operators.gemm.sharpness"),
        ({"operators": {"gemm": {"per_flip": 1}}}, "operators.gemm.per_flip"),
        ({"memory_bytes": -1}, "memory_bytes"),
        ({"peak_flops": {}}, "peak_flops"),
        ({"memory": 1}, "memory"),
        ({"format_version": 1}, "paging needs format_version 2"),
        ({"overheads": {"vlm": {}}}, "'vlm', which is no engine_profile"),
        ({"overheads": {"vllm": {"per_launch": -1}}}, "overheads.vllm.per_launch"),
        ({"operators": {key: {} for key in [*REQUIRED_OPERATORS, "expert"]}}, "'expert', which"),
        ({"source": "x" * 2**20}, "larger than 1 MiB"),
    ],
)
def test_a_broken_profile_is_refused_by_name(tmp_path, change, message):
    path = tmp_path / "gpu.json"
    path.write_text(json.dumps(json.loads((PROFILES / "a100.json").read_bytes()) | change))
    with pytest.raises(SettingError, match=f"is not a usable profile: .*{message}"):
        load_hardware(str(path))


def test_format_1_ignores_unknown_names_and_refuses_later_overheads(tmp_path):
    def load(**changes):
        profile = json.loads((PROFILES / "rtx4090.json").read_bytes()) | {"format_version": 1}
        profile["operators"]["unused"] = {}
        profile["peak_flops"]["int4"] = 1e15
        (tmp_path / "old.json").write_text(json.dumps(profile | changes))
        return load_hardware(str(tmp_path / "old.json"))

    migrated = load(overheads={"vllm": {"per_step": 0.5}, "unused": {}})
    assert migrated.operators == load_hardware("rtx4090").operators
    assert load_overhead("vllm", migrated) == Overhead(per_step=0.5)
    with pytest.raises(SettingError, match="per_layer needs format_version 2"):
        load(overheads={"vllm": {"per_layer": 1e-6}})


def numbers_in(value, path=()):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from numbers_in(inner, (*path, key))
    elif not isinstance(value, str):
        yield path


def full_profile():
    gpu = load_hardware("a100")
    operators = {name: gpu.operators[name] for name in REQUIRED_OPERATORS}
    changes = {"operators": operators, "overheads": {"vllm": load_overhead("vllm", gpu)}}
    return gpu.model_copy(update=changes).model_dump(exclude_none=True)


def changed(tmp_path, path, value):
    profile = full_profile()
    reduce(getitem, path[:-1], profile)[path[-1]] = value
    (tmp_path / "gpu.json").write_text(json.dumps(profile))
    return str(tmp_path / "gpu.json")


@pytest.mark.parametrize("value", [-1e-9, math.nan, math.inf, True, "1", [1]], ids=repr)
def test_every_number_of_a_profile_is_checked(tmp_path, value):
    paths = list(numbers_in(full_profile()))
    assert ("overheads", "vllm", "per_step") in paths
    for path in paths:
        with pytest.raises(SettingError, match=r"\.".join(path)):
            load_hardware(changed(tmp_path, path, value))


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("peak_flops.fp8", 0),
        ("peak_flops.FP8", 1e15),
        ("link_bandwidth", 0),
        ("memory_bytes", 1e30),
        ("operators.gemm.per_byte", 1e300),
        ("operators.gemm.per_bytes", 1e-12),
        ("operators.gemm", [1e-6, 1e-12]),
        ("overheads.vllm", [0.001]),
        ("paging", []),
    ],
)
def test_zeros_that_divide_and_wrong_shapes_and_keys_are_refused(tmp_path, path, value):
    with pytest.raises(SettingError, match=path.split(".")[-1]):
        load_hardware(changed(tmp_path, path.split("."), value))


def test_a_key_given_twice_is_refused(tmp_path):
    (tmp_path / "gpu.json").write_text(json.dumps(full_profile())[:-1] + ', "element_bytes": 1}')
    with pytest.raises(SettingError, match="'element_bytes' twice"):
        load_hardware(str(tmp_path / "gpu.json"))


def test_a_profile_in_which_nothing_takes_time_is_refused(tmp_path):
    gpu = load_hardware(changed(tmp_path, ["operators"], {name: {} for name in REQUIRED_OPERATORS}))
    spec = load_spec("meta-llama/Llama-3.1-8B", prefer_built_in=True)
    with pytest.raises(SettingError, match="no time"):
        CostModel(spec, gpu, Overhead())


def test_a_very_sharp_curve_takes_the_larger_of_its_times():
    curve = Roofline(per_byte=1e-6, per_flop=2e-6, sharpness=1000)
    assert curve.time(Work(bytes=1, flops=1)) == pytest.approx(2e-6)


def test_a_fit_that_gave_nan_is_not_saved(tmp_path):
    gpu = load_hardware("h100").model_copy(update={"overheads": {"vllm": Overhead(math.nan)}})
    with pytest.raises(ValueError, match="per_step"):
        gpu.save(tmp_path / "gpu.json")
    assert not (tmp_path / "gpu.json").exists()
