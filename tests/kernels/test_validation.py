import inspect
import json
from dataclasses import replace

import pytest
import torch

from batchline_kernels import cpu, reference
from batchline_kernels.gpu.tiles import TUNING_VARIABLE, Tile, choose_tile, save_tuning_table
from batchline_kernels.verification.cases import KERNELS
from support.kernel_checks import BACKENDS, case_for, every_backend

NAMES = ("q", "k_cache", "v_cache", "block_table", "kv_lens", "cu_seqlens_q")


def altered(backend, name, change):
    case = case_for(backend, "chunked_prefill", [20, 3], [4, 3])
    arguments = [
        change(x) if key == name else x for key, x in zip(NAMES, case.arguments, strict=True)
    ]
    return replace(case, arguments=tuple(arguments))


@every_backend
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("q", lambda x: x[0]),
        ("q", lambda x: x[:, :3]),
        ("q", lambda x: x.long()),
        ("k_cache", lambda x: x.half()),
        ("k_cache", lambda x: x[..., :16]),
        ("k_cache", lambda x: x.to("meta")),
        ("v_cache", lambda x: x[1:]),
        ("v_cache", lambda x: x.mT.contiguous().mT),
        ("block_table", lambda x: x[:1]),
        ("block_table", lambda x: x.float()),
        ("kv_lens", lambda x: x.tolist()),
        ("cu_seqlens_q", lambda x: x[:0]),
    ],
)
def test_a_bad_argument_is_named(backend, name, change):
    with pytest.raises(ValueError, match=f"^{name} "):
        altered(backend, name, change).run(BACKENDS[backend])


@every_backend
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("kv_lens", lambda x: x + 100),
        ("kv_lens", lambda x: -x),
        ("block_table", lambda x: x + 100),
        ("block_table", lambda x: -x),
        ("cu_seqlens_q", lambda x: x.flip(0)),
    ],
)
def test_the_opt_in_check_reads_lengths_and_block_ids(backend, name, change):
    with pytest.raises(ValueError, match=f"^{name} "):
        altered(backend, name, change).run(BACKENDS[backend], check=True)


@pytest.mark.parametrize(
    "options",
    [
        {"window": 0},
        {"softcap": -1.0},
        {"scale": 0.0},
        {"lookahead": 3},
        {"sinks": torch.ones(3)},
        {"k_scale": torch.ones(1)},
    ],
    ids=str,
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))} "):
        case_for("triton", "paged_decode", [5], **options).run(BACKENDS["triton"])


def test_an_option_of_another_kernel_is_refused():
    with pytest.raises(TypeError, match="num_splits"):
        case_for("triton", "ragged_prefill", [5], num_splits=2).run(BACKENDS["triton"])


def test_a_quantised_cache_needs_its_scales():
    with pytest.raises(ValueError, match=r"^v_scale"):
        case_for("triton", "paged_decode", [5], kv_dtype=torch.int8).run(
            BACKENDS["triton"], v_scale=None
        )


@pytest.mark.parametrize("name", [*KERNELS, "write_kv"])
def test_every_backend_has_the_references_signature(name):
    for backend in BACKENDS.values():
        assert inspect.signature(getattr(backend, name)) == inspect.signature(
            getattr(reference, name)
        )


def test_the_cpu_backend_says_when_it_uses_the_reference(recwarn):
    case_for("cpu", "paged_decode", [5], window=3, kv_dtype=torch.int8).run(cpu)
    assert not [warning for warning in recwarn if "fast path" in str(warning.message)]
    with pytest.warns(UserWarning, match="no fast path for softcap"):
        case_for("cpu", "paged_decode", [5], softcap=3.0).run(cpu)


def test_a_tuning_table_replaces_only_its_own_entries(tmp_path, monkeypatch):
    before = choose_tile("ragged_prefill", "sm_90", 128, 2)
    save_tuning_table(
        tmp_path / "tiles.json", "a card", {("paged_decode", "sm_90", 128): Tile(16, 128, 8, 2)}
    )
    monkeypatch.setenv(TUNING_VARIABLE, str(tmp_path / "tiles.json"))
    assert choose_tile("paged_decode", "sm_90", 96, 2) == Tile(16, 128, 8, 2)
    assert choose_tile("ragged_prefill", "sm_90", 128, 2) == before


@pytest.mark.parametrize(
    ("version", "rows", "message"), [(1, 32, None), (1, 24, "powers of two"), (2, 32, "newer")]
)
def test_tuning_table_format(tmp_path, monkeypatch, version, rows, message):
    entry = {
        "kernel": "paged_decode",
        "arch": "sm_90",
        "head_size": 64,
        "tile": {"rows": rows, "keys": 32, "warps": 2, "stages": 2},
    }
    (tmp_path / "tiles.json").write_text(
        json.dumps({"format_version": version, "tiles": [entry]}), "utf-8-sig"
    )
    monkeypatch.setenv(TUNING_VARIABLE, str(tmp_path / "tiles.json"))
    if message is None:
        assert choose_tile("paged_decode", "sm_90", 64, 2) == Tile(32, 32, 2, 2)
    else:
        with pytest.raises(ValueError, match=message):
            choose_tile("paged_decode", "sm_90", 64, 2)
