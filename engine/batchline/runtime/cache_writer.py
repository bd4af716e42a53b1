from batchline.runtime.kv_cache import TwoPassWriter as TwoPassWriter  # MOVED
