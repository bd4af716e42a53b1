from batchline.runtime.ranks.worker import follow_unless_first as follow_unless_first  # MOVED
