import triton
import triton.language as tl


@triton.jit
def decode(out, q, k, v, table, kv_lens, strides, width, group, block_size, DIM: tl.constexpr):
    seq = tl.program_id(0).to(tl.int64)  # an offset can pass 2^31
    head = tl.program_id(1)
    row = (seq * tl.num_programs(1) + head) * DIM + tl.arange(0, DIM)
    query = tl.load(q + row).to(tl.float32) * DIM**-0.5
    kv_len = tl.load(kv_lens + seq)
    top, total, acc = -float("inf"), 0.0, tl.zeros([DIM], tl.float32)
    for start in range(0, kv_len, 64):
        keys = start + tl.arange(0, 64)
        live = keys < kv_len
        blocks = tl.load(table + seq * width + keys // block_size, live, 0).to(tl.int64)
        slots = blocks * strides[0] + keys % block_size * strides[1] + head // group * strides[2]
        tile = slots[:, None] + tl.arange(0, DIM)  # [64, DIM]
        scores = tl.sum(tl.load(k + tile, live[:, None], 0.0) * query, axis=1)
        scores = tl.where(live, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores))
        weights = tl.exp(scores - new_top)
        values = tl.load(v + tile, live[:, None], 0.0)
        acc = acc * tl.exp(top - new_top) + tl.sum(weights[:, None] * values, axis=0)
        total = total * tl.exp(top - new_top) + tl.sum(weights)
        top = new_top
    tl.store(out + row, acc / tl.maximum(total, 1.0))  # no keys give zeros


def paged_decode(q, k_cache, v_cache, block_table, kv_lens):
    seqs, heads, dim = q.shape
    if dim & (dim - 1) or k_cache.stride() != v_cache.stride():
        raise NotImplementedError("the head size must be a power of two, and K laid out as V")
    out = q.new_empty(q.shape)
    tensors = (out, q.contiguous(), k_cache, v_cache, block_table, kv_lens.contiguous())
    sizes = (block_table.stride(0), heads // k_cache.shape[2], k_cache.shape[1], dim)
    decode[seqs, heads](*tensors, k_cache.stride(), *sizes)
    return out
