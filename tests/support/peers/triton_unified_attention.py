"""Stands in for vLLM 0.35's kernel. Its parameters are those of the real one that we pass."""

from enum import Enum

from support.peer_attention import cached_attention

KVQuantMode = Enum("KVQuantMode", ["NONE", "INT8_PER_TOKEN_HEAD", "FP8_PER_TOKEN_HEAD"])


def unified_attention(
    q,
    k,
    v,
    out,
    cu_seqlens_q,
    max_seqlen_q,
    seqused_k,
    max_seqlen_k,
    softmax_scale,
    causal,
    window_size,
    block_table,
    softcap,
    q_descale,
    k_descale,
    v_descale,
    seq_threshold_3D=None,
    num_par_softmax_segments=None,
    softmax_segm_output=None,
    softmax_segm_max=None,
    softmax_segm_expsum=None,
    *,
    kv_quant_mode=KVQuantMode.NONE,
    k_scale_cache=None,
    v_scale_cache=None,
):
    assert max_seqlen_q >= cu_seqlens_q.diff().max()
    assert max_seqlen_k >= seqused_k.max()
    segments = (seq_threshold_3D, q.shape[1], num_par_softmax_segments)
    assert softmax_segm_output.shape[:3] == segments
    assert softmax_segm_max.shape == softmax_segm_expsum.shape == segments
    options = {"scale": softmax_scale, "softcap": softcap or None}
    if window_size[0] >= 0:
        options["window"] = window_size[0] + 1
    if kv_quant_mode is not KVQuantMode.NONE:
        options |= {"k_scale": k_scale_cache, "v_scale": v_scale_cache}
    out.copy_(cached_attention(q, k, v, block_table, seqused_k, cu_seqlens_q, causal, **options))
