"""The batches that are typed after --batch."""

import re
from typing import NamedTuple

from batchline.checks import SettingError
from batchline_kernels.options import KERNELS

MAX_SEQUENCES = 2**16
TERM = re.compile(r"(?:(?P<count>[1-9]\d*)x)?(?:(?P<q>[1-9]\d*)/)?(?P<kv>[1-9]\d*)")
HELP = "terms of [COUNTx][QUERIES/]KEYS joined by +, as in 63x512+32768; may be repeated"


class Batch(NamedTuple):
    text: str
    kv_lens: list[int]
    q_lens: list[int]

    @property
    def kernels(self) -> tuple[str, ...]:
        """`63x512+32768` is a problem for each kernel, and `4x128/8192` is chunks."""
        return ("chunked_prefill",) if "/" in self.text else KERNELS


def parse_batch(text: str) -> Batch:
    batch = Batch(text, kv_lens=[], q_lens=[])
    for term in text.split("+"):
        found = TERM.fullmatch(term.strip())
        if not found or int(found["q"] or 0) > int(found["kv"]):
            raise SettingError(
                f"--batch={text}: each term is [COUNTx][QUERIES/]KEYS, as in 63x512+128/8192, "
                "with no more queries than keys"
            )
        count = int(found["count"] or 1)
        if len(batch.kv_lens) + count > MAX_SEQUENCES:
            raise SettingError(f"--batch={text} has more than {MAX_SEQUENCES} sequences")
        batch.kv_lens.extend([int(found["kv"])] * count)
        batch.q_lens.extend([int(found["q"] or found["kv"])] * count)
    return batch
