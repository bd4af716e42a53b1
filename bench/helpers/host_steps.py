from evidence.meta_device import narrow_llama as narrow_llama  # MOVED
