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
    "top_h": None,
    "penalty_alpha": 0,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "dola_layers": None,
    "watermarking_config": None,
}
DEFAULT_TOP_K = 50  # transformers' own, where the file names none


def read_eos_ids(files: ModelFiles, tokenizer_eos_id: int | None) -> frozenset[int]:
    """Return every end token that any file names, as a fine-tune often updates only one file."""
    ids: set[int] = set()
    config = files.read_json("config.json")
    text_config = config.get("text_config") or {}  # of a multimodal checkpoint
    stated = [("config.json", config), ("config.json", text_config), (FILE, files.read_json(FILE))]
    for name, fields in stated:
        value = fields.get("eos_token_id") if isinstance(fields, dict) else None
        listed = value if isinstance(value, list) else [value]
        if not all(token is None or isinstance(token, int) for token in listed):
            raise files.error(f"{name}: eos_token_id must be token ids; got {value!r}")
        ids.update(token for token in listed if token is not None)
    if tokenizer_eos_id is not None:
        ids.add(tokenizer_eos_id)
    return frozenset(ids)


def read_sampling_defaults(files: ModelFiles) -> dict[str, Any]:
    """Return the fields of `SamplingParams` with which transformers' `generate` would sample."""
    files.move_to_newest()  # as the weights will
    name = FILE if files.find(FILE) else "config.json"
    stated = files.read_json(name, required=True)
    top_k = DEFAULT_TOP_K if stated.get("top_k") is None else stated["top_k"]
    given: dict[str, Any] = {
        "temperature": stated.get("temperature") if stated.get("do_sample") else 0.0,
        "top_k": None if top_k in (0, -1) else top_k,
        "top_p": stated.get("top_p"),
        "stop": stated.get("stop_strings"),
    }
    defaults = {field: value for field, value in given.items() if value is not None}
    try:
        SamplingParams(**defaults)
    except SettingError as error:
        raise files.error(f"{name}: {error}") from None
    for field, neutral in NOT_APPLIED.items():
        if (value := stated.get(field)) not in (None, neutral):
            logging.getLogger("batchline").warning("%s: %s=%r is not applied", name, field, value)
    return defaults
