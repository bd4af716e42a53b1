"""A layer's cache spec alone decides the cache's tensors, its bytes and which layers share it."""

from dataclasses import replace

import pytest
import torch

from batchline.runtime.kv_cache import CachePool, KvCache
from batchline.spec.layers import CacheSpec
from batchline.spec.loading import load_spec
from batchline.spec.memory import LayerPlace, cache_layout
from batchline.spec.model import shard


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8], ids=str)
@pytest.mark.parametrize("widths", [(128, 128), (192, 128)], ids=str)
def test_the_allocated_tensors_take_the_bytes_that_the_spec_counts(widths, dtype):
    spec = CacheSpec(heads=3, widths=widths)
    pool = CachePool(blocks=5, block_size=4, dtype=dtype, device=torch.device("cpu"))
    cache = KvCache(*pool.tensors_of(spec, LayerPlace(group=0, tensor=0)))
    assert cache.shapes == ((5, 4, 3, widths[0]), (5, 4, 3, widths[1]))
    allocated = sum(tensor.nbytes for tensor in cache if tensor is not None)
    assert allocated == 20 * spec.bytes_per_token(dtype.itemsize)


def test_bytes_a_token_worked_out_by_hand():
    llama = load_spec("meta-llama/Llama-3.1-8B", prefer_built_in=True)
    cache = llama.layers[0].attention.cache
    assert (cache.bytes_per_token(2), cache.bytes_per_token(1)) == (4096, 2048 + 64)
    assert CacheSpec(heads=1, widths=(576,)).bytes_per_token(2) == 1152


@pytest.mark.parametrize(
    ("ranks", "groups", "freeing", "padding"), [(1, 7, 24, 1.019), (4, 6, 25, 1), (8, 3, 23, 1.029)]
)
def test_gemma_4s_windowed_layers_free_their_blocks(ranks, groups, freeing, padding):
    spec = shard(load_spec("google/gemma-4-26B-A4B", prefer_built_in=True), ranks)
    layout = cache_layout(spec, free_behind_window=True)
    assert len(set(layout.places)) == len(spec.layers)
    assert (len(layout.windows), layout.layers_that_free) == (groups, freeing)
    ratio = layout.bytes_per_token(spec, 2) / spec.kv_bytes_per_token(2)
    assert ratio == pytest.approx(padding, abs=1e-3)


def test_caches_that_do_not_divide_each_other_share_no_tensor():
    alike = load_spec("openai/gpt-oss-20b", prefer_built_in=True)
    first, *rest = alike.layers
    narrow = replace(first, attention=replace(first.attention, kv_heads=3))
    for spec, tensors in [(alike, 12), (replace(alike, layers=(narrow, *rest)), 24)]:
        layout = cache_layout(spec, free_behind_window=True)
        assert len({place.tensor for place in layout.places}) == tensors
        assert layout.bytes_per_token(spec, 1) == spec.kv_bytes_per_token(1)
