from batchline.spec.model import shard as shard  # MOVED
