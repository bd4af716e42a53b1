"""A layer's cache spec alone decides the cache's tensors, its bytes and which layers share it."""

from dataclasses import replace

import pytest
import torch

from batchline.runtime.kv_cache import KvCache
from batchline.spec.layers import CacheSpec
from batchline.spec.loading import load_spec
from batchline.spec.memory import cache_layout


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8], ids=str)
@pytest.mark.parametrize("widths", [(128, 128), (192, 128)], ids=str)
def test_the_allocated_tensors_take_the_bytes_that_the_spec_counts(widths, dtype):
    spec = CacheSpec(heads=3, widths=widths)
    cache = KvCache.allocate(spec, blocks=5, block_size=4, dtype=dtype, device=torch.device("cpu"))
    assert cache.shapes == ((5, 4, 3, widths[0]), (5, 4, 3, widths[1]))
    allocated = sum(tensor.nbytes for tensor in cache if tensor is not None)
    assert allocated == 20 * spec.bytes_per_token(dtype.itemsize)


def test_bytes_a_token_worked_out_by_hand():
    llama = load_spec("meta-llama/Llama-3.1-8B", prefer_built_in=True)
    cache = llama.layers[0].attention.cache
    assert (cache.bytes_per_token(2), cache.bytes_per_token(1)) == (4096, 2048 + 64)
    assert CacheSpec(heads=1, widths=(576,)).bytes_per_token(2) == 1152


def test_layers_whose_caches_differ_share_no_tensor():
    alike = load_spec("openai/gpt-oss-20b", prefer_built_in=True)
    first, *rest = alike.layers
    narrow = replace(first, attention=replace(first.attention, kv_heads=4))
    for spec, tensors in [(alike, 12), (replace(alike, layers=(narrow, *rest)), 24)]:
        layout = cache_layout(spec, free_behind_window=True)
        assert len({place.tensor for place in layout.places}) == tensors
