"""Sampling defaults, against what transformers' `generate` settles on."""

import json
from pathlib import Path
from shutil import copytree

import pytest

from batchline.checks import SettingError
from batchline.spec.files import ModelFiles
from batchline.text.generation_config import read_sampling_defaults
from support.tiny_models import rewrite_config


def write(folder, **fields):
    Path(folder, "generation_config.json").write_text(json.dumps(fields))


@pytest.mark.parametrize("own_file", [True, False])
@pytest.mark.parametrize(
    "fields",
    [
        {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95},
        {"do_sample": True, "temperature": 0.6},
        {"do_sample": True, "top_k": None, "top_p": None},
        {"do_sample": True, "top_k": 0, "stop_strings": ["\n"]},
        {"do_sample": False, "temperature": 0.6},
        {"temperature": 0.6, "top_p": 0.9},
        {"eos_token_id": 2},
    ],
)
def test_sampling_defaults_are_transformers(tiny_model, tmp_path, fields, own_file):
    from transformers import AutoModelForCausalLM

    folder = copytree(tiny_model, tmp_path / "model")
    if own_file:
        write(folder, **fields)
    else:
        (folder / "generation_config.json").unlink()
        rewrite_config(folder, **fields)
    theirs, _ = AutoModelForCausalLM.from_pretrained(folder)._prepare_generation_config(None)
    ours = read_sampling_defaults(ModelFiles(folder))
    assert ours.get("temperature", 1) == (theirs.temperature if theirs.do_sample else 0)
    assert ours.get("top_k", 0) == theirs.top_k
    assert ours.get("top_p", 1) == theirs.top_p
    assert ours.get("stop") == theirs.stop_strings


def test_sampling_defaults_that_we_cannot_follow_are_named(tmp_path, caplog):
    write(tmp_path, do_sample=True, top_p=7)
    with pytest.raises(SettingError, match=r"generation_config\.json: top_p"):
        read_sampling_defaults(ModelFiles(tmp_path))
    write(tmp_path, repetition_penalty=1.05)
    read_sampling_defaults(ModelFiles(tmp_path))
    assert "repetition_penalty=1.05 is not applied" in caplog.text
