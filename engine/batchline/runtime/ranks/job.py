from batchline.runtime.ranks import RankError as RankError  # MOVED
