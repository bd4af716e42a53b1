from batchline.spec.memory import cache_layout as cache_layout  # MOVED
