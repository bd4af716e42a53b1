"""How a checkpoint asks to be run: its end tokens, and its sampling defaults."""

import logging
from typing import Any

from batchline.checks import SettingError
from batchline.sampling_params import SamplingParams
from batchline.spec.files import ModelFiles

FILE = "generation_config.json"
# Settings that change transformers' tokens and that we lack, with the value that does nothing.
NOT_APPLIED = {
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "min_p": 0,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "num_beams": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
}


def read_eos_ids(files: ModelFiles, tokenizer_eos_id: int | None) -> frozenset[int]:
    """Every end token that any file names: a fine-tune often updates only one of them."""
    ids: set[int] = set()
    for name in ("config.json", FILE):
        value = files.read_json(name).get("eos_token_id")
        listed = value if isinstance(value, list) else [value]
        if not all(token is None or isinstance(token, int) for token in listed):
            raise files.error(f"{name}: eos_token_id must be token ids; got {value!r}")
        ids.update(token for token in listed if token is not None)
    if tokenizer_eos_id is not None:
        ids.add(tokenizer_eos_id)
    return frozenset(ids)


def read_sampling_defaults(files: ModelFiles) -> dict[str, Any]:
    """The fields of `SamplingParams` that generation_config.json sets."""
    from transformers import GenerationConfig

    with files.blaming(FILE):
        config = GenerationConfig.from_dict(files.read_json(FILE, required=True))
    given = {
        "temperature": 0.0 if config.do_sample is False else config.temperature,
        "top_k": None if config.top_k in (0, -1) else config.top_k,
        "top_p": config.top_p,
        "stop": config.stop_strings,
    }
    defaults = {name: value for name, value in given.items() if value is not None}
    try:
        SamplingParams(**defaults)
    except SettingError as error:
        raise files.error(f"{FILE}: {error}") from None
    for name, neutral in NOT_APPLIED.items():
        if (value := getattr(config, name)) not in (None, neutral):
            logging.getLogger("batchline").warning("%s: %s=%r is not applied", FILE, name, value)
    return defaults
