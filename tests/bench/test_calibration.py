import json
from dataclasses import replace

import numpy as np
import pytest

from batchline.checks import SettingError
from batchline.config import EngineConfig
from batchline.scheduling.plan import Span
from batchline.simulation.cost_model import CostModel
from batchline.simulation.hardware import Overhead, load_hardware, load_overhead
from batchline.simulation.operators import Roofline, Work
from batchline.spec.shape import load_shape
from helpers import end_to_end, rtx4090_replay
from helpers.operator_tables import fit


def costs(model="meta-llama/Llama-3.1-8B", card="h100", overhead=(0, 0), **options):
    return CostModel(
        load_shape(model, prefer_built_in=True), load_hardware(card), Overhead(*overhead), **options
    )


def spans(*pairs, **fields):
    return [Span(None, start, length, (), **{"samples": True} | fields) for start, length in pairs]


@pytest.mark.parametrize("card", ["h100", "a100", "rtx4090"])
def test_a_lone_decode_is_near_the_bandwidth_limit_and_a_long_prompt_near_the_flop_limit(card):
    model = costs(card=card)
    decode, prompt = model.step(spans((100, 1))), model.step(spans((0, 4096)))
    assert decode.bytes_read == pytest.approx(15.02e9, rel=0.002)  # every weight but the embedding
    assert prompt.useful_flops == pytest.approx(
        2 * 6.98e9 * 4096 + 2 * 4096**2 * 4096 * 32, rel=0.002
    )
    assert 0.6 < decode.bytes_read / decode.seconds / model.hardware.peak_bandwidth < 1
    assert 0.6 < prompt.useful_flops / prompt.seconds / model.peak_flops < 1


def test_time_follows_the_batchs_composition():
    def seconds(batch, **options):
        return costs(**options).step(batch).seconds

    batch = spans(*[(4000, 1)] * 64)
    base = seconds(batch)
    assert seconds(spans(*[(100, 1)] * 64)) < 0.5 * base < seconds(batch, kv_dtype="fp8") < base
    assert (
        seconds(batch, weight_dtype="fp8") < base < 4 * seconds(batch, tensor_parallel=4) < 2 * base
    )
    assert seconds(batch, overhead=(1e-3, 1e-5)) == pytest.approx(base + 1e-3 + 64e-5)
    assert (
        seconds(spans((0, 512), samples=False))
        < seconds(spans((0, 512)))
        < seconds(spans((8000, 512)))
    )


def test_a_window_caps_attention_and_padding_is_timed_but_not_useful():
    mistral = costs("mistralai/Mistral-7B-v0.1")
    assert mistral.step(spans((5000, 1), (5000, 64))) == mistral.step(
        spans((30000, 1), (30000, 64))
    )
    real, padded = (
        mistral.step(spans((0, 100), samples=False, filler=filler)) for filler in (0, 75)
    )
    assert padded.seconds == real.seconds and padded.useful_flops == pytest.approx(
        real.useful_flops / 4
    )


def test_kv_capacity():
    def tokens(**options):
        return 16 * costs(**options).size_pool(EngineConfig(chunk_size=2048, max_num_seqs=256))

    assert tokens(card="rtx4090") == pytest.approx(
        41_408, rel=0.1
    )  # what vLLM derived on that card
    assert tokens(kv_dtype="fp8") / tokens() == pytest.approx(256 / 132, rel=0.001)
    with pytest.raises(
        SettingError,
        match=r"does not fit hardware=h100 at tensor_parallel=1.* 131.4 GiB of weights.* has 71.3 GiB",
    ):
        tokens(model="meta-llama/Llama-3.1-70B")
    for options in ({"tensor_parallel": 3}, {"tensor_parallel": 2, "card": "rtx4090"}):
        with pytest.raises(SettingError, match="tensor_parallel"):
            tokens(**options)


def test_a_profile_round_trips_and_a_broken_one_is_named(tmp_path):
    path, card = (
        tmp_path / "card.json",
        replace(load_hardware("a100"), overheads={"vllm": Overhead(1, 2)}),
    )
    card.save(path)
    assert load_hardware(str(path)) == card and load_overhead("vllm", card) == (1, 2)
    content = json.loads(path.read_text())
    for change, message in (
        ({"format_version": 2}, "newer"),
        ({"operators": {}}, "it has no"),
        ({"memory_bytes": -1}, "memory_bytes"),
    ):
        path.write_text(json.dumps(content | change))
        with pytest.raises(SettingError, match=f"hardware.path=.*{message}"):
            load_hardware(str(path))


def test_fitting_recovers_known_coefficients():
    truth, works = (
        Roofline(5e-6, 4e-13, 1e-15, sharpness=3),
        [Work(10.0**b, 10.0**f) for b in range(4, 11) for f in range(6, 14)],
    )
    assert fit([(work, truth.time(work)) for work in works])[0] == pytest.approx(
        truth, rel=0.01, abs=0
    )


def test_held_out_h100_rows_are_within_the_targets(public_data):
    rows = [
        row for row in end_to_end.read_points(public_data) if not end_to_end.is_for_fitting(row)
    ]
    rows = [
        row for row in rows if int(row["concurrency"]) * int(row["output_len"]) <= 2048
    ]  # the quick ones
    predicted = [
        end_to_end.predict(row, load_overhead(row["engine"], load_hardware("h100"))).latency_ms
        for row in rows
    ]
    errors = np.abs(np.divide(predicted, [end_to_end.measured_latency_ms(row) for row in rows]) - 1)
    assert len(rows) > 50 and np.median(errors) <= 0.08 and np.percentile(errors, 90) <= 0.25


def test_the_rtx4090_replay_is_within_the_targets(public_data):
    card = load_hardware("rtx4090")
    means = rtx4090_replay.compare(public_data, card, load_overhead("vllm", card)).means
    assert means["tpot"][1] == pytest.approx(means["tpot"][0], rel=0.05)
    assert means["ttft"][1] == pytest.approx(means["ttft"][0], rel=0.15)


def test_local_calibration_recovers_the_step_times_it_is_given(tiny_model, monkeypatch):
    from helpers import local_profile
    from helpers.microbench import Ceilings

    monkeypatch.setattr(local_profile, "measure_ceilings", lambda *_: Ceilings(1e9, 1e9, 1e10))
    calibration = local_profile.Calibration(tiny_model)
    calibration.time_round()
    assert all(len(seconds) == 1 for seconds in calibration.seconds)
    calibration.seconds = [
        [0.002 + 1e-5 * sum(span.length for span in plan.spans)] for plan in calibration.plans
    ]
    profile = calibration.fit()
    model = CostModel(calibration.executor.shape, profile, load_overhead("vllm", profile))
    assert model.step(spans((0, 300))).seconds == pytest.approx(0.005, rel=0.03)
