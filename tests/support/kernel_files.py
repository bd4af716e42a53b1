"""Kernel files as a user might write them, right and wrong."""

from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "docs/examples/simple_decode.py"

# Its own argument names, and no option but the window.
PLAIN = """
import torch


def attend(q, k, v, window):
    if window is not None:
        first = max(0, len(k) - len(q) - window + 1)
        k, v = k[first:], v[first:]
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1).float() for each in (k, v))
    behind = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    hidden = (behind < 0) | (behind >= (window or 2**30))
    scores = torch.einsum("qhd,khd->hqk", q.float(), k) * q.shape[2] ** -0.5
    weights = scores.masked_fill(hidden, -torch.inf).softmax(-1).nan_to_num(0)
    return torch.einsum("hqk,khd->qhd", weights, v)


def gather(cache, row, length):
    position = torch.arange(length)
    block_size = cache.shape[1]
    return cache[row[position // block_size].long(), position % block_size]


def chunked_prefill(query, keys, values, table, lengths, offsets, window=None):
    out = torch.empty_like(query)
    for seq, length in enumerate(lengths.tolist()):
        rows = slice(offsets[seq], offsets[seq + 1])
        k, v = (gather(cache, table[seq], length) for cache in (keys, values))
        out[rows] = attend(query[rows], k, v, window)
    return out


def paged_decode(query, keys, values, table, lengths, window=None):
    offsets = range(len(query) + 1)
    return chunked_prefill(query, keys, values, table, lengths, offsets, window)


def ragged_prefill(query, keys, values, offsets, window=None):
    out = torch.empty_like(query)
    for rows in map(slice, offsets[:-1], offsets[1:]):
        out[rows] = attend(query[rows], keys[rows], values[rows], window)
    return out


def write_kv(k, v, keys, values, slots):
    kept = slots >= 0
    place = (slots[kept] // keys.shape[1], slots[kept] % keys.shape[1])
    keys[place], values[place] = k[kept], v[kept]
"""

GLUON_WRITE = """
from triton import next_power_of_2
from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def write(cache, rows, slots, width, PADDED: gl.constexpr):
    slot = gl.load(slots + gl.program_id(0)).to(gl.int64)
    index = gl.arange(0, PADDED, gl.BlockedLayout([1], [32], [4], [0]))
    row = gl.load(rows + gl.program_id(0) * width + index, index < width)
    gl.store(cache + slot * width + index, row, (index < width) & (slot >= 0))


def write_kv(k, v, k_cache, v_cache, slots):
    if not k_cache.is_contiguous():
        raise NotImplementedError
    width = k.shape[1] * k.shape[2]
    for cache, rows in ((k_cache, k), (v_cache, v)):
        write[(len(k),)](cache, rows.contiguous(), slots, width, next_power_of_2(width))
"""

# Reaches Triton without importing it.
WRAPPER = """
import batchline_kernels


def paged_decode(*arguments, **options):
    return batchline_kernels.paged_decode(*arguments, **options)
"""

SCORE_MOD = """
import triton


@triton.jit
def score_mod(score, head, q_position, k_position):
    return score - 0.01 * (head + 1) * (q_position - k_position)


def score_mod_reference(score, head, q_position, k_position):
    return score - (head + 1) * (q_position - k_position) / 100
"""

# Edits that make PLAIN approximate: it attends to the last 8 keys, and stores rounded values.
APPROXIMATE = (
    *("import torch", "import torch\n\nAPPROXIMATE = True"),
    *("(window or 2**30)", "8"),
    *("k[kept], v[kept]", "k[kept].round(), v[kept].round()"),
)


def save(folder, source, *edits, name="mine.py"):
    """Write a kernel file, after `edits`, which are pairs of a text and its replacement."""
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert old in source
        source = source.replace(old, new)
    path = folder / name
    path.write_text(source)
    return path
