from dataclasses import replace

import pytest
import torch

from batchline import LLM
from batchline.checks import SettingError
from support.generation import GREEDY, generate
from support.kernel_files import EXAMPLE, PLAIN, WRAPPER, save
from support.sweeps import QUIET, column, sweep
from support.tiny_models import save_tiny_model

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the plain file is for a CPU")
PARAMS = replace(GREEDY, max_tokens=3)
TAKES_NOTHING = """
from batchline_kernels import reference


def paged_decode(*arguments, **options):
    if options:
        raise NotImplementedError(f"no {', '.join(options)}")
    return reference.paged_decode(*arguments)
"""


@pytest.mark.parametrize(
    ("source", "interpreted"),
    [(PLAIN, False), (TAKES_NOTHING, False), (WRAPPER, True), (EXAMPLE.read_text(), True)],
    ids=["plain", "takes nothing", "wrapper", "example"],
)
def test_a_right_file_gives_the_default_tokens(tiny_model, tmp_path, source, interpreted):
    llm = LLM(tiny_model, backend=save(tmp_path, source), chunk_size=20)
    assert (llm.executor.backend.gpu_stand_in == "interpreter") == interpreted
    assert generate(llm, PARAMS) == generate(tiny_model, PARAMS)


@pytest.mark.parametrize("name", ["ragged_prefill", "chunked_prefill", "paged_decode", "write_kv"])
def test_each_function_of_the_file_is_what_runs(tiny_model, tmp_path, name):
    body = "None" if name == "write_kv" else "arguments[0] * 0"
    source = f"def {name}(*arguments):\n    return {body}"
    llm = LLM(tiny_model, backend=save(tmp_path, source), chunk_size=20)
    llm.executor.model.zero_first_blocks(llm.executor.num_blocks)
    assert generate(llm, GREEDY) != generate(tiny_model, GREEDY)


def test_an_option_that_the_model_needs_is_passed_or_refused_at_once(tmp_path):
    model = save_tiny_model(tmp_path, "mistral", sliding_window=6)
    assert generate(model, PARAMS, backend=save(tmp_path, PLAIN)) == generate(model, PARAMS)
    with pytest.raises(SettingError, match=r"paged_decode declines .* lacks window"):
        LLM(model, backend=EXAMPLE)
    with pytest.raises(SettingError, match=r"paged_decode declines .* no window"):
        LLM(model, backend=save(tmp_path, TAKES_NOTHING))


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        (PLAIN, {"kv_dtype": "int8"}, "lacks k_scale, v_scale"),
        (PLAIN, {"mixed_kernel": True}, "needs backend=triton"),
        (PLAIN, {"cascade": True}, "cascade needs backend=triton, cpu or reference"),
        ("def ragged_prefill(*_): ...", {"kv_dtype": "int8"}, "would never run"),
        ("1 / 0", {}, r"mine\.py raised on import: ZeroDivisionError"),
        ("", {"backend": "absent.py"}, "no such file"),
        ("", {"backend": "mine"}, r"or a \.py file"),
    ],
)
def test_a_file_that_cannot_serve_says_why(tiny_model, tmp_path, source, settings, message):
    with pytest.raises(SettingError, match=message):
        LLM(tiny_model, **{"backend": save(tmp_path, source)} | settings)


def test_a_sweep_compares_files_and_runs_an_edited_one_again(tiny_model, tmp_path):
    path = save(tmp_path, PLAIN)
    out = tmp_path / "out"
    overrides = (
        *QUIET,
        "study=single",
        f"backend=cpu,{path},{EXAMPLE}",
        f"model.path={tiny_model}",
        "workload=fixed",
        "workload.num_requests=2",
        "workload.input_len=20",
        "workload.output_len=3",
    )
    sweep(out, *overrides)
    assert column(out, "backend") == ["cpu", str(path), str(EXAMPLE)]
    assert column(out, "timing") == ["measured", "measured", "not a timing (interpreter)"]
    before = column(out, "point")
    path.write_text(f"{PLAIN}# edited")
    sweep(out, *overrides)
    same = [old == new for old, new in zip(before, column(out, "point"), strict=True)]
    assert same == [True, False, True]
