from batchline.runtime.graphs.static_batch import StaticBatch as StaticBatch  # MOVED
