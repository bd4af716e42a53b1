"""Text to token ids, with the tokenizers library alone."""

import tokenizers

from batchline.checks import SettingError
from batchline.spec.files import ModelFiles


class TextEncoder:
    """Safe on any thread, because nothing changes `pipeline` after this constructor."""

    def __init__(self, pipeline: tokenizers.Tokenizer) -> None:
        pipeline.no_truncation()
        pipeline.no_padding()
        self._pipeline = pipeline

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise SettingError(f"the prompt is not valid Unicode: {error.reason}") from None
        # Unlike `encode`, this releases the GIL, so a long prompt does not hold up the engine.
        (encoding,) = self._pipeline.encode_batch_fast(
            [text], add_special_tokens=add_special_tokens
        )
        return list(encoding.ids)


def read_tokenizer_json(files: ModelFiles) -> TextEncoder:
    """That file as it stands, for callers that must not load torch, as transformers would."""
    with files.blaming("tokenizer.json"):
        return TextEncoder(tokenizers.Tokenizer.from_str(files.read_text("tokenizer.json")))
