"""What the two prefill kernels share: which tile of queries a program owns, and attending it."""

import triton
import triton.language as tl

from batchline_kernels.gpu.addressing import load_vectors, locate, store_output, unpack_rows
from batchline_kernels.gpu.online_softmax import attend
from batchline_kernels.gpu.records import Queries


@triton.jit
def find_query_tile(cu_seqlens_q, num_seqs, S: tl.constexpr):
    """This program's sequence, KV head, and first (token, query head) row within the sequence.

    Sequence i owns the tiles from cu_seqlens_q[i] * GROUP // ROWS + i, so lengths can stay on the
    device. Tiles are taken last first, because a causal sequence's last tiles have the most keys.
    """
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    tile = program // S.KV_HEADS

    # A binary search: the tile's sequence is in [seq, past), and `seq` begins at `first_tile`.
    seq = 0
    past = num_seqs
    first_tile = 0
    while past - seq > 1:
        middle = (seq + past) // 2
        middle_tile = tl.load(cu_seqlens_q + middle) * S.GROUP // S.ROWS + middle
        reached = middle_tile <= tile
        seq = tl.where(reached, middle, seq)
        past = tl.where(reached, past, middle)
        first_tile = tl.where(reached, middle_tile, first_tile)

    kv_head = program % S.KV_HEADS
    first_row = (tile - first_tile) * S.ROWS
    return seq, kv_head, first_row


@triton.jit
def attend_query_tile(
    out,
    lse,
    q,
    cu_seqlens_q,
    seq,
    first_row,
    context,
    kv_len,
    scoring,
    S: tl.constexpr,
):
    """The sequence's last query lines up with the last of its `kv_len` keys."""
    q_start = tl.load(cu_seqlens_q + seq)
    q_len = tl.load(cu_seqlens_q + seq + 1) - q_start
    if first_row < q_len * S.GROUP:  # otherwise this is one of the grid's surplus programs
        token, head = unpack_rows(first_row, context.kv_head, S)  # [ROWS] each
        live = token < q_len
        starts = locate(q, block=None, token=q_start + token, head=head)
        vectors = load_vectors(starts, live, S)  # [ROWS, PADDED_DIM]

        earlier_keys = kv_len - q_len
        first_position = earlier_keys + first_row // S.GROUP
        last_token = (first_row + S.ROWS - 1) // S.GROUP
        last_position = tl.minimum(earlier_keys + last_token, kv_len - 1)
        queries = Queries(
            vectors=vectors,
            seq=seq,
            head=head,
            position=earlier_keys + token,
            first_position=first_position,
            last_position=last_position,
        )
        attended, log_sum = attend(
            queries,
            context=context,
            scoring=scoring,
            start=kv_len * 0,  # a zero that is a tensor, as `attend` needs
            end=kv_len,
            has_sink=True,
            S=S,
        )
        store_output(
            out,
            lse=lse,
            token=q_start + token,
            head=head,
            live=live,
            attended=attended,
            log_sum=log_sum,
            S=S,
        )
